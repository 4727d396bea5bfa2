"""Compiling the shim with the user's compiler, once, into a folder that only they can write."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import stat
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from autofdo_py.support.errors import AutofdoError

_SOURCES = Path(__file__).with_name("shim")
# With an unwinder of its own, the shim cannot wait for a lock that the program's unwinder holds.
_FLAGS = [
    *("-std=gnu11", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-builtin"),
    *("-fno-strict-aliasing", "-fasynchronous-unwind-tables"),
    *("-shared", "-static-libgcc", "-pthread", "-Wl,-z,now"),
]
_SPECIAL_IN_PRELOAD = re.compile(r"[\s:$]")


class ShimError(AutofdoError):
    """Allocations cannot be recorded on this host, or of this program."""


def build_shim() -> Path:
    """Return the library to preload, which is compiled unless it is in the cache."""
    compiler = _find_compiler()
    shim = _cache_folder() / f"shim-{_fingerprint(compiler)}.so"
    if shim.exists():
        return shim
    try:
        with tempfile.TemporaryDirectory(dir=shim.parent) as folder:
            built = Path(folder, shim.name)
            command = [*compiler, *_FLAGS, str(_SOURCES / "shim.c"), "-o", str(built), "-ldl"]
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
            )
            if done.returncode or not built.exists():
                raise _failure(compiler, _first_error(done.stderr))
            with built.open("rb") as file:
                os.fsync(file.fileno())
            built.replace(shim)
    except OSError as error:
        raise _failure(compiler, str(error)) from error
    return shim


def _find_compiler() -> list[str]:
    chosen = os.environ.get("CC", "").strip()
    with suppress(ValueError):
        for name, *options in [shlex.split(chosen)] if chosen else [["cc"], ["gcc"]]:
            if path := shutil.which(name):
                return [path, *options]
    missing = f"CC is {chosen}, which is not a program" if chosen else "there is no cc or gcc"
    raise ShimError(
        f"recording allocations needs a C compiler, and {missing}; install gcc, or set CC to one"
    )


def _fingerprint(compiler: list[str]) -> str:
    """Hosts of several kinds may share a home folder, so the C library counts too."""
    status = Path(compiler[0]).stat()
    host = platform.machine(), platform.libc_ver()
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))]
    facts = compiler, status.st_size, status.st_mtime_ns, _FLAGS, host, sources
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    name = f"autofdo-py-{os.geteuid()}"
    spares = [Path(folder, name) for folder in dict.fromkeys([tempfile.gettempdir(), "/var/tmp"])]
    candidates = [Path(cache, "autofdo-py/shim"), *spares]
    for folder in candidates:
        with suppress(OSError):
            if folder.is_absolute() and not _SPECIAL_IN_PRELOAD.search(str(folder)):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if _is_private(folder) and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
                    return folder
    raise ShimError(
        f"none of {', '.join(map(str, candidates))} is a private folder from which a library can "
        "be loaded; set XDG_CACHE_HOME to one of your own, with no space or colon in its path"
    )


def _is_private(folder: Path) -> bool:
    """Whether it is ours alone, and nobody else could put another folder in its place."""
    own = folder.lstat()
    parents = [parent.stat() for parent in folder.resolve().parents]
    return (own.st_uid, own.st_mode & 0o170077) == (os.geteuid(), stat.S_IFDIR) and all(
        each.st_uid in (0, own.st_uid) and (each.st_mode & stat.S_ISVTX or not each.st_mode & 0o002)
        for each in parents
    )


def _first_error(output: str) -> str:
    lines = output.splitlines() or ["it gave no reason"]
    return next((line for line in lines if "error" in line), lines[0])


def _failure(compiler: list[str], reason: str) -> ShimError:
    return ShimError(
        f"{shlex.join(compiler)} could not build the library that records allocations ({reason}); "
        "install the C library's headers, or set CC to a 64-bit GCC or clang"
    )
