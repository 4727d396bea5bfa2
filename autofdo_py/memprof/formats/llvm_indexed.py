"""Reading the memory part of a profile that `llvm-profdata merge` wrote."""

import functools
from collections.abc import Iterator

from autofdo_py.memprof.formats.llvm_layout import FRAME, HAS_MEMPROF, BlockLayout, reading, words
from autofdo_py.memprof.model import (
    CallSite,
    Frame,
    MemoryProfile,
    MemoryProfileError,
    Stack,
    implied_call_sites,
)

_NEWEST_VERSION = 4
_LEAST_OFFSET = 24  # Version 0 has no number, and starts with an offset instead.


def read_indexed(data: bytes) -> tuple[MemoryProfile, list[str]]:
    """Return the profile, which has no names, and notes on what was left out."""
    with reading("merge the raw profile again"):
        _, header_version, _, _, _, start = words(data, 0, 6)
        if not header_version & HAS_MEMPROF:
            raise MemoryProfileError(
                "it is an LLVM profile with no memory profile in it; merge it from the raw "
                "profile of a -fmemory-profile build"
            )
        section = _Section(data, start)
        memory = section.read()
    left_out = ["its profile of accesses to static data is left out"]
    return memory, left_out if section.has_data_accesses else []


class _Section:
    def __init__(self, data: bytes, start: int) -> None:
        self._data = data
        self._position = start
        self._stack = functools.cache(self._read_stack)
        self._frame = functools.cache(self._read_frame)
        self._version = self._take() if words(data, start, 1)[0] < _LEAST_OFFSET else 0
        if self._version > _NEWEST_VERSION:
            raise MemoryProfileError(
                f"its memory profile is of version {self._version}, and only 0 to "
                f"{_NEWEST_VERSION} can be read; merge the raw one with --memprof-version=3"
            )
        self.has_data_accesses = False
        if self._version >= 3:
            self._stack_array, _, self._records = (self._take() for _ in range(3))
        else:
            self._records, _, frame_table = (self._take() for _ in range(3))
            self._frame_places = {key: at for key, at, _ in self._items(frame_table)}
        if self._version == 2:
            _, stack_table = self._take(), self._take()
            items = self._items(stack_table, has_key_length=False)
            self._stack_places = {key: (at, size // 8) for key, at, size in items}
        if self._version == 4:
            self.has_data_accesses = bool(self._take())
            self._take_list("Q", self._take("I"))  # the summary
        self._block = BlockLayout(self._take_list("Q", self._take()))
        self._frame_array = self._position

    def read(self) -> MemoryProfile:
        memory = MemoryProfile()
        # A context recurs under each function that its leaf is inlined into. Within one record it
        # recurs when profiles were merged.
        first_holders: dict[Stack, int] = {}
        for guid, start, _ in self._items(self._records):
            self._position = start
            for _ in range(self._take()):
                stack = self._take_stack()
                if first_holders.setdefault(stack, guid) == guid:
                    memory.add_context(stack, self._block.read(self._data, self._position))
                self._position += self._block.struct.size
            for _ in range(self._take()):
                site = CallSite(guid, self._take_stack())
                callees = self._take_list("Q", self._take()) if self._version == 4 else ()
                memory.add_call_site(site, frozenset(callees))
        for site in implied_call_sites(memory):
            if not memory.call_sites.get(site):
                memory.call_sites.pop(site, None)
        return memory

    def _items(self, table: int, has_key_length: bool = True) -> Iterator[tuple[int, int, int]]:
        """The key of each item of a hash table, and the position and size of its data."""
        data, head = self._data, 4 if has_key_length else 3
        buckets, unread = words(data, table, 2)
        for position in filter(None, words(data, table + 16, buckets)):
            (count,) = words(data, position, 1, "H")
            position += 2
            for _ in range(count):
                hashed, *_, size, key = words(data, position, head)
                if hashed != key:
                    raise ValueError("one of its hash tables is damaged")
                yield key, position + 8 * head, size
                position += 8 * head + size
            unread -= count
        if unread:
            raise ValueError("one of its hash tables is damaged")

    def _take(self, code: str = "Q") -> int:
        return self._take_list(code, 1)[0]

    def _take_list(self, code: str, count: int) -> tuple[int, ...]:
        values = words(self._data, self._position, count, code)
        self._position += count * (8 if code == "Q" else 4)
        return values

    def _take_stack(self) -> Stack:
        if self._version >= 2:
            stack = self._stack(self._take("Q" if self._version == 2 else "I"))
        else:
            stack = tuple(map(self._frame, self._take_list("Q", self._take())))
        if not stack:
            raise ValueError("it has an empty call stack")
        return stack

    def _read_stack(self, key: int) -> Stack:
        if self._version == 2:
            return tuple(map(self._frame, words(self._data, *self._stack_places[key])))
        position = self._stack_array + 4 * key
        (depth,) = words(self._data, position, 1, "I")
        frames = []
        for _ in range(depth):
            position += 4
            (element,) = words(self._data, position, 1, "i")
            if element < 0:  # The rest is shared with another stack, further on.
                position -= 4 * element
                (element,) = words(self._data, position, 1, "I")
            frames.append(self._frame(element))
        return tuple(frames)

    def _read_frame(self, key: int) -> Frame:
        if self._version < 3:
            return Frame(*FRAME.unpack_from(self._data, self._frame_places[key]))
        position = self._frame_array + FRAME.size * key
        if position >= self._stack_array:
            raise ValueError("a call stack names a frame that it lacks")
        return Frame(*FRAME.unpack_from(self._data, position))
