"""From address counts and binaries to source profiles."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from autofdo_py.binary.errors import BinaryError, NoDebugInfoError
from autofdo_py.binary.program import Program
from autofdo_py.flow.branch_stacks import branch_outcomes
from autofdo_py.flow.estimate import estimate_executions
from autofdo_py.matching.binaries import Match
from autofdo_py.matching.coverage import Coverage, busiest_places
from autofdo_py.matching.selection import NamedBinaries, NoSamplesError, Opener, SampledBinaries
from autofdo_py.profile.attribution import build_profile, share_with_identical_code
from autofdo_py.profile.model import SourceProfile
from autofdo_py.profile.producer import newest_gcc_release
from autofdo_py.samples.counts import Event, RecordingCounts, Unit
from autofdo_py.samples.recordings import choose_event
from autofdo_py.samples.sufficiency import GOOD_SAMPLES, LEAST_SAMPLES, MIN_SAMPLES
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import StrPath
from autofdo_py.support.workers import default_jobs

if TYPE_CHECKING:
    from autofdo_py.memprof.memory_profile import MemoryProfile


class TooFewSamplesError(AutofdoError):
    """A profile from so few samples would be mostly chance."""


@dataclass(frozen=True)
class BinaryProfile:
    """The profile of one binary, and where it came from."""

    path: str
    profile: SourceProfile
    samples: int
    """Those in code that has debug information."""
    built_by: int | None
    """The GCC release that compiled most of the executed code."""
    program: Program
    inferred: bool = False
    """The counts were fitted to the control-flow graph, and not read off branch stacks."""


@dataclass(frozen=True)
class Conversion:
    """The profiles of one or more binaries, all from one event."""

    binaries: list[BinaryProfile]
    event: Event
    counts: RecordingCounts
    notes: list[str]
    """What was chosen or left out along the way, for the user to read."""
    min_samples: int = 0
    """A binary with fewer can be part of a combined profile, but gets none of its own."""
    memory: "MemoryProfile | None" = None
    """Goes into every file that is written."""
    branches: bool = False
    """Whether the files get a branches section."""


class Converter:
    """Converts counts for the given binaries, which it checks before any samples are taken.

    With no binaries, it takes the sampled ones that have debug information, leaving out the
    system's own unless `include_system` is set. `branches` asks for a branches section.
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
    ) -> None:
        self._branches = branches
        self._event = event
        self._allow_thin = allow_thin
        self._jobs = jobs or default_jobs()
        opener = Opener(debug_dirs, self._jobs)
        self._binaries = (
            NamedBinaries(binaries, opener)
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
        return Conversion(binaries, event, counts, notes, least, branches=self._branches)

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
            if built and any(body.total for body in built.profile.functions.values()):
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
        if not (found := match.place(counts, event)):
            return None
        placed, samples = found
        program = match.disassembler.program
        coverage = Coverage(program, placed, samples)
        if not coverage.usable_samples:
            return None
        notes += coverage.notes()
        executions = estimate_executions(match.disassembler, placed, event)
        executions = replace(
            executions, missed_share=max(executions.missed_share, counts.missed_share)
        )
        outcomes = branch_outcomes(executions, placed, event.kind)
        built = build_profile(program, executions, outcomes, self._jobs)
        share_with_identical_code(built.profile, program, placed.functions(program).tolist())
        by_gcc = {release: n for release, n in built.executed_by_release.items() if release}
        built_by = max(sorted(by_gcc), key=by_gcc.__getitem__, default=None)
        built_by = built_by or newest_gcc_release(program.code.comment_producers)
        return BinaryProfile(
            match.path,
            built.profile,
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
