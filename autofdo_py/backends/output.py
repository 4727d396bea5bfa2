"""Writing conversions as profiles: one for all binaries, or one for each."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from autofdo_py.backends.afdo.profile_file import encode_profile
from autofdo_py.backends.afdo.releases import check_release, nearest_release
from autofdo_py.backends.afdo.rendering import gcc_profile
from autofdo_py.backends.suffixes import SUFFIXES
from autofdo_py.pipeline import BinaryProfile, Conversion
from autofdo_py.support.output_files import (
    FOLDED,
    LLVM_TEXT,
    PROFILE,
    OutputError,
    OutputKind,
    check_writable,
    is_folder,
    replace_files,
)
from autofdo_py.support.paths import StrPath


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
    format: str = "gcov",
    extensions: bool = True,
) -> list[WrittenProfile]:
    """Write one profile for all the binaries, or, if `output` is a folder, one for each.

    `gcc` is the release that will read them; by default, the one that built the binaries.
    `format` may also be `llvm` or `folded`. Without `extensions`, a file has GCC's part alone.
    """
    check_output(output, gcc, format)
    groups = {Path(output): conversion.binaries}
    if is_folder(output):
        binaries = [each for each in conversion.binaries if each.samples >= conversion.min_samples]
        if not binaries:
            raise OutputError(
                f"no binary has the {conversion.min_samples} samples that a profile of its own "
                "needs; record for longer, write one file with -o FILE, or pass --allow-thin"
            )
        names = [name + SUFFIXES[format] for name in _unique_names(binaries)]
        groups = {Path(output, name): [each] for name, each in zip(names, binaries, strict=True)}
    files = [
        _for_gcc(path, conversion, binaries, gcc, extensions)
        if format == "gcov"
        else _as_text(path, binaries, format)
        for path, binaries in groups.items()
    ]
    replace_files({written.path: data for written, data in files}, _kind(format))
    return [written for written, _ in files]


def check_output(output: StrPath, gcc: int | None = None, format: str = "gcov") -> None:
    """Fail now, and not after the samples have been taken, if writing is bound to fail."""
    check_release(gcc)
    if format not in SUFFIXES:
        raise OutputError(f"there is no format {format}; choose one of: {', '.join(SUFFIXES)}")
    check_writable(Path(output), _kind(format), as_folder=is_folder(output))


def _kind(format: str) -> OutputKind:
    return {"gcov": PROFILE, "llvm": LLVM_TEXT, "folded": FOLDED}[format]


def _for_gcc(
    path: Path,
    conversion: Conversion,
    binaries: list[BinaryProfile],
    gcc: int | None,
    extensions: bool,
) -> tuple[WrittenProfile, bytes]:
    built_by = _built_by(binaries)
    if gcc is None and built_by is None:
        raise OutputError(f"{binaries[0].path} was not built by GCC; name a release with --gcc")
    release = gcc or nearest_release(built_by or 0)
    file, notes = gcc_profile(conversion, binaries, release)
    written = WrittenProfile(path, release, built_by, binaries, len(file.profile.counted), notes)
    return written, encode_profile(file, extensions)


def _as_text(
    path: Path, binaries: list[BinaryProfile], format: str
) -> tuple[WrittenProfile, bytes]:
    from autofdo_py.backends.text import encode_folded, encode_llvm

    profiles = [binary.profile for binary in binaries]
    names = {f.name for each in profiles for f, body in each.functions.items() if body.total}
    written = WrittenProfile(path, None, _built_by(binaries), binaries, len(names), [])
    return written, encode_llvm(profiles) if format == "llvm" else encode_folded(profiles)


def _built_by(binaries: list[BinaryProfile]) -> int | None:
    compiled = [binary for binary in binaries if binary.built_by]
    return max(compiled, key=lambda binary: binary.samples).built_by if compiled else None


def _unique_names(binaries: Iterable[BinaryProfile]) -> list[str]:
    """Name each file after its binary; for namesakes, after the path as well."""
    import hashlib

    paths = [Path(binary.path).absolute() for binary in binaries]
    uses = Counter(path.name for path in paths)
    return [
        f"{path.name}-{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
        if uses[path.name] > 1
        else path.name
        for path in paths
    ]
