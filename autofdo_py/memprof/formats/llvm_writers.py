"""Writing LLVM's indexed profile, and the YAML that llvm-profdata turns into one."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from itertools import count

from autofdo_py.memprof.fields import FIELDS
from autofdo_py.memprof.formats.llvm_layout import FRAME, HAS_MEMPROF, INDEXED_MAGIC, BlockLayout
from autofdo_py.memprof.formats.llvm_records import LlvmRecords
from autofdo_py.memprof.model import Frame, Stack

# The one pair that both clang 19 and clang 22 read.
_HEADER_VERSION, _MEMPROF_VERSION = 12, 3
_HEADER_SIZE = 72
_EMPTY_SUMMARY = 6, 0, 0, 0, 0, 0, 0, 0
_EMPTY_TABLE = 1, 0, 0


def encode_indexed(records: LlvmRecords) -> bytes:
    out = bytearray(_HEADER_SIZE) + _words(*_EMPTY_SUMMARY)
    counters = len(out)
    out += _words(*_EMPTY_TABLE)
    memprof = len(out)
    _append_memprof(out, records)
    binary_ids, vtable_names = len(out), len(out) + 8
    out += _words(0, 0)
    offsets = counters, memprof, binary_ids, 0, vtable_names
    out[:_HEADER_SIZE] = INDEXED_MAGIC + _words(_HEADER_VERSION | HAS_MEMPROF, 0, 0, *offsets)
    return bytes(out)


def _append_memprof(out: bytearray, records: LlvmRecords) -> None:
    tags = [FIELDS[name].tag for name in records.schema]
    block = BlockLayout(tags).struct
    frames: dict[Frame, int] = defaultdict(count().__next__)
    stack_array: list[int] = []
    stack_ids: dict[Stack, bytes] = {}

    def stack_id(stack: Stack) -> bytes:
        if not (known := stack_ids.get(stack)):
            known = stack_ids[stack] = struct.pack("<I", len(stack_array))
            stack_array.extend([len(stack), *map(frames.__getitem__, stack)])
        return known

    items = {
        guid: b"".join(
            [
                _words(len(record.allocations)),
                *(stack_id(stack) + block.pack(*values) for stack, values in record.allocations),
                _words(len(record.call_sites)),
                *(stack_id(stack) for stack, _ in record.call_sites),
            ]
        )
        for guid, record in records.by_guid.items()
    }
    start = len(out)
    out += _words(0, 0, 0, 0, len(tags), *tags)
    out += b"".join(FRAME.pack(*frame) for frame in frames)
    stacks_at = len(out)
    out += struct.pack(f"<{len(stack_array)}I", *stack_array)
    items_at = len(out)
    table_at = _append_hash_table(out, items)
    out[start : start + 32] = _words(_MEMPROF_VERSION, stacks_at, items_at, table_at)


def _append_hash_table(out: bytearray, items: dict[int, bytes]) -> int:
    """Return the offset of the index, which follows the items."""
    buckets: list[list[int]] = [[] for _ in range(1 << len(items).bit_length())]
    for key in items:
        buckets[key % len(buckets)].append(key)
    offsets = []
    for keys in buckets:
        offsets.append(len(out) if keys else 0)
        out += struct.pack("<H", len(keys)) if keys else b""
        for key in keys:
            out += _words(key, 8, len(items[key]), key) + items[key]
    out += bytes(-len(out) % 8)
    start = len(out)
    out += _words(len(buckets), len(items), *offsets)
    return start


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}Q", *values)


def encode_yaml(records: LlvmRecords) -> bytes:
    return "".join(f"{line}\n" for line in _yaml_lines(records)).encode()


def _yaml_lines(records: LlvmRecords) -> Iterator[str]:
    # LLVM hashes a name after cutting suffixes off it, and takes one like 0x1 for a number.
    plain = {g: f'"{n}"' for g, n in records.names.items() if re.fullmatch(r"(?a)[^\W\d]\w*", n)}
    keys = [name.title().replace("_", "") for name in records.schema]

    def function(guid: int) -> str:
        return plain.get(guid) or f"{guid:#018x}"

    def frame_lines(stack: Stack) -> Iterator[str]:
        for guid, offset, column, is_inline in stack:
            yield (
                f"          - {{ Function: {function(guid)}, LineOffset: {offset}, "
                f"Column: {column}, IsInlineFrame: {'true' if is_inline else 'false'} }}"
            )

    yield from ("---", "HeapProfileRecords:")
    for guid, record in records.by_guid.items():
        yield f"  - GUID: {function(guid)}"
        yield f"    AllocSites:{'' if record.allocations else ' []'}"
        for stack, values in record.allocations:
            yield "      - Callstack:"
            yield from frame_lines(stack)
            yield "        MemInfoBlock:"
            yield from (f"          {key}: {n}" for key, n in zip(keys, values, strict=True))
        yield f"    CallSites:{'' if record.call_sites else ' []'}"
        for stack, callees in record.call_sites:
            yield "      - Frames:"
            yield from frame_lines(stack)
            if callees:
                yield f"        CalleeGuids: [ {', '.join(map(function, callees))} ]"
    yield "..."
