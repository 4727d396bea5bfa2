"""Adding up the measured profiles of binaries, which may each have their own function of a name."""

from collections import defaultdict
from typing import NamedTuple

from autofdo_py.profile.model import DISCRIMINATOR_MASK, Function, SourceProfile
from autofdo_py.profile.tables import ProfileTables
from autofdo_py.profile.trees import tables_of, with_tables
from autofdo_py.support.paths import base_name

SAME_STATEMENTS = 0.9
"""The share of their statements that two builds of one function have at the same places."""


class _Namesake(NamedTuple):
    function: Function
    path: str
    """Where it is defined, if that is known."""
    body: int
    """Its row in the sum, or in the profile that is being added."""


class MeasuredSum:
    """The profiles that are added are left as they are."""

    def __init__(self) -> None:
        self._annotations = SourceProfile()
        self._sum = ProfileTables()
        self._bodies: list[_Namesake] = []
        self._by_name: dict[str, list[_Namesake]] = defaultdict(list)

    def add(self, profile: SourceProfile, factor: float = 1) -> None:
        self._annotations.add_annotations(profile)
        tables = tables_of(profile) if factor == 1 else tables_of(profile).scaled(factor)
        known, rows = len(self._bodies), []
        for new in _namesakes(profile, tables):
            alike = [o for o in self._by_name[new.function.name] if self._is_same(o, new, tables)]
            if not (same := max(alike, key=lambda each: each.path == new.path, default=None)):
                self._bodies.append(same := new._replace(body=len(self._bodies)))
            rows.append(same.body)
        for added in self._bodies[known:]:
            self._by_name[added.function.name].append(added)
        if known:
            own = self._sum.with_bodies_as([b.function for b in self._bodies[:known]], range(known))
            tables = tables.with_bodies_as([self._bodies[row].function for row in rows], rows)
            tables = ProfileTables.sum(own, tables)
        self._sum = tables

    def _is_same(self, known: _Namesake, new: _Namesake, tables: ProfileTables) -> bool:
        if not (known.path and new.path):
            return known.function == new.function
        if known.path == new.path:
            return True
        # One header can be reached by two paths, and one project built in two folders.
        if base_name(known.path) != base_name(new.path):
            return False
        ours, theirs = _statements(self._sum, known.body), _statements(tables, new.body)
        return len(ours & theirs) >= SAME_STATEMENTS * min(len(ours), len(theirs))

    def finish(self) -> SourceProfile:
        functions = []
        for function, path, _ in self._bodies:
            files = [base_name(each.function.file) for each in self._by_name[function.name]]
            own = base_name(function.file)
            clashes = len(files) > 1 and (not own or files.count(own) > 1)
            functions.append(Function(function.name, path) if clashes else function)
        annotations = SourceProfile()
        annotations.add_annotations(self._annotations)
        return with_tables(annotations, ProfileTables.sum(self._sum.with_bodies_as(functions)))


def _namesakes(profile: SourceProfile, tables: ProfileTables) -> list[_Namesake]:
    bodies = tables.bodies
    present, paths = set(bodies), defaultdict(list)
    for name, path, _ in profile.definitions:
        paths[name].append(path)

    def path_of(name: str, file: str) -> str:
        own = (path for path in paths[name] if file in ("", path, base_name(path)))
        # An external function takes the first path of its name, which must not be a static one's.
        return min(own, key=lambda p: ((name, base_name(p)) in present, p), default="")

    return [_Namesake(each, path_of(*each), row) for row, each in enumerate(bodies)]


def _statements(tables: ProfileTables, body: int) -> set[int]:
    first, end = tables.counts.instance.searchsorted([body, body + 1])
    return set((tables.counts.position[first:end] | DISCRIMINATOR_MASK).tolist())


def add_up(profiles: list[SourceProfile]) -> SourceProfile:
    total = MeasuredSum()
    for profile in profiles:
        total.add(profile)
    return total.finish()
