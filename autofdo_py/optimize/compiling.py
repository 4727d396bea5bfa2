"""Running the user's build with our flags, and checking what it made."""

import filecmp
import os
import shlex
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from autofdo_py.backends.recorded_flags import ProfileOption, profile_option, recorded_flags
from autofdo_py.binary.program import open_program
from autofdo_py.optimize.shell import ShellCommand
from autofdo_py.optimize.snapshot import Snapshot, change_stamp
from autofdo_py.support.errors import AutofdoError

_REMEDY = (
    "--build must compile everything afresh with $CFLAGS or $CXXFLAGS, as in "
    """'make -B CFLAGS="$CFLAGS"', and leave the debug information in"""
)


class BuildError(AutofdoError):
    """The build command succeeded, but did not make what was asked for."""


def compiler_flags(*added: str) -> dict[str, str]:
    """CFLAGS and CXXFLAGS: the user's own, -O2 unless they name a level, -g, and those added."""
    variables = {}
    for name in ("CFLAGS", "CXXFLAGS"):
        own = os.environ.get(name, "")
        level = "" if any(word.startswith("-O") for word in own.split()) else "-O2"
        variables[name] = " ".join(filter(None, (level, own, "-g", *added)))
    return variables


def profile_flag(profile: Path, scratch: Path) -> str:
    """The flag of the afdo route. Unlike those of `build_flags`, it needs no writable cache.

    No quoting suits both make and a bare $CFLAGS, so an awkward path is reached by a link.
    """
    path = profile.absolute()
    if shlex.quote(str(path)) != str(path):
        path = Path(tempfile.mkdtemp(dir=scratch), "profile.afdo")
        path.symlink_to(profile.absolute())
    return f"-fauto-profile={path}"


def build(command: ShellCommand, binaries: Sequence[Path], *added_flags: str) -> None:
    """Run the build, which must write every binary and give it debug information."""
    before = list(map(change_stamp, binaries))
    command.run(compiler_flags(*added_flags))
    for binary, old in zip(binaries, before, strict=True):
        if not binary.is_file():
            raise BuildError(f"{command.role} made no file {binary}; name what it makes with -b")
        if change_stamp(binary) == old:
            raise BuildError(
                f"{command.role} left {binary} as it was, as make does when only flags have "
                f"changed; {_REMEDY}"
            )
        if not open_program(binary).has_debug_info:
            raise BuildError(f"{binary} has no debug information, though -g was passed; {_REMEDY}")


def check_baseline(binaries: Sequence[Path], profile_flags: set[str]) -> None:
    """Refuse a first build that kept objects, or cached flags, from an earlier optimisation."""
    _refuse_stale(binaries, lambda option: option.word in profile_flags or bool(option.digest))


def check_gcda_build(baseline: Snapshot, afdo_flag: str) -> None:
    """Refuse a build that ignored the wrapper, or kept objects from the afdo route.

    A unit without samples is compiled unchanged, and so a whole binary may rightly be.
    """
    _refuse_stale(baseline.copies, lambda option: option.word == afdo_flag)
    for binary, before in baseline.copies.items():
        # The wrapper falls back on -fauto-profile for a unit whose graph it cannot read.
        used = [bool(each and each.digest) for each in map(profile_option, _flags_of_units(binary))]
        if _shows_profile(used, before, binary):
            return
    names = ", ".join(map(str, baseline.copies))
    raise BuildError(f"no source file of {names} was compiled with counts from a .gcda file")


def check_afdo_build(binaries: Sequence[Path], baseline: Snapshot, flag: str) -> Iterator[str]:
    """Refuse a build that ignored the profile; yield a note if it did so in part."""
    for binary in binaries:
        used = [flag in flags for flags in _flags_of_units(binary)]
        if not _shows_profile(used, baseline.copies[binary], binary):
            raise BuildError(f"{flag} did not reach the compiler of {binary}; {_REMEDY}")
        if not all(used):
            yield (
                f"only {sum(used)} of the {len(used)} source files of {binary} were compiled with "
                "the profile; the others are prebuilt, were not rebuilt, or ignore the flags"
            )


def _shows_profile(used: list[bool], before: Path, binary: Path) -> bool:
    """Whether a unit got the profile or, where GCC recorded no flags, the binary has changed."""
    return any(used) if used else not filecmp.cmp(before, binary, shallow=False)


def _refuse_stale(binaries: Iterable[Path], is_stale: Callable[[ProfileOption], bool]) -> None:
    for binary in binaries:
        options = filter(None, map(profile_option, _flags_of_units(binary)))
        if stale := next(filter(is_stale, options), None):
            raise BuildError(f"{binary} still has code compiled with {stale.word}; {_REMEDY}")


def usual_flags(binaries: Iterable[Path]) -> list[str]:
    """The options that GCC recorded for most source files, among those with a profile if any has.

    They show what the build added or overrode, as CMake does with -O3.
    """
    units = Counter(tuple(flags) for binary in binaries for flags in _flags_of_units(binary))
    ranked = [list(flags) for flags, _ in units.most_common()]
    return next(filter(profile_option, ranked), ranked[0] if ranked else [])


def _flags_of_units(binary: Path) -> list[list[str]]:
    return list(recorded_flags(open_program(binary)).sources.values())
