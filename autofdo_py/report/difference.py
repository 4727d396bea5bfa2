"""How far two profiles agree on where the program spends its executions."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from autofdo_py.backends.afdo.cold_counts import bodies_without_copies, remove_floors
from autofdo_py.backends.afdo.profile_file import read_profile
from autofdo_py.profile.model import Location, busiest_by_line
from autofdo_py.profile.names import original_name, standalone_name
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import StrPath

_Shares = dict[tuple[str, Location], float]


class Movement(NamedTuple):
    """One function's part in two profiles, wherever it is inlined."""

    name: str
    first: float
    """Its share of the first profile's counts."""
    second: float
    moved: float
    """Its part of what the overlap lacks, including counts that moved among its own lines."""


@dataclass(frozen=True)
class Difference:
    """What `compare_profiles` found."""

    overlap: float
    """From 0 to 1: the sum, over all source lines, of the smaller of their two shares."""
    functions: list[Movement]
    """Those that moved at all, most first."""


def compare_profiles(first: StrPath, second: StrPath) -> Difference:
    """Compare by function and line, so that neither inlining nor the scale of counts matters."""
    shares = _line_shares(first), _line_shares(second)
    sums: list[dict[str, float]] = [{}, {}, {}]
    for line in sorted(shares[0].keys() | shares[1].keys()):
        before, after = (each.get(line, 0.0) for each in shares)
        for by_name, share in zip(sums, (before, after, abs(before - after) / 2), strict=True):
            by_name[line[0]] = by_name.get(line[0], 0.0) + share
    movements = [Movement(name, *(each[name] for each in sums)) for name in sums[0]]
    moved = sorted((each for each in movements if each.moved), key=lambda each: -each.moved)
    return Difference(round(max(0.0, 1 - sum(sums[2].values())), 9), moved)


def _line_shares(path: StrPath) -> _Shares:
    file = read_profile(path)
    remove_floors(file.profile, file.metadata)
    counts = Counter[tuple[str, Location]]()
    pending = list(
        (file.measured.functions if file.measured else bodies_without_copies(file)).items()
    )
    while pending:
        function, instance = pending.pop()
        name = standalone_name(original_name(function.name))
        for location, count in busiest_by_line(instance.counts).items():
            counts[name, location] += count
        pending += [(callee, inlined) for (_, callee), inlined in instance.inlined.items()]
    if not (total := counts.total()):
        raise AutofdoError(f"{path} has no counts to compare")
    return {line: count / total for line, count in counts.items() if count}
