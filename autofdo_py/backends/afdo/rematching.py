"""Reading profile files as if they had been measured on the source of a later build."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autofdo_py.backends.afdo.profile_file import ProfileFile, read_profile
from autofdo_py.backends.afdo.releases import nearest_release
from autofdo_py.binary.program import open_program
from autofdo_py.profile.names import demangled, listed
from autofdo_py.profile.producer import is_unoptimised, release_that_built
from autofdo_py.profile.stale.binaries import Builds
from autofdo_py.profile.stale.matching import Fate, MatchedProfile
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import StrPath

LEAST_MATCHED = 0.01
"""Of the counts. Unrelated programs have this much in common, in `main` and in headers."""
_FATES = {
    "edited": {Fate.CHANGED},
    "renamed": {Fate.RENAMED},
    "rewritten or gone, so left without counts": {Fate.REWRITTEN, Fate.MISSING},
    "of other binaries, so kept as they are": {Fate.ELSEWHERE},
}


class UnmatchedProfileError(AutofdoError):
    """A profile cannot be rewritten for a binary."""


class Rematcher:
    """`notes` say what became of each file that was read."""

    def __init__(
        self, binaries: Sequence[StrPath], debug_dirs: Sequence[StrPath], jobs: int | None
    ) -> None:
        programs = [open_program(binary, debug_dirs) for binary in binaries]
        if program := next(filter(is_unoptimised, programs), None):
            raise UnmatchedProfileError(
                f"{program.code.path} was compiled without optimisation, so its debug information "
                "marks no statements to match; build it with -O2 -g"
            )
        self._builds = Builds(*programs, jobs=jobs)
        self._ids = {(program.code.build_id or b"").hex() for program in programs}
        self._names = ", ".join(map(str, binaries))
        built_by = release_that_built(programs[0])
        self.release = nearest_release(built_by) if built_by else None
        self.notes: dict[StrPath, list[str]] = {}

    def read(self, path: StrPath) -> ProfileFile:
        """GCC's part stays as it is, since merging makes it anew from the measured counts."""
        file = read_profile(path)
        if not (file.measured and file.measured.total):
            if not file.profile.total:
                return file
            raise UnmatchedProfileError(
                f"{path} has no measured counts, whose columns matching needs; "
                "convert its recording again"
            )
        sampled = {each.build_id for each in file.metadata.binaries} if file.metadata else set()
        matched = self._builds.match(file.measured, has_run=self._ids <= sampled - {""})
        if matched.matched_share < LEAST_MATCHED:
            raise UnmatchedProfileError(
                f"{path} is not a profile of {self._names}: {matched.matched_share:.1%} of its "
                "counts match; name a build of the profiled program with -b"
            )
        self.notes[path] = [
            f"{matched.matched_share:.1%} of the counts of {path} match {self._names}",
            *_fates(matched),
        ]
        if file.memory is not None:
            self.notes[path].append(f"the memory profile in {path} keeps its old lines")
        if file.profile.branches:
            file.profile.branches = matched.profile.branches_by_site()
        return replace(file, measured=matched.profile)


def _fates(matched: MatchedProfile) -> Iterator[str]:
    for words, fates in _FATES.items():
        if functions := [each for each in matched.functions if each.fate in fates]:
            names = [
                demangled(each.function.name)
                + (f" to {demangled(now.name)}" if now and each.fate is Fate.RENAMED else "")
                for each in functions
                for now in [each.successor]
            ]
            share = sum(each.total for each in functions) / matched.total
            yield f"{words} ({share:.1%}): {listed(names, 3)}"
