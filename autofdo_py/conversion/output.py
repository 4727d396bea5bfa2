"""Writing conversions as GCC profiles, each file whole or not at all."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from autofdo_py.binary.program import StrPath
from autofdo_py.conversion.converter import BinaryProfile, Conversion
from autofdo_py.errors import AutofdoError
from autofdo_py.formats import gcov
from autofdo_py.formats.adapt import adapt
from autofdo_py.formats.gcc_releases import DIALECTS, nearest_release

_INPUT_MAGICS = {b"\x7fELF": "a binary", b"PERF": "a recording", b"2ELI": "a recording"}


class OutputError(AutofdoError):
    """A profile cannot be written where it was asked for."""


@dataclass(frozen=True)
class WrittenProfile:
    """One file, and what went into it."""

    path: Path
    gcc: int
    """The release that can read it."""
    built_by: int | None
    binaries: list[BinaryProfile]
    functions: int


def write_profiles(
    conversion: Conversion, output: StrPath = "fbdata.afdo", gcc: int | None = None
) -> list[WrittenProfile]:
    """Write one profile for all the binaries, or, if `output` is a folder, one for each.

    `gcc` is the release that will read them; by default, the one that built the binaries.
    """
    check_output(output, gcc)
    if _is_folder(output):
        paths = (Path(output, name) for name in _unique_names(conversion.binaries))
        groups = {path: [each] for path, each in zip(paths, conversion.binaries, strict=True)}
    else:
        groups = {Path(output): conversion.binaries}
    files = [_render(path, binaries, gcc) for path, binaries in groups.items()]
    for written, data in files:
        with _writing(written.path):
            written.path.parent.mkdir(exist_ok=True)
            _replace(written.path, data)
    return [written for written, _ in files]


def check_output(output: StrPath, gcc: int | None = None) -> None:
    """Fail now, and not after the samples have been taken, if writing is bound to fail."""
    if gcc is not None and gcc not in DIALECTS:
        raise OutputError(f"GCC {gcc} is not supported; {min(DIALECTS)} to {max(DIALECTS)} are")
    path = Path(output)
    with _writing(path):
        if path.is_file():
            with path.open("rb") as file:
                if what := _INPUT_MAGICS.get(file.read(4)):
                    raise OutputError(f"the output {path} is {what}; choose another name with -o")
            if _is_folder(output):
                raise OutputError(f"cannot write into {path}: it is a file, not a folder")
        elif path.exists() and not path.is_dir():
            return
        probe = _temporary_name(path / "profile" if path.is_dir() else path.resolve())
        probe.touch(exist_ok=False)
        probe.unlink()


def _render(
    path: Path, binaries: list[BinaryProfile], gcc: int | None
) -> tuple[WrittenProfile, bytes]:
    compiled = [binary for binary in binaries if binary.built_by]
    built_by = max(compiled, key=lambda binary: binary.samples).built_by if compiled else None
    if gcc is None and built_by is None:
        raise OutputError(f"{binaries[0].path} was not built by GCC; name a release with --gcc")
    release = gcc or nearest_release(built_by or 0)
    file = adapt([(binary.profile, binary.built_by) for binary in binaries], release)
    functions = sum(bool(body.counts or body.inlined) for body in file.profile.functions.values())
    return WrittenProfile(path, release, built_by, binaries, functions), gcov.encode(file)


def _is_folder(output: StrPath) -> bool:
    return os.fspath(output).endswith(os.sep) or Path(output).is_dir()


def _unique_names(binaries: Iterable[BinaryProfile]) -> list[str]:
    """Name each file after its binary; for namesakes, after the path as well."""
    import hashlib

    paths = [Path(binary.path).absolute() for binary in binaries]
    uses = Counter(path.name for path in paths)
    return [
        f"{path.name}-{hashlib.sha256(bytes(path)).hexdigest()[:8]}.afdo"
        if uses[path.name] > 1
        else f"{path.name}.afdo"
        for path in paths
    ]


def _replace(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        path.write_bytes(data)
        return
    path = path.resolve()
    temporary = _temporary_name(path)
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            if path.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _temporary_name(path: Path) -> Path:
    return path.with_name(f".autofdo-{os.urandom(6).hex()}.tmp")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write {path}: {error.strerror}; choose another with -o"
        ) from error
