"""Sparse weighted least squares, in time and memory that are about linear for any graph.

Most of a control-flow graph is nearly a tree, which Gaussian elimination solves with little
fill-in. The gotos of a generated lexer, or the calls of a large program, also leave a tangled core,
whose factors would be dense. So rows are eliminated only while they have few neighbours, and the
core is left to conjugate gradients, which converge quickly just where a graph is well connected.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autofdo_py.flow.executions import Floats, add_by

Indices = NDArray[np.intp]

MOST_NEIGHBOURS = 24  # of a row that is eliminated
LONGEST_COLUMN = 6
MOST_ROUNDS = 100
MOST_ITERATIONS = 200
RESIDUAL = 1e-6  # in standard deviations of a row

_PAIR_SHIFT = 32
_LOW = (1 << _PAIR_SHIFT) - 1
_SCRAMBLE = 0x9E3779B1  # odd, so that no two rows have the same product


class _Round(NamedTuple):
    """The elimination of rows of which no two are neighbours. Slots index the matrix's values."""

    pivot: Indices
    """By off-diagonal entry in those rows, as are the next two."""
    neighbour: Indices
    slot: Indices
    first: Indices
    """By pair of entries with the same pivot, as are the next two."""
    second: Indices
    filled: Indices


class NormalEquations:
    """For matrices with entries at the given places. The order of elimination is planned once."""

    def __init__(self, rows: Indices, columns: Indices, shape: tuple[int, int]) -> None:
        self._split = _SplitColumns(rows, columns, shape)
        rows, columns, self._size = self._split.rows, self._split.columns, self._split.height
        by_column = np.argsort(columns, kind="stable")
        self._first, self._second = (by_column[each] for each in _pairs(columns[by_column]))
        pattern = _Pattern(self._size)
        self._products = pattern.add(rows[self._first], rows[self._second])
        self._rounds: list[_Round] = []
        while len(self._rounds) < MOST_ROUNDS and (found := pattern.eliminate_some()):
            self._rounds.append(found)
        self._slots = pattern.slots
        rows, neighbours, self._core_slots = pattern.remove(np.ones(self._size, np.bool_))
        self._core, self._core_starts = np.unique(rows, return_index=True)
        self._core_neighbours = self._core.searchsorted(neighbours)

    def least_change(
        self, entries: Floats, variance: Floats, excess: Floats, tolerance: Floats
    ) -> Floats:
        """The change that takes `excess` from the rows, as far as their `tolerance` demands.

        With the matrix A, that is V Aᵀ (A V Aᵀ + T)⁻¹ e. Both V and T hold variances.
        """
        split = self._split
        entries = np.append(entries, split.link_entries)
        weighted = entries * split.variances(variance)[split.columns]
        values = add_by(self._products, weighted[self._first] * entries[self._second], self._slots)
        values[: self._size] *= 2  # for two entries at one place
        values[: self._size] += add_by(split.rows, weighted * entries, self._size)
        values[: len(tolerance)] += tolerance
        multipliers = self._solve(values, np.append(excess, np.zeros(self._size - len(excess))))
        change = add_by(split.columns, weighted * multipliers[split.rows], len(variance))
        return change[: len(variance)]

    def _solve(self, values: Floats, wanted: Floats) -> Floats:
        """An LDLᵀ factorisation, which needs no pivoting since the matrix is positive definite."""
        factors = []
        for pivot, neighbour, slot, first, second, filled in self._rounds:
            entries = values[slot]
            factors.append(factor := entries / values[pivot])
            np.subtract.at(values, neighbour, factor * entries)
            np.subtract.at(values, filled, factor[first] * entries[second])
            np.subtract.at(wanted, neighbour, factor * wanted[pivot])
        solution = wanted / values[: self._size]
        solution[self._core] = self._solve_core(values, wanted[self._core])
        for each, factor in zip(reversed(self._rounds), reversed(factors), strict=True):
            np.subtract.at(solution, each.pivot, factor * solution[each.neighbour])
        return solution

    def _solve_core(self, values: Floats, wanted: Floats) -> Floats:
        """Conjugate gradients, preconditioned by the diagonal."""
        diagonal, entries = values[self._core], values[self._core_slots]
        solution, residual, direction = np.zeros(len(wanted)), wanted, np.zeros(len(wanted))
        earlier = 1.0
        for _ in range(MOST_ITERATIONS):
            scaled = residual / diagonal
            errors = residual * scaled
            if errors.max(initial=0) < RESIDUAL**2:
                break
            direction = scaled + errors.sum() / earlier * direction
            image = np.add.reduceat(entries * direction[self._core_neighbours], self._core_starts)
            image += diagonal * direction
            earlier = errors.sum()
            length = earlier / (direction * image).sum()
            solution, residual = solution + length * direction, residual - length * image
        return solution


class _SplitColumns:
    """Cuts long columns into pieces, with a further row that holds each equal to the one before.

    All rows of a column are neighbours, so a block with n calls would have n² entries otherwise.
    """

    def __init__(self, rows: Indices, columns: Indices, shape: tuple[int, int]) -> None:
        height, width = shape
        lengths = np.bincount(columns, minlength=width)
        further = (lengths - 1).clip(min=0) // LONGEST_COLUMN
        self._whole = np.append(np.arange(width), np.arange(width).repeat(further))
        self._pieces = (further + 1)[self._whole]
        by_column = np.argsort(columns, kind="stable")
        piece = np.empty_like(columns)
        piece[by_column] = _ranks(lengths) // LONGEST_COLUMN
        moved = width + (np.cumsum(further) - further)[columns] + piece - 1
        added = np.arange(width, len(self._whole))
        before = np.where(_ranks(further) == 0, self._whole[added], added - 1)
        links = height + np.arange(len(added))
        self.height = height + len(links)
        self.rows = np.concatenate([rows, links, links])
        self.columns = np.concatenate([np.where(piece, moved, columns), added, before])
        self.link_entries = np.repeat([1.0, -1.0], len(links))

    def variances(self, variance: Floats) -> Floats:
        """Together, the pieces resist a change as much as their column did."""
        of_pieces: Floats = variance[self._whole] * self._pieces
        return of_pieces


class _Pattern:
    """The off-diagonal places of a symmetric matrix. Its diagonal has the first slots."""

    def __init__(self, size: int) -> None:
        self._size = self.slots = size
        self._pairs: Indices = np.zeros(0, np.intp)  # sorted, with the lower row above the higher
        self._slot: Indices = np.zeros(0, np.intp)
        # In the order of their numbers, a chain of rows would lose only one in each round.
        self._tie_breaks = np.arange(size) * _SCRAMBLE & _LOW

    def add(self, ones: Indices, others: Indices) -> Indices:
        """Return the slot of each of these places, which may be new."""
        pairs = np.minimum(ones, others) << _PAIR_SHIFT | np.maximum(ones, others)
        is_off = ones != others
        every = np.append(self._pairs, pairs[is_off])
        order = np.argsort(every, kind="stable")
        is_first = np.diff(every[order], prepend=-1) != 0
        firsts = order[is_first]
        is_new = firsts >= len(self._pairs)
        slot = self.slots + np.cumsum(is_new) - 1
        slot[~is_new] = self._slot
        slots = np.empty_like(order)
        slots[order] = slot[np.cumsum(is_first) - 1]
        found = ones.copy()
        found[is_off] = slots[len(self._pairs) :]
        self._pairs, self._slot = every[firsts], slot
        self.slots += int(np.count_nonzero(is_new))
        return found

    def remove(self, of_rows: NDArray[np.bool_]) -> tuple[Indices, Indices, Indices]:
        """Return the row, the column and the slot of each place in these rows, by row."""
        low, high = self._pairs >> _PAIR_SHIFT, self._pairs & _LOW
        in_low, in_high = of_rows[low], of_rows[high]
        lows, highs = np.flatnonzero(in_low), np.flatnonzero(in_high)
        rows, columns = np.append(low[lows], high[highs]), np.append(high[lows], low[highs])
        slots = self._slot[np.append(lows, highs)]
        kept = np.flatnonzero(~(in_low | in_high))
        self._pairs, self._slot = self._pairs[kept], self._slot[kept]
        order = np.argsort(rows, kind="stable")
        return rows[order], columns[order], slots[order]

    def eliminate_some(self) -> _Round | None:
        """Take the rows that have few neighbours, and fewer than any of those has."""
        low, high = self._pairs >> _PAIR_SHIFT, self._pairs & _LOW
        degree = np.bincount(np.append(low, high), minlength=self._size)
        rank = degree << _PAIR_SHIFT | self._tie_breaks
        is_chosen = degree <= MOST_NEIGHBOURS
        is_chosen[np.where(rank[low] > rank[high], low, high)] = False
        pivot, neighbour, slot = self.remove(is_chosen)
        if not len(pivot):
            return None
        first, second = _pairs(pivot)
        filled = self.add(neighbour[first], neighbour[second])
        return _Round(pivot, neighbour, slot, first, second, filled)


def _ranks(lengths: Indices) -> Indices:
    """0, 1, 2 and so on, for each of some runs that lie end to end."""
    ranks: Indices = np.arange(lengths.sum()) - (np.cumsum(lengths) - lengths).repeat(lengths)
    return ranks


def _pairs(ordered: Indices) -> tuple[Indices, Indices]:
    """Every two positions that hold the same value."""
    is_first = np.diff(ordered, prepend=-1) != 0
    earlier = _ranks(np.diff(np.flatnonzero(is_first), append=len(ordered)))
    first = np.arange(len(ordered)).repeat(earlier)
    return first, first - 1 - _ranks(earlier)
