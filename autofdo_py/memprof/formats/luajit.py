"""The event streams of Tarantool LuaJIT's memory profiler, versions 1 to 3.

Memory follows the sites and the live blocks of the Lua program, not the length of the stream.
"""

import functools
import os
import re
from bisect import bisect_right
from collections import Counter
from dataclasses import asdict, dataclass
from typing import BinaryIO, NoReturn

from autofdo_py.memprof.mem_info import LARGEST_VALUE, LuaSite
from autofdo_py.memprof.memory_profile import Frame, MemoryProfile, MemoryProfileError, Stack

MAGIC = b"ljs"
_EVENTS_MAGIC = b"ljm"
_END = 0x80
_SYMBOL, _ALLOC, _FREE, _REALLOC = range(4)
_VERSIONS = {(1, 1), (1, 2), (2, 2), (3, 3)}  # of the symbols and the events
_SYMBOL_KINDS = {
    1: [LuaSite.LINE],
    2: [LuaSite.LINE, LuaSite.TRACE],
    3: [LuaSite.LINE, LuaSite.C_FUNCTION, LuaSite.TRACE],
}

_U32 = 0xFFFFFFFF
_CHUNK = 1 << 20
_LONGEST_EVENT = 64
_NUMBER = rb"[\x80-\xff]{0,9}+[\x00-\x7f]"  # ULEB128
_ONE_NUMBER = re.compile(_NUMBER)


def read_luajit(file: BinaryIO, start: bytes) -> MemoryProfile:
    """Read a stream, of which `start` has been taken from the file already."""
    return _Parser(file, start).parse()


@functools.lru_cache(maxsize=1 << 14)
def _value(number: bytes) -> int:
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(number))


def _event_patterns(version: int) -> dict[int, re.Pattern[bytes]]:
    """By first byte. The groups are the source with its location, then each further number."""
    locations = {LuaSite.INTERNAL: 0, LuaSite.LINE: 2, LuaSite.C_FUNCTION: 1}
    if version > 1:
        locations[LuaSite.TRACE] = 2 if version == 2 else 1
    return {
        source << 2 | kind: re.compile(
            b"(.%b)%b" % (_NUMBER * location, b"(%b)" % _NUMBER * payload), re.DOTALL
        )
        for source, location in locations.items()
        for kind, payload in ((_ALLOC, 2), (_FREE, 2), (_REALLOC, 4))
    }


@dataclass(slots=True)
class _SiteTotals:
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


class _Sites:
    """Addresses and trace numbers get reused, so an event is placed by the symbols seen so far."""

    def __init__(self) -> None:
        self._memory = MemoryProfile()
        self._totals: dict[Stack, _SiteTotals] = {}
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

    def totals(self, kind: LuaSite, location: list[int]) -> _SiteTotals:
        """The totals of the site that an event names."""
        stack = self._stack(kind, *location)
        return self._totals.get(stack) or self._totals.setdefault(stack, _SiteTotals(kind.value))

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


class _Parser:
    def __init__(self, file: BinaryIO, start: bytes) -> None:
        self._file = file
        self._data = start
        self._position = 0
        self._dropped = 0
        self._sites = _Sites()
        self._placed: dict[bytes, _SiteTotals] = {}
        """By the start of an event, until the next symbol changes what that means."""

    def parse(self) -> MemoryProfile:
        symbols_version = self._header(MAGIC)
        self._opening_symbols(symbols_version)
        version = self._header(_EVENTS_MAGIC)
        if (symbols_version, version) not in _VERSIONS:
            raise _unsupported(f"symbols of version {symbols_version} and events of {version}")
        self._events(version)
        if self._fill(1):
            self._fail("more follows its end")
        return self._sites.profile()

    def _header(self, magic: bytes) -> int:
        *found, version = self._take(7)[:4]
        if bytes(found) != magic:
            self._fail("its events do not follow its symbols")
        if version not in _SYMBOL_KINDS:
            raise _unsupported(f"version {version}")
        return version

    def _opening_symbols(self, version: int) -> None:
        traces = []  # One can come before its prototype.
        while (first := self._take(1)[0]) != _END:
            if first >= len(_SYMBOL_KINDS[version]):
                self._fail("a symbol is of an unknown kind")
            if (kind := _SYMBOL_KINDS[version][first]) == LuaSite.TRACE:
                traces.append(self._trace(version))
            else:
                self._symbol(kind)
        for trace in traces:
            self._sites.add_trace(*trace)

    def _trace(self, version: int) -> tuple[int, int, tuple[int, int]]:
        number, code = self._number(), self._number() if version == 2 else 0
        return number, code, (self._number(), self._number())

    def _symbol(self, kind: int) -> None:
        self._placed.clear()
        if kind == LuaSite.TRACE:
            self._sites.add_trace(*self._trace(3))
            return
        address, name = self._number(), os.fsdecode(self._take(self._number()))
        if kind == LuaSite.LINE:
            self._number()  # its first line
            self._sites.add_prototype(address, name)
        else:
            self._sites.add_c_function(address, name)

    def _events(self, version: int) -> None:
        """This loop runs for millions of events, so addresses are never decoded."""
        patterns, placed = _event_patterns(version), self._placed
        symbols = {kind << 2 | _SYMBOL for kind in _SYMBOL_KINDS[3]} if version == 3 else set()
        live: dict[bytes, _SiteTotals] = {}
        while True:
            if len(self._data) - self._position < _LONGEST_EVENT and not self._fill(_LONGEST_EVENT):
                self._require(1)
            first = self._data[self._position]
            if not (pattern := patterns.get(first)):
                self._position += 1
                if first == _END:
                    return
                if first not in symbols:
                    self._fail("an event is of an unknown kind")
                self._symbol(first >> 2)
                continue
            event = pattern.match(self._data, self._position) or self._fail_in_number()
            self._position = event.end()
            site = placed.get(event[1]) or self._place(event[1])
            address, size, kind = event[2], _value(event[3]), first & 3
            if kind == _ALLOC:
                site.alloc_count += 1
                site.total_size += size
                live[address] = site
                continue
            # A block may be older than the recording.
            if origin := live.pop(address, None):
                origin.released_count += 1
                origin.released_size += size
            if kind == _FREE:
                site.free_count += 1
                site.free_size += size
                continue
            live[event[4]], new_size = site, _value(event[5])
            site.realloc_count += 1
            site.realloc_old_size += size
            site.realloc_new_size += new_size
            if origin:
                origin.resized_count += 1
                origin.resized_size += new_size

    def _place(self, start: bytes) -> _SiteTotals:
        location = [_value(number) for number in _ONE_NUMBER.findall(start, 1)]
        self._placed[start] = self._sites.totals(LuaSite(start[0] >> 2), location)
        return self._placed[start]

    def _number(self) -> int:
        self._fill(_LONGEST_EVENT)
        number = _ONE_NUMBER.match(self._data, self._position) or self._fail_in_number()
        self._position = number.end()
        return _value(number[0])

    def _take(self, size: int) -> bytes:
        self._require(size)
        self._position += size
        return self._data[self._position - size : self._position]

    def _fill(self, size: int) -> bool:
        """Try to have this many bytes at hand."""
        while len(self._data) - self._position < size:
            if not (more := self._file.read(max(_CHUNK, len(self._data) - self._position))):
                return False
            self._dropped += self._position
            self._data, self._position = self._data[self._position :] + more, 0
        return True

    def _require(self, size: int) -> None:
        if not self._fill(size):
            raise MemoryProfileError(
                "the LuaJIT stream is cut short; call misc.memprof.stop() before the program ends"
            )

    def _fail_in_number(self) -> NoReturn:
        self._require(_LONGEST_EVENT)
        self._fail("a number does not end")

    def _fail(self, problem: str) -> NoReturn:
        raise MemoryProfileError(
            f"the LuaJIT stream is damaged near byte {self._dropped + self._position}: {problem}; "
            "record it again"
        )


def _unsupported(what: str) -> MemoryProfileError:
    return MemoryProfileError(
        f"it is a LuaJIT stream with {what}, which cannot be read; record it with a release of "
        "Tarantool that writes version 1, 2 or 3"
    )
