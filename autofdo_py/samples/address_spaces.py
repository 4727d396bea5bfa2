"""Address spaces, and the translation of runtime addresses to file offsets."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from perfparse.chunks import Indices, Words
from perfparse.errors import PerfDataError

UNMAPPED, ANONYMOUS, FIRST_FILE = 0, 1, 2
"""Numbers of files. The first two stand for addresses that are in none."""

COPY = 1 << 31
"""Set in a file's number for anonymous memory that may hold a copy of that file's code."""

MAX_REGIONS = 1 << 15
"""The limit on one process's executable mappings. Near it, anonymous ones are forgotten."""

Region = tuple[int, int, int, int]
"""Start, end, number of the file, and file offset minus runtime address, modulo 2^64."""

_MAX_RECENT = 128
_FLOOR: Region = (0, 0, UNMAPPED, 0)
_start, _end = itemgetter(0), itemgetter(1)


class AddressSpace:
    """The executable mappings of a process at one moment. It never changes, so forks share it.

    The recent mappings are a short layer over a shared, older one. Otherwise a process that loads
    n libraries would leave n copies of its mappings behind.
    """

    __slots__ = ("older", "regions")

    def __init__(self, regions: list[Region], older: AddressSpace | None = None) -> None:
        self.regions = regions
        self.older = older

    def region_at(self, address: int) -> Region:
        """The region that holds an address, or an empty, unmapped one."""
        index = bisect_right(self.regions, address, key=_end)
        if index < len(self.regions) and self.regions[index][0] <= address:
            return self.regions[index]
        return self.older.region_at(address) if self.older else _FLOOR

    def first_file_in(self, start: int, end: int) -> Region | None:
        """A region of a file, or of its copy, that overlaps these addresses."""
        first = bisect_right(self.regions, start, key=_end)
        for region in self.regions[first : bisect_left(self.regions, end, key=_start)]:
            if region[2] >= FIRST_FILE:
                return region
        return self.older.first_file_in(start, end) if self.older else None

    def with_region(self, region: Region) -> AddressSpace:
        """The space after one more mapping."""
        recent = self.regions.copy()
        _overlay(recent, region)
        if recent == self.regions:
            return self
        if len(recent) <= _MAX_RECENT:
            return AddressSpace(recent, self.older)
        merged = self.older.regions.copy() if self.older else []
        for each in recent:
            _overlay(merged, each)
        lowest_kept = ANONYMOUS if len(merged) < MAX_REGIONS // 2 else FIRST_FILE
        merged = [each for each in merged if each[2] >= lowest_kept]
        if len(merged) > MAX_REGIONS:
            raise PerfDataError(f"a process has over {MAX_REGIONS} executable mappings, the limit")
        return AddressSpace([], AddressSpace(merged))


EMPTY_SPACE = AddressSpace([])


def _overlay(regions: list[Region], new: Region) -> None:
    """Put a region into a sorted list, keeping what sticks out of those that it touches."""
    start, end, file, shift = new
    first, after = bisect_left(regions, start, key=_end), bisect_right(regions, end, key=_start)
    if first == after:
        regions.insert(first, new)
        return
    before: list[Region] = []
    behind: list[Region] = []
    left, right = regions[first], regions[after - 1]
    # Neighbours that continue the new region merge with it, which keeps a JIT's list short.
    if left[2:] == new[2:]:
        start = min(start, left[0])
    elif left[0] < start:
        before = [(left[0], start, left[2], left[3])]
    if right[2:] == new[2:]:
        end = max(end, right[1])
    elif right[1] > end:
        behind = [(end, right[1], right[2], right[3])]
    regions[first:after] = [*before, (start, end, file, shift), *behind]


class Places(NamedTuple):
    """Where some addresses lie."""

    files: Words
    offsets: Words
    depths: Words
    """The distance from the start of the mapping."""


class Translator:
    """Looks up addresses in many address spaces at once."""

    def __init__(self, spaces: Sequence[AddressSpace], kernel: AddressSpace) -> None:
        tops = [*spaces, kernel]
        olders = [space.older or EMPTY_SPACE for space in tops]
        numbers = {layer: n for n, layer in enumerate(dict.fromkeys(tops + olders))}
        self._layers = np.array([[numbers[layer] for layer in row] for row in (tops, olders)])
        self._sizes = np.array([1 + len(layer.regions) for layer in numbers])
        regions = chain.from_iterable((_FLOOR, *layer.regions) for layer in numbers)
        words = np.fromiter(chain.from_iterable(regions), np.uint64)
        self._starts, self._ends, self._files, self._shifts = words.reshape(-1, 4).T

    def locate(self, spaces: Indices, runtime_addrs: Words) -> Places:
        """Find each address in the space with its index, or else in the kernel."""
        regions = np.zeros(len(spaces), np.intp)  # the first floor
        missed = np.arange(len(spaces))
        for owners in (spaces, np.full_like(spaces, -1)):
            for layers in self._layers:
                addrs = runtime_addrs[missed]
                found = last_at_or_before(self._starts, self._sizes, layers[owners[missed]], addrs)
                inside = addrs < self._ends[found]
                regions[missed] = found * inside
                missed = missed[~inside]
        return Places(
            self._files[regions],
            runtime_addrs + self._shifts[regions],
            runtime_addrs - self._starts[regions],
        )


def last_at_or_before(values: Words, sizes: Indices, parts: Indices, wanted: Words) -> Indices:
    """For each wanted value, the index of the last one in its part that is not greater.

    This is many binary searches at once.
    `values` is sorted parts of the given sizes, end to end. Each part must start with 0.
    """
    ends = np.cumsum(sizes)
    found: Indices = (ends - sizes)[parts]
    lasts = (ends - 1)[parts]
    for bit in reversed(range(int(sizes.max(initial=1) - 1).bit_length())):
        further = np.minimum(found + (1 << bit), lasts)
        found += (further - found) * (values[further] <= wanted)
    return found
