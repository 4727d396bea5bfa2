"""Which inlined call each line-table row belongs to."""

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.source_map import LINE_BITS, SourceMap
from autofdo_py.profile.unit_code import Indices, UnitCode


def scopes_of_rows(
    unit: UnitCode, block_start: NDArray[np.int64], block_end: NDArray[np.int64]
) -> Indices:
    """Return each row's scope, or -1; the other arguments bound the row's machine block.

    DWARF gives scopes to addresses only. The statement markers at one address can come from many
    scopes, whose instructions were moved or optimised away. So we work out the source function from
    the row's line, and then take the nearest of that function's inlined copies.
    """
    source, roots = unit.source, unit.root
    rows, scopes = source.rows, source.scopes
    at_address = source.scope_at(rows.address)
    declared = np.array([scope.declared_at for scope in scopes])
    functions, function_of_scope = np.unique(declared, return_inverse=True)
    function = _source_functions(source, at_address, functions, function_of_scope)

    # Stretches of code by (function, address), with all the functions laid end to end.
    lowest = rows.address.min()
    span = rows.end.max() - lowest + 1
    stretches = np.array(
        [
            (index, start, end)
            for index, scope in enumerate(scopes)
            for start, end in (*scope.ranges, (scope.entry_address, scope.entry_address))
            if lowest <= start <= end < lowest + span
        ]
    ).reshape(-1, 3)
    owner = stretches[:, 0]
    base = function_of_scope[owner] * span - lowest
    order = np.lexsort((stretches[:, 2], stretches[:, 1] + base))
    owner, start, end = (
        owner[order],
        (stretches[:, 1] + base)[order],
        (stretches[:, 2] + base)[order],
    )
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
