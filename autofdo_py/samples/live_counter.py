"""Counting records as they come out of the kernel's ring buffers."""

import platform
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autofdo_py.samples.aggregation import StepCounter
from autofdo_py.samples.counts import RecordingCounts
from perfparse.abi import NATIVE_BYTE_ORDER, NO_TASK
from perfparse.chunks import Chunk, whole_records
from perfparse.errors import damaged
from perfparse.header import Header
from perfparse.ordering import Sequencer, Step
from perfparse.sideband import Comm, Exit, Fork, TaskRecord
from perfparse.spe import AuxData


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


class Descendants:
    """Some processes and all that they start, as far as the records have told."""

    def __init__(self, pids: Iterable[int]) -> None:
        self.are_among_others = False
        """Whether the records may be of other processes too, which are then taken out."""
        self._threads = {pid: {pid} for pid in pids}
        self._end_times: dict[int, int] = {}

    def living(self) -> list[int]:
        """Return the processes that have not been seen to end."""
        return sorted(self._threads)

    def includes(self, pid: int) -> bool:
        """Whether a running process is one of them, though its records may be yet to come."""
        with suppress(OSError):
            while pid and pid not in self._threads:
                pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        return pid in self._threads

    def select(self, step: Step) -> None:
        """Follow the next step's changes, and take out what belongs to other processes."""
        step.changes = [(time, record) for time, record in step.changes if self._take(time, record)]
        if self.are_among_others:
            wanted = np.array([*self._threads, *self._end_times], np.uint64)
            kept, keeps_record = [], np.ones(len(step.chunk), bool)
            for samples, times in step.samples:
                keeps_record[samples.rows] = is_wanted = np.isin(samples.pids(), wanted)
                if is_wanted.any():
                    kept.append((samples.where(is_wanted), times[is_wanted]))
            chunk, step.samples = step.chunk, kept
            step.chunk = Chunk(chunk.data, chunk.starts[keeps_record], chunk.byte_order)
        # A later step can still hold samples from before a process's end.
        self._end_times = {p: t for p, t in self._end_times.items() if t >= step.oldest_needed}

    def _take(self, time: int, record: TaskRecord) -> bool:
        pid = record.pid
        is_new_process = isinstance(record, Fork) and record.tid == pid
        owner = record.parent_pid if isinstance(record, Fork) else pid
        if self.are_among_others and owner not in self._threads:
            if is_new_process:  # the id has passed to a stranger
                self._threads.pop(pid, None)
                self._end_times.pop(pid, None)
            return False
        if is_new_process or (isinstance(record, Comm) and record.is_exec):
            self._threads[pid] = {pid}
        elif isinstance(record, Fork | Comm):
            self._threads.setdefault(pid, set()).add(record.tid)
        elif isinstance(record, Exit) and pid in self._threads:
            self._threads[pid].discard(record.tid)
            if not self._threads[pid]:
                del self._threads[pid]
                self._end_times[pid] = time
        return True


class LiveCounter:
    """Takes the bytes of ring buffers, in the machine's byte order, and gives address counts."""

    def __init__(
        self,
        events: Sequence[LiveEvent],
        *,
        observe: Callable[[Header, Step], None] | None = None,
        descendants: Descendants | None = None,
    ) -> None:
        """`observe` is shown the records too, once they are in order."""
        self._observe = observe
        self._descendants = descendants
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
            if self._descendants:
                self._descendants.select(step)
            if self._observe:
                step.changes = list(step.changes)
                self._observe(self._header, step)
            self._counter.process(step)
