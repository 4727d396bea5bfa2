"""One unit's instructions, joined to its line table and to its inlined scopes."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.source_map import LINE_BITS, SourceMap
from autofdo_py.flow.executions import Executions
from autofdo_py.profile.model import COLUMN_SHIFT, LINE_SHIFT, MAX_COLUMN
from autofdo_py.profile.producer import Producer

Indices = NDArray[np.intp]


class UnitCode:
    """The decoded instructions that have a source line, as columns."""

    def __init__(self, source: SourceMap, executions: Executions) -> None:
        self.source = source
        self.executions = executions
        self.producer = Producer.of(source.producer)
        self.column = source.rows.column.clip(0, MAX_COLUMN)
        """By row."""
        self.decl_line = source.column("decl_line")
        roots: list[int] = []
        for number, parent in enumerate(source.column("parent").tolist()):
            roots.append(number if parent < 0 else roots[parent])
        self.root: Indices = np.array(roots)
        """By scope, its subprogram."""
        self.has_markers = self._scopes_with_markers()
        """By scope, whether `is_stmt` marks the starts of statements in its subprogram."""

        ranges = source.ranges
        bounds = ranges[self.root[ranges[:, 2]] == ranges[:, 2], :2].tolist()
        spans = executions.code.address.searchsorted(sorted(set(map(tuple, bounds)))).reshape(-1, 2)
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
        has_markers = np.zeros(len(self.root), np.bool_)
        has_markers[self.root[scopes[scopes >= 0]]] = (self.producer.gcc or 0) >= 8
        return has_markers[self.root]


class Runs:
    """The stretches of rows over which none of the given columns changes."""

    def __init__(self, *columns: NDArray[np.generic]) -> None:
        self.is_first = np.zeros(len(columns[0]), np.bool_)
        self.is_first[:1] = True
        for column in columns:
            self.is_first[1:] |= column[1:] != column[:-1]

    @cached_property
    def first(self) -> Indices:
        return self.is_first.nonzero()[0]

    @cached_property
    def is_last(self) -> NDArray[np.bool_]:
        return np.concatenate((self.is_first[1:], self.is_first[:1]))

    @cached_property
    def last(self) -> Indices:
        return self.is_last.nonzero()[0]

    @cached_property
    def of_row(self) -> Indices:
        return self.is_first.cumsum() - 1


def latest(flags: NDArray[np.bool_]) -> NDArray[np.intp]:
    """For each row, the last one at or before it whose flag is set, or -1."""
    return np.maximum.accumulate(np.where(flags, np.arange(len(flags)), -1))


def scopes_of_rows(
    unit: UnitCode, block_start: NDArray[np.int64], block_end: NDArray[np.int64]
) -> Indices:
    """Return each row's scope, or -1; the other arguments bound the row's machine block.

    DWARF gives scopes to addresses only. The statement markers at one address can come from many
    scopes, whose instructions were moved or optimised away. So we work out the source function from
    the row's line, and then take the nearest of that function's inlined copies.
    """
    source, roots = unit.source, unit.root
    rows = source.rows
    at_address = source.scope_at(rows.address)
    declared = source.column("decl_file") << LINE_BITS | unit.decl_line
    functions, function_of_scope = np.unique(declared, return_inverse=True)
    function = _source_functions(source, at_address, functions, function_of_scope)

    # Stretches of code by (function, address), with all the functions laid end to end.
    lowest = rows.address.min()
    span = rows.end.max() - lowest + 1
    entries = source.column("entry_address")
    start, end, owner = np.vstack(
        (source.ranges, np.column_stack((entries, entries, np.arange(len(entries)))))
    ).T
    inside = np.flatnonzero((lowest <= start) & (start <= end) & (end < lowest + span))
    base = function_of_scope[owner[inside]] * span - lowest
    start, end, owner = start[inside] + base, end[inside] + base, owner[inside]
    order = np.lexsort((owner, end, start))
    start, end, owner = start[order], end[order], owner[order]
    if not len(owner):
        return at_address
    # Of the stretches that start before a row, the one that reaches furthest.
    furthest = np.maximum.accumulate(
        np.where(end == np.maximum.accumulate(end), np.arange(len(end)), 0)
    )
    key = function * span + rows.address - lowest
    after = start.searchsorted(key, "right")
    before, after = furthest[after - 1], after.clip(max=len(owner) - 1)

    def distance(stretch: Indices) -> NDArray[np.int64]:
        gap = np.maximum(start[stretch] - key, key - end[stretch]).clip(min=0)
        room = np.where(start[stretch] > key, block_end - rows.address, rows.address - block_start)
        fits = (function_of_scope[owner[stretch]] == function) & (
            roots[owner[stretch]] == roots[at_address]
        )
        result: NDArray[np.int64] = np.where(fits, gap + span * (gap > room), 2 * span)
        return result

    behind, ahead = distance(before), distance(after)
    nearest = np.where(
        np.minimum(behind, ahead) < 2 * span, owner[np.where(ahead < behind, after, before)], -1
    )
    is_code = rows.end > rows.address
    trusted = is_code & (
        (function_of_scope[at_address] == function) | ~rows.is_stmt | (nearest < 0)
    )
    return np.where(trusted | (at_address < 0), at_address, nearest)


def _source_functions(
    source: SourceMap, at_address: Indices, functions: NDArray[np.int64], function_of_scope: Indices
) -> Indices:
    """The function whose text holds each row's line, or -1."""
    rows = source.rows
    place = rows.place
    last_declared = functions.searchsorted(place, "right") - 1
    same_file = (last_declared >= 0) & (functions[last_declared] >> LINE_BITS == rows.file)
    places, place_of_row = np.unique(place, return_inverse=True)
    function = np.full(len(places), -1)
    function[place_of_row[same_file]] = last_declared[same_file]
    # The last declaration misleads after a lambda or a local class, but instructions do not.
    declared = functions[function_of_scope[at_address]]
    certain = (rows.end > rows.address) & ~rows.is_stmt & (at_address >= 0)
    certain &= (declared >> LINE_BITS == rows.file) & (declared <= place)
    function[place_of_row[certain]] = -1
    np.maximum.at(function, place_of_row[certain], function_of_scope[at_address[certain]])
    return function[place_of_row]
