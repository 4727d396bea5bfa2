"""How often each statement ran, and which way its branches went, from all observations of it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.intervals import is_among
from autofdo_py.flow.basic_blocks import ExecutedBlocks
from autofdo_py.flow.branch_stacks import Outcomes
from autofdo_py.flow.executions import add_by
from autofdo_py.profile.columns import whole
from autofdo_py.profile.model import (
    BY_TABLE,
    COLUMN_SHIFT,
    DISCRIMINATOR_MASK,
    LINE_SHIFT,
    NOWHERE,
    Trait,
)
from autofdo_py.profile.observations import LineObservations, Trust
from autofdo_py.profile.placement import Placement
from autofdo_py.profile.tables import Splits
from autofdo_py.profile.unit_code import Indices, Runs, UnitCode, latest

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

OWNER_SHIFT = 32
SAME_COUNT = 0.05  # two counts this close may be of one source block
PARTIAL = 0.25  # of a count; if this much more may be uncounted, it is only a lower bound


@dataclass(frozen=True)
class StatementCounts:
    """Columns sorted by owner; see `Instance` for what they mean."""

    owner: Integers
    position: Integers
    count: Floats
    traits: Integers
    entries: Floats
    """By scope."""


@dataclass(frozen=True)
class _Statements:
    """The copies of each statement, added up. Sorted by place, and then along the line."""

    place: Integers  # owner and location
    count: Floats
    busiest: LineObservations  # of the copies


class _Markers(NamedTuple):
    """By line-table row."""

    total: Floats
    """Of all copies."""
    owner: Integers


def count_statements(
    unit: UnitCode, blocks: ExecutedBlocks, observations: LineObservations, owner_of_scope: Integers
) -> StatementCounts:
    """Count a unit's positions. Scopes with the same owner are counted as one."""
    statements, markers = _add_up_copies(
        unit, observations.take(~observations.is_stray), owner_of_scope
    )
    traits = _traits(unit, statements, owner_of_scope)
    column = unit.column[statements.busiest.row]
    order = np.lexsort((statements.count, column, statements.place))
    chosen = order[Runs(statements.place[order], column[order]).last]
    place, count = statements.place[chosen], statements.count[chosen]
    loop_tests = _rotated_loop_tests(unit, blocks, observations)
    count = np.maximum(count, _counts_at(unit, loop_tests, owner_of_scope, place, column[chosen]))
    strays = observations.take(observations.is_stray)
    uncounted = _counts_at(unit, strays, owner_of_scope, place, column[chosen])
    is_partial = (statements.busiest.trust[chosen] == Trust.MARKER) & (
        uncounted > PARTIAL * count + 0.5
    )
    return StatementCounts(
        owner=place >> OWNER_SHIFT,
        position=column[chosen] << COLUMN_SHIFT | place & (1 << OWNER_SHIFT) - 1,
        count=count,
        traits=traits[chosen] | Trait.PARTIAL * is_partial,
        entries=_entries(unit, blocks, markers, owner_of_scope),
    )


def without_entries_of_parts(
    unit: UnitCode, observations: LineObservations, is_entered: list[bool]
) -> LineObservations:
    """Leave out the prologue of the rest that GCC split off a function, such as `f.part.0`.

    It has the line of the function's name, and would count those calls a second time there.
    """
    if all(is_entered):
        return observations
    entry, is_marked = _entry_rows(unit)
    is_part = is_marked & ~np.array(is_entered)
    place, row, own_entry = unit.source.rows.place, observations.row, entry[observations.scope]
    is_prologue = is_part[observations.scope] & observations.is_weak
    is_prologue &= (place[row] == place[own_entry]) & (unit.column[row] == unit.column[own_entry])
    return observations.take(~(is_prologue | np.isin(row, entry[is_part])))


def _entry_rows(unit: UnitCode) -> tuple[Indices, NDArray[np.bool_]]:
    """The row at each scope's entry, and whether that has the line of the function's name."""
    rows = unit.source.rows
    address, view = map(unit.source.column, ("entry_address", "entry_view"))
    row = (rows.address.searchsorted(address) + view).clip(0, len(rows) - 1)
    return row, (rows.address[row] == address) & (rows.line[row] == unit.decl_line)


def _rotated_loop_tests(
    unit: UnitCode, blocks: ExecutedBlocks, observations: LineObservations
) -> LineObservations:
    """The markers of `for` and `while` conditions that GCC moved to the end of their loops.

    Their counts include the test on entry, which is gone if GCC knew that it would pass.
    """
    executions, rows, code = unit.executions, unit.source.rows, unit.executions.code
    markers = observations.take((observations.trust == Trust.MARKER) & (observations.block >= 0))
    jump, jump_row = (each[unit.kind == Kind.CONDITIONAL] for each in (unit.index, unit.row))
    head = code.index_of(code.target[jump])
    loops_back = (head >= 0) & (head <= jump) & (jump + 1 < len(code))
    jump, jump_row, head = jump[loops_back], jump_row[loops_back], head[loops_back]
    if not len(markers.row):
        return markers
    test = markers.row.searchsorted(jump_row, "right") - 1
    body = rows.address[markers.row].searchsorted(code.address[head]).clip(max=len(markers.row) - 1)
    place = rows.place[markers.row] << 16 | unit.column[markers.row]
    is_rotated = (test >= 0) & (markers.block[test] == blocks.of_instruction[jump])
    is_rotated &= (rows.line[markers.row[test]] == rows.line[jump_row]) & (
        place[test] < place[body]
    )
    is_rotated &= (markers.scope[test] == markers.scope[body]) & ~markers.is_stray[body]
    taken = executions.count[jump] - executions.fallen_through[jump + 1]
    loop = np.sort(head).searchsorted(head)
    entries = (executions.count[head] - add_by(loop, taken)[loop]) / np.bincount(loop)[loop]
    tests = markers.take(test[is_rotated])
    return replace(tests, count=tests.count + entries[is_rotated].clip(min=0))


def _counts_at(
    unit: UnitCode,
    observations: LineObservations,
    owner_of_scope: Integers,
    place: Integers,
    column: Integers,
) -> Floats:
    """The sum of some observations at each of these places and columns, which are sorted."""
    if not len(place):
        return np.zeros(0)
    own = _places(unit, owner_of_scope, observations.row, observations.scope)
    first = place.searchsorted(own).clip(max=len(place) - 1)
    keys = place.searchsorted(place) << 16 | column
    wanted = first << 16 | unit.column[observations.row]
    found = keys.searchsorted(wanted).clip(max=len(place) - 1)
    return add_by(
        found, observations.count * (place[first] == own) * (keys[found] == wanted), len(place)
    )


def _places(unit: UnitCode, owner_of_scope: Integers, rows: Indices, scopes: Indices) -> Integers:
    return owner_of_scope[scopes] << OWNER_SHIFT | unit.locations(rows, scopes)


def _add_up_copies(
    unit: UnitCode, observations: LineObservations, owner_of_scope: Integers
) -> tuple[_Statements, _Markers]:
    """Return the best-observed statements of each place, and what the markers add up to."""
    rows, row = unit.source.rows, observations.row
    place = _places(unit, owner_of_scope, row, observations.scope)
    is_weak = observations.is_weak
    # Without markers and columns, copies cannot be told from the parts of one statement.
    stands_alone = is_weak | (unit.column[row] == 0) | ~unit.has_markers[observations.scope]
    statement = np.where(stands_alone, observations.block + (1 << 20), unit.column[row])
    order = np.lexsort(
        (observations.count, observations.copy, observations.trust, statement, is_weak, place)
    )
    place, is_weak, statement = place[order], is_weak[order], statement[order]
    observations = observations.take(order)

    # A switch is one marker and many jumps, all in one column.
    places, statements = Runs(place), Runs(place, is_weak, statement)
    is_best = observations.trust == observations.trust[statements.first][statements.of_row]
    is_best &= is_weak == is_weak[places.first][places.of_row]
    is_copy = is_best & Runs(statements.of_row, observations.trust, observations.copy).is_last
    counted = observations.count * is_copy
    sums = np.bincount(statements.of_row, counted).astype(np.float64)
    busiest = np.lexsort((is_copy, counted, statements.of_row))[statements.last]

    by_row = np.zeros(len(rows))
    is_marker = observations.trust == Trust.MARKER
    owner_by_row = np.full(len(rows), -1)
    owner_by_row[observations.row[is_marker]] = owner_of_scope[observations.scope[is_marker]]
    by_row[observations.row[is_marker]] = sums[statements.of_row[is_marker]]
    kept = is_best[statements.first]
    best = busiest[kept]
    return _Statements(place[best], sums[kept], observations.take(best)), _Markers(
        by_row, owner_by_row
    )


def _traits(unit: UnitCode, statements: _Statements, owner_of_scope: Integers) -> Integers:
    """The `Trait` bits of each statement."""
    places = Runs(statements.place)
    place = statements.place[places.first]
    chosen = np.lexsort((statements.count, places.of_row))[places.last]
    count, busiest = statements.count[chosen], statements.busiest.take(chosen)
    is_weak = busiest.is_weak
    has_markers = unit.has_markers[busiest.scope]

    def having(kind: Kind) -> NDArray[np.bool_]:
        of_kind = np.flatnonzero(unit.kind == kind)
        return is_among(
            place, _places(unit, owner_of_scope, unit.row[of_kind], unit.scope[of_kind])
        )

    if_converted = _is_if_converted(place, count, is_weak) & has_markers
    hoisted = _follows_jump(place, is_weak, having(Kind.CONDITIONAL))
    moved = _may_have_moved(place, count, busiest) & (hoisted | ~if_converted) & has_markers
    by_place = Trait.MOVED * moved | Trait.IF_CONVERTED * if_converted
    by_place |= Trait.LOADS * (if_converted & having(Kind.LOAD))
    trust = statements.busiest.trust
    by_trust = Trait.BRANCH * (trust == Trust.BRANCH) | Trait.INSTRUCTION * (
        trust == Trust.INSTRUCTION
    )
    no_code = Trait.NO_CODE * ~statements.busiest.has_code
    traits: Integers = by_place[places.of_row] | by_trust | no_code
    return traits


def _is_if_converted(
    place: Integers, count: Floats, is_weak: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Lines that lost their marker and run as often as the line before."""
    lines = Runs(place >> LINE_SHIFT)
    line_count = np.maximum.reduceat(count * ~is_weak, lines.first)[lines.of_row]
    line_is_weak = np.logical_and.reduceat(is_weak, lines.first)[lines.of_row]
    before = latest(~is_weak)
    follows = (before >= 0) & (place[before] >> OWNER_SHIFT == place >> OWNER_SHIFT)
    as_often = np.abs(count - line_count[before]) <= SAME_COUNT * count
    result: NDArray[np.bool_] = (
        line_is_weak & (place & DISCRIMINATOR_MASK == 0) & follows & as_often
    )
    return result


def _follows_jump(
    place: Integers, is_weak: NDArray[np.bool_], is_jump: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Whether the line before kept its branch, so that what runs as often was not if-converted."""
    line = place >> LINE_SHIFT
    return is_among(line[latest(~is_weak)], line[is_jump])


def _may_have_moved(place: Integers, count: Floats, busiest: LineObservations) -> NDArray[np.bool_]:
    """Lines known only by an instruction in another's block, where better observations ran too."""
    owner, is_weak = place >> OWNER_SHIFT, busiest.is_weak
    has_better = is_among(owner, owner[~is_weak & (count > 0)])
    result: NDArray[np.bool_] = (
        is_weak & busiest.shares_block & (place & DISCRIMINATOR_MASK == 0) & has_better
    )
    return result


def _entries(
    unit: UnitCode, blocks: ExecutedBlocks, markers: _Markers, owner_of_scope: Integers
) -> Floats:
    """How often each scope was entered. An inlined one has a marker there, which is copied too."""
    executions, (row, is_entry) = unit.executions, _entry_rows(unit)
    address, parent = map(unit.source.column, ("entry_address", "parent"))
    by_marker = markers.total[row] * is_entry * (markers.owner[row] == owner_of_scope)
    first = executions.code.index_of(address)
    return np.select(
        [first < 0, parent < 0, by_marker > 0, blocks.may_head_loop[first]],
        [0, executions.entries[first], by_marker, executions.fallen_through[first]],
        executions.count[first],
    )


def count_splits(
    unit: UnitCode,
    blocks: ExecutedBlocks,
    observations: LineObservations,
    placement: Placement,
    outcomes: Outcomes,
) -> Splits:
    """The jumps that ran."""
    code, observations = unit.executions.code, observations.take(~observations.is_stray)
    if not len(observations.row):
        return Splits.of_rows()

    # Sorted so that the first observation of each instance in each block can be looked up.
    key = observations.block.astype(np.int64) << 32 | placement.owner[observations.scope]
    order = np.lexsort((observations.row, observations.trust, key))
    key, position = key[order], unit.positions(observations.row[order], observations.scope[order])

    def first_statement(jumps: Indices, destination: Indices) -> Integers:
        owner = placement.owner[unit.scope[jumps]]
        wanted = blocks.of_instruction[destination].astype(np.int64) << 32 | owner
        found = key.searchsorted(wanted).clip(max=len(key) - 1)
        return np.where((destination >= 0) & (key[found] == wanted), position[found], NOWHERE)

    def splits(jumps: Indices, taken_to: Integers, falls_to: Integers, counts: Floats) -> Splits:
        scope, numbers = unit.scope[jumps], whole(counts)
        key = placement.instance[scope], unit.positions(unit.row[jumps], scope), taken_to, falls_to
        inferred = np.full(len(jumps), int(outcomes.inferred))
        return Splits(*(*key, *numbers[:4], inferred, *numbers[4:]))

    jumps = np.flatnonzero(
        (unit.kind == Kind.CONDITIONAL) & (unit.executions.count[unit.index] > 0.5)
    )
    at = unit.index[jumps]
    taken_to = first_statement(jumps, code.index_of(code.target[at]))
    falls_to = first_statement(jumps, code.index_of(code.address[at] + code.size[at]))
    conditional = splits(jumps, taken_to, falls_to, outcomes.columns[:, at])
    if outcomes.inferred:
        # The ways through a table were fitted to the counts, and say no more than those.
        return conditional

    edges, tables = unit.executions.jumps, np.flatnonzero(unit.kind == Kind.INDIRECT_JUMP)
    own = np.flatnonzero(is_among(edges.source, unit.index[tables]))
    jumps = tables[unit.index[tables].searchsorted(edges.source[own])]
    taken_to = first_statement(jumps, edges.target[own])
    known = taken_to != NOWHERE
    counts = np.outer([1.0, 0, 0, 0, 0, 0], edges.count[own][known])
    cases = splits(jumps[known], taken_to[known], np.full(known.sum(), BY_TABLE), counts)
    return Splits.join([conditional, cases])
