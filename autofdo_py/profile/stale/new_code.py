"""Guessing how often new statements run, from the measured ones around them.

GCC would otherwise take them for cold. Their nesting is read from their indents.
"""

from collections.abc import Collection

from autofdo_py.profile.model import COLUMN_SHIFT, Instance, Trait, pack, unpack
from autofdo_py.profile.stale.fingerprints import Lines

NESTED_SHARE = 0.25
"""Of the executions of a condition, those that a new block under it is taken to have."""


def guess_counts(
    instance: Instance, lines: Lines, added: Collection[int], hot_count: int
) -> dict[int, int]:
    """Give counts to the `added` lines of an instance, and return them.

    A new block under a new condition may be a loop, which can be hot wherever it is. The counts
    have the trait of the least trusted observations, so a fit of the flow overrules them.
    """
    starts: dict[int, int] = {}
    for at in sorted(instance.counts, key=lambda at: at >> COLUMN_SHIFT):
        starts.setdefault(unpack(at)[0], instance.counts[at])
    order = sorted(at for at, line in lines.items() if at > 0 and line.markers)
    guesses: dict[int, int] = {}
    for index, at in enumerate(order):
        if at not in added:
            continue
        indent = lines[at].indent
        count = None
        for others in order[index + 1 :], reversed(order[:index]):
            for other in others if count is None else ():
                if lines[other].indent < indent:
                    break
                if lines[other].indent == indent and other in starts:
                    count = starts[other]
                    break
        if count is None:
            above = (each for each in reversed(order[:index]) if lines[each].indent < indent)
            if (parent := next(above, None)) is None:
                count = instance.head
            else:
                count = max(round(NESTED_SHARE * starts.get(parent, 0)), hot_count)
        starts[at] = guesses[at] = count
    for at, count in guesses.items():
        position = pack(at, min(lines[at].code or lines[at].markers))
        instance.counts[position] = count
        instance.traits[position] = Trait.INSTRUCTION | Trait.GUESSED
    return guesses
