"""From the stored samples of several builds to one profile for each program."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autofdo_py.backends.interface import BinaryProfile, Conversion
from autofdo_py.binary.errors import BinaryError
from autofdo_py.binary.identity import short_id
from autofdo_py.binary.program import Program, open_program
from autofdo_py.daemon.catalogue import Catalogue, StoredBuild
from autofdo_py.daemon.program_builds import (
    ProgramBuilds,
    find_builds,
    group_by_program,
    join_renamed,
)
from autofdo_py.matching.binaries import MismatchError
from autofdo_py.matching.selection import NoSamplesError
from autofdo_py.pipeline import Converter, event_notes, refuse_thin
from autofdo_py.profile.builds import Contribution, merge_builds
from autofdo_py.profile.model import SourceProfile
from autofdo_py.profile.names import listed
from autofdo_py.profile.producer import release_that_built
from autofdo_py.samples.counts import MIN_SAMPLES, Event, RecordingCounts, choose_event
from autofdo_py.support.paths import StrPath
from autofdo_py.support.quantities import format_time

_NOT_FOUND = "its binary was not found; give it with -b, --debug-dir or DEBUGINFOD_URLS"


@dataclass
class BuildShare:
    """What became of one build's samples."""

    build: StoredBuild
    share: float
    """Of the stored samples of its program."""
    file: str | None = None
    problem: str | None = None
    """Why it was left out whole."""
    contribution: Contribution | None = None

    def __str__(self) -> str:
        build = self.build
        return (
            f"build {short_id(build.identity)} of {build.path}, {format_time(build.first)} to "
            f"{format_time(build.last)}: {self.share:.1%} of the samples ({build.samples:,}); "
            + self._outcome()
        )

    def _outcome(self) -> str:
        if not self.contribution:
            return f"left out: {self.problem}"
        followed, left_out = +self.contribution.followed, +self.contribution.left_out
        outcome = f"used from {self.file}" if left_out else f"used whole, from {self.file}"
        for verb, counts, reason in (
            ("matching", followed, "to functions that were edited or renamed"),
            ("leaving out", left_out, "in code that has gone"),
        ):
            if counts:
                share = counts.total() / self.contribution.total
                names = listed([name for name, _ in counts.most_common()])
                outcome += f"; {verb} {share:.1%} of its counts, {reason}: {names}"
        return outcome


@dataclass(frozen=True)
class Export:
    """Profiles for `write_profiles`. The conversion's notes include a line for each build."""

    conversion: Conversion
    builds: list[BuildShare]


def stored_counts(catalogue: Catalogue, binaries: Sequence[StrPath] = ()) -> RecordingCounts:
    """The address counts of all builds of these programs, or of everything. It needs no DWARF."""
    if not binaries:
        catalogue.builds()  # which refuses an empty span
        return catalogue.counts()
    return _counts_of(catalogue, group_by_program(catalogue, binaries))


def export_profiles(
    catalogue: Catalogue,
    binaries: Sequence[StrPath],
    *,
    debug_dirs: Sequence[StrPath] = (),
    event: str | None = None,
    allow_thin: bool = False,
    branches: bool = False,
    combined: bool = True,
    jobs: int | None = None,
) -> Export:
    """Convert each build of the named programs that can be found, and merge them by program.

    `combined` is whether the profiles will go into one file.
    """
    groups = group_by_program(catalogue, binaries)
    if combined and len(groups) > 1:
        groups = join_renamed(groups, debug_dirs)
    counts = _counts_of(catalogue, groups)
    samples = Counter({each: max(count, 1) for each, count in counts.samples.items()})
    chosen = choose_event(samples, event)
    exporter = _Exporter(counts, chosen, debug_dirs, jobs)
    profiles = [profile for group in groups if (profile := exporter.convert(group))]
    notes = [*counts.warnings, *event_notes(chosen, set(samples)), *exporter.notes]
    report = list(map(str, exporter.shares))
    if not profiles:
        raise NoSamplesError(f"no stored build could be used: {'; '.join(report)}")
    least = 0 if allow_thin else MIN_SAMPLES[chosen.kind]
    notes += refuse_thin(profiles, least)
    notes = [*dict.fromkeys(notes), *report]
    conversion = Conversion(profiles, chosen, counts, notes, least, branches=branches)
    return Export(conversion, exporter.shares)


def _counts_of(catalogue: Catalogue, groups: list[ProgramBuilds]) -> RecordingCounts:
    """A window's own totals are of the whole machine."""
    counts = catalogue.counts([build.identity for group in groups for build in group.builds])
    samples = Counter[Event]()
    for (_, event), each in counts.modules.items():
        samples[event] += each.samples
    return replace(counts, samples=samples, unmapped=0, anonymous=0)


class _Exporter:
    def __init__(
        self,
        counts: RecordingCounts,
        event: Event,
        debug_dirs: Sequence[StrPath],
        jobs: int | None,
    ) -> None:
        self._counts = counts
        self._event = event
        self._debug_dirs = debug_dirs
        self._jobs = jobs
        self.notes: list[str] = []
        self.shares: list[BuildShare] = []

    def convert(self, group: ProgramBuilds) -> BinaryProfile | None:
        """The merged profile, unless no build has samples that can be used."""
        target = group.named[group.target]
        ran = {build.identity for build in group.builds}
        self.notes += [f"no samples in {p} itself" for i, p in group.named.items() if i not in ran]
        used = {share.build.identity: (share, each) for share, each in self._convert_each(group)}
        if not used:
            return None
        parts = {identity: binary for identity, (_, binary) in used.items()}
        if group.target not in parts:
            program = open_program(target, self._debug_dirs)
            built_by = release_that_built(program) or next(iter(parts.values())).built_by
            parts[group.target] = BinaryProfile(target, SourceProfile(), 0, built_by, program)
        order = sorted(parts, key=lambda identity: identity != group.target)
        profile, contributions = merge_builds(
            [_source_of(parts[each]) for each in order], self._jobs
        )
        samples = 0.0
        for identity, contribution in zip(order, contributions, strict=True):
            if identity in used:
                used[identity][0].contribution = contribution
                kept = 1 - contribution.left_out.total() / contribution.total
                samples += kept * parts[identity].samples
        if len(order) > 1:
            self.notes.append(_whose_source(group))
        inferred = any(part.inferred for part in parts.values())
        merged = replace(
            parts[group.target], profile=profile, samples=round(samples), inferred=inferred
        )
        return merged if merged.samples else None

    def _convert_each(self, group: ProgramBuilds) -> Iterator[tuple[BuildShare, BinaryProfile]]:
        unnamed = {build.identity for build in group.builds} - group.named.keys()
        files = find_builds(unnamed, self._debug_dirs)
        files |= {identity: [Path(path)] for identity, path in group.named.items()}
        total = max(sum(build.samples for build in group.builds), 1)
        for build in group.builds:
            self.shares.append(share := BuildShare(build, build.samples / total))
            try:
                binary = self._convert_build(build, files.get(build.identity, []))
            except (BinaryError, MismatchError, NoSamplesError) as error:
                if build.identity in group.named and isinstance(error, BinaryError):
                    raise
                share.problem = str(error)
            else:
                share.file = binary.path
                yield share, binary

    def _convert_build(self, build: StoredBuild, files: list[Path]) -> BinaryProfile:
        if not files:
            raise BinaryError(_NOT_FOUND)
        modules = {
            (module, event): each
            for (module, event), each in self._counts.modules.items()
            if module.build_id == build.identity and event == self._event
        }
        if not modules:
            raise NoSamplesError(f"it has no {self._event.name} samples")
        samples = Counter({self._event: sum(each.samples for each in modules.values())})
        folders = [*self._debug_dirs, *(path.parent for path in files[1:])]
        converter = Converter(files[:1], debug_dirs=folders, allow_thin=True, jobs=self._jobs)
        conversion = converter.convert(RecordingCounts(modules, samples))
        self.notes += conversion.notes
        return conversion.binaries[0]


def _whose_source(group: ProgramBuilds) -> str:
    ran = [build.identity for build in group.builds]
    which = "the newest build" if group.target in ran else "which has not run yet"
    if group.target in ran[1:]:
        which = f"but build {short_id(ran[0])} is newer; name that with -b to write for it"
    return f"the profile is for the source of {group.named[group.target]}, {which}"


def _source_of(binary: BinaryProfile) -> tuple[Program, SourceProfile]:
    return binary.program, binary.profile
