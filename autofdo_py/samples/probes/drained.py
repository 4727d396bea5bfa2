"""The samples of one emptying of the rings, which the prober sees before they are counted."""

from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

import pmu
from perfparse.abi import Record
from perfparse.chunks import Words

DISTURBED_NS = 30_000
"""A sample this close to a hit may have been taken in the time that the hit cost."""

# Every source's samples have these, after the header and the identifier.
_FIELDS = np.dtype([("address", "u8"), ("pid", "u4"), ("tid", "u4"), ("time", "i8")])
_FIELDS_OFFSET = 16


class Sample(NamedTuple):
    address: int
    pid: int
    tid: int
    time: int


class Drained:
    """The records of all CPUs, less the samples that have been discarded."""

    def __init__(self, chunks: list[pmu.RingData]) -> None:
        self._chunks = chunks
        self._records = records = pmu.records_in(chunks)
        self._is_kept = np.ones(len(records), np.bool_)
        self._rows = records.rows_of(Record.SAMPLE)
        fields = records.read_rows(records.starts[self._rows] + _FIELDS_OFFSET, 3)
        self._samples = fields.view(_FIELDS)[:, 0]

    @property
    def samples(self) -> int:
        """How many there are."""
        return len(self._samples)

    def newest(self, count: int) -> list[Sample]:
        """The newest comes first."""
        order = self._samples["time"].argsort()[::-1]
        return list(map(Sample._make, self._samples[order[:count]].tolist()))

    def discard_near(self, hit_times: dict[int, Words]) -> int:
        """Discard the samples that came during their thread's hits, and return how many.

        A timer goes on during a hit, and would make the site look like the slowest of code.
        """
        is_near = np.zeros(self.samples, np.bool_)
        for tid, times in hit_times.items():
            own = self._samples["tid"] == tid
            distances = abs(self._samples["time"][own, None] - times.view(np.int64))
            is_near[own] = (distances < DISTURBED_NS).any(axis=1)
        self._is_kept[self._rows[is_near]] = False
        self._rows, self._samples = self._rows[~is_near], self._samples[~is_near]
        return int(is_near.sum())

    def chunks(self) -> list[pmu.RingData]:
        """What is left for each CPU."""
        data = self._records.data
        is_kept = self._is_kept.repeat(self._records.ends - self._records.starts)
        starts = accumulate((len(chunk.records) for chunk in self._chunks), initial=0)
        spans = (slice(start, end) for start, end in pairwise(starts))
        return [
            replace(chunk, records=data[span][is_kept[span]].tobytes())
            for chunk, span in zip(self._chunks, spans, strict=True)
        ]
