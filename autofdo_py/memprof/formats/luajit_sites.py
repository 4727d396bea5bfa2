"""What the places in a LuaJIT stream stand for at one moment, and the totals of each."""

from bisect import bisect_right
from collections import Counter
from dataclasses import asdict, dataclass

from autofdo_py.memprof.fields import LARGEST_VALUE, LuaSite
from autofdo_py.memprof.model import Frame, MemoryProfile, Stack

_U32 = 0xFFFFFFFF


@dataclass(slots=True)
class Totals:
    """Named as the fields of a memory profile."""

    lua_site: int
    alloc_count: int = 0
    total_size: int = 0
    realloc_count: int = 0
    realloc_new_size: int = 0
    realloc_old_size: int = 0
    free_count: int = 0
    free_size: int = 0
    released_count: int = 0
    released_size: int = 0
    resized_count: int = 0
    resized_size: int = 0


class Sites:
    """Addresses and trace numbers get reused, so an event is placed by the symbols seen so far."""

    def __init__(self) -> None:
        self._memory = MemoryProfile()
        self._totals: dict[Stack, Totals] = {}
        self._chunks: dict[int, str] = {}
        self._c_names: dict[int, str] = {}
        self._c_starts: list[int] = []
        self._traces: dict[tuple[int, int], tuple[int, tuple[str, int] | None]] = {}
        """By number and code address: the earlier uses of the number, and the chunk and line."""
        self._uses: Counter[int] = Counter()

    def add_prototype(self, address: int, chunk: str) -> None:
        self._chunks[address] = chunk

    def add_c_function(self, address: int, name: str) -> None:
        if self._c_names.get(address) != name:
            self._c_names[address] = name
            self._c_starts.clear()

    def add_trace(self, number: int, code: int, start: tuple[int, int] | None) -> None:
        """`start` is a prototype and a line. `code` is 0 in streams that do not give it."""
        place = start and (self._chunk(start[0]), start[1])
        self._traces[number, code] = self._uses[number], place
        self._uses[number] += 1

    def totals(self, kind: LuaSite, location: list[int]) -> Totals:
        """The totals of the site that an event names."""
        stack = self._stack(kind, *location)
        return self._totals.get(stack) or self._totals.setdefault(stack, Totals(kind.value))

    def profile(self) -> MemoryProfile:
        for stack, totals in self._totals.items():
            statistics = {name: min(n, LARGEST_VALUE) for name, n in asdict(totals).items()}
            self._memory.add_context(stack, statistics)
        return self._memory

    def _stack(self, kind: LuaSite, first: int = 0, second: int = 0) -> Stack:
        if kind == LuaSite.INTERNAL:
            return (self._frame("INTERNAL"),)
        if kind == LuaSite.LINE:
            return (self._frame(self._chunk(first), second),)
        if kind == LuaSite.C_FUNCTION:
            return (self._frame(self._c_name(first)),)
        if (first, second) not in self._traces:
            self.add_trace(first, second, None)
        earlier_uses, start = self._traces[first, second]
        trace = self._frame(f"TRACE [{first}]", earlier_uses, is_inline=bool(start))
        return (trace, self._frame(*start)) if start else (trace,)

    def _frame(self, name: str, line: int = 0, is_inline: bool = False) -> Frame:
        return Frame(self._memory.add_name(name), line & _U32, 0, is_inline)

    def _chunk(self, prototype: int) -> str:
        return self._chunks.get(prototype) or f"=LFUNC {prototype:#x}"

    def _c_name(self, address: int) -> str:
        starts = self._c_starts = self._c_starts or sorted(self._c_names)
        below = bisect_right(starts, address)
        return (self._c_names[starts[below - 1]] if below else "") or f"CFUNC {address:#x}"
