"""A hash table that adds up whole columns at a time.

A recording repeats a few thousand keys millions of times, so nearly every key is found by one
gather and one comparison per column, which is several times faster than sorting.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from perfparse.chunks import Indices, Words

Values = NDArray[np.int64]

_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)
_SLOTS_PER_ROW = 4
_FIRST_CAPACITY = 1 << 10


class SumTable:
    """Sums of named columns, by keys of up to three words."""

    def __init__(self, key_width: int) -> None:
        # Rows are in the order of first sight, so hot keys lie close together. Row 0 is no key.
        self._keys: Words = np.zeros((key_width, 1), np.uint64)
        self._sums: dict[str, Values] = {}
        self._rows = 1
        self._reserve(_FIRST_CAPACITY)

    def __len__(self) -> int:
        return self._rows - 1

    def add(self, keys: Sequence[Words], **columns: Values | int) -> None:
        """Add values, or one value, to the rows with these keys, which may repeat."""
        if self._rows + len(keys[0]) > self._keys.shape[1]:
            self._reserve(self._rows + len(keys[0]))
        rows = self._find_or_insert(keys)
        for name, values in columns.items():
            if name not in self._sums:
                self._sums[name] = np.zeros(self._keys.shape[1], np.int64)
            np.add.at(self._sums[name], rows, values)

    def contents(self) -> tuple[Words, Mapping[str, Values]]:
        """The keys, of shape (key_width, n), and the sums. They are valid until the next change."""
        used = slice(1, self._rows)
        return self._keys[:, used], {name: sums[used] for name, sums in self._sums.items()}

    def clear(self) -> None:
        """Forget all keys, and keep the memory."""
        self._row_in_slot.fill(0)
        for sums in self._sums.values():
            sums[: self._rows] = 0
        self._rows = 1

    def _reserve(self, rows: int) -> None:
        keys, sums = self.contents()
        capacity = 1 << (rows - 1).bit_length()
        self._keys = np.zeros((len(keys), capacity), np.uint64)
        self._row_in_slot: Indices = np.zeros(capacity * _SLOTS_PER_ROW, np.intp)
        self._sums = {}
        self._rows = 1
        self.add(list(keys), **sums)

    def _find_or_insert(self, keys: Sequence[Words]) -> Indices:
        hashes = keys[0] * _MULTIPLIERS[0]
        for column, multiplier in zip(keys[1:], _MULTIPLIERS[1:], strict=False):
            hashes += column * multiplier
        hashes >>= 65 - len(self._row_in_slot).bit_length()
        slots = hashes.view(np.intp)
        # Nothing wraps, but that mode checks its indices fastest.
        rows: Indices = self._row_in_slot.take(slots, mode="wrap")
        missed = self._differing(rows, keys)
        slots = slots[missed]
        stride = 0
        while len(missed):
            slots = (slots + stride) & (len(self._row_in_slot) - 1)
            missed_keys = [column[missed] for column in keys]
            rows[missed] = found = self._occupy(slots, missed_keys)
            still_missed = self._differing(found, missed_keys)
            missed, slots = missed[still_missed], slots[still_missed]
            stride += 1  # triangular steps reach every slot
        return rows

    def _differing(self, rows: Indices, keys: Sequence[Words]) -> Indices:
        """The positions of the keys that are not those of their rows."""
        differ: NDArray[np.bool_] = rows == 0
        for stored, column in zip(self._keys, keys, strict=True):
            differ |= stored.take(rows, mode="wrap") != column
        return differ.nonzero()[0]

    def _occupy(self, slots: Indices, keys: Sequence[Words]) -> Indices:
        """Give each free slot to one of the keys that want it, and return the row in each slot."""
        rows = self._row_in_slot[slots]
        claimants = (rows == 0).nonzero()[0]
        if not len(claimants):
            return rows
        self._row_in_slot[slots[claimants]] = claimants
        winners = claimants[self._row_in_slot[slots[claimants]] == claimants]
        first, self._rows = self._rows, self._rows + len(winners)
        self._row_in_slot[slots[winners]] = np.arange(first, self._rows)
        for stored, column in zip(self._keys, keys, strict=True):
            stored[first : self._rows] = column[winners]
        return self._row_in_slot[slots]
