"""How often each source location ran, from the many witnesses that it may have."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Kind
from autofdo_py.profile.blocks import Blocks
from autofdo_py.profile.model import DISCRIMINATOR_MASK, LINE_SHIFT
from autofdo_py.profile.runs import Runs, latest
from autofdo_py.profile.unit_code import Indices, UnitCode
from autofdo_py.profile.witnesses import Trust, Witnesses, find_witnesses

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

OWNER_SHIFT = 32
SAME_COUNT = 0.05  # two counts this close may be of one source block
BRANCHLESS_SHARE = 0.5
"""Nothing shows how often the `x` of a branchless `if (c) x;` would run. This keeps it so."""
SELECTED_LOAD_SHARE = 0.99
"""If `x` loads, as in a tree walk, this brings the branch back, so the processor can run ahead."""
CASE_BIAS = 0.03
"""GCC 16 guesses a whole switch if two edges are unknown, unless the known ones add up to all."""


@dataclass(frozen=True)
class LineCounts:
    """Columns sorted by owner and location; see `Instance` for what they mean."""

    owner: Integers
    location: Integers
    count: Floats
    correction: Floats
    entries: Floats
    """By scope."""


@dataclass(frozen=True)
class _Statements:
    """The copies of each statement, added up. Sorted by place, and then along the line."""

    place: Integers  # owner and location
    count: Floats
    busiest: Witnesses  # of the copies


def count_lines(unit: UnitCode, blocks: Blocks, owner_of_scope: Integers) -> LineCounts:
    """Count a unit's locations. Scopes with the same owner are counted as one."""
    witnesses = find_witnesses(unit, blocks)
    statements, by_row = _add_up_copies(unit, witnesses, owner_of_scope)
    places = Runs(statements.place)
    place = statements.place[places.first]
    chosen = np.lexsort((statements.count, places.of_row))[places.last]
    count, busiest = statements.count[chosen], statements.busiest.take(chosen)
    block, is_weak = busiest.block, busiest.is_weak
    place_of_instruction = _places(unit, owner_of_scope, unit.row, unit.scope)

    def having(*kinds: Kind) -> NDArray[np.bool_]:
        return np.isin(place, place_of_instruction[np.isin(unit.kind, kinds)])

    branchless = _was_made_unconditional(place, count, is_weak) & unit.has_markers
    selects_load = branchless & having(Kind.LOAD)
    count = count * np.select(
        [selects_load, branchless], [SELECTED_LOAD_SHARE, BRANCHLESS_SHARE], 1
    )

    if unit.producer.numbers_every_block:
        correction = count * CASE_BIAS * (blocks.is_case[block] & (block >= 0))
        safety = np.maximum(2 * having(Kind.CONDITIONAL, Kind.INDIRECT_JUMP), having(Kind.STORE))
        # GCC 16 tells a line's count from the flow better than a moved instruction does.
        hoisted = _follows_jump(place, is_weak, having(Kind.CONDITIONAL))
        moved = _may_have_moved(place, count, busiest) & (hoisted | ~branchless) & unit.has_markers
        left_out = moved | _may_mislead_jumps(place, count, block, safety * ~moved) & ~selects_load
        correction[left_out] = -count[left_out]
    else:
        # Blocks on one line can share a location. GCC raises a count that is too low to fit its
        # neighbours, but lowers none, so give it that of the `x` in `if (c) x;`.
        follows = np.arange(len(statements.place)) >= chosen[places.of_row]
        least = np.minimum.reduceat(np.where(follows, statements.count, np.inf), places.first)
        correction = np.where(is_weak, 0, least - count)
    entries = _entries(unit, blocks, by_row)
    return LineCounts(
        place >> OWNER_SHIFT, place & (1 << OWNER_SHIFT) - 1, count, correction, entries
    )


def _places(unit: UnitCode, owner_of_scope: Integers, rows: Indices, scopes: Indices) -> Integers:
    return owner_of_scope[scopes] << OWNER_SHIFT | unit.locations(rows, scopes)


def _add_up_copies(
    unit: UnitCode, witnesses: Witnesses, owner_of_scope: Integers
) -> tuple[_Statements, Floats]:
    """Return the best-witnessed statements of each place, and the sum for each marker's row."""
    rows, row = unit.source.rows, witnesses.row
    place = _places(unit, owner_of_scope, row, witnesses.scope)
    is_weak = witnesses.is_weak
    # Without markers and columns, copies cannot be told from the parts of one statement.
    stands_alone = is_weak | (rows.column[row] == 0) | (not unit.has_markers)
    statement = np.where(stands_alone, witnesses.block + (1 << 20), rows.column[row] & 0xFFFFF)
    if not unit.producer.numbers_every_block:
        # Two inlined calls on one line share an owner.
        statement = statement << 24 | witnesses.scope
    order = np.lexsort((witnesses.block, witnesses.trust, statement, is_weak, place))
    place, is_weak, statement = place[order], is_weak[order], statement[order]
    witnesses = witnesses.take(order)

    # A switch is one marker and many jumps, all in one column.
    places, statements = Runs(place), Runs(place, is_weak, statement)
    is_best = witnesses.trust == witnesses.trust[statements.first][statements.of_row]
    is_best &= is_weak == is_weak[places.first][places.of_row]
    is_copy = Runs(statements.of_row, witnesses.trust, witnesses.block).is_first
    is_copy = is_best & (is_copy | witnesses.follows_another)
    counted = witnesses.count * is_copy
    sums = np.bincount(statements.of_row, counted).astype(np.float64)
    busiest = np.lexsort((counted, statements.of_row))[statements.last]

    by_row = np.zeros(len(rows))
    is_marker = witnesses.trust == Trust.MARKER
    by_row[witnesses.row[is_marker]] = sums[statements.of_row[is_marker]]
    kept = is_best[statements.first]
    best = busiest[kept]
    return _Statements(place[best], sums[kept], witnesses.take(best)), by_row


def _was_made_unconditional(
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
    """Whether the line before kept its branch, so that what runs as often is not branchless."""
    line = place >> LINE_SHIFT
    return np.isin(line[latest(~is_weak)], line[is_jump])


def _may_have_moved(place: Integers, count: Floats, busiest: Witnesses) -> NDArray[np.bool_]:
    """Lines known only by an instruction in another's block, where better witnesses ran too."""
    owner, is_weak = place >> OWNER_SHIFT, busiest.is_weak
    has_better = np.isin(owner, owner[~is_weak & (count > 0)])
    result: NDArray[np.bool_] = (
        is_weak & busiest.is_guest & (place & DISCRIMINATOR_MASK == 0) & has_better
    )
    return result


def _may_mislead_jumps(
    place: Integers, count: Floats, block: Indices, safety: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Locations that probably assign a variable, in a block that has a count without them.

    A block that left no trace, such as a bare `goto error`, has no count. GCC 16 then gives it the
    count of the places where the values it passes on were assigned, so after a hot `i++` every
    such error path turns hot. Conditions and stores assign no variable, which is their `safety`,
    and one of them is all that a block needs.
    """
    order = np.lexsort((safety, block, place >> OWNER_SHIFT))
    groups = Runs(place[order] >> OWNER_SHIFT, block[order])
    safest = np.empty_like(order)
    safest[order] = order[groups.last][groups.of_row]
    covered = (safety[safest] > 0) & (count[safest] >= count * (1 - SAME_COUNT))
    result: NDArray[np.bool_] = covered & (safety == 0) & (count > 0)
    return result


def _entries(unit: UnitCode, blocks: Blocks, marker_counts: Floats) -> Floats:
    """How often each scope was entered. An inlined one has a marker there, which is copied too."""
    scopes, rows, executions = unit.source.scopes, unit.source.rows, unit.executions
    address, view, parent = np.array([(s.entry_address, s.entry_view, s.parent) for s in scopes]).T
    row = (rows.address.searchsorted(address) + view).clip(0, len(rows) - 1)
    by_marker = (
        marker_counts[row] * (rows.address[row] == address) * (rows.line[row] == unit.decl_line)
    )
    first = executions.code.index_of(address)
    return np.select(
        [first < 0, parent < 0, by_marker > 0, blocks.may_head_loop[first]],
        [0, executions.entries[first], by_marker, executions.fallen_into[first]],
        executions.count[first],
    )
