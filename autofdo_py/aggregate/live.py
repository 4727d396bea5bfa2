"""Counting records as they come out of the kernel's ring buffers."""

import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from autofdo_py.aggregate.counter import StepCounter
from autofdo_py.aggregate.counts import RecordingCounts
from perfparse.abi import NATIVE_BYTE_ORDER, NO_TASK
from perfparse.auxtrace import AuxData
from perfparse.chunks import whole_records
from perfparse.errors import damaged
from perfparse.header import Header
from perfparse.ordering import Sequencer, Step


@dataclass(frozen=True)
class LiveEvent:
    """One opened event: its perf_event_attr, the ids of its descriptors, and its name.

    An Arm SPE event is known by a name that starts with `arm_spe`. Events whose names differ only
    in the PMU, as in `cpu_core/cycles/` and `cpu_atom/cycles/`, are counted as one.
    """

    attr: bytes
    ids: Sequence[int]
    name: str
    is_counted: bool = True


class LiveCounter:
    """Takes the bytes of ring buffers, in the machine's byte order, and gives address counts."""

    def __init__(
        self,
        events: Sequence[LiveEvent],
        *,
        observe: Callable[[Header, Step], None] | None = None,
    ) -> None:
        """`observe` is shown the records too, once they are in order."""
        self._observe = observe
        self._header = Header(NATIVE_BYTE_ORDER, architecture=platform.machine())
        for event in events:
            self._header.add_attr(event.attr, event.ids, event.name)
        self._sequencer = Sequencer(self._header)
        uncounted = {index for index, event in enumerate(events) if not event.is_counted}
        self._counter = StepCounter(self._header, uncounted_attrs=uncounted)
        self._records: list[bytes] = []
        self._aux: dict[tuple[int, int, int], bytearray] = {}

    def feed(self, records: bytes) -> None:
        """Take whole records from one ring.

        Records made up by the caller go the same way: MMAP2 and COMM for a running process, with
        a zeroed sample_id trailer, and TIME_CONV (type 79, no trailer) for SPE timestamps.
        """
        self._records.append(records)

    def feed_aux(self, payload: bytes, *, index: int, cpu: int = -1, tid: int = -1) -> None:
        """Take the next bytes of the SPE buffer numbered `index`; a round has whole records."""
        self._aux.setdefault((index, cpu & NO_TASK, tid & NO_TASK), bytearray()).extend(payload)

    def end_round(self) -> None:
        """Note that every ring has been drained once. Samples are counted two rounds later."""
        data = np.frombuffer(b"".join(self._records), np.uint8)
        _, cpus, tids = np.array(list(self._aux), np.uint64).reshape(-1, 3).T
        aux = AuxData([memoryview(payload) for payload in self._aux.values()], cpus, tids)
        self._records, self._aux = [], {}
        chunk = whole_records(data, self._header.byte_order)
        if len(chunk.data) != len(data):
            raise damaged("a ring buffer ended inside a record")
        chunk.rounds = 1
        self._header.absorb(chunk)
        self._process(self._sequencer.push(chunk, aux))

    def finish(self) -> RecordingCounts:
        """Count all that was held back for ordering, and return the whole."""
        self.end_round()
        self._process(self._sequencer.finish())
        return self._counter.raw_counts().finish(warnings=[])

    def _process(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if self._observe:
                step.changes = list(step.changes)
                self._observe(self._header, step)
            self._counter.process(step)
