"""Merging the files that `perf record --threads` writes side by side."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from perfparse.chunks import Chunk, Words
from perfparse.header import Header
from perfparse.ordering import record_times
from perfparse.samples import split_samples


class _Lane:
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
    """Yield chunks that each hold one span of time from all files, as perf's own rounds would."""
    lanes = [_Lane(chunks, header) for chunks in files]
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
