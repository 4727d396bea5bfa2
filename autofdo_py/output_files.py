"""Replacing output files whole or not at all."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from autofdo_py.errors import AutofdoError
from autofdo_py.paths import StrPath


class OutputKind(NamedTuple):
    """What is being written."""

    option: str
    """The one that names the file."""
    magic: bytes = b""
    """Set for a kind that is also an input, and so may replace a file of its own kind."""


PROFILE = OutputKind("-o", b"adcg")
TEXT = OutputKind("-o")
COUNTS = OutputKind("--counts", b"AFDO")
LLVM_PROFILE = OutputKind("-o", b"\xfflpr")

_INPUT_MAGICS = {
    b"\x7fELF": "is a binary",
    b"PERF": "is a recording",
    b"2ELI": "is a recording",
    b"\x81rfo": "is a raw memory profile",
    b"SQLi": "is a database",
    **{b"ljs%c" % version: "is a LuaJIT stream" for version in (1, 2, 3)},
    PROFILE.magic: "is an AutoFDO profile",
    COUNTS.magic: "holds counts",
    LLVM_PROFILE.magic: "is an LLVM profile",
}
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".f", ".f90", ".s")


class OutputError(AutofdoError):
    """An output cannot be written where it was asked for."""


def is_folder(output: StrPath) -> bool:
    """Whether an output takes a profile for each binary."""
    return os.fspath(output).endswith(os.sep) or os.path.isdir(output)  # noqa: PTH112 (never raises)


def check_writable(path: Path, kind: OutputKind = PROFILE, *, as_folder: bool = False) -> None:
    """Raise an error unless a file can be written here, or, for a folder, in here."""
    with _writing(path, kind):
        mode = _mode(path)
        if mode and stat.S_ISDIR(mode) != as_folder:
            code = errno.ENOTDIR if as_folder else errno.EISDIR
            raise OSError(code, os.strerror(code))
        if mode and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        magic = first_bytes(path, kind)[:4]
        is_source = magic and path.suffix.lower() in _SOURCE_SUFFIXES
        what = _INPUT_MAGICS.get(magic, "is source code" if is_source else "")
        if what and magic != kind.magic:
            raise OutputError(f"the output {path} {what}; choose another name with {kind.option}")
        if not _is_stream(mode):
            probe = _temporary_name(path.resolve() if stat.S_ISDIR(mode) else path.resolve().parent)
            probe.touch(exist_ok=False)
            probe.unlink()


def spare_inputs(output: StrPath, inputs: Iterable[StrPath]) -> None:
    """Raise an error if the output is one of some inputs, which have no magic to know them by."""
    for each in inputs:
        with suppress(OSError):
            if Path(output).is_file() and Path(output).samefile(each):
                raise OutputError(f"the output {output} is also an input; choose another name")


def first_bytes(output: Path, kind: OutputKind = PROFILE) -> bytes:
    """Enough of the file that an output would replace to tell its kind, if there is one."""
    with _writing(output, kind):
        if not stat.S_ISREG(_mode(output)):
            return b""
        with output.open("rb") as file:
            return file.read(8)


def replace_files(contents: Mapping[Path, bytes], kind: OutputKind = PROFILE) -> None:
    """Write files, and their folder if it is new. None is replaced until all are written."""
    with ExitStack() as cleanup:
        staged = {}
        for path, data in contents.items():
            with _writing(path, kind):
                path.parent.mkdir(exist_ok=True)
                check_writable(path, kind)
                if _is_stream(mode := _mode(path)):
                    path.write_bytes(data)
                    continue
                staged[path] = _temporary_name(path.resolve().parent)
                cleanup.callback(staged[path].unlink, missing_ok=True)
                _write_new(staged[path], data, mode)
        for path, temporary in staged.items():
            with _writing(path, kind):
                temporary.replace(path.resolve())


def save_near(data: bytes, suffix: str, output: StrPath) -> Path | None:
    """Write a new, private file beside an output, or else among the temporary files, if we can."""
    is_stream = os.path.exists(output) and not (os.path.isfile(output) or os.path.isdir(output))  # noqa: PTH110, PTH112, PTH113 (they never raise)
    for folder in [Path(output).parent] * (not is_stream) + [None]:
        with suppress(OSError):
            return _write_private(data, suffix, folder)
    return None


def _write_private(data: bytes, suffix: str, folder: Path | None) -> Path:
    import tempfile

    fd, name = tempfile.mkstemp(prefix="autofdo-", suffix=suffix, dir=folder)
    try:
        with os.fdopen(fd, "wb") as file:
            file.write(data)
    except OSError:
        Path(name).unlink()
        raise
    return Path(name)


def _write_new(path: Path, data: bytes, mode: int) -> None:
    with path.open("xb") as file:
        if mode:
            os.fchmod(file.fileno(), stat.S_IMODE(mode))
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _mode(path: Path) -> int:
    """The type and permissions of what is there, or 0."""
    try:
        return path.stat().st_mode
    except FileNotFoundError:
        return 0


def _is_stream(mode: int) -> bool:
    """A pipe or a device is written to, since it cannot be replaced."""
    return bool(mode) and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def _temporary_name(folder: Path) -> Path:
    return folder / f".autofdo-{os.urandom(6).hex()}.tmp"


@contextmanager
def _writing(path: Path, kind: OutputKind) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"cannot write {path}: {error.strerror}; choose another with {kind.option}"
        ) from error
