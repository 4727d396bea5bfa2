"""One unit's instructions, joined to its line table and scopes."""

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.source_map import SourceMap
from autofdo_py.flow.executions import Executions
from autofdo_py.profile.model import COLUMN_SHIFT, LINE_SHIFT, MAX_COLUMN
from autofdo_py.profile.producer import Producer
from autofdo_py.profile.runs import Runs

Indices = NDArray[np.intp]


class UnitCode:
    """The decoded instructions that have a source line, as columns."""

    def __init__(self, source: SourceMap, executions: Executions) -> None:
        self.source = source
        self.executions = executions
        self.producer = Producer.of(source.producer)
        self.column = source.rows.column.clip(0, MAX_COLUMN)
        """By row."""
        self.decl_line = np.array([scope.decl_line for scope in source.scopes])
        roots: list[int] = []
        for number, each in enumerate(source.scopes):
            roots.append(number if each.parent < 0 else roots[each.parent])
        self.root: Indices = np.array(roots)
        """By scope, its subprogram."""
        self.has_markers = self._scopes_with_markers()
        """By scope, whether `is_stmt` marks the starts of statements in its subprogram."""

        bounds = [pair for scope in source.scopes if scope.parent < 0 for pair in scope.ranges]
        spans = executions.code.address.searchsorted(np.array(sorted(set(bounds))).reshape(-1, 2))
        index = np.concatenate([np.arange(0), *(np.arange(*span) for span in spans.tolist())])
        address = executions.code.address[index]
        row, scope = source.row_at(address), source.scope_at(address)
        known = (row >= 0) & (scope >= 0) & (source.rows.line[row] > 0)
        self.index: Indices = index[known]
        """In `executions.code`."""
        self.row: Indices = row[known]
        self.scope: Indices = scope[known]
        self.kind: NDArray[np.uint8] = executions.code.kind[self.index]

    def locations(self, rows: Indices, scopes: Indices) -> NDArray[np.int64]:
        """Where some rows are, relative to the functions of their scopes."""
        offset = self.source.rows.line[rows] - self.decl_line[scopes]
        block = self.producer.line_block(self.source.rows.discriminator[rows])
        locations: NDArray[np.int64] = (offset & 0xFFFF) << LINE_SHIFT | block
        return locations

    def positions(self, rows: Indices, scopes: Indices) -> NDArray[np.int64]:
        """The same, with their columns."""
        positions: NDArray[np.int64] = self.column[rows] << COLUMN_SHIFT | self.locations(
            rows, scopes
        )
        return positions

    def _scopes_with_markers(self) -> NDArray[np.bool_]:
        """GCC emits statement markers only for optimised C and C++, and not at -g1.

        Without them, `notice_source_line` sets `is_stmt` on every row that changes the line or
        the column. LTO can mix both kinds of function in one unit.
        """
        rows = self.source.rows
        is_telling = ~rows.is_stmt & Runs(rows.file, rows.line, rows.column).is_first
        scopes = self.source.scope_at(rows.address[is_telling])
        return np.isin(self.root, self.root[scopes[scopes >= 0]]) & ((self.producer.gcc or 0) >= 8)
