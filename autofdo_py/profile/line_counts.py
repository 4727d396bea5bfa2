"""How often each source block ran, from the many instructions and markers that stand for it.

GCC gives a block the largest count among its statements, so a count that is too high does more
harm than one that is too low.
"""

import os
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.source_map import SourceMap
from autofdo_py.flow.executions import Executions
from autofdo_py.profile.model import LINE_SHIFT
from autofdo_py.profile.producer import unpack_discriminators
from autofdo_py.profile.row_scopes import scopes_of_rows

Integers = NDArray[np.int64]
X = os.environ.get("X", "").split(",")


class Witness(IntEnum):
    """What vouches for a count, worst first. Only the best kind that a location has is used."""

    INSTRUCTION = 0  # may have been hoisted, sunk, merged or made unconditional
    BRANCH = 1  # a call or conditional jump stays on its path, once in each copy
    MARKER = 2  # so does the start of a statement, even one that left no instruction


@dataclass(frozen=True)
class Blocks:
    """The stretches of instructions that always ran together."""

    of_instruction: NDArray[np.intp]
    start: Integers  # address, by block
    end: Integers

    @classmethod
    def of(cls, executions: Executions) -> "Blocks":
        code = executions.code
        is_first = code.starts_function | np.roll(code.kind >= Kind.CONDITIONAL, 1)
        is_first |= executions.fallen_into != executions.count
        is_last = np.roll(is_first, -1)
        ends = code.address[is_last] + code.size[is_last]
        return cls(np.cumsum(is_first) - 1, code.address[is_first], ends)


class LineCounter:
    """Counts the locations of one unit."""

    def __init__(
        self, source: SourceMap, release: int | None, executions: Executions, blocks: Blocks
    ) -> None:
        self._source, self._release, self._executions = source, release, executions
        self._blocks = blocks
        self._decl_line = np.array([scope.decl_line for scope in source.scopes])

    def locations(self, rows: NDArray[np.intp], scopes: NDArray[np.intp]) -> Integers:
        """Where some rows are, relative to their scopes' functions."""
        offset = self._source.rows.line[rows] - self._decl_line[scopes]
        block, _ = unpack_discriminators(self._source.rows.discriminator[rows], self._release)
        return (offset & 0xFFFF) << LINE_SHIFT | block

    def count(
        self, instance_of_scope: Integers
    ) -> tuple[Integers, Integers, NDArray[np.float64], NDArray[np.float64]]:
        """Return instance, location and count as columns sorted by the first two, and entries by scope."""
        source, executions, blocks = self._source, self._executions, self._blocks
        rows, code = source.rows, executions.code
        first = code.index_of(rows.address)
        block = blocks.of_instruction[first]
        scope = scopes_of_rows(
            source,
            np.where(first < 0, rows.address, blocks.start[block]),
            np.where(first < 0, rows.address, blocks.end[block]),
        )
        has_markers = bool(
            np.any(rows.is_stmt & (rows.end == rows.address)) and not rows.is_stmt.all()
        )
        is_marker = rows.is_stmt & has_markers
        count = np.where(first < 0, 0, executions.count[first])

        branches = self._branches()
        row = np.concatenate([np.arange(len(rows)), source.row_at(code.address[branches])])
        scope = np.concatenate([scope, source.scope_at(code.address[branches])])
        count = np.concatenate([count, executions.count[branches]])
        block = np.concatenate([block, blocks.of_instruction[branches]])
        witness = np.concatenate(
            [is_marker * Witness.MARKER, np.full(len(branches), Witness.BRANCH)]
        )
        known = (row >= 0) & (scope >= 0) & (rows.line[row] > 0)
        row, scope, count, block, witness = (a[known] for a in (row, scope, count, block, witness))
        count = count * unpack_discriminators(rows.discriminator[row], self._release)[1]

        place = instance_of_scope[scope] << 32 | self.locations(row, scope)
        # Copies of one statement add up; different statements of a line do not.
        statement = np.where(witness == Witness.INSTRUCTION, block, rows.column[row])
        if (self._release or 0) < 16:
            # Without discriminators on inlined calls, two calls on a line share an instance.
            statement = statement << 24 | scope
        order = np.lexsort((block, statement, witness, place))
        place, witness, statement, block, count = (
            a[order] for a in (place, witness, statement, block, count)
        )
        new_place = _changes(place)
        new_statement = new_place | _changes(witness) | _changes(statement)
        count[~(new_statement | _changes(block))] = 0
        group = np.cumsum(new_statement) - 1
        sums = np.bincount(group, count)
        best = np.maximum.reduceat(witness, np.flatnonzero(new_place))[np.cumsum(new_place) - 1]
        largest = np.maximum.reduceat(sums[group] * (witness == best), np.flatnonzero(new_place))

        by_row = np.zeros(len(rows))
        is_row = witness == Witness.MARKER
        by_row[row[order][is_row]] = sums[group][is_row]
        keep = np.ones(len(largest), bool)
        if "noweak" in X and has_markers:
            keep = best[new_place] > 0
        return (
            place[new_place][keep] >> 32,
            place[new_place][keep] & 0xFFFFFFFF,
            largest[keep],
            self._entries(by_row),
        )

    def _branches(self) -> NDArray[np.intp]:
        code = self._executions.code
        instructions = instructions_in(self._source, self._executions)
        kinds = (Kind.CALL, Kind.INDIRECT_CALL, Kind.CONDITIONAL, Kind.INDIRECT_JUMP)
        return instructions[np.isin(code.kind[instructions], kinds)]

    def _entries(self, marker_counts: NDArray[np.float64]) -> NDArray[np.float64]:
        """How often each scope was entered: by its entry marker, which is copied with it."""
        rows, executions = self._source.rows, self._executions
        address, view = np.array([(s.entry_address, s.entry_view) for s in self._source.scopes]).T
        row = (rows.address.searchsorted(address) + view).clip(0, len(rows) - 1)
        is_entry = (rows.address[row] == address) & (rows.line[row] == self._decl_line)
        first = executions.code.index_of(address)
        return np.maximum(marker_counts[row] * is_entry, executions.count[first] * (first >= 0))


def instructions_in(source: SourceMap, executions: Executions) -> NDArray[np.intp]:
    """The decoded instructions of the map's subprograms."""
    bounds = [r for scope in source.scopes if scope.parent < 0 for r in scope.ranges]
    indices = executions.code.address.searchsorted(np.array(bounds).reshape(-1, 2))
    return np.unique(
        np.concatenate([np.arange(0), *(np.arange(*pair) for pair in indices.tolist())])
    )


def _changes(values: NDArray[np.integer]) -> NDArray[np.bool_]:
    changes = np.ones(len(values), np.bool_)
    changes[1:] = values[1:] != values[:-1]
    return changes
