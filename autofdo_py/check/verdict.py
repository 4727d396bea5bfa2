"""Judging a profile against the binaries of a build, with a remedy for each fault."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from autofdo_py.backends.afdo.profile_file import ProfileFile, decode_profile, open_profile
from autofdo_py.binary.program import open_program
from autofdo_py.check import DEFAULT_THRESHOLD
from autofdo_py.check.hot_code import CompiledFunctions
from autofdo_py.check.usage import BinaryUsage, UnitUsages, Usage
from autofdo_py.profile.model import Instance, SourceProfile
from autofdo_py.profile.names import listed, standalone_name
from autofdo_py.profile.producer import is_unoptimised
from autofdo_py.profile.stale.binaries import Builds
from autofdo_py.profile.stale.matching import Fate, FunctionMatch
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import StrPath, base_name

HOT_SHARE = 0.01
"""Functions with less of the counts are not named."""
FOREIGN_SHARE = 0.05
"""Unrelated programs can share this much, such as a library's inline functions."""

_RECORD_AGAIN = "record a new profile"
_LIBRARY = re.compile(r"\.so(\.|$)")


@dataclass(frozen=True)
class HotFunction:
    """A hot function that does not get its counts as they were measured."""

    name: str
    share: float
    """Of the profile's counts."""
    state: str
    """`missing`, `rewritten`, `renamed`, `changed`, `cold` or `no profile`."""
    successor: str | None
    """Its new name, if it was renamed."""
    remedy: str | None
    """None if the build has found its counts all the same."""


@dataclass(frozen=True)
class ProfileCheck:
    """What `check_profile` found."""

    verdict: str
    """`good`, `not used`, `stale`, `other program` or `unknown`."""
    reason: str
    remedy: str | None
    binaries: list[BinaryUsage]
    matched_share: float | None
    """Of the counts, those that have a place in the source. None without measured counts."""
    applied_share: float | None
    """Less those of hot code compiled without it and, for -fauto-profile, those that moved."""
    functions: list[HotFunction]
    unchecked_share: float = 0.0
    """Of all counts, those of binaries that were not named. The other shares are of the rest."""

    @property
    def is_partly_used(self) -> bool:
        """Whether the verdict is `not used` although some source files did get the profile."""
        return self.verdict == "not used" and any(b.sources_with_profile for b in self.binaries)


def check_profile(
    profile: StrPath,
    binaries: Sequence[StrPath],
    *,
    threshold: float = DEFAULT_THRESHOLD,
    debug_dirs: Sequence[StrPath] = (),
    jobs: int | None = None,
) -> ProfileCheck:
    """Say whether the binaries were built with a profile, and how much of it fits their source.

    They need debug information, and are not run. At least `threshold` of the counts must apply.
    """
    if not binaries:
        raise AutofdoError("name at least one binary to check")
    return _Checker(profile, list(dict.fromkeys(binaries)), threshold, debug_dirs).check(jobs)


class _Checker:
    def __init__(
        self, path: StrPath, binaries: list[StrPath], threshold: float, debug: Sequence[StrPath]
    ) -> None:
        with open_profile(path) as directory:
            self._file, digest = decode_profile(directory), directory.digest
        if not (self._file.measured or self._file.profile).total:
            raise AutofdoError(f"{path} has no counts; record the program while it does its work")
        self._path, self._threshold = path, threshold
        self._programs = [open_program(binary, debug) for binary in binaries]
        self._units = [UnitUsages(program, digest) for program in self._programs]
        self._binaries = [each.summary() for each in self._units]
        with_it = (each for each in self._binaries if each.usage in (Usage.USED, Usage.UNKNOWN))
        self._is_afdo = any(each.via == "afdo" for each in with_it)
        named = [word for each in self._binaries for word in ("-b", each.path)]
        matched = PurePath(path).with_name(f"matched-{PurePath(path).name}")
        merge = shlex.join(["autofdo-py", "merge", str(path), *named, "-o", str(matched)])
        self._rewrite = f"rewrite the profile for this source with `{merge}`, and rebuild with that"
        flags = shlex.join(["autofdo-py", "flags", str(path)])
        self._rebuild = f"compile every source file afresh with $({flags})"

    def check(self, jobs: int | None) -> ProfileCheck:
        if all(map(is_unoptimised, self._programs)):
            why = "the build is not optimised, and GCC uses no profile at -O0"
            remedy = "check a build with -O2 or higher, such as CMake's RelWithDebInfo"
            return ProfileCheck("not used", why, remedy, self._binaries, None, None, [])
        if not self._file.measured:
            why = f"{self._path} has no measured counts to compare with the source"
            found = self._disuse() or ("unknown", why, "convert its recording again")
            return ProfileCheck(*found, self._binaries, None, None, [])
        match = Builds(*self._programs, jobs=jobs).match(self._file.measured)
        others = _other_binaries(self._file, self._binaries)
        own = [f for f in match.functions if not (others and f.fate is Fate.ELSEWHERE)]
        total = max(sum(each.total for each in own), 1)
        matched = sum(each.matched for each in own) / total
        applied = sum(each.in_place for each in own) / total if self._is_afdo else matched
        functions = [*self._edited(own, total), *self._ill_compiled(match.profile, total)]
        functions.sort(key=lambda each: (-each.share, each.name))
        applied = min(applied, 1 - sum(f.share for f in functions if f.state == "no profile"))
        judged = self._judge(matched, applied, functions)
        unchecked = 1 - sum(each.total for each in own) / max(match.total, 1)
        libraries = [name for name in others if _LIBRARY.search(name)]
        if judged[0] == "good" and libraries and applied * (1 - unchecked) < self._threshold:
            why = f"{unchecked:.1%} of the counts are of binaries that were not checked"
            judged = "unknown", why, f"name {listed(libraries)} with -b too"
        hot = [each for each in functions if each.share >= HOT_SHARE]
        return ProfileCheck(*judged, self._binaries, matched, applied, hot, unchecked)

    def _judge(
        self, matched: float, applied: float, functions: list[HotFunction]
    ) -> tuple[str, str, str | None]:
        """The verdict, its reason and its remedy. A fault outranks what cannot be told."""
        if matched < FOREIGN_SHARE:
            origins = self._file.metadata.binaries if self._file.metadata else ()
            names = ", ".join(sorted({origin.name for origin in origins})) or "another program"
            why = f"only {matched:.0%} of the counts match; the profile was recorded from {names}"
            return "other program", why, "name that program with -b, or record this one"
        if found := self._disuse():
            return found
        shares = {
            state: sum(each.share for each in functions if each.state == state)
            for state in ("no profile", "cold")
        }
        if 1 - shares["no profile"] < self._threshold:
            sources = sum(each.sources for each in self._binaries)
            with_it = sum(each.sources_with_profile for each in self._binaries)
            why = f"{shares['no profile']:.1%} of the counts are of code compiled without it"
            if with_it:
                why = f"it reached {with_it:,} of {sources:,} source files, and {why}"
            return "not used", why, self._rebuild
        if applied < self._threshold:
            why = f"only {applied:.1%} of the counts apply, and {self._threshold:.0%} must"
            return "stale", why, _RECORD_AGAIN if matched < self._threshold else self._rewrite
        if 1 - shares["cold"] < self._threshold:
            why = f"{shares['cold']:.0%} of the counts are of functions placed among cold code"
            return "stale", why, _RECORD_AGAIN
        for binary in self._binaries:
            if binary.usage is Usage.UNKNOWN and binary.option:
                why = f"{binary.path} was built with {binary.option}, which may be another profile"
                return "unknown", why, self._rebuild
            if binary.usage is Usage.UNKNOWN:
                why = f"the debug information of {binary.path} has no options of GCC"
                return "unknown", why, "build it with GCC, and without -gno-record-gcc-switches"
        return "good", f"the profile was used, and {applied:.1%} of its counts apply", None

    def _disuse(self) -> tuple[str, str, str] | None:
        """One binary may rightly lack the profile: the gcda route skips units without samples."""
        usages = {each.usage for each in self._binaries}
        if usages & {Usage.USED, Usage.UNKNOWN}:
            return None
        why = "no source file was compiled with a profile"
        if Usage.OTHER_PROFILE in usages:
            why = "the build used another profile, or an earlier version of this one"
        elif Usage.LINK_ONLY in usages:
            why = "only the link got a profile, and GCC reads one when it compiles a source file"
        return "not used", why, self._rebuild

    def _edited(self, functions: list[FunctionMatch], total: int) -> Iterator[HotFunction]:
        for each in functions:
            if each.total < HOT_SHARE * total or each.fate is Fate.UNCHANGED:
                continue
            state, remedy = each.fate.value, _RECORD_AGAIN
            if each.fate is Fate.ELSEWHERE:
                state, remedy = "missing", f"name its binary with -b, or {_RECORD_AGAIN}"
            is_found = each.matched >= self._threshold * each.total
            yield HotFunction(
                each.function.name,
                each.total / total,
                state,
                each.successor.name if each.successor and each.fate is Fate.RENAMED else None,
                (self._rewrite if self._is_afdo else None) if is_found else remedy,
            )

    def _ill_compiled(self, profile: SourceProfile, total: int) -> Iterator[HotFunction]:
        """`profile` has today's names. A function's share includes what was inlined into it.

        All that lack the profile are given, however small, since together they may have most of it.
        """
        if self._disuse():
            return
        names = {function.name for function in profile.functions}
        pairs = zip(self._programs, self._units, strict=True)
        binaries = [CompiledFunctions(program, units, names) for program, units in pairs]
        files = set[str]().union(*(each.files_without_profile() for each in binaries))
        moved_out = {(d.name, d.line) for d in profile.definitions if base_name(d.path) in files}
        lacking: Counter[str] = Counter()
        for function, body in profile.functions.items():
            share = body.total / total
            if share and any(each.lacks_profile(function) for each in binaries):
                lacking[function.name] += body.total
                continue
            lacking.update(_inlined_totals(body, moved_out))
            if share >= HOT_SHARE and any(each.is_cold(function) for each in binaries):
                is_as_measured = function in (self._file.measured or profile).functions
                remedy = self._rewrite if self._is_afdo and not is_as_measured else _RECORD_AGAIN
                yield HotFunction(function.name, share, "cold", None, remedy)
        for name, count in (+lacking).items():
            yield HotFunction(name, count / total, "no profile", None, self._rebuild)


def _inlined_totals(caller: Instance, wanted: set[tuple[str, int]]) -> Counter[str]:
    """The counts of the inlined functions with these names and lines, and of all within them."""
    totals: Counter[str] = Counter()
    for (_, function), callee in caller.inlined.items() if wanted else ():
        if (standalone_name(function.name), callee.line) in wanted:
            totals[function.name] += callee.total
        elif callee.inlined:
            totals.update(_inlined_totals(callee, wanted))
    return totals


def _other_binaries(file: ProfileFile, binaries: list[BinaryUsage]) -> list[str]:
    """If the profile is of one of these, the others that it is of. Their counts are no loss."""
    recorded = {origin.name for origin in file.metadata.binaries} if file.metadata else set()
    named = {name for each in binaries for name in _names_of(Path(each.path))}
    others = {name for name in recorded if _LIBRARY.split(name)[0] not in named}
    return sorted(others) if others != recorded else []


def _names_of(binary: Path) -> set[str]:
    """A library goes by several names, with and without its version."""
    return {_LIBRARY.split(path.name)[0] for path in (binary, binary.resolve())}
