"""Counting records as they come out of the kernel's ring buffers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from autofdo_py.aggregate.counts import RecordingCounts


@dataclass(frozen=True)
class LiveEvent:
    """One opened event: its perf_event_attr, the ids of its descriptors, and its name.

    An Arm SPE event is known by a name that starts with `arm_spe`. Events whose names differ only
    in the PMU, as in `cpu_core/cycles/` and `cpu_atom/cycles/`, are counted as one.
    """

    attr: bytes
    ids: Sequence[int]
    name: str


class LiveCounter:
    """Takes the bytes of ring buffers, in the machine's byte order, and gives address counts."""

    def __init__(
        self, events: Sequence[LiveEvent], *, pids: Iterable[int] = (), comms: Iterable[str] = ()
    ) -> None:
        raise NotImplementedError

    def feed(self, records: bytes) -> None:
        """Take whole records from one ring.

        Records made up by the caller go the same way: MMAP2 and COMM for a running process, with
        a zeroed sample_id trailer, and TIME_CONV (type 79, no trailer) for SPE timestamps.
        """

    def feed_aux(self, payload: bytes, *, index: int, cpu: int = -1, tid: int = -1) -> None:
        """Take the next bytes of the SPE buffer numbered `index`."""

    def end_round(self) -> None:
        """Note that every ring has been drained once."""

    def take(self) -> RecordingCounts:
        """Return what has been counted since the last call, and carry on with the same mappings."""
        raise NotImplementedError

    def finish(self) -> RecordingCounts:
        """Count all that was held back for ordering, and return what `take` has not."""
        raise NotImplementedError
