"""Reading and replacing the memory profile in an AutoFDO file, whose other parts are kept."""

from pathlib import Path

from autofdo_py.backends.afdo import format as afdo
from autofdo_py.backends.afdo.extensions import MEMORY, Directory, attach
from autofdo_py.backends.afdo.profile_file import encode_without_counts, open_profile
from autofdo_py.memprof.context_table import ContextTable
from autofdo_py.memprof.formats import section as memory_section
from autofdo_py.memprof.memory_profile import (
    MemoryProfile,
    MemoryProfileError,
)
from autofdo_py.support.output_files import (
    check_writable,
    has_contents,
    is_folder,
    replace_files,
    updating,
)
from autofdo_py.support.paths import StrPath


def read_memory(path: StrPath, function: str | None = None) -> MemoryProfile:
    """Read a profile's memory section or, through its hash table, the contexts of one function.

    Those are the allocations that the function makes itself, or through calls inlined into it.
    It is given by linkage name, Lua chunk name or hexadecimal GUID.
    """
    if function is None:
        return read_memory_table(path).profile()
    with open_profile(path) as directory:
        memory = memory_section.lookup(_section(directory, path, verify=False), function)
    if not memory.contexts:
        raise MemoryProfileError(
            f"{path} has no allocation in {function}; give a linkage name, as "
            "`show --memory --json` lists them"
        )
    return memory


def read_memory_table(path: StrPath) -> ContextTable:
    """Read a profile's whole memory section, as columns."""
    with open_profile(path) as directory:
        return memory_section.decode_table(_section(directory, path, verify=True))


def _section(directory: Directory, path: StrPath, verify: bool) -> memoryview:
    if (section := directory.section(MEMORY, verify=verify)) is None:
        raise MemoryProfileError(
            f"{path} has no memory profile; `run --memprof` or `memprof import` makes one"
        )
    return section


def write_memory_profile(
    memory: MemoryProfile, output: StrPath = "fbdata.afdo", gcc: int | None = None
) -> tuple[Path, bool]:
    """Return the file written, and whether it already had execution counts, which are kept.

    Without any, it is for release `gcc`, by default the newest. A folder gets `memory.afdo`.
    """
    path = Path(output, "memory.afdo") if is_folder(output) else Path(output)
    if has_contents(path):
        check_writable(path)
    with updating(path):
        if has_counts := has_execution_counts(path):
            with open_profile(path) as directory:
                data = with_memory_section(directory, memory_section.encode(memory))
        else:
            data = encode_without_counts(gcc, memory)
        replace_files({path: data})
    return path, has_counts


def has_execution_counts(output: Path) -> bool:
    """Whether there is a profile at this path, with any function in it."""
    if not has_contents(output):
        return False
    with open_profile(output) as directory:
        return bool(afdo.decode(bytes(directory.bare)).profile.functions)


def with_memory_section(directory: Directory, section: bytes) -> bytes:
    """The file with this memory section, and all else as it was."""
    return attach(directory.bare, {**directory.sections(), MEMORY: section})
