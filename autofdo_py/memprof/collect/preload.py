"""Building the shim that logs allocations, and checking that a program can preload it."""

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

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from autofdo_py.support.errors import AutofdoError

_SOURCES = Path(__file__).with_name("shim")
# With an unwinder of its own, the shim cannot wait for a lock that the program's unwinder holds.
_FLAGS = [
    *("-std=gnu11", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-builtin"),
    *("-fno-strict-aliasing", "-fasynchronous-unwind-tables"),
    *("-shared", "-static-libgcc", "-pthread", "-Wl,-z,now"),
]
_SPECIAL_IN_PRELOAD = re.compile(r"[\s:$]")

_SANITIZERS = re.compile(r"lib(a|hwa|l|t)san\.so.*")
_INTERPRETER = re.compile(rb"#![ \t]*([^\s\0]+)")
_MAX_SCRIPT_DEPTH = 4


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


def check_program(name: str, shim: Path) -> None:
    """Check the program that a command starts with; for a script, its interpreter.

    One that cannot be found or read passes, as starting it will tell more.
    """
    path = shutil.which(name) or ""
    try:
        for _ in range(_MAX_SCRIPT_DEPTH):
            if not Path(path).is_file():
                return
            with Path(path).open("rb") as file, shim.open("rb") as shim_file:
                if script := _INTERPRETER.match(file.read(256)):
                    path = os.fsdecode(script[1])
                elif problem := _problem(path, ELFFile(file), ELFFile(shim_file)):
                    raise ShimError(f"cannot record the allocations of {path}: {problem}")
                else:
                    return
    except (OSError, ELFError):
        return


def _problem(path: str, program: ELFFile, shim: ELFFile) -> str | None:
    if (kind := _kind(program)) != _kind(shim):
        return f"it is {kind} code, and the compiler makes {_kind(shim)}; build it for this host"
    if not any(program.iter_segments("PT_INTERP")):
        return "it is linked statically, so no library can be preloaded; link it without -static"
    if _gains_privileges(path):
        return "it gains privileges, so no library is preloaded; run a plain copy of it"
    needed = _needed(program)
    if others := {name for name in needed if name.startswith("libc.")}.difference(_needed(shim)):
        return f"it uses {min(others)}, and the compiler does not; set CC to the one that built it"
    if sanitizer := next(filter(_SANITIZERS.fullmatch, needed), None):
        return f"it uses {sanitizer}, which must be the first allocator; build without -fsanitize"
    return None


def _kind(elf: ELFFile) -> str:
    return f"{elf.elfclass}-bit {elf.get_machine_arch()}"


def _needed(elf: ELFFile) -> list[str]:
    dynamic = elf.iter_segments("PT_DYNAMIC")
    return [tag.needed for segment in dynamic for tag in segment.iter_tags("DT_NEEDED")]  # type: ignore


def _gains_privileges(path: str) -> bool:
    status = Path(path).stat()
    return bool(
        (status.st_mode & stat.S_ISUID and status.st_uid != os.getuid())
        or (status.st_mode & stat.S_ISGID and status.st_gid != os.getgid())
        or (os.getuid() and "security.capability" in os.listxattr(path))
    )
