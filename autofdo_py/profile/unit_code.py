"""One unit's instructions, joined to its line table and scopes."""

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.source_map import SourceMap
from autofdo_py.flow.executions import Executions
from autofdo_py.profile.model import LINE_SHIFT
from autofdo_py.profile.producer import Producer

Indices = NDArray[np.intp]


class UnitCode:
    """The decoded instructions that have a source line, as columns."""

    def __init__(self, source: SourceMap, executions: Executions) -> None:
        self.source = source
        self.executions = executions
        self.producer = Producer.of(source.producer)
        self.has_markers = (self.producer.gcc or 0) >= 8 and not source.rows.is_stmt.all()
        """Whether `is_stmt` marks the starts of statements. At -g1 every row has it."""
        self.decl_line = np.array([scope.decl_line for scope in source.scopes])
        roots: list[int] = []
        for number, each in enumerate(source.scopes):
            roots.append(number if each.parent < 0 else roots[each.parent])
        self.root: Indices = np.array(roots)
        """By scope, its subprogram."""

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
