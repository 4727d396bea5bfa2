"""Replacing output files whole or not at all, and only by their own kind."""

import errno
import fcntl
import mmap
import os
import re
import stat
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import StrPath


class OutputKind(NamedTuple):
    """What is being written. It may replace only an empty file or one of the same kind."""

    name: str
    pattern: bytes
    """A regular expression that matches at the start of such a file, and of no other."""
    option: str = "-o"
    """The one that names the file."""
    permissions: int = 0o666
    """Those of a new file, before the umask."""


# The .gcda file of an instrumented program has the same magic, but a time stamp after its version,
# and neither of the section tags that an AutoFDO profile starts with.
PROFILE = OutputKind("an AutoFDO profile", rb"adcg.{4}\0{7}[\xa8\xaa]")
# A counts file is private because it names every program that was sampled.
COUNTS = OutputKind("a counts file", rb"AFDOCNTS", "--counts", 0o600)
LLVM_TEXT = OutputKind("an LLVM sample profile", rb"[^\n]+:\d+:\d+\n \d+(\.\d+)?: ")
# Folded stacks have no header, so every line must be one, and not a comment or `JOBS = 4`.
FOLDED = OutputKind("a file of folded stacks", rb"(?:(?!#)[^\0-\x1f]*(?<! =) \d+\n)++\Z")
# An instrumented profile has the same magic. A memory profile has the MemProf flag in its version,
# and a summary that counts no functions.
LLVM_MEMORY = OutputKind(
    "an LLVM memory profile", rb"\xfflprofi\x81.{7}\x40.{56}\x06\0{7}.{8}\0{8}"
)
MEMORY_YAML = OutputKind("a memory profile in YAML", rb"---\nHeapProfileRecords:")
REPORT = OutputKind("a report", rb"<!doctype html>.{,1000}<title>AutoFDO profile</title>")

_STANDARD_OUTPUT = Path("/dev/stdout")
_WRITE_LOCK = struct.pack("h30x", fcntl.F_WRLCK)  # a `struct flock` for the whole file


class Attributes(NamedTuple):
    """Who owns a file and who may use it, to be carried over to the file that takes its place."""

    status: os.stat_result
    extended: dict[str, bytes]
    """These hold its access control list, its capabilities and its security label."""

    @classmethod
    def of(cls, path: Path) -> "Attributes":
        extended = {}
        with suppress(OSError):  # not every file system has them
            extended = {name: os.getxattr(path, name) for name in os.listxattr(path)}
        return cls(path.stat(), extended)

    def give_to(self, fd: int) -> None:
        """Call this after the last write, which would clear set-ID bits and capabilities.

        Only root may give a file away. An owner or a group that has to stand in for the old one
        does not inherit its set-ID bit, and such a group gets no more access than everyone has.
        """
        old = self.status
        for ids in (-1, old.st_gid), (old.st_uid, -1):
            with suppress(OSError):
                os.fchown(fd, *ids)
        for name, value in self.extended.items():
            with suppress(OSError):
                os.setxattr(fd, name, value)
        new, mode = os.fstat(fd), stat.S_IMODE(old.st_mode)
        if new.st_uid != old.st_uid:
            mode &= ~stat.S_ISUID
        if new.st_gid != old.st_gid:
            mode &= ~(stat.S_ISGID | stat.S_IRWXG) | (mode & stat.S_IRWXO) << 3
        os.fchmod(fd, mode)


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
        if stat.S_ISBLK(mode) or (stat.S_ISREG(mode) and not _is_empty_or(kind, path)):
            raise OutputError(
                f"the output {path} exists and is not {kind.name}; "
                f"choose another name with {kind.option}"
            )
        if not _is_stream(mode):
            probe = _temporary_name(path.resolve() if stat.S_ISDIR(mode) else path.resolve().parent)
            probe.touch(exist_ok=False)
            probe.unlink()


def has_contents(output: Path) -> bool:
    """Whether writing this output would replace a file that is not empty."""
    with _writing(output, PROFILE):
        return stat.S_ISREG(_mode(output)) and output.stat().st_size > 0


@contextmanager
def updating(output: Path) -> Iterator[None]:
    """Hold a profile while it is read and then replaced, so that concurrent updates take turns."""
    while True:
        with ExitStack() as held:
            with _writing(output, PROFILE):
                if stat.S_ISREG(_mode(output)):
                    file = held.enter_context(output.open("r+b"))
                    # Unlike lockf, this also excludes other threads. Unlike flock, it does not
                    # wait for ever under a caller's own `flock PROFILE autofdo-py ...`.
                    fcntl.fcntl(file, fcntl.F_OFD_SETLKW, _WRITE_LOCK)
                    if not os.path.samestat(os.fstat(file.fileno()), output.stat()):
                        continue  # the previous holder has replaced the file that we locked
            yield
            return


def replace_files(contents: Mapping[Path, bytes], kind: OutputKind = PROFILE) -> None:
    """Write files, and their folder if it is new. None is replaced until all are written."""
    with ExitStack() as cleanup:
        staged = {}
        for path, data in contents.items():
            with _writing(path, kind):
                path.parent.mkdir(exist_ok=True)
                check_writable(path, kind)
                if _is_stream(mode := _mode(path)):
                    _write_stream(path, data)
                    continue
                staged[path] = _temporary_name(path.resolve().parent)
                cleanup.callback(staged[path].unlink, missing_ok=True)
                _write_new(staged[path], data, kind, Attributes.of(path) if mode else None)
        for path, temporary in staged.items():
            with _writing(path, kind):
                temporary.replace(path.resolve())


def _is_empty_or(kind: OutputKind, path: Path) -> bool:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return True
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return bool(re.match(kind.pattern, data, re.DOTALL))


def _write_new(path: Path, data: bytes, kind: OutputKind, old: Attributes | None) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else kind.permissions)
    with os.fdopen(fd, "wb") as file:
        file.write(data)
        file.flush()
        if old:
            old.give_to(fd)
        os.fsync(fd)


def _write_stream(path: Path, data: bytes) -> None:
    # Opening /dev/stdout anew would truncate a file that the shell has opened for appending.
    with os.fdopen(os.dup(1), "wb") if path == _STANDARD_OUTPUT else path.open("wb") as stream:
        stream.write(data)


def _mode(path: Path) -> int:
    """The type and permissions of what is there, or 0. Standard output always counts as a pipe."""
    if path == _STANDARD_OUTPUT:
        return stat.S_IFIFO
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
