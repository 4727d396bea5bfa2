"""The memory profile in one of our own files."""

from autofdo_py.backends.afdo.extensions import MEMORY
from autofdo_py.backends.afdo.profile_file import open_profile
from autofdo_py.memprof.formats import section as memory_section
from autofdo_py.memprof.model import MemoryProfile, MemoryProfileError
from autofdo_py.support.paths import StrPath


def read_memory(path: StrPath, function: str | None = None) -> MemoryProfile:
    """Read a profile's memory section or, through its hash table, the contexts of one function.

    Those are the allocations that the function makes itself, or through calls inlined into it.
    It is given by linkage name, Lua chunk name or hexadecimal GUID.
    """
    with open_profile(path) as directory:
        section = directory.section(MEMORY, verify=function is None)
        if section is None:
            raise MemoryProfileError(
                f"{path} has no memory profile; `run --memprof` or `memprof import` makes one"
            )
        if function is None:
            return memory_section.decode(section)
        memory = memory_section.lookup(section, function)
    if not memory.contexts:
        raise MemoryProfileError(
            f"{path} has no allocation in {function}; give a linkage name, as `show --memory` "
            "lists them"
        )
    return memory
