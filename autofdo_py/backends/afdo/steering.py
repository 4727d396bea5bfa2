"""One count for each location that GCC looks up, from the statements that were measured there."""

from collections import defaultdict
from operator import attrgetter

from autofdo_py.backends.afdo import rules
from autofdo_py.backends.afdo.releases import Dialect
from autofdo_py.profile.model import (
    BY_TABLE,
    NOWHERE,
    Instance,
    Location,
    Position,
    Trait,
    busiest_by_line,
)

IF_CONVERTED_SHARE = 0.5
SELECTED_LOAD_SHARE = 0.99


def line_counts(instance: Instance, dialect: Dialect, threshold: int) -> dict[Location, int]:
    """The count of each location's busiest statement. None is lowered below `threshold`."""
    applied, counts = dialect.rules, instance.counts.copy()
    omitted = Trait.PARTIAL * (rules.OMIT_PARTIAL in applied)
    omitted |= Trait.MOVED * (rules.OMIT_MOVED in applied)
    doubted_below = threshold * (rules.OMIT_DOUBTFUL in applied)
    for at, traits in instance.traits.items():
        count = counts[at]
        if traits & omitted or count < doubted_below:
            del counts[at]
        elif traits & Trait.LOADS and rules.RESTORE_LOAD_BRANCH in applied:
            counts[at] = max(round(count * SELECTED_LOAD_SHARE), min(count, threshold))
        elif traits & Trait.IF_CONVERTED and rules.KEEP_IF_CONVERTED in applied:
            counts[at] = max(round(count * IF_CONVERTED_SHARE), min(count, threshold))
    return busiest_by_line(counts, dialect.line_mask)


def is_crowded(instance: Instance, mask: int, limit: float) -> bool:
    """Whether the line counts may make GCC take more than `limit` executions for dead.

    One count for a location can describe one branch among its blocks, but not two. The rarer way
    of one is then lost, and all of a loop that lies on that location alone.
    """
    taken = sum(map(attrgetter("taken"), instance.splits.values()))
    if max([taken, *instance.counts.values()]) <= limit:
        return False
    rarer_ways: dict[Location, dict[Position, int]] = defaultdict(dict)
    for (at, *destinations), counts in instance.splits.items():
        if BY_TABLE in destinations:
            continue
        if any(to == NOWHERE or not (to ^ at) & mask for to in destinations):
            ways = rarer_ways[at & mask]
            ways[at] = ways.get(at, 0) + min(counts.taken, counts.not_taken)
    crowded = [location for location, ways in rarer_ways.items() if len(ways) > 1]
    if not crowded:
        return False
    busiest = busiest_by_line(instance.counts, mask)
    runner_up = sorted([0, instance.head, *busiest.values()])[-2]
    loops = [count for at in crowded if (count := busiest.get(at, 0)) > 2 * runner_up]
    return max(*loops, 0, *(rarer for at in crowded for rarer in rarer_ways[at].values())) > limit
