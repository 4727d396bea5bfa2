"""The raw profiles that a program built with clang's -fmemory-profile writes when it exits."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from autofdo_py.formats.memory.llvm_layout import RAW_MAGIC, BlockLayout, reading, words
from autofdo_py.memprof.fields import HISTOGRAM_TAG, Statistics
from autofdo_py.memprof.model import MemoryProfileError

_HEADER = struct.Struct("<8s5Q")
_SEGMENT = struct.Struct("<4Q32s")
_LAST_TAGS = {3: 25, 4: HISTOGRAM_TAG, 5: HISTOGRAM_TAG}  # by version


class Segment(NamedTuple):
    """The code of one module of the process."""

    start: int
    end: int
    load_bias: int
    build_id: bytes


class RawContext(NamedTuple):
    runtime_addresses: tuple[int, ...]
    """Leaf first; each lies inside its call."""
    statistics: Statistics
    histogram: tuple[int, ...]


class Dump(NamedTuple):
    """What one process wrote at one time."""

    segments: list[Segment]
    contexts: list[RawContext]


def read_dumps(data: bytes) -> Iterator[Dump]:
    """A file can hold several, one after the other."""
    start = 0
    while start < len(data):
        with reading("the program may not have finished writing it, so run it again"):
            magic, version, size, *offsets = _HEADER.unpack_from(data, start)
            if magic != RAW_MAGIC:
                raise ValueError(f"what follows byte {start} is not a raw profile")
            if version not in _LAST_TAGS:
                raise MemoryProfileError(
                    f"it is a raw profile of version {version}, and only 3 to 5 (LLVM 17 to 22) "
                    "can be read; import what its own llvm-profdata merge makes of it"
                )
            if not _HEADER.size <= size <= len(data) - start:
                raise ValueError(f"it is cut short, at {len(data) - start} bytes of {size}")
            dump = _read_dump(data[start : start + size], version, *offsets)
        yield dump
        start += size


def _read_dump(data: bytes, version: int, segments_at: int, blocks_at: int, stacks_at: int) -> Dump:
    segments = []
    for index in range(words(data, segments_at, 1)[0]):
        position = segments_at + 8 + index * _SEGMENT.size
        start, end, load_bias, size, build_id = _SEGMENT.unpack_from(data, position)
        segments.append(Segment(start, end, load_bias, build_id[:size]))

    stacks = {}
    position = stacks_at + 8
    for _ in range(words(data, stacks_at, 1)[0]):
        stack_id, depth = words(data, position, 2)
        stacks[stack_id] = words(data, position + 16, depth)
        position += 16 + 8 * depth

    contexts = []
    layout = BlockLayout(range(1, _LAST_TAGS[version] + 1))
    position = blocks_at + 8
    for _ in range(words(data, blocks_at, 1)[0]):
        stack, statistics = stacks[words(data, position, 1)[0]], layout.read(data, position + 8)
        position += 8 + layout.struct.size
        histogram: tuple[int, ...] = ()
        if length := statistics.get("access_histogram_size"):
            histogram, position = _read_histogram(data, version, position, length)
        contexts.append(RawContext(stack, statistics, histogram))
    return Dump(segments, contexts)


def _read_histogram(data: bytes, version: int, at: int, length: int) -> tuple[tuple[int, ...], int]:
    if version == 4:
        return words(data, at, length), at + 8 * length
    # A 12-bit mantissa under a 4-bit exponent.
    return tuple((n & 0xFFF) << (n >> 12) for n in words(data, at, length, "H")), at + 2 * length
