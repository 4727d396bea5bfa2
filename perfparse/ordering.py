"""Time order. Samples are never sorted: they wait until the mappings before them are known."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from perfparse.abi import Field, Record
from perfparse.chunks import Chunk, Words
from perfparse.header import Header
from perfparse.sample_records import Samples, split_samples
from perfparse.sideband import (
    SWITCH_RECORDS,
    TASK_RECORDS,
    TaskDecoder,
    TaskRecord,
    host_rows,
    trailer_column,
)
from perfparse.spe import AuxData, aux_data

MAX_HELD_BYTES = 256 << 20
"""How far a record may lie in the file behind a sample that depends on it."""
MAX_HELD_BYTES_WITHOUT_ROUNDS = 32 << 20
"""The same, where no FINISHED_ROUND tells when waiting can end."""

_MAX_HELD_CHUNKS = 4096
_NEVER = 2**64 - 1


def record_times(chunk: Chunk, header: Header, samples: Iterable[Samples]) -> Words:
    """The time of each record that matters to the order, and 0 for the others."""
    times = np.zeros(len(chunk), np.uint64)
    for group in samples:
        times[group.rows] = group.times()
    rows = chunk.rows_of(*TASK_RECORDS, *SWITCH_RECORDS, Record.AUX)
    times[rows] = trailer_column(chunk, header, rows, Field.TIME, 0)
    return times


@dataclass
class Step:
    """A chunk, and the changes to apply before its samples are looked up by their times."""

    chunk: Chunk
    samples: list[tuple[Samples, Words]]
    """Each event's samples, with their times."""
    aux: AuxData
    changes: Iterable[tuple[int, TaskRecord]] = ()
    """In time order, up to the chunk's latest record. They include those of later chunks."""
    oldest_needed: int = 0
    """No sample of this or a later step is older. SPE records can be."""


class _Held:
    """A chunk that waits, with those of its task records that have not been handed on."""

    def __init__(self, step: Step, times: Words, rounds_seen: int) -> None:
        self.step = step
        self.rounds_seen = rounds_seen
        self.latest = int(times.max(initial=0))
        self.oldest_sample = min((int(each.min()) for _, each in step.samples), default=_NEVER)
        rows = host_rows(step.chunk, *TASK_RECORDS)
        self._rows = rows[np.argsort(times[rows], kind="stable")]
        self._times = times[self._rows]
        self.next_change = int(self._times[0]) if len(rows) else _NEVER

    def take_changes(self, horizon: int) -> Iterable[tuple[int, bytes]]:
        count = self._times.searchsorted(np.uint64(horizon), side="right")
        times, rows = self._times[:count], self._rows[:count]
        self._times, self._rows = self._times[count:], self._rows[count:]
        self.next_change = int(self._times[0]) if len(self._rows) else _NEVER
        return zip(times.tolist(), self.step.chunk.records(rows), strict=True)


class Sequencer:
    """Holds chunks back until all earlier task records have arrived.

    perf empties one CPU's buffer after another, so a sample can come before the MMAP2 that it
    needs, but by no more than the rest of its own round and the whole of the next.
    """

    def __init__(self, header: Header) -> None:
        self._header = header
        self._decoder = TaskDecoder(header.byte_order)
        self._held: deque[_Held] = deque()
        self._held_bytes = 0
        self._rounds_seen = 0
        self._records_seen = 0

    def push(self, chunk: Chunk, aux: AuxData | None = None) -> Iterator[Step]:
        """Take the next chunk, with its AUX data if that came apart; yield what is now safe."""
        self._rounds_seen += chunk.rounds
        self._hold(chunk, aux or aux_data(chunk))
        limit = MAX_HELD_BYTES if self._rounds_seen else MAX_HELD_BYTES_WITHOUT_ROUNDS
        while self._held and (
            self._rounds_seen - self._held[0].rounds_seen >= 2
            or self._held_bytes > limit
            or len(self._held) > _MAX_HELD_CHUNKS
        ):
            yield self._release()

    def finish(self) -> Iterator[Step]:
        """Yield all that is still held."""
        while self._held:
            yield self._release()

    def _hold(self, chunk: Chunk, aux: AuxData) -> None:
        samples = split_samples(chunk, self._header)
        if self._header.timed:
            times = record_times(chunk, self._header, samples)
        else:
            times = np.arange(len(chunk), dtype=np.uint64) + self._records_seen
        self._records_seen += len(chunk)
        step = Step(chunk, [(group, times[group.rows]) for group in samples], aux)
        self._held.append(_Held(step, times, self._rounds_seen))
        self._held_bytes += len(chunk.data)

    def _release(self) -> Step:
        first = self._held[0]
        changes = [
            change
            for held in self._held
            if held.next_change <= first.latest
            for change in held.take_changes(first.latest)
        ]
        changes.sort(key=itemgetter(0))
        step = first.step
        step.changes = ((time, self._decoder.decode(record)) for time, record in changes)
        step.oldest_needed = min(first.latest, *(held.oldest_sample for held in self._held))
        self._held.popleft()
        self._held_bytes -= len(step.chunk.data)
        return step


class _ThreadFile:
    """One file, and the records read from it that have not been merged."""

    def __init__(self, chunks: Iterable[Chunk], header: Header) -> None:
        self._chunks = iter(chunks)
        self._header = header
        self.waiting = Chunk(np.empty(0, np.uint8), np.empty(0, np.intp), header.byte_order)
        self.latest: Words = np.empty(0, np.uint64)
        """For each waiting record, the highest time up to it."""
        self.ended = False

    def fill(self, size: int) -> None:
        while not self.ended and len(self.waiting.data) < size:
            if (chunk := next(self._chunks, None)) is None:
                self.ended = True
                return
            times = record_times(chunk, self._header, split_samples(chunk, self._header))
            self.latest = np.maximum.accumulate(np.concatenate([self.latest, times]))
            self.waiting = Chunk.join([self.waiting, chunk])

    def has_until(self, time: np.uint64) -> bool:
        return bool(len(self.latest) and self.latest[0] <= time)

    def take_until(self, time: np.uint64) -> Chunk:
        count = int(self.latest.searchsorted(time, side="right"))
        taken, self.waiting = self.waiting.split(count)
        self.latest = self.latest[count:]
        return taken


def merge_by_time(
    files: Sequence[Iterable[Chunk]], header: Header, lane_bytes: int, chunk_bytes: int
) -> Iterator[Chunk]:
    """Merge the files that `perf record --threads` writes side by side.

    Each chunk holds one span of time from all files, as perf's own rounds would.
    """
    lanes = [_ThreadFile(chunks, header) for chunks in files]
    spans: list[Chunk] = []
    while lanes:
        for lane in lanes:
            lane.fill(lane_bytes)
        reached = (lane.latest[-1] for lane in lanes if not lane.ended)
        time = min(reached, default=np.uint64(2**64 - 1))
        spans += [lane.take_until(time) for lane in lanes if lane.has_until(time)]
        lanes = [lane for lane in lanes if len(lane.waiting) or not lane.ended]
        if spans and (not lanes or sum(len(span.data) for span in spans) >= chunk_bytes):
            yield Chunk.join(spans)
            spans = []
