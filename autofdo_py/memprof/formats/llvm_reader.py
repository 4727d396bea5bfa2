"""Reading LLVM's raw and indexed memory profiles.

A program built with clang's -fmemory-profile writes a raw profile when it exits, and
`llvm-profdata merge` symbolizes that into an indexed one.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from autofdo_py.memprof.context_table import (
    Columns,
    ContextTable,
    Indices,
    compacted,
    implied_call_sites,
    runs_of,
)
from autofdo_py.memprof.mem_info import FIELDS, FIELDS_BY_TAG, HISTOGRAM_TAG, llvm_verdict
from autofdo_py.memprof.memory_profile import CallSite, Frame, MemoryProfile, MemoryProfileError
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
_STACK_KEY_SIZES = {2: 8, 3: 4, 4: 4}
"""By version. Before 2, a record spells each stack out: its depth, then the keys of its frames."""
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


def block_fields(tags: Sequence[int]) -> list[tuple[str, str]]:
    """A MemInfoBlock with the fields of a schema, as those of a NumPy record."""
    if unknown := [tag for tag in tags if tag not in FIELD_CODES]:
        raise MemoryProfileError(
            f"it is damaged, or has a field ({unknown[0]}) that is newer than LLVM 22; "
            "merge the raw profile without --memprof-full-schema"
        )
    # The histogram's field is a pointer into the process that wrote it.
    names = ("" if tag == HISTOGRAM_TAG else FIELDS_BY_TAG[tag].name for tag in tags)
    return [(name, f"<{FIELD_CODES[tag]}") for name, tag in zip(names, tags, strict=True)]


def _judged_columns(blocks: NDArray[np.void]) -> Columns:
    """The fields of MemInfoBlocks, with LLVM's verdict on them."""
    columns: Columns = {name: blocks[name] for name in blocks.dtype.names or () if name in FIELDS}
    widened = columns.copy()  # the rule multiplies the count, which has only 32 bits
    if "alloc_count" in columns:
        widened["alloc_count"] = columns["alloc_count"].astype(np.uint64)
    return columns | {"verdict": np.full(len(blocks), llvm_verdict(widened), np.uint8)}


def _gather(data: memoryview, dtype: DTypeLike, positions: ArrayLike) -> NDArray[Any]:
    """The values that start at these bytes, which need not be aligned."""
    dtype = np.dtype(dtype)
    plain = np.dtype((np.void, dtype.itemsize)) if dtype.fields else dtype  # copied in one piece
    every = np.ndarray(max(len(data) - dtype.itemsize + 1, 0), plain, data, strides=(1,))
    values: NDArray[Any] = every[np.asarray(positions, np.intp)].view(dtype)
    return values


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
    blocks, histograms = _read_blocks(data, version, blocks_at)
    addresses, depths = _read_stacks(data[stacks_at:], blocks["stack_id"])
    return Dump(segments, addresses, depths, _judged_columns(blocks), histograms)


def _read_blocks(
    data: memoryview, version: int, start: int
) -> tuple[NDArray[np.void], dict[int, tuple[int, ...]]]:
    entry = np.dtype([("stack_id", "<Q"), *block_fields(range(1, _LAST_TAGS[version] + 1))])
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
    return _gather(data, entry, positions), histograms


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


def read_indexed(data: memoryview) -> tuple[ContextTable, list[str]]:
    """Return the profile, which has no names, and notes on what was left out."""
    with _reporting_damage("merge the raw profile again"):
        _, header_version, _, _, _, start = _array_at(data, 0, 6)
        if not header_version & HAS_MEMPROF:
            raise MemoryProfileError(
                "it is an LLVM profile with no memory profile in it; merge it from the raw "
                "profile of a -fmemory-profile build"
            )
        section = _IndexedReader(data, start)
        table = section.read()
    left_out = ["its profile of accesses to static data is left out"]
    return table, left_out if section.has_data_accesses else []


class _IndexedReader:
    def __init__(self, data: memoryview, start: int) -> None:
        self._data = data
        self._reader = reader = ByteReader(data, ValueError)
        reader.position = start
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
            self._frame_items = _by_key(self._items(frame_table))
        if self._version == 2:
            _, stack_table = reader.words(2)
            self._stack_items = _by_key(self._items(stack_table, has_key_length=False))
        if self._version == 4:
            self.has_data_accesses = bool(self._word())
            reader.words(*reader.read(_U32))  # the summary
        self._block = np.dtype(block_fields(self._counted_words()))
        self._frame_array = self._reader.position

    def read(self) -> ContextTable:
        allocations, holders, sites = self._entries()
        # A context recurs under each function that its leaf is inlined into. Within one record it
        # recurs when profiles were merged.
        starts, ends = allocations.T
        _, first, same = np.unique(
            self._stack_keys(starts, ends), return_index=True, return_inverse=True
        )
        starts, ends = allocations[holders == holders[first][same]].T
        columns = _judged_columns(_gather(self._data, self._block, ends))
        frames, stacks, depths = self._stacks(starts)
        one_schema = np.zeros(len(depths), np.intp)
        table = ContextTable(
            frames, stacks, depths, columns, [frozenset(columns)], one_schema, {}, MemoryProfile()
        )

        implied = implied_call_sites(table.inline_chains())
        frames, stacks, depths = self._stacks(np.array([at for _, at, _ in sites], np.intp))
        each_frame = map(frames.__getitem__, stacks.tolist())
        for (guid, _, callees), depth in zip(sites, depths.tolist(), strict=True):
            site = CallSite(guid, tuple(islice(each_frame, depth)))
            if callees or site not in implied:
                table.rest.add_call_site(site, frozenset(callees))
        return table

    def _entries(self) -> tuple[Indices, Indices, list[tuple[int, int, tuple[int, ...]]]]:
        """Where each allocation's stack starts and ends, and the number of the record that has it.

        Then the function of each call site, where its stack starts, and its callees.
        """
        reader, block = self._reader, self._block.itemsize
        starts: list[NDArray[Any]] = [np.empty((0, 2), np.intp)]
        counts, sites = [], []
        for guid, reader.position, _ in self._items(self._records):
            counts.append(count := self._word())
            if size := _STACK_KEY_SIZES.get(self._version):
                first = reader.position
                reader.take(count * (size + block))
                starts.append(np.arange(first, reader.position, size + block)[:, None] + [0, size])
            elif count:
                starts.append(np.array([self._skip_stack(block) for _ in range(count)]))
            for _ in range(self._word()):
                start, _ = self._skip_stack(0)
                sites.append((guid, start, self._counted_words() if self._version == 4 else ()))
        return np.concatenate(starts), np.arange(len(counts)).repeat(counts), sites

    def _skip_stack(self, more: int) -> tuple[int, int]:
        """Return where it starts and ends, and skip `more` bytes after it."""
        start = self._reader.position
        size = _STACK_KEY_SIZES.get(self._version) or 8 + 8 * _U64.unpack_from(self._data, start)[0]
        if start + size + more > len(self._data):
            raise ValueError("a call stack is cut short")
        self._reader.position = start + size + more
        return start, start + size

    def _stack_keys(self, starts: Indices, ends: Indices) -> NDArray[Any]:
        """Numbers that are equal where the stacks are."""
        if size := _STACK_KEY_SIZES.get(self._version):
            return _gather(self._data, f"<u{size}", starts)
        texts = map(self._data.__getitem__, map(slice, starts.tolist(), ends.tolist()))
        numbers: dict[bytes, int] = {}
        return np.fromiter(map(numbers.setdefault, map(bytes, texts), range(len(starts))), np.intp)

    def _stacks(self, starts: Indices) -> tuple[list[Frame], NDArray[np.int32], Indices]:
        """The distinct frames of the stacks there, their indices in each stack, and its depth."""
        data, is_radix = self._data, self._version >= 3
        element = np.dtype("<i4" if is_radix else "<u8")
        if is_radix:
            starts = self._stack_array + 4 * _gather(data, "<u4", starts).astype(np.intp)
        if self._version == 2:
            items = self._stack_items[_index_of(self._stack_items, _gather(data, "<u8", starts))]
            at, depths = items[:, 1].astype(np.intp), (items[:, 2] // 8).astype(np.intp)
        else:
            at, depths = starts + element.itemsize, _gather(data, element, starts).astype(np.intp)
        if ((depths <= 0) | (depths > len(data) // element.itemsize)).any():
            raise ValueError("a call stack has an impossible depth")

        # All stacks are followed together, a frame at a time.
        keys = np.empty(int(depths.sum()), element)
        ends = depths.cumsum()
        filled = ends - depths
        while len(at):
            elements = _gather(data, element, at)
            if is_radix:  # A negative one says that the rest is shared with a stack further on.
                at -= 4 * elements.clip(max=0).astype(np.intp)
                elements = _gather(data, element, at)
            keys[filled] = elements
            at += element.itemsize
            filled += 1
            if not (is_open := filled < ends).all():
                at, filled, ends = at[is_open], filled[is_open], ends[is_open]

        if is_radix:
            frames = (self._stack_array - self._frame_array) // FRAME.size
            if ((keys < 0) | (keys >= min(frames, len(data)))).any():
                raise ValueError("a call stack names a frame that it lacks")
            used, stacks = compacted(keys)
            places = [self._frame_array + FRAME.size * number for number in used]
        else:
            used, stacks = compacted(_index_of(self._frame_items, keys))
            places = self._frame_items[used, 1].tolist()
        return [Frame(*FRAME.unpack_from(data, place)) for place in places], stacks, depths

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


def _by_key(items: Iterable[tuple[int, int, int]]) -> NDArray[np.uint64]:
    """The items of a hash table as rows, in the order of their keys."""
    rows = np.fromiter(chain.from_iterable(items), np.uint64).reshape(-1, 3)
    return rows[rows[:, 0].argsort()]


def _index_of(items: NDArray[np.uint64], keys: NDArray[np.uint64]) -> Indices:
    known = items[:, 0].copy()
    found = known.searchsorted(keys)
    if (known[found] != keys).any():
        raise ValueError("one of its hash tables lacks a key")
    return found
