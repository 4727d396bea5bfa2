"""Refusing, before it starts, a program that would ignore the shim or fail with it."""

import os
import re
import shutil
import stat
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from autofdo_py.memprof.collect.building import ShimError

_SANITIZERS = re.compile(r"lib(a|hwa|l|t)san\.so.*")
_INTERPRETER = re.compile(rb"#![ \t]*([^\s\0]+)")
_MAX_SCRIPT_DEPTH = 4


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
