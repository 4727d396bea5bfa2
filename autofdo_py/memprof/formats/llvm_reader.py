"""Reading LLVM's raw and indexed memory profiles.

A program built with clang's -fmemory-profile writes a raw profile when it exits, and
`llvm-profdata merge` symbolizes that into an indexed one.
"""

import functools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from autofdo_py.memprof.context_table import Columns, Indices, runs_of
from autofdo_py.memprof.mem_info import FIELDS_BY_TAG, HISTOGRAM_TAG, Statistics, llvm_verdict
from autofdo_py.memprof.memory_profile import (
    CallSite,
    Frame,
    MemoryProfile,
    MemoryProfileError,
    Stack,
    implied_call_sites,
)
from perfparse.byte_reader import ByteReader

RAW_MAGIC = b"\x81rforpm\xff"
INDEXED_MAGIC = b"\xfflprofi\x81"
HAS_MEMPROF = 1 << 62
"""In the version word of an indexed profile."""
FRAME = struct.Struct("<QII?")

FIELD_CODES = dict(enumerate("IQQQQIIIIQIIIIIIIIQQIIQIIIQ", 1))
"""The `struct` code of each field of a MemInfoBlock, by tag."""

_RAW_HEADER = struct.Struct("<8s5Q")
_SEGMENT = struct.Struct("<4Q32s")
_LAST_TAGS = {3: 25, 4: HISTOGRAM_TAG, 5: HISTOGRAM_TAG}  # by version

_NEWEST_VERSION = 4  # of the memory part of an indexed profile
_LEAST_OFFSET = 24  # Version 0 has no number, and starts with an offset instead.
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


class BlockLayout:
    """A MemInfoBlock with the fields of a schema."""

    def __init__(self, tags: Sequence[int]) -> None:
        if unknown := [tag for tag in tags if tag not in FIELD_CODES]:
            raise MemoryProfileError(
                f"it is damaged, or has a field ({unknown[0]}) that is newer than LLVM 22; "
                "merge the raw profile without --memprof-full-schema"
            )
        # The histogram's field is a pointer into the process that wrote it.
        self.names = [FIELDS_BY_TAG[tag].name for tag in tags if tag != HISTOGRAM_TAG]
        codes = ("8x" if tag == HISTOGRAM_TAG else FIELD_CODES[tag] for tag in tags)
        self.struct = struct.Struct("<" + "".join(codes))

    def read(self, reader: ByteReader[bytes]) -> Statistics:
        """The block's statistics, with LLVM's verdict on them."""
        statistics = dict(zip(self.names, reader.read(self.struct), strict=True))
        statistics["verdict"] = llvm_verdict(statistics)
        return statistics


def _array_at(
    data: bytes | memoryview, position: int, count: int, code: str = "Q"
) -> tuple[int, ...]:
    return struct.unpack_from(f"<{count}{code}", data, position)


@contextmanager
def _reporting_damage(remedy: str) -> Iterator[None]:
    """Both formats are full of offsets. Following a bad one raises one of these errors."""
    try:
        yield
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise MemoryProfileError(f"it is cut short or damaged; {remedy}") from error


class Segment(NamedTuple):
    """The code of one module of the process."""

    start: int
    end: int
    load_bias: int
    build_id: bytes


class Dump(NamedTuple):
    """What one process wrote at one time, with a row for each context."""

    segments: list[Segment]
    runtime_addresses: NDArray[np.uint64]
    """All stacks, one after the other, each leaf first. An address lies inside its call."""
    depths: Indices
    columns: Columns
    histograms: dict[int, tuple[int, ...]]


def read_raw(data: memoryview) -> Iterator[Dump]:
    """Read a raw profile. A file can hold several dumps, one after the other."""
    start = 0
    while start < len(data):
        with _reporting_damage("the program may not have finished writing it, so run it again"):
            magic, version, size, *offsets = _RAW_HEADER.unpack_from(data, start)
            if magic != RAW_MAGIC:
                raise MemoryProfileError(f"what follows byte {start} is not a raw profile")
            if version not in _LAST_TAGS:
                raise MemoryProfileError(
                    f"it is a raw profile of version {version}, and only 3 to 5 can be read; "
                    "import what its own release of llvm-profdata merges it into"
                )
            if not _RAW_HEADER.size <= size <= len(data) - start:
                raise ValueError
            dump = _read_dump(data[start : start + size], version, *offsets)
        yield dump
        start += size


def _read_dump(data: memoryview, version: int, *offsets: int) -> Dump:
    segments_at, blocks_at, stacks_at = offsets
    segments = []
    for index in range(_array_at(data, segments_at, 1)[0]):
        position = segments_at + 8 + index * _SEGMENT.size
        start, end, load_bias, size, build_id = _SEGMENT.unpack_from(data, position)
        segments.append(Segment(start, end, load_bias, build_id[:size]))
    columns, histograms = _read_blocks(data, version, blocks_at)
    addresses, depths = _read_stacks(data[stacks_at:], columns.pop("stack_id"))
    wide = {**columns, "alloc_count": columns["alloc_count"].astype(np.uint64)}
    columns["verdict"] = llvm_verdict(wide).astype(np.uint8)
    return Dump(segments, addresses, depths, columns, histograms)


def _read_blocks(
    data: memoryview, version: int, start: int
) -> tuple[Columns, dict[int, tuple[int, ...]]]:
    tags = range(1, _LAST_TAGS[version] + 1)
    names = {tag: FIELDS_BY_TAG[tag].name for tag in tags if tag != HISTOGRAM_TAG}
    entry = np.dtype(
        [("stack_id", "<Q"), *((names.get(t, ""), f"<{FIELD_CODES[t]}") for t in tags)]
    )
    size = entry.itemsize
    read_length = struct.Struct(f"<{size - 12}xI8x").unpack_from
    positions, histograms = [], {}
    position = start + 8
    for row in range(min(_array_at(data, start, 1)[0], len(data))):
        positions.append(position)
        (length,) = read_length(data, position)
        position += size
        if length and version > 3:
            histograms[row], position = _read_histogram(data, version, position, length)
    entries = sliding_window_view(np.frombuffer(data, np.uint8), min(size, len(data)))[positions]
    rows = entries.reshape(-1).view(entry)
    return {n: rows[n] for n in ("stack_id", *names.values())}, histograms


def _read_histogram(
    data: memoryview, version: int, start: int, length: int
) -> tuple[tuple[int, ...], int]:
    """Return the counts and the position after them."""
    if version == 4:
        return _array_at(data, start, length), start + 8 * length
    # A 12-bit mantissa under a 4-bit exponent.
    counts = tuple((n & 0xFFF) << (n >> 12) for n in _array_at(data, start, length, "H"))
    return counts, start + 2 * length


def _read_stacks(
    data: memoryview, wanted: NDArray[np.unsignedinteger]
) -> tuple[NDArray[np.uint64], Indices]:
    """The addresses and depths of the stacks with these ids."""
    table = np.frombuffer(data, "<u8", len(data) // 8)
    word_at = table.item
    positions = []
    position = 1
    for _ in range(word_at(0)):
        positions.append(position)
        position += 2 + word_at(position + 1)
    starts = np.array(positions, np.intp)
    starts = starts[table[starts].argsort()]
    order = wanted.argsort()
    found = np.empty_like(order)
    found[order] = starts[table[starts].searchsorted(wanted[order])]
    if position > len(table) or (table[found] != wanted).any():
        raise ValueError
    depths = table[found + 1].astype(np.intp)
    return runs_of(table, found + 2, depths), depths


def read_indexed(data: bytes) -> tuple[MemoryProfile, list[str]]:
    """Return the profile, which has no names, and notes on what was left out."""
    with _reporting_damage("merge the raw profile again"):
        _, header_version, _, _, _, start = _array_at(data, 0, 6)
        if not header_version & HAS_MEMPROF:
            raise MemoryProfileError(
                "it is an LLVM profile with no memory profile in it; merge it from the raw "
                "profile of a -fmemory-profile build"
            )
        section = _IndexedReader(data, start)
        memory = section.read()
    left_out = ["its profile of accesses to static data is left out"]
    return memory, left_out if section.has_data_accesses else []


class _IndexedReader:
    def __init__(self, data: bytes, start: int) -> None:
        self._data = data
        self._reader = reader = ByteReader(data, ValueError)
        reader.position = start
        self._stack = functools.cache(self._read_stack)
        self._frame = functools.cache(self._read_frame)
        self._version = self._word() if _array_at(data, start, 1)[0] < _LEAST_OFFSET else 0
        if self._version > _NEWEST_VERSION:
            raise MemoryProfileError(
                f"its memory profile is of version {self._version}, and only 0 to "
                f"{_NEWEST_VERSION} can be read; merge the raw one with --memprof-version=3"
            )
        self.has_data_accesses = False
        if self._version >= 3:
            self._stack_array, _, self._records = reader.words(3)
        else:
            self._records, _, frame_table = reader.words(3)
            self._frame_places = {key: at for key, at, _ in self._items(frame_table)}
        if self._version == 2:
            _, stack_table = reader.words(2)
            items = self._items(stack_table, has_key_length=False)
            self._stack_places = {key: (at, size // 8) for key, at, size in items}
        if self._version == 4:
            self.has_data_accesses = bool(self._word())
            reader.words(*reader.read(_U32))  # the summary
        self._block = BlockLayout(self._counted_words())
        self._frame_array = self._reader.position

    def read(self) -> MemoryProfile:
        memory = MemoryProfile()
        # A context recurs under each function that its leaf is inlined into. Within one record it
        # recurs when profiles were merged.
        first_holders: dict[Stack, int] = {}
        for guid, start, _ in self._items(self._records):
            self._reader.position = start
            for _ in range(self._word()):
                stack = self._take_stack()
                if first_holders.setdefault(stack, guid) == guid:
                    memory.add_context(stack, self._block.read(self._reader))
                else:
                    self._reader.position += self._block.struct.size
            for _ in range(self._word()):
                site = CallSite(guid, self._take_stack())
                callees = self._counted_words() if self._version == 4 else ()
                memory.add_call_site(site, frozenset(callees))
        for site in implied_call_sites(memory):
            if not memory.call_sites.get(site):
                memory.call_sites.pop(site, None)
        return memory

    def _items(self, table: int, has_key_length: bool = True) -> Iterator[tuple[int, int, int]]:
        """The key of each item of a hash table, and the position and size of its data."""
        data, head = self._data, 4 if has_key_length else 3
        buckets, unread = _array_at(data, table, 2)
        for position in filter(None, _array_at(data, table + 16, buckets)):
            (count,) = _array_at(data, position, 1, "H")
            position += 2
            for _ in range(count):
                hashed, *_, size, key = _array_at(data, position, head)
                if hashed != key:
                    raise ValueError("one of its hash tables is damaged")
                yield key, position + 8 * head, size
                position += 8 * head + size
            unread -= count
        if unread:
            raise ValueError("one of its hash tables is damaged")

    def _word(self) -> int:
        word: int = self._reader.read(_U64)[0]
        return word

    def _counted_words(self) -> tuple[int, ...]:
        return self._reader.words(self._word())

    def _take_stack(self) -> Stack:
        if self._version >= 2:
            stack = self._stack(*self._reader.read(_U64 if self._version == 2 else _U32))
        else:
            stack = tuple(map(self._frame, self._counted_words()))
        if not stack:
            raise ValueError("it has an empty call stack")
        return stack

    def _read_stack(self, key: int) -> Stack:
        if self._version == 2:
            return tuple(map(self._frame, _array_at(self._data, *self._stack_places[key])))
        position = self._stack_array + 4 * key
        (depth,) = _array_at(self._data, position, 1, "I")
        frames = []
        for _ in range(depth):
            position += 4
            (element,) = _array_at(self._data, position, 1, "i")
            if element < 0:  # The rest is shared with another stack, further on.
                position -= 4 * element
                (element,) = _array_at(self._data, position, 1, "I")
            frames.append(self._frame(element))
        return tuple(frames)

    def _read_frame(self, key: int) -> Frame:
        if self._version < 3:
            return Frame(*FRAME.unpack_from(self._data, self._frame_places[key]))
        position = self._frame_array + FRAME.size * key
        if position >= self._stack_array:
            raise ValueError("a call stack names a frame that it lacks")
        return Frame(*FRAME.unpack_from(self._data, position))
