"""What each instance gives GCC: a count for each location that it looks up, and the inlined calls.

Releases number discriminators differently, but agree on most lines. Keeping those of another
release does less harm than folding them, or than spreading a line's count over all of them.
"""

from dataclasses import replace

import numpy as np

from autofdo_py.backends.afdo import rules
from autofdo_py.backends.afdo.releases import Dialect
from autofdo_py.profile.columns import Column, Flags, Groups, find_rows, reduce_by, whole
from autofdo_py.profile.model import BY_TABLE, LINE_MASK, NOWHERE, Trait
from autofdo_py.profile.names import standalone_name
from autofdo_py.profile.tables import STANDS_ALONE, Counts, ProfileTables

IF_CONVERTED_SHARE = 0.5
SELECTED_LOAD_SHARE = 0.99
CALL_DISCRIMINATORS = range(4)  # 13 to 15 do not record which one an inlined call had
PROMOTED_RATIO = 1.2


def line_counts(measured: ProfileTables, dialect: Dialect, threshold: int) -> Counts:
    """The count of each location's busiest statement. None is lowered below `threshold`."""
    applied, traits, count = dialect.rules, measured.counts.traits, measured.counts.count
    omitted = Trait.PARTIAL * (rules.OMIT_PARTIAL in applied)
    omitted |= Trait.MOVED * (rules.OMIT_MOVED in applied)
    doubted_below = threshold * (rules.OMIT_DOUBTFUL in applied)
    is_kept = (traits & omitted == 0) & ((traits == 0) | (count >= doubted_below))
    steered = count.copy()
    for rule, trait, share in (
        (rules.KEEP_IF_CONVERTED, Trait.IF_CONVERTED, IF_CONVERTED_SHARE),
        (rules.RESTORE_LOAD_BRANCH, Trait.LOADS, SELECTED_LOAD_SHARE),
    ):
        if rule in applied:
            at = np.flatnonzero(traits & trait)
            steered[at] = np.maximum(whole(count[at] * share), np.minimum(count[at], threshold))
    lines = _busiest(replace(measured.counts, count=steered).take(is_kept), dialect.line_mask)
    if rules.COUNT_INLINED_CALLS in applied:
        lines = _with_inlined_calls(measured, lines, dialect)
    return lines


def _busiest(counts: Counts, mask: int) -> Counts:
    """The largest count at each location that the mask leaves, without traits."""
    lines = replace(counts, position=counts.position & mask, traits=0 * counts.traits)
    return lines.reduced(count=np.maximum, traits=np.maximum)


def _with_inlined_calls(measured: ProfileTables, lines: Counts, dialect: Dialect) -> Counts:
    """Give a line that has no count the entries of its busiest inlined callee."""
    callees = measured.instances.take(measured.instances.caller != STANDS_ALONE)
    entries = Counts(callees.caller, callees.position, callees.head, traits=0 * callees.head)
    entries = _busiest(entries, LINE_MASK)
    blocks = CALL_DISCRIMINATORS if dialect.line_mask != LINE_MASK else [0]
    return lines.filled_from(*(replace(entries, position=entries.position | b) for b in blocks))


def stays_inlined(measured: ProfileTables, dialect: Dialect) -> Flags:
    """By instance, whether the release can take its counts where it is inlined."""
    stays = np.ones(len(measured.instances), np.bool_)
    if rules.OUTLINE_CONSTRUCTORS in dialect.rules:
        is_plain = [standalone_name(name) == name for name, _ in measured.functions]
        stays &= np.array(is_plain, np.bool_)[measured.instances.function]
    if rules.OUTLINE_RECURSION in dialect.rules:
        stays &= ~_is_recursive(measured)
    if rules.OUTLINE_ARGUMENTS in dialect.rules:
        stays &= ~_is_beside_indirect_call(measured)
    return stays


def _is_recursive(measured: ProfileTables) -> Flags:
    numbers: dict[str, int] = {}
    by_function = [numbers.setdefault(name, len(numbers)) for name, _ in measured.functions]
    name, caller = np.array(by_function)[measured.instances.function], measured.instances.caller
    is_recursive = np.zeros(len(caller), np.bool_)
    rows = above = np.arange(len(caller))
    while len(rows):
        has_caller = caller[above] != STANDS_ALONE
        rows, above = rows[has_caller], caller[above[has_caller]]
        is_recursive[rows] |= name[rows] == name[above]
    return is_recursive


def _is_beside_indirect_call(measured: ProfileTables) -> Flags:
    """The `f` of `p(f(x))` runs as often as the call, and a promoted target more often."""
    targets, callees = measured.targets, measured.instances
    on_line = replace(targets, position=targets.position & LINE_MASK, function=0 * targets.function)
    on_line = on_line.reduced(count=np.add)
    line = find_rows(
        (on_line.instance + 1, on_line.position), (callees.caller + 1, callees.position & LINE_MASK)
    )
    is_beside: Flags = callees.head <= PROMOTED_RATIO * np.append(on_line.count, -1)[line]
    return is_beside


def is_crowded(measured: ProfileTables, mask: int, limit: float) -> Flags:
    """By instance, whether its line counts may make GCC take over `limit` executions for dead.

    One count for a location can describe one branch among its blocks, but not two. The rarer way
    of one is then lost, and all of a loop that lies on that location alone.
    """
    splits = measured.splits
    ends = np.stack([splits.taken_to, splits.falls_to])
    stays_on_line = ((ends == NOWHERE) | ((ends ^ splits.position) & mask == 0)).any(axis=0)
    splits = splits.take(stays_on_line & (ends != BY_TABLE).all(axis=0))
    branches = Groups(splits.instance, splits.position)
    rarer_way = branches.reduce(np.add, np.minimum(splits.taken, splits.not_taken))
    instance, location = splits.instance[branches.first], splits.position[branches.first] & mask
    locations = Groups(instance, location).of_row
    shares_count = np.bincount(locations)[locations] > 1
    instance, location = instance[shares_count], location[shares_count]

    in_question = np.zeros(len(measured.instances), np.bool_)
    in_question[instance] = True
    lines = _busiest(measured.counts.take(in_question[measured.counts.instance]), mask)
    line = find_rows((lines.instance, lines.position), (instance, location))
    count = np.append(lines.count, 0)[line]
    is_loop = count > 2 * _runners_up(lines, measured.instances.head)[instance]
    crowded = np.zeros(len(measured.instances), np.bool_)
    crowded[instance[np.maximum(rarer_way[shares_count], count * is_loop) > limit]] = True
    return crowded


def _runners_up(lines: Counts, heads: Column) -> Column:
    """By instance, the second largest among its head and the counts of its lines."""
    instance, count = (
        np.append(lines.instance, np.arange(len(heads))),
        np.append(lines.count, heads),
    )
    largest = reduce_by(np.maximum, instance, count, len(heads))
    is_largest = count == largest[instance]
    is_tied = np.bincount(instance[is_largest]) > 1
    return np.where(
        is_tied, largest, reduce_by(np.maximum, instance, count * ~is_largest, len(heads))
    )
