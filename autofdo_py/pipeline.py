"""The stages joined, from address counts to profile files.

1. `samples` has counted the sampled addresses of each module: the `RecordingCounts` given here.
2. `matching` finds the binary of each module, and one event is chosen (`Converter.convert`).
3. `flow` estimates how often each instruction ran (`Converter._build`).
4. `profile` attributes those executions to inline stacks and lines (the same).
5. One of the `backends` encodes the result for its reader (`write_profiles`).
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from autofdo_py.backends import DEFAULT_FORMAT, backend_for
from autofdo_py.backends.afdo.releases import (
    DIALECTS,
    check_release,
    nearest_release,
    releases_reading,
)
from autofdo_py.backends.interface import BinaryProfile, Conversion, EncodeOptions
from autofdo_py.binary.errors import BinaryError, NoDebugInfoError
from autofdo_py.binary.program import open_program
from autofdo_py.flow.branch_stacks import branch_outcomes
from autofdo_py.flow.estimate import Estimator
from autofdo_py.matching.binaries import Match, SameNameError
from autofdo_py.matching.selection import NamedBinaries, NoSamplesError, Opener, SampledBinaries
from autofdo_py.matching.unused_samples import Coverage, busiest_places, unused_places
from autofdo_py.profile.attribution import (
    INSTRUCTIONS_PER_WORKER,
    DecodedUnits,
    build_profile,
    shared_with_identical_code,
)
from autofdo_py.profile.producer import newest_gcc_release, release_that_built
from autofdo_py.samples.counts import (
    GOOD_SAMPLES,
    LEAST_SAMPLES,
    MIN_SAMPLES,
    Event,
    RecordingCounts,
    Unit,
    choose_event,
)
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.output_files import OutputError, check_writable, is_folder, replace_files
from autofdo_py.support.paths import StrPath
from autofdo_py.support.workers import call_in_worker, default_jobs


class TooFewSamplesError(AutofdoError):
    """A profile from so few samples would be mostly chance."""


class Converter:
    """Converts counts for the given binaries, which it checks before any samples are taken.

    With no binaries, it takes the sampled ones that have debug information, leaving out the
    system's own unless `include_system` is set. `branches` asks for a branches section.
    `binary_option` is how messages tell the user to name another binary in place of the given ones.
    """

    def __init__(
        self,
        binaries: Sequence[StrPath] = (),
        *,
        include_system: bool = False,
        debug_dirs: Sequence[StrPath] = (),
        event: str | None = None,
        allow_thin: bool = False,
        branches: bool = False,
        jobs: int | None = None,
        binary_option: str = "-b",
    ) -> None:
        self._branches = branches
        self._event = event
        self._allow_thin = allow_thin
        self._jobs = jobs or default_jobs()
        opener = Opener(debug_dirs, self._jobs)
        self._binaries = (
            NamedBinaries(binaries, opener, binary_option)
            if binaries
            else SampledBinaries(include_system, opener, event)
        )

    def convert(self, counts: RecordingCounts) -> Conversion:
        """Build a profile for each binary that has samples; it is an error if none has."""
        notes = list(counts.warnings)
        matches = self._binaries.select(counts, notes)
        modules = {module for match in matches for module in match.modules}
        samples: Counter[Event] = Counter()
        for (module, event), each in counts.modules.items():
            samples[event] += max(each.samples, 1) * (module in modules)
        event = choose_event(+samples, self._event)
        notes += event_notes(event, set(+samples))

        elsewhere = ""
        if 2 * samples[event] < counts.samples[event]:
            elsewhere = f"most samples are elsewhere: in {busiest_places(counts, event, modules)}"
            notes.append(elsewhere)
        binaries = self._build_all(matches, counts, event, notes)
        if not binaries:
            is_thin = samples[event] < MIN_SAMPLES[event.kind]
            raise (NoSamplesError if is_thin else NoDebugInfoError)(
                f"none of the sampled code in {', '.join(match.path for match in matches)} has "
                f"debug information; {elsewhere or 'compile it with -g, and record again'}"
            )
        least = 0 if self._allow_thin else MIN_SAMPLES[event.kind]
        notes += refuse_thin(binaries, least, elsewhere)
        modules_of = {match.path: match.modules for match in matches}
        used = {each.path: (modules_of[each.path], each.samples) for each in binaries}
        unused = unused_places(counts, event, used)
        return Conversion(
            binaries, event, counts, notes, least, branches=self._branches, unused=unused
        )

    def _build_all(
        self, matches: list[Match], counts: RecordingCounts, event: Event, notes: list[str]
    ) -> list[BinaryProfile]:
        binaries, problems = [], []
        for match in matches:
            try:
                built = self._build(match, counts, event, notes)
            except BinaryError as error:
                if isinstance(self._binaries, NamedBinaries):
                    raise
                problems.append(error)
                notes.append(f"left out: {error}")
                continue
            if built and built.profile.total:
                binaries.append(built)
                notes += match.notes
            else:
                notes.append(
                    f"left out {match.path}: no {event.name} samples in code built with -g"
                )
        if problems and not binaries:
            raise problems[0]
        return binaries

    def _build(
        self, match: Match, counts: RecordingCounts, event: Event, notes: list[str]
    ) -> BinaryProfile | None:
        """Take one binary from address counts, through executions, to its source profile."""
        if not (found := match.place(counts, event)):
            return None
        placed, samples = found
        program = match.disassembler.program
        coverage = Coverage(program, placed, samples)
        if not coverage.usable_samples:
            return None
        notes += coverage.notes()

        estimator = Estimator(match.disassembler, placed, event)
        units = DecodedUnits(program, estimator.code)
        if estimator.infers and self._jobs > 1 and len(estimator.code) >= INSTRUCTIONS_PER_WORKER:
            executions = call_in_worker(estimator.executions, meanwhile=units.read_ahead)
        else:
            executions = estimator.executions()
        executions = replace(
            executions, missed_share=max(executions.missed_share, counts.missed_share)
        )
        outcomes = branch_outcomes(executions, placed, event.kind)

        built = build_profile(units, executions, outcomes, self._jobs)
        sampled = placed.functions(program).tolist()
        by_gcc = {release: n for release, n in built.executed_by_release.items() if release}
        built_by = max(sorted(by_gcc), key=by_gcc.__getitem__, default=None)
        built_by = built_by or newest_gcc_release(program.code.comment_producers)
        return BinaryProfile(
            match.path,
            shared_with_identical_code(built.profile, program, sampled),
            coverage.usable_samples,
            built_by,
            program,
            executions.inferred,
        )


def refuse_thin(binaries: list[BinaryProfile], least: int, elsewhere: str = "") -> list[str]:
    """Raise an error if all together have too few samples; return a note of any that has."""
    samples = sum(binary.samples for binary in binaries)
    if samples < least:
        raise TooFewSamplesError(
            f"only {samples} samples in {', '.join(binary.path for binary in binaries)} (in code "
            f"with debug information), and a profile needs {least}; "
            + (f"{elsewhere}; name the binary that does the work with -b, " if elsewhere else "")
            + f"record at least {math.ceil(least / samples)} times as long, better "
            f"{GOOD_SAMPLES // LEAST_SAMPLES * least // samples} times, or pass --allow-thin"
        )
    thin = [f"{b.path} ({b.samples})" for b in binaries if b.samples < least]
    return [f"too few samples for a profile of its own: {', '.join(thin)}"] if thin else []


def event_notes(chosen: Event, events: set[Event]) -> Iterator[str]:
    """What the user should know about the choice of one event among these."""
    names = Counter(event.name for event in events)

    def label(event: Event) -> str:
        form = "filtered" if event.branches_only else event.kind.value
        return event.name if names[event.name] == 1 else f"{event.name} ({form})"

    if others := sorted(map(label, events - {chosen})):
        yield f"used {label(chosen)}, not {' or '.join(others)}; --event chooses"
    if chosen.unit is Unit.OTHER:
        yield (
            f"{chosen.name} is not known to count branches, instructions or time, "
            "so the profile may not show how often code ran"
        )


@dataclass(frozen=True)
class WrittenProfile:
    """One file, and what went into it."""

    path: Path
    gcc: int | None
    """The release that can read it, if it is in GCC's format."""
    built_by: int | None
    binaries: list[BinaryProfile]
    functions: int
    notes: list[str]
    """What the release cannot use, for the user to read."""


def write_profiles(
    conversion: Conversion,
    output: StrPath = "fbdata.afdo",
    gcc: int | None = None,
    *,
    format: str = DEFAULT_FORMAT,
    extensions: bool = True,
) -> list[WrittenProfile]:
    """Write one profile for all the binaries, or, if `output` is a folder, one for each.

    `gcc` is the release that will read them; by default, the one that built the binaries.
    `format` may also be `llvm` or `folded`. Without `extensions`, a file has GCC's part alone.
    """
    check_output(output, gcc, format)
    backend = backend_for(format)
    groups = {Path(output): conversion.binaries}
    if is_folder(output):
        binaries = [each for each in conversion.binaries if each.samples >= conversion.min_samples]
        if not binaries:
            raise OutputError(
                f"no binary has the {conversion.min_samples} samples that a profile of its own "
                "needs; record for longer, write one file with -o FILE, or pass --allow-thin"
            )
        names = [name + backend.suffix for name in _unique_names(binaries)]
        groups = {Path(output, name): [each] for name, each in zip(names, binaries, strict=True)}
    encoder, options = backend.load(), EncodeOptions(gcc, extensions)
    contents, written = {}, []
    for path, binaries in groups.items():
        part = replace(conversion, binaries=binaries)
        contents[path], functions, release, notes = encoder.encode(part, options)
        written.append(WrittenProfile(path, release, part.built_by, binaries, functions, [*notes]))
    replace_files(contents, backend.kind)
    return written


def check_output(output: StrPath, gcc: int | None = None, format: str = DEFAULT_FORMAT) -> None:
    """Fail now, and not after the samples have been taken, if writing is bound to fail."""
    check_release(gcc)
    check_writable(Path(output), backend_for(format).kind, as_folder=is_folder(output))


def _unique_names(binaries: Iterable[BinaryProfile]) -> list[str]:
    """Name each file after its binary; where names collide, after the path as well."""
    import hashlib

    paths = [Path(binary.path).absolute() for binary in binaries]
    uses = Counter(path.name for path in paths)
    return [
        f"{path.name}-{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
        if uses[path.name] > 1
        else path.name
        for path in paths
    ]


@dataclass(frozen=True)
class LenientOutcome:
    """What `convert_or_warn` did."""

    conversion: Conversion | None = None
    """None if the profile is empty."""
    written: list[WrittenProfile] = field(default_factory=list)
    warning: str = ""


def convert_or_warn(
    converter: Converter, binary: str, counts: RecordingCounts, output: str, version: int | None
) -> LenientOutcome:
    """Write the profile of the converter's one binary, in a file version or in its GCC's own.

    This is for a build system, which wants a file even from a recording that says nothing.
    """
    from autofdo_py.backends.afdo.profile_file import encode_without_counts

    try:
        conversion = converter.convert(counts)
    except (NoSamplesError, SameNameError) as error:
        release = _release_reading(release_that_built(open_program(binary)), version)
        replace_files({Path(output): encode_without_counts(release)})
        return LenientOutcome(warning=f"{output} is empty: {error}")
    (built,) = conversion.binaries
    release = _release_reading(built.built_by, version)
    written = write_profiles(conversion, output, release if version else None)
    if built.samples < MIN_SAMPLES[conversion.event.kind]:
        warning = f"only {built.samples} samples in {binary}; record for longer"
        return LenientOutcome(conversion, written, warning)
    return LenientOutcome(conversion, written)


def _release_reading(built_by: int | None, version: int | None) -> int:
    """Of those that read the version, the nearest to the one that built the binary."""
    readers = releases_reading(version) if version else list(DIALECTS)
    return nearest_release(built_by or max(readers), readers)
