"""The raw profiles that a program built with clang's -fmemory-profile writes when it exits."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from autofdo_py.memprof.fields import FIELDS_BY_TAG, HISTOGRAM_TAG
from autofdo_py.memprof.formats.llvm_layout import FIELD_CODES, RAW_MAGIC, reading, words
from autofdo_py.memprof.llvm_rule import llvm_verdict
from autofdo_py.memprof.model import MemoryProfileError
from autofdo_py.memprof.table import Columns, Indices, runs_of

_HEADER = struct.Struct("<8s5Q")
_SEGMENT = struct.Struct("<4Q32s")
_LAST_TAGS = {3: 25, 4: HISTOGRAM_TAG, 5: HISTOGRAM_TAG}  # by version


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


def read_dumps(data: memoryview) -> Iterator[Dump]:
    """A file can hold several, one after the other."""
    start = 0
    while start < len(data):
        with reading("the program may not have finished writing it, so run it again"):
            magic, version, size, *offsets = _HEADER.unpack_from(data, start)
            if magic != RAW_MAGIC:
                raise MemoryProfileError(f"what follows byte {start} is not a raw profile")
            if version not in _LAST_TAGS:
                raise MemoryProfileError(
                    f"it is a raw profile of version {version}, and only 3 to 5 can be read; "
                    "import what its own release of llvm-profdata merges it into"
                )
            if not _HEADER.size <= size <= len(data) - start:
                raise ValueError
            dump = _read_dump(data[start : start + size], version, *offsets)
        yield dump
        start += size


def _read_dump(data: memoryview, version: int, *offsets: int) -> Dump:
    segments_at, blocks_at, stacks_at = offsets
    segments = []
    for index in range(words(data, segments_at, 1)[0]):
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
    for row in range(min(words(data, start, 1)[0], len(data))):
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
        return words(data, start, length), start + 8 * length
    # A 12-bit mantissa under a 4-bit exponent.
    counts = tuple((n & 0xFFF) << (n >> 12) for n in words(data, start, length, "H"))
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
