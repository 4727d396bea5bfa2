"""What is hot, what a file has in place of cold counts, and getting the sampled counts back."""

from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from autofdo_py.backends.afdo import rules
from autofdo_py.backends.afdo.format import AfdoFile
from autofdo_py.backends.afdo.releases import DIALECTS, Dialect, releases_reading
from autofdo_py.backends.afdo.sections import Metadata
from autofdo_py.profile.model import Function, Instance, SourceProfile
from autofdo_py.profile.names import standalone_name
from autofdo_py.profile.tables import ProfileTables, empty_bodies
from autofdo_py.profile.trees import tables_of, with_tables

HOT_SHARE = 0.999
"""The largest counts that together make up this share of all counts are optimised for speed."""
ALWAYS_HOT_SHARE = 1e-5
"""So is any count with this share. In a small program the first rule puts the threshold at a busy
loop, which falls below it as soon as GCC rotates, unrolls or vectorises that loop."""
COLD = 1
MAX_MISSING_SHARE = 0.05
"""Cold instances are not copied, but several can add up to a count that is kept."""


def hot_threshold(profile: SourceProfile) -> int:
    """The least count that is to be optimised for speed."""
    every = chain.from_iterable(instance.counts.values() for instance in profile.walk())
    return least_hot(np.fromiter(every, np.float64))


def least_hot(counts: NDArray[np.float64]) -> int:
    counts = np.sort(np.append(counts, 0))[::-1]
    running = counts.cumsum()
    by_working_set = counts[running.searchsorted(HOT_SHARE * running[-1])]
    return max(COLD + 1, int(min(by_working_set, ALWAYS_HOT_SHARE * running[-1])))


def with_floors(profile: SourceProfile, dialect: Dialect, threshold: int) -> SourceProfile:
    """Tell the release which code is cold, and keep it from taking other code for cold."""
    applied, tables = dialect.rules, tables_of(profile)
    counts, head = tables.counts, tables.instances.head.copy()
    bodies = tables.levels[0]
    if rules.RAISE_HEAD in applied:
        head[bodies] = head[bodies].clip(min=COLD)
    if rules.HEAD_COVERS_ENTRY in applied:
        # The next line with a count may head a loop, so only that of the name vouches for it.
        entries = counts.take((counts.position == 0) & (counts.instance < len(bodies)))
        head[entries.instance] = np.maximum(head[entries.instance], entries.count)
        hot = bodies[tables.reduced_counts(np.maximum)[bodies] >= threshold]
        head[hot] = head[hot].clip(min=threshold)
    least = threshold if rules.CUT_COLD_COUNTS in applied else int(rules.ONE_FOR_ZERO in applied)
    cold = COLD if rules.ONE_FOR_ZERO in applied else 0
    counts = replace(counts, count=np.where(counts.count >= least, counts.count, cold))
    tables = replace(tables, instances=replace(tables.instances, head=head), counts=counts)
    unknown = profile.unobserved - {function.name for function in tables.bodies}
    if unknown and rules.LIST_UNKNOWN in applied:
        listed = empty_bodies(dict.fromkeys(map(Function, unknown), threshold))
        tables = ProfileTables.sum(tables, listed)
    return with_tables(profile, tables)


def remove_floors(profile: SourceProfile, metadata: Metadata | None) -> int:
    """Leave only the sampled counts in a profile from a file, and return the floor that it had.

    Of files without metadata, create_gcov's have zeros for code that did not run, and ours none.
    """
    if metadata:
        floor, dialect = metadata.floor, DIALECTS.get(metadata.gcc)
    else:
        dialect = None
        floor = 0 if any(0 in each.counts.values() for each in profile.walk()) else COLD
    keeps_heads = bool(dialect and dialect.reads_hot_threshold)
    if floor:
        counted = profile.counted
        profile.unobserved |= {f.name for f in profile.functions.keys() - counted.keys()}
        profile.functions = counted
        for instance in profile.walk():
            instance.head *= instance.head > floor or keeps_heads
            instance.counts = {at: n * (n > floor) for at, n in instance.counts.items()}
    return floor


def bodies_without_copies(file: AfdoFile) -> dict[Function, Instance]:
    """Each function of a file without floors, with only what ran when it was not inlined.

    GCC 10 to 15 get each hot inlined instance in its caller, and again in the callee's own body.
    The caller of a hot instance is hot too, so every copy is also inlined directly into some body.
    Whether there are copies is seen from the counts, since a file without extensions does not
    say who wrote it. The file is left as it is.
    """
    bodies = file.profile.counted
    if all(
        rules.COPY_INLINED not in DIALECTS[each].rules for each in releases_reading(file.version)
    ):
        return bodies
    rests: dict[Function, Instance] = {}
    inlined = missing = 0
    for body in bodies.values():
        for (_, callee), instance in body.inlined.items():
            function = Function(standalone_name(callee.name))
            if function not in rests:
                rests[function] = Instance()
                rests[function].add(bodies.get(function, Instance()))
            had = rests[function].counts
            inlined += sum(instance.counts.values())
            missing += sum(max(n - had.get(at, 0), 0) for at, n in instance.counts.items())
            _subtract(rests[function], instance)
    if missing > MAX_MISSING_SHARE * inlined:
        return bodies
    return {function: rests.get(function, body) for function, body in bodies.items()}


def _subtract(body: Instance, copy: Instance) -> None:
    counts = body.counts
    for at, count in copy.counts.items():
        if at in counts:
            counts[at] = max(counts[at] - count, 0)
    for at in copy.targets.keys() & body.targets.keys():
        calls = copy.targets[at]
        body.targets[at] = {t: max(n - calls.get(t, 0), 0) for t, n in body.targets[at].items()}
    for call, callee in copy.inlined.items():
        if call in body.inlined:
            _subtract(body.inlined[call], callee)
