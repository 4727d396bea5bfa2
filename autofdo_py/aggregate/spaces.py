"""Address spaces, and the translation of runtime addresses to file offsets."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from autofdo_py.aggregate.search import last_at_or_before
from perfparse.chunks import Indices, Words

UNMAPPED, ANONYMOUS, FIRST_FILE = 0, 1, 2
"""Numbers of files. The first two stand for addresses that are in none."""

Region = tuple[int, int, int, int]
"""Start, end, number of the file, and file offset minus runtime address, modulo 2^64."""

_MAX_CHAIN = 256
_start, _end = itemgetter(0), itemgetter(1)
_FLOOR: Region = (0, 0, UNMAPPED, 0)


class AddressSpace:
    """The executable mappings of a process at one moment. It never changes, so forks share it.

    Most states are never sampled, so each is stored as a change to the one before until needed.
    """

    __slots__ = ("_change", "_distance", "_earlier", "_regions")

    def __init__(self, earlier: AddressSpace | None = None, change: Region = _FLOOR) -> None:
        self._earlier = earlier
        self._change = change
        self._regions: Sequence[Region] = ()
        self._distance: int = earlier._distance + 1 if earlier else 0
        if self._distance > _MAX_CHAIN:
            self.regions()

    def regions(self) -> Sequence[Region]:
        """The mappings, sorted and disjoint."""
        if self._earlier is not None:
            changes = []
            space = self
            while space._earlier is not None:
                changes.append(space._change)
                space = space._earlier
            regions = list(space._regions)
            for change in reversed(changes):
                _overlay(regions, change)
            self._regions, self._earlier, self._distance = regions, None, 0
        return self._regions


EMPTY_SPACE = AddressSpace()


def _overlay(regions: list[Region], new: Region) -> None:
    """Put a region in, keeping what sticks out of those that it touches."""
    start, end, file, _ = new
    first, after = bisect_left(regions, start, key=_end), bisect_right(regions, end, key=_start)
    before: list[Region] = []
    behind: list[Region] = []
    if first < after:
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
    middle = [] if file == UNMAPPED else [(start, end, file, new[3])]
    regions[first:after] = before + middle + behind


class Places(NamedTuple):
    """Where some addresses lie."""

    files: Words
    offsets: Words
    depths: Words
    """The distance from the start of the mapping."""


class Translator:
    """Looks up addresses in many address spaces at once, and then in the kernel's."""

    def __init__(self, spaces: Sequence[AddressSpace], kernel: AddressSpace) -> None:
        parts = [[_FLOOR, *space.regions()] for space in (*spaces, kernel)]
        self._sizes = np.array([len(part) for part in parts])
        words = np.fromiter(chain.from_iterable(chain.from_iterable(parts)), np.uint64)
        self._starts, self._ends, self._files, self._shifts = words.reshape(-1, 4).T.copy()

    def locate(self, spaces: Indices, runtime_addrs: Words) -> Places:
        """Find each address in the space with its index."""
        regions = self._search(spaces, runtime_addrs)
        missed = np.flatnonzero(regions == 0)
        in_kernel = np.full(len(missed), len(self._sizes) - 1)
        regions[missed] = self._search(in_kernel, runtime_addrs[missed])
        return Places(
            self._files[regions],
            runtime_addrs + self._shifts[regions],
            runtime_addrs - self._starts[regions],
        )

    def _search(self, spaces: Indices, runtime_addrs: Words) -> Indices:
        """The region of each address, or 0, which is a floor."""
        regions = last_at_or_before(self._starts, self._sizes, spaces, runtime_addrs)
        inside: Indices = regions * (runtime_addrs < self._ends[regions])
        return inside
