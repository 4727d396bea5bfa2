"""From address counts and binaries to source profiles."""

import math
import operator
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import PurePath

from autofdo_py.aggregate.counts import Event, Module, RecordingCounts, SampleKind
from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import BinaryError, NoDebugInfoError
from autofdo_py.binary.program import Program, StrPath, open_program
from autofdo_py.conversion.matching import (
    MismatchError,
    NoSamplesError,
    find_modules,
    where_samples_are,
)
from autofdo_py.conversion.recordings import choose_event, module_samples
from autofdo_py.errors import AutofdoError
from autofdo_py.flow.estimate import estimate_executions
from autofdo_py.flow.samples import PlacedCounts
from autofdo_py.profile.builder import build_profile
from autofdo_py.profile.model import SourceProfile
from autofdo_py.profile.producer import newest_gcc_release
from autofdo_py.workers import default_jobs

MIN_SAMPLES = {SampleKind.IP: 100, SampleKind.SPE: 100, SampleKind.BRANCH_STACK: 10}
GOOD_SAMPLES = 5_000
SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")


class TooFewSamplesError(AutofdoError):
    """A profile from so few samples would be mostly chance."""


@dataclass(frozen=True)
class BinaryProfile:
    """The profile of one binary, and where it came from."""

    path: str
    profile: SourceProfile
    samples: int
    built_by: int | None
    """The GCC release that compiled most of the executed code."""


@dataclass(frozen=True)
class Conversion:
    """The profiles of one or more binaries, all from one event."""

    binaries: list[BinaryProfile]
    event: Event
    counts: RecordingCounts
    notes: list[str]
    """What was chosen or left out along the way, for the user to read."""


@dataclass(frozen=True)
class _Found:
    disassembler: Disassembler
    modules: set[Module]


class Converter:
    """Converts counts for the given binaries, which it checks before any samples are taken.

    With no binaries, it takes the sampled ones that have debug information, leaving out the
    system's own unless `include_system` is set.
    """

    def __init__(
        self,
        binaries: Sequence[StrPath] = (),
        *,
        include_system: bool = False,
        debug_dirs: Sequence[StrPath] = (),
        event: str | None = None,
        allow_thin: bool = False,
        jobs: int | None = None,
    ) -> None:
        self._include_system = include_system
        self._debug_dirs = debug_dirs
        self._event = event
        self._allow_thin = allow_thin
        self._jobs = jobs or default_jobs()
        # Only the recording can say where the code of a separate debug file is.
        self._given = {p: self._open(p) if ElfFile(p).has_code else None for p in binaries}

    def convert(self, counts: RecordingCounts) -> Conversion:
        """Build a profile for each binary that has samples; it is an error if none has."""
        notes = list(counts.warnings)
        found = self._find_given(counts, notes) if self._given else self._discover(counts, notes)
        modules = {module for each in found for module in each.modules}
        samples: Counter[Event] = Counter()
        for (module, event), each in counts.modules.items():
            samples[event] += each.samples * (module in modules)
        if not +samples:
            raise NoSamplesError(f"no samples in {_paths(found)}: {where_samples_are(counts)}")
        event = choose_event(+samples, self._event)
        if others := sorted({other.name for other in +samples if other != event}):
            notes.append(f"used {event.name}, not {' or '.join(others)}; --event chooses")
        self._refuse_thin(samples[event], event, _paths(found))

        built = [p for each in found if (p := self._build(each, counts, event))]
        binaries = [each for each in built if any(i.total for i in each.profile.functions.values())]
        if not binaries:
            raise NoDebugInfoError(
                f"none of the sampled code in {_paths(found)} has debug information; "
                "compile it with -g, and record again"
            )
        empty = {each.disassembler.program.code.path for each in found} - {b.path for b in binaries}
        notes += [f"left out {path}: no samples in code compiled with -g" for path in sorted(empty)]
        return Conversion(binaries, event, counts, notes)

    def _open(self, path: StrPath, code_candidates: Iterable[str] = ()) -> Program:
        program = open_program(path, self._debug_dirs, code_candidates)
        _ = program.debug_info  # raises if there is none
        return program

    def _find_given(self, counts: RecordingCounts, notes: list[str]) -> list[_Found]:
        recorded_paths = sorted({module.path for module, _ in counts.modules})
        found: list[_Found] = []
        absent = []
        for path, opened in self._given.items():
            disassembler = Disassembler(opened or self._open(path, recorded_paths))
            try:
                _add_new(found, _Found(disassembler, find_modules(counts, disassembler)))
            except NoSamplesError as error:
                absent.append(error)
                notes.append(f"left out {os.fspath(path)}: no samples")
        if not found:
            raise absent[0]
        return found

    def _discover(self, counts: RecordingCounts, notes: list[str]) -> list[_Found]:
        samples = module_samples(counts, self._event)
        found: list[_Found] = []
        problems = []
        for path in dict.fromkeys(m.path for m, _ in samples.most_common() if not m.is_kernel):
            if _is_system_file(path) and not self._include_system:
                continue
            try:
                disassembler = Disassembler(self._open(path))
                _add_new(found, _Found(disassembler, find_modules(counts, disassembler)))
            except (BinaryError, MismatchError) as error:
                problems.append(error)
                if sum(n for m, n in samples.items() if m.path == path) * 100 >= samples.total():
                    notes.append(f"left out: {error}")
        if problems and not found:
            raise problems[0]
        if not found:
            raise NoSamplesError(
                f"no samples in a program of your own: {where_samples_are(counts)}"
            )
        return found

    def _refuse_thin(self, samples: int, event: Event, paths: str) -> None:
        least = MIN_SAMPLES[event.kind]
        if samples < least and not self._allow_thin:
            raise TooFewSamplesError(
                f"only {samples} samples in {paths}, and a profile needs {least}; record at least "
                f"{math.ceil(least / samples)} times as long, better {GOOD_SAMPLES // samples} "
                "times, or pass --allow-thin"
            )

    def _build(self, found: _Found, counts: RecordingCounts, event: Event) -> BinaryProfile | None:
        parts = [
            (m, c) for (m, e), c in counts.modules.items() if e == event and m in found.modules
        ]
        if not parts:
            return None
        program = found.disassembler.program
        total = reduce(operator.add, (each for _, each in parts))
        placed = PlacedCounts.of(total, parts[0][0], program)
        if not len(placed.functions(program)):
            return None
        executions = estimate_executions(found.disassembler, placed, event)
        built = build_profile(program, executions, self._jobs)
        by_gcc = {release: n for release, n in built.executed_by_release.items() if release}
        built_by = max(sorted(by_gcc), key=by_gcc.__getitem__, default=None)
        built_by = built_by or newest_gcc_release(program.code.comment_producers)
        return BinaryProfile(program.code.path, built.profile, total.samples, built_by)


def _add_new(found: list[_Found], candidate: _Found) -> None:
    """A binary named twice, or by two paths, still counts once."""
    if not any(candidate.modules & each.modules for each in found):
        found.append(candidate)


def _is_system_file(path: str) -> bool:
    within = PurePath(path).is_relative_to
    return any(map(within, SYSTEM_FOLDERS)) and not (within("/usr/local") or within("/usr/src"))


def _paths(found: list[_Found]) -> str:
    return ", ".join(each.disassembler.program.code.path for each in found)
