"""Grouping, finding and copying the rows of tables whose columns are NumPy arrays of integers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Column = NDArray[np.int64]
Flags = NDArray[np.bool_]

_KEY_BITS = 64


class Table:
    """The base of dataclasses whose fields are columns of one length."""

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def columns(self) -> list[Column]:
        return list(vars(self).values())

    @classmethod
    def of_rows(cls, numbers: ArrayLike = ()) -> Self:
        """From rows, or their numbers end to end. Those past 2^63 keep their bits."""
        width = len(cls.__annotations__)
        return cls(*np.array(numbers, np.uint64).view(np.int64).reshape(-1, width).T)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(part.columns for part in parts), strict=True)))

    def take(self, rows: Column | Flags) -> Self:
        at = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows
        return type(self)(*(column[at] for column in self.columns))

    def reduced(self, **reducers: np.ufunc) -> Self:
        """One row for each key, in order. The named columns are reduced; the others are the key."""
        columns = vars(self)
        groups = Groups(*(column for name, column in columns.items() if name not in reducers))
        return type(self)(
            *(
                groups.reduce(reducers[name], column) if name in reducers else column[groups.first]
                for name, column in columns.items()
            )
        )


class Groups:
    """The rows that have equal keys, in the order of those keys, which are taken as unsigned."""

    def __init__(self, *keys: Column) -> None:
        key = _one_key(keys)
        # Most tables consist of sorted stretches, which a stable sort only has to merge.
        self._order = key.argsort(kind="stable")
        ordered = key[self._order]
        self._is_first = np.ones(len(key), np.bool_)
        self._is_first[1:] = ordered[1:] != ordered[:-1]
        self._starts = np.flatnonzero(self._is_first)
        self.first: Column = self._order[self._starts]
        """By group, its first row."""

    def __len__(self) -> int:
        return len(self.first)

    @cached_property
    def of_row(self) -> Column:
        group = np.empty_like(self._order)
        group[self._order] = self._is_first.cumsum() - 1
        return group

    def reduce(self, reducer: np.ufunc, values: Column) -> Column:
        reduced: Column = reducer.reduceat(values[self._order], self._starts)
        return reduced


def _one_key(keys: Sequence[Column]) -> NDArray[np.uint64]:
    """The keys side by side in one word. Where they do not fit, their ranks do."""
    packed, *others = (key.view(np.uint64) for key in keys)
    for key in others:
        if _bits(packed) + _bits(key) > _KEY_BITS:
            packed = _ranks(packed)
        if _bits(packed) + _bits(key) > _KEY_BITS:
            key = _ranks(key)
        packed = packed << np.uint64(_bits(key)) | key
    return packed


def _bits(key: NDArray[np.uint64]) -> int:
    return int(key.max(initial=1)).bit_length()


def _ranks(key: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return Groups(key.view(np.int64)).of_row.view(np.uint64)


def find_rows(keys: Sequence[Column], wanted: Sequence[Column]) -> Column:
    """The first row with each of the wanted keys, or -1."""
    groups, rows = Groups(*map(np.append, keys, wanted)), len(keys[0])
    first = groups.first[groups.of_row[rows:]]
    return np.where(first < rows, first, -1)


def rows_with(ordered: Column, wanted: Column) -> tuple[Column, Column]:
    """Every row of a sorted column that has a wanted value, and that value's index in `wanted`."""
    firsts = ordered.searchsorted(wanted)
    sizes = ordered.searchsorted(wanted, "right") - firsts
    index = np.arange(len(wanted)).repeat(sizes)
    return np.arange(len(index)) + (firsts - sizes.cumsum() + sizes)[index], index


def reduce_by(reducer: np.ufunc, index: Column, values: Column, length: int) -> Column:
    """The sum or the greatest of the values at each index, exactly. With none, it is 0."""
    reduced = np.zeros(length, np.int64)
    reducer.at(reduced, index, values)
    return reduced


def sizes_before(owners: Column, sizes: Column) -> Column:
    """For each row, the sum of the sizes of the earlier rows of its owner. Owners are in order."""
    before = sizes.cumsum() - sizes
    is_first = np.diff(owners, prepend=owners[:1] - 1) != 0
    offsets: Column = before - np.maximum.accumulate(before * is_first)
    return offsets


def whole(counts: NDArray[np.floating]) -> Column:
    rounded: Column = np.rint(counts).astype(np.int64)
    return rounded
