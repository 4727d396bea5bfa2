"""The counts in a file that were not sampled, but put there to steer one GCC release."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from autofdo_py.formats.gcc_releases import DIALECTS, Dialect
from autofdo_py.formats.metadata import Metadata
from autofdo_py.profile.model import Function, Instance, SourceProfile

HOT_SHARE = 0.999
"""The largest counts that together make up this share of all counts are optimised for speed."""
COLD = 1
"""Written for code that never ran. GCC 16 takes 0 for "unknown", and GCC 12 can divide by it."""


def hot_threshold(profiles: Sequence[SourceProfile]) -> int:
    """The least count that is to be optimised for speed."""
    instances = chain.from_iterable(profile.walk() for profile in profiles)
    every = chain.from_iterable(instance.counts.values() for instance in instances)
    counts = np.sort(np.fromiter(chain(every, [0]), np.float64))[::-1]
    running = counts.cumsum()
    return max(COLD + 1, int(counts[running.searchsorted(HOT_SHARE * running[-1])]))


def apply_floors(profile: SourceProfile, dialect: Dialect, threshold: int) -> None:
    """Tell the release which code is cold, and keep it from taking other code for cold."""
    for body in () if dialect.guesses_absent_lines else profile.functions.values():
        # GCC 14 and 15 can take a function that was never entered for dead, hot loops and all.
        body.head = max(body.head, _least_head(body, threshold) if dialect.scales_to_head else COLD)
    least = COLD if dialect.reads_hot_threshold else threshold
    for instance in profile.walk():
        if min(instance.counts.values(), default=least) < least:
            instance.counts = {at: n if n >= least else COLD for at, n in instance.counts.items()}
    if dialect.absent_is_cold:
        for name in profile.unobserved - {function.name for function in profile.functions}:
            profile.functions[Function(name)] = Instance(head=threshold)


def _least_head(body: Instance, threshold: int) -> int:
    """Entries are sampled too, and a function with a long loop may show none.

    Only the line of the name vouches for them, since the next one with a count may head a loop.
    """
    is_hot = any(max(each.counts.values(), default=0) >= threshold for each in body.walk())
    return max(body.counts.get(0, 0), threshold if is_hot else COLD)


def remove_floors(profile: SourceProfile, metadata: Metadata | None) -> int:
    """Leave only the sampled counts in a profile from a file, and return the floor that it had.

    Of files without metadata, create_gcov's have zeros for code that did not run, and ours none.
    """
    if metadata:
        floor, dialect = metadata.floor, DIALECTS.get(metadata.gcc)
    else:
        dialect = None
        floor = 0 if any(0 in each.counts.values() for each in profile.walk()) else COLD
    if floor:
        counted = profile.counted
        profile.unobserved |= {f.name for f in profile.functions.keys() - counted.keys()}
        profile.functions = counted
        for instance in profile.walk():
            instance.head *= instance.head > floor or bool(dialect and dialect.guesses_absent_lines)
            instance.counts = {at: n * (n > floor) for at, n in instance.counts.items()}
    return floor
