"""The site of an allocation: the first frame of its stack that is not an allocator's wrapper."""

import functools
import re
from collections.abc import Collection

import numpy as np

from autofdo_py.memprof.context_table import ContextTable
from autofdo_py.memprof.memory_profile import MemoryProfile, Stack, allocating_functions
from autofdo_py.profile.name_search import FunctionNameError, resolve, short_name
from autofdo_py.profile.names import demangled

# xmalloc, g_realloc_n, zstrdup, pool_alloc and Arena::allocate, but not alloc_node or handle_new.
_WRAPPER_NAME = re.compile(
    r"(m|c|re)alloc(?!at)|memalign|(str|mem)n?dup|alloc(ate)?(_aligned)?[_\d]*$|operator new",
    re.IGNORECASE,
)
_LIBRARY_NAMESPACES = "std::", "__gnu_cxx::"
_LIBRARY_HEADERS = "/include/c++/"


class Sites:
    """Knows wrappers by their names, by being C++'s standard library, or because the user says."""

    def __init__(self, memory: MemoryProfile, wrappers: Collection[str] = ()) -> None:
        self._memory = memory
        self._named = {_find(memory.names, name, "function") for name in wrappers}
        self._is_wrapper = functools.cache(self._judge)

    def unwrapped(self, stack: Stack) -> Stack:
        """The stack from its site on. One that has nothing but wrappers stays whole."""
        own = (n for n, frame in enumerate(stack) if not self._is_wrapper(*frame[:2]))
        return stack[next(own, 0) :]

    def _judge(self, guid: int, line_offset: int) -> bool:
        name = short_name(self._memory.name_of(guid))
        path, _ = self._memory.source_lines.get((guid, line_offset), ("", 0))
        return (
            guid in self._named
            or name.startswith(_LIBRARY_NAMESPACES)
            or _LIBRARY_HEADERS in path
            or bool(_WRAPPER_NAME.search(name.rpartition("::")[2]))
        )


def allocations_of(
    table: ContextTable, function: str, wrappers: Collection[str] = ()
) -> MemoryProfile:
    """What a function allocates: itself, in calls inlined into it, or through wrappers."""
    names = {frame.guid: table.rest.name_of(frame.guid) for frame in table.frames}
    guid = _find(names, function, "allocation in")
    is_there = np.array([frame.guid == guid for frame in table.frames])[table.stacks]
    memory = table.where(np.logical_or.reduceat(is_there, table.starts)).profile()
    sites = Sites(memory, wrappers)

    def is_own(stack: Stack) -> bool:
        own = sites.unwrapped(stack)
        wrapping = stack[: len(stack) - len(own)]
        return guid in allocating_functions(own) or any(frame.guid == guid for frame in wrapping)

    memory.contexts = {stack: each for stack, each in memory.contexts.items() if is_own(stack)}
    if not memory.contexts:
        raise FunctionNameError(
            f"the profile has no allocation in {demangled(names[guid])}, only in functions that it "
            "calls; --stacks shows them, and --wrapper counts one's allocations for its callers"
        )
    return memory


def _find(names: dict[int, str], wanted: str, what: str) -> int:
    guids = {name: guid for guid, name in names.items()}
    return guids[resolve(wanted, sorted(guids), what)]
