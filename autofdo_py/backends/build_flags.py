"""The compiler flags that apply a profile, by either of GCC's two readers."""

import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from autofdo_py.backends.afdo.adapt import NothingHotError, adapt
from autofdo_py.backends.afdo.profile_file import (
    ProfileFile,
    decode_profile,
    encode_profile,
    open_profile,
)
from autofdo_py.backends.afdo.releases import DIALECTS, name_readers, nearest_release
from autofdo_py.backends.gcda import GCDA_RELEASES
from autofdo_py.backends.gcda.profile_index import index_files
from autofdo_py.backends.gcda.wrapper_script import SCRIPT_NAME, script_files
from autofdo_py.profile.model import SourceProfile
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import StrPath

CACHE_NAME = "autofdo-py/flags"
_COMPILER_SECONDS = 60
_LEAST_SAMPLES = 2.5


class FlagsError(AutofdoError):
    """A profile cannot be applied as asked."""


@dataclass(frozen=True)
class BuildFlags:
    """What to add to CFLAGS, CXXFLAGS and FFLAGS."""

    words: list[str]
    """None needs quoting."""
    via: str
    """`gcda` for -fprofile-use, or `afdo` for -fauto-profile."""
    gcc: int
    notes: list[str]


def build_flags(
    profile: StrPath,
    cc: str | int | None = None,
    via: str = "auto",
    keep_gcda: StrPath | None = None,
) -> BuildFlags:
    """Prepare a profile for `cc`, a compiler or a GCC release: by default $CC, or else `gcc`.

    The flags name a copy in the user's cache, which is named after its contents, so a changed
    profile gives changed flags. With `keep_gcda`, the build leaves its .gcda files in that folder.
    """
    if via not in ("auto", "gcda", "afdo"):
        raise FlagsError(f"there is no route {via}; choose auto, gcda or afdo")
    with open_profile(profile) as directory:
        file, digest = decode_profile(directory), directory.digest
    try:
        gcc = cc if isinstance(cc, int) else gcc_release(cc or os.environ.get("CC") or "gcc")
    except FlagsError as error:
        raise FlagsError(f"{error}; name the build's GCC with --cc") from error
    obstacle = ""
    if not file.measured:
        obstacle = f"{profile} has no measured counts; convert its recording again"
    elif gcc not in GCDA_RELEASES:
        obstacle = (
            f".gcda files are written for GCC {GCDA_RELEASES[0]} to {GCDA_RELEASES[-1]}, not {gcc}"
        )
    if obstacle and (via == "gcda" or keep_gcda):
        raise FlagsError(obstacle)
    if keep_gcda and via == "afdo":
        raise FlagsError("the afdo route has no .gcda files to keep")
    if obstacle or via == "afdo":
        file, notes = _for_release(file, profile, gcc)
        folder = _cached(digest, {"profile.afdo": encode_profile(file, extensions=False)})
        notes += [f"using -fauto-profile: {obstacle}"] * (via == "auto")
        return BuildFlags([f"-fauto-profile={folder / 'profile.afdo'}"], "afdo", gcc, notes)
    measured = file.measured or SourceProfile()
    settings = str(gcc), str(least_total(file)), _made_folder(keep_gcda) if keep_gcda else ""
    # A unit without samples must lose the file that an earlier build has kept.
    files = script_files(measured, settings, tries_every_unit=bool(keep_gcda))
    try:  # GCC's part is only for a unit whose graph cannot be read
        file, _ = _for_release(file, profile, gcc)
    except NothingHotError:
        file = ProfileFile(DIALECTS[gcc].file_version, SourceProfile(), 0)
    files["profile.afdo"] = encode_profile(file, extensions=False)
    folder = _cached(digest, files, index_files(measured))
    return BuildFlags(["-wrapper", f"/bin/sh,{folder / SCRIPT_NAME}"], "gcda", gcc, [])


def gcc_release(cc: str) -> int:
    """The major release of a compiler, which may be a command such as `ccache gcc`."""
    try:
        command = [*shlex.split(cc), "-E", "-dM", "-xc", os.devnull]
        macros = subprocess.check_output(
            command, stderr=subprocess.DEVNULL, timeout=_COMPILER_SECONDS
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise FlagsError(f"{cc} does not work") from error
    found = re.search(rb"__GNUC__ (\d+)", macros)
    if not found or b"__clang__" in macros:
        raise FlagsError(f"{cc} is not GCC")
    return int(found[1])


def _for_release(file: ProfileFile, path: StrPath, gcc: int) -> tuple[ProfileFile, list[str]]:
    release = nearest_release(gcc)
    if file.measured:
        adapted, notes = adapt(file.measured, release)
        parts = adapted.version, adapted.profile, adapted.hot_threshold
        return ProfileFile(*parts, measured=file.measured), notes
    if file.version != DIALECTS[release].file_version:
        raise FlagsError(
            f"{path} is for {name_readers(file.version)}, not GCC {gcc}, and has no measured "
            "counts to rewrite; convert its recording again"
        )
    if not file.profile.total:
        raise FlagsError(f"{path} has no counts; record the program while it does its work")
    return file, []


def least_total(file: ProfileFile) -> int:
    """A function whose counts add up to less was seen in only a sample or two."""
    samples = sum(each.samples for each in file.metadata.binaries) if file.metadata else 0
    return round(_LEAST_SAMPLES * file.measured.total / samples) if file.measured and samples else 0


def _made_folder(folder: StrPath) -> str:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FlagsError(f"cannot make {folder}: {error.strerror}") from error
    return str(Path(folder).absolute())


def _cached(digest: str, files: dict[str, bytes], index: dict[str, bytes] | None = None) -> Path:
    """Return a lasting folder that holds these files.

    Its name starts with the profile's digest, which GCC then records in each object for `check`.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", CACHE_NAME)
    if not re.fullmatch(r"/[\w./+@-]*", str(cache)):
        raise FlagsError(
            f"CFLAGS cannot hold the path {cache}; "
            "set XDG_CACHE_HOME to an absolute path without spaces or punctuation"
        )
    # The digest stands for the index, whose pickles need not be the same each time.
    key = hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
    folder = cache / f"{digest}-{key}"
    try:
        cache.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            folder.mkdir(exist_ok=True)
            for name, contents in (files | (index or {})).items():
                Path(scratch, name).write_bytes(contents)
                Path(scratch, name).replace(folder / name)
    except OSError as error:
        raise FlagsError(
            f"cannot write to {cache}: {error.strerror}; set XDG_CACHE_HOME"
        ) from error
    return folder
