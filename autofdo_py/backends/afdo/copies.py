"""Undoing what is written twice for GCC 10 to 15, so that each execution counts once.

Those releases get each hot inlined instance in its caller, and again in the callee's own body. The
caller of a hot instance is hot too, so every copy is also inlined directly into some body.
"""

from autofdo_py.backends.afdo.format import AfdoFile
from autofdo_py.backends.afdo.releases import DIALECTS, releases_reading
from autofdo_py.backends.afdo.rules import COPY_INLINED
from autofdo_py.profile.model import Function, Instance
from autofdo_py.profile.names import standalone_name

MAX_MISSING_SHARE = 0.05
"""Cold instances are not copied, but several can add up to a count that is kept."""


def bodies_without_copies(file: AfdoFile) -> dict[Function, Instance]:
    """Each function of a file without floors, with only what ran when it was not inlined.

    Whether there are copies is seen from the counts, since a file without extensions does not
    say who wrote it. The file is left as it is.
    """
    bodies = file.profile.counted
    if all(COPY_INLINED not in DIALECTS[each].rules for each in releases_reading(file.version)):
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
