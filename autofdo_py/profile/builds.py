"""Merging the source profiles of several builds of one program."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from autofdo_py.binary.program import Program
from autofdo_py.profile.model import Function, Instance, Position, SourceProfile
from autofdo_py.profile.names import standalone_name
from autofdo_py.profile.outlines import Outlines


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
    def _outlines(self) -> list[Outlines]:
        names = {standalone_name(f.name) for _, profile in self._builds for f in profile.functions}
        return [Outlines(program, names) for program, _ in self._builds]

    def _compare(self, function: Function, build: int) -> bool:
        return not build or self._outlines[0].agree_on(function, self._outlines[build])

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
