"""Merging the profiles of several builds of one program, between which its source was edited."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autofdo_py.binary.program import Program
from autofdo_py.profile.attribution import names_at
from autofdo_py.profile.model import (
    LINE_MASK,
    Function,
    Instance,
    Location,
    Position,
    SourceProfile,
    Trait,
)
from autofdo_py.profile.names import standalone_name
from autofdo_py.profile.stale.binaries import Builds
from autofdo_py.profile.stale.matching import Fate, MatchedProfile


@dataclass
class Contribution:
    """How much of one build's profile could be used."""

    total: int
    """The sum of its counts."""
    left_out: Counter[str] = field(default_factory=Counter)
    """The counts that have no place in the newest source, by function."""
    followed: Counter[str] = field(default_factory=Counter)
    """The counts that were matched to an edited or renamed function, by its old name."""


class _Build(NamedTuple):
    """In terms of the newest source."""

    profile: SourceProfile
    total: int
    names: Collection[str]
    """The functions of which it can tell how often they ran, if only by having no samples."""
    is_edited: bool


def merge_builds(
    builds: Sequence[tuple[Program, SourceProfile]], jobs: int | None = None
) -> tuple[SourceProfile, list[Contribution]]:
    """Match the other builds' profiles to the first one's source, and add them to its own.

    Code that only some builds have is scaled up as if all had, or it would look cold for being new.
    """
    (newest, own), *older = builds
    contributions = [Contribution(own.total)]
    if not older:
        return own, contributions
    merged, source, matched_builds = SourceProfile(), Builds(newest, jobs=jobs), []
    merged.add_annotations(own)
    for program, profile in older:
        matched = source.match(profile, has_run=bool(own.functions))
        contributions.append(_contribution(matched))
        matched_builds.append(_older_build(program, profile, matched))
        known = {definition.name for definition in merged.definitions}
        merged.definitions |= {d for d in matched.profile.definitions if d.name not in known}
        merged.asm_labels |= profile.asm_labels
        merged.units |= matched.profile.units
        merged.unobserved |= matched.profile.unobserved
    merger = _Merger([_Build(own, own.total, (), False), *matched_builds])
    profiles = [own, *(each.profile for each in matched_builds)]
    for function in dict.fromkeys(f for profile in profiles for f in profile.functions):
        parts = {
            n: p.functions[function] for n, p in enumerate(profiles) if function in p.functions
        }
        merged.functions[function] = merger.merge(function, parts, range(len(builds)))
    return merged, contributions


def _contribution(matched: MatchedProfile) -> Contribution:
    contribution = Contribution(matched.total)
    for each in matched.functions:
        if each.matched < each.total:
            contribution.left_out[each.function.name] += each.total - each.matched
        if each.fate in (Fate.CHANGED, Fate.RENAMED):
            contribution.followed[each.function.name] += each.matched
    return contribution


def _older_build(program: Program, profile: SourceProfile, matched: MatchedProfile) -> _Build:
    names = names_at(program, program.described_starts())
    names |= {standalone_name(f.name) for each in matched.profile.walk() for _, f in each.inlined}
    names |= {function.name for function in matched.profile.functions}
    names -= {function.name for function, _ in matched.rewritten}
    is_edited = matched.profile.functions is not profile.functions
    return _Build(matched.profile, matched.total, names, is_edited)


class _Merger:
    """Builds go by their number, and the newest is 0."""

    def __init__(self, builds: list[_Build]) -> None:
        self._builds = builds

    def _total(self, builds: Collection[int]) -> int:
        return sum(self._builds[build].total for build in builds)

    def merge(
        self, function: Function, parts: dict[int, Instance], builds: Collection[int]
    ) -> Instance:
        """Merge one function's instances, by build. `builds` have the calls that lead to it."""
        name = standalone_name(function.name)
        builds = {b for b in builds if not b or name in self._builds[b].names}
        parts = {build: part for build, part in parts.items() if build in builds} or parts
        builds |= parts.keys()
        # Where the newest build has run, its own counts replace the guesses for new lines.
        newest = parts.get(0, Instance())
        lines = _measured_lines(newest) if newest.total else set()
        new_lines = {
            build: lines - _measured_lines(part)
            for build, part in parts.items()
            if self._builds[build].is_edited
        }
        merged = Instance()
        callees: dict[tuple[Position, Function], dict[int, Instance]] = defaultdict(dict)
        for build, part in parts.items():
            if new := new_lines.get(build):
                part = _on_lines(part, _lines(part) - new)
                merged.add_own(_scaled_to(part, newest, new))
            merged.add_own(part)
            for call, callee in part.inlined.items():
                callees[call][build] = callee
        if (
            0
            < (present := self._total(builds))
            < (everyone := self._total(range(len(self._builds))))
        ):
            merged.scale_own(everyone / present)
        for (at, callee_function), instances in callees.items():
            calling = [b for b in builds if at & LINE_MASK not in new_lines.get(b, ())]
            merged.inlined[at, callee_function] = self.merge(callee_function, instances, calling)
        return merged


def _lines(instance: Instance) -> set[Location]:
    return {at & LINE_MASK for at in (*instance.counts, *(at for at, _ in instance.inlined))}


def _measured_lines(instance: Instance) -> set[Location]:
    guessed = {at & LINE_MASK for at, bits in instance.traits.items() if bits & Trait.GUESSED}
    return _lines(instance) - guessed


def _on_lines(instance: Instance, lines: set[Location]) -> Instance:
    """It shares what it keeps with the original."""
    return Instance(
        head=instance.head,
        line=instance.line,
        is_unseen=instance.is_unseen,
        counts={at: n for at, n in instance.counts.items() if at & LINE_MASK in lines},
        traits={at: n for at, n in instance.traits.items() if at & LINE_MASK in lines},
        targets={at: n for at, n in instance.targets.items() if at & LINE_MASK in lines},
        values={at: n for at, n in instance.values.items() if at & LINE_MASK in lines},
        splits={key: n for key, n in instance.splits.items() if key[0] & LINE_MASK in lines},
        calls={key: n for key, n in instance.calls.items() if key[0] & LINE_MASK in lines},
        inlined={key: n for key, n in instance.inlined.items() if key[0] & LINE_MASK in lines},
    )


def _scaled_to(older: Instance, newest: Instance, new_lines: set[Location]) -> Instance:
    """What the older build would have counted on the new lines, going by those that both have."""
    shared = older.counts.keys() & newest.counts.keys()
    result = Instance()
    result.add_own(_on_lines(newest, new_lines))
    result.head = 0
    ours, theirs = (sum(each.counts[at] for at in shared) for each in (older, newest))
    result.scale_own(ours / theirs if theirs else 0)
    return result
