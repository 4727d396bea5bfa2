"""Merging the profiles of several builds of one program, between which functions were edited."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np

from autofdo_py.binary.program import Program
from autofdo_py.binary.source_map import LINE_BITS, Scope, SourceMap
from autofdo_py.profile.model import Function, Instance, Position, SourceProfile
from autofdo_py.profile.names import body_names, original_name, standalone_name

Fingerprint = set[tuple[int, int]]
"""The line, counted from the function's name, and the column of each statement."""


class FunctionFingerprints:
    """The fingerprints of some of a build's functions, and of all that is inlined into them."""

    def __init__(self, program: Program, names: Collection[str]) -> None:
        self._fingerprints: dict[Function, Fingerprint] = defaultdict(set)
        functions = program.functions
        wanted = [i for i in range(len(functions)) if any(n in names for n in _names(program, i))]
        starts = functions.starts[wanted]
        units = program.debug_info.units_at(starts)
        for unit in set(units.tolist()) - {-1}:
            self._add(program, program.debug_info.read_unit(unit, starts[units == unit]))

    def of(self, function: Function) -> Fingerprint | None:
        """None if the function is not among them."""
        return self._fingerprints.get(Function(standalone_name(function.name), function.file))

    def agree_on(self, function: Function, other: "FunctionFingerprints") -> bool:
        """Whether both have the function, with its statements in the same places.

        One may have fewer, since each build optimises different ones away. An edit moves some,
        or, if it only adds to a run of like statements, at least the last.
        """
        ours, theirs = self.of(function), other.of(function)
        if not (ours and theirs):
            return ours is not None and ours == theirs
        return max(ours) == max(theirs) and (ours <= theirs or theirs <= ours)

    def _add(self, program: Program, source: SourceMap) -> None:
        statements = _statements_by_declaration(source)
        for scope in source.scopes:
            for function in _known_as(scope, source, program):
                self._fingerprints[function] |= statements[scope.declared_at]


def _names(program: Program, index: int) -> set[str]:
    return set(map(standalone_name, body_names(program.functions.names(index))))


def _known_as(scope: Scope, source: SourceMap, program: Program) -> Iterator[Function]:
    """Every key that a profile may have for a scope's function, or for those folded into it."""
    file = "" if scope.external else PurePath(source.files[scope.decl_file]).name
    yield Function(standalone_name(original_name(scope.linkage_name or scope.name)), file)
    if scope.parent < 0 and (index := program.functions.index_at([scope.entry_address])[0]) >= 0:
        names = _names(program, int(index))
        yield from (Function(name, file) for name in names)
        yield from (Function(name) for name in names if len(names) > 1)


def _is_local(scope: Scope) -> bool:
    """A lambda or a member of a local class, after which the text of the outer function goes on."""
    mangled = scope.linkage_name
    return mangled.startswith("_ZZ") if mangled else scope.name.startswith("operator()")


def _statements_by_declaration(source: SourceMap) -> dict[int, Fingerprint]:
    """Give each statement to the function declared last before it, wherever its code has gone."""
    rows = source.rows
    marked = rows.is_stmt & (rows.line > 0)
    places, columns = rows.place[marked], rows.column[marked]
    statements: dict[int, Fingerprint] = defaultdict(set)
    every = {scope.declared_at for scope in source.scopes}
    outer = {scope.declared_at for scope in source.scopes if not _is_local(scope)}
    for declarations in {frozenset(every), frozenset(outer)}:
        starts = np.array([-1, *sorted(declarations)])
        owners = starts[starts.searchsorted(places, "right") - 1]
        found = np.stack([owners, places - owners, columns], axis=1)
        # The line of the name has a mark only where the function is inlined.
        in_body = (owners >> LINE_BITS == places >> LINE_BITS) & (places > owners)
        for owner, line, column in found[in_body].tolist():
            statements[owner].add((line, column))
    return statements


@dataclass
class Contribution:
    """How much of one build's profile could be used."""

    total: int
    """The sum of its counts."""
    left_out: Counter[str] = field(default_factory=Counter)
    """The counts that were not used, by the function that has changed or gone."""


def merge_builds(
    builds: Sequence[tuple[Program, SourceProfile]],
) -> tuple[SourceProfile, list[Contribution]]:
    """Add to the first build's profile what the others say of functions that they share with it.

    A function that only some builds have in its present form is scaled up as if all had, or an
    edit would make it look cold beside its neighbours.
    """
    profiles = [profile for _, profile in builds]
    merger = _Merger(builds)
    if len(builds) == 1:
        return profiles[0], merger.contributions
    merged = SourceProfile()
    merged.add_annotations(profiles[0])
    for profile in profiles[1:]:
        known = {definition.name for definition in merged.definitions}
        merged.definitions |= {each for each in profile.definitions if each.name not in known}
        merged.asm_labels |= profile.asm_labels
        merged.units |= profile.units
    everyone = range(len(builds))
    for function in dict.fromkeys(f for profile in profiles for f in profile.functions):
        parts = {
            n: p.functions[function] for n, p in enumerate(profiles) if function in p.functions
        }
        if body := merger.merge(function, parts.copy(), everyone):
            merged.functions[function] = body
        if not (body and body.total) and any(part.total for part in parts.values()):
            merged.unobserved.add(function.name)
    return merged, merger.contributions


class _Merger:
    def __init__(self, builds: Sequence[tuple[Program, SourceProfile]]) -> None:
        self._builds = builds
        self.contributions = [Contribution(profile.total) for _, profile in builds]
        self._total = sum(each.total for each in self.contributions)
        self._is_unchanged = functools.cache(self._compare)

    @functools.cached_property
    def _fingerprints(self) -> list[FunctionFingerprints]:
        names = {standalone_name(f.name) for _, profile in self._builds for f in profile.functions}
        return [FunctionFingerprints(program, names) for program, _ in self._builds]

    def _compare(self, function: Function, build: int) -> bool:
        return not build or self._fingerprints[0].agree_on(function, self._fingerprints[build])

    def merge(
        self, function: Function, parts: dict[int, Instance], builds: Sequence[int]
    ) -> Instance | None:
        """Merge one function's instances, by build. In `builds`, all its callers are unchanged."""
        builds = [build for build in builds if self._is_unchanged(function, build)]
        for build in parts.keys() - builds:
            self.contributions[build].left_out[function.name] += parts.pop(build).total
        if not parts:
            return None
        merged = Instance()
        callees: dict[tuple[Position, Function], dict[int, Instance]] = defaultdict(dict)
        for build, part in parts.items():
            merged.add_own(part)
            for call, callee in part.inlined.items():
                callees[call][build] = callee
        present = sum(self.contributions[build].total for build in builds)
        if 0 < present < self._total:
            merged.scale_own(self._total / present)
        for call, instances in callees.items():
            if inlined := self.merge(call[1], instances, builds):
                merged.inlined[call] = inlined
        return merged
