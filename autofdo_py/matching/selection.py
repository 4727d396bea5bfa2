"""Choosing the binaries to convert: those that were named, or those that a recording names."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import BinaryError
from autofdo_py.binary.program import open_program
from autofdo_py.matching.binaries import Match, match_binary
from autofdo_py.matching.unused_samples import where_samples_are
from autofdo_py.samples.counts import RecordingCounts, module_samples
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import StrPath

SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
NOTABLE_SHARE = 0.01
"""A binary that nobody named is left out in silence if it has less of the samples than this."""


class NoSamplesError(AutofdoError):
    """The recording has no samples in the binary."""


class Opener(NamedTuple):
    """How binaries are opened."""

    debug_dirs: Sequence[StrPath]
    jobs: int

    def open(self, path: StrPath, code_candidates: Iterable[str] = ()) -> Disassembler:
        """Raises an error if the binary has no debug information."""
        disassembler = Disassembler(open_program(path, self.debug_dirs, code_candidates), self.jobs)
        _ = disassembler.program.debug_info
        return disassembler


class NamedBinaries:
    """Binaries that the user has named, and that are checked at once."""

    def __init__(self, paths: Sequence[StrPath], opener: Opener, option: str) -> None:
        self._opener = opener
        self._option = option
        # Only the recording can say where the code of a separate debug file is.
        self._opened = {p: None if _is_debug_file(p) else opener.open(p) for p in paths}

    def select(self, counts: RecordingCounts, notes: list[str]) -> list[Match]:
        """Return those with samples, of which there must be one."""
        recorded_paths = sorted({module.path for module, _ in counts.modules})
        matches = [
            match_binary(counts, opened or self._opener.open(path, recorded_paths), self._option)
            for path, opened in self._opened.items()
        ]
        absent = [match for match in matches if not match.modules]
        if len(absent) == len(matches):
            raise _no_samples(absent, counts, self._option)
        for match in absent:
            notes += [f"left out {match.path}: no samples", *match.notes]
        return _distinct(matches)


class SampledBinaries:
    """The binaries at the paths in a recording, as far as they can be converted."""

    def __init__(self, include_system: bool, opener: Opener, event: str | None):
        self._include_system = include_system
        self._opener = opener
        self._event = event

    def select(self, counts: RecordingCounts, notes: list[str]) -> list[Match]:
        """Return them busiest first; there must be one."""
        samples: Counter[str] = Counter()
        for module, number in module_samples(counts, self._event).items():
            samples[module.path] += number * (not module.is_kernel)
        matches, problems = [], []
        for path, number in sorted((+samples).items(), key=lambda item: (-item[1], item[0])):
            if is_system_file(path) and not self._include_system:
                continue
            try:
                _require_here(path)
                matches.append(_with_samples(match_binary(counts, self._opener.open(path)), counts))
            except AutofdoError as error:
                problems.append(error)
                if number >= NOTABLE_SHARE * samples.total():
                    notes.append(f"left out: {error}")
        if problems and not matches:
            raise problems[0]
        if not matches:
            raise NoSamplesError(
                f"no samples in a program of your own: {where_samples_are(counts)}"
            )
        return _distinct(matches)


def _with_samples(match: Match, counts: RecordingCounts) -> Match:
    if not match.modules:
        raise _no_samples([match], counts)
    return match


def _no_samples(
    matches: list[Match], counts: RecordingCounts, option: str = "-b"
) -> NoSamplesError:
    reason = "; ".join(note for match in matches for note in match.notes)
    paths = ", ".join(match.path for match in matches)
    return NoSamplesError(f"no samples in {paths}: {reason or where_samples_are(counts, option)}")


def _require_here(path: str) -> None:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a closed folder)
        raise BinaryError(f"{path} was sampled, but is not here; name a copy of it with -b")


def _is_debug_file(path: StrPath) -> bool:
    elf = ElfFile(path)
    return elf.has_section(".debug_info") and not (elf.has_code or elf.is_relocatable)


def _distinct(matches: list[Match]) -> list[Match]:
    """A binary named twice, or by two paths, still counts once."""
    kept: list[Match] = []
    for match in matches:
        if match.modules and not any(match.modules & each.modules for each in kept):
            kept.append(match)
    return kept


def is_system_file(path: str) -> bool:
    """Whether a binary came with the system, and is left out unless it is asked for."""
    within = PurePath(path).is_relative_to
    return any(map(within, SYSTEM_FOLDERS)) and not (within("/usr/local") or within("/usr/src"))
