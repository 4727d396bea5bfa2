"""Writing a memory profile for clang: as LLVM's indexed profile, or as YAML for llvm-profdata."""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Literal

from autofdo_py.memprof.formats.afdo_file import (
    read_memory,
)
from autofdo_py.memprof.formats.llvm_reader import (
    FIELD_CODES,
    FRAME,
    HAS_MEMPROF,
    INDEXED_MAGIC,
    BlockLayout,
)
from autofdo_py.memprof.mem_info import (
    COLD_SECONDS,
    FIELDS,
    LARGEST_VALUE,
    Statistics,
    Verdict,
    llvm_verdict,
    verdict_of,
)
from autofdo_py.memprof.memory_profile import (
    CallSite,
    Frame,
    MemoryProfile,
    MemoryProfileError,
    Stack,
    allocating_functions,
    implied_call_sites,
    inline_chains,
)
from autofdo_py.support.output_files import (
    LLVM_MEMORY,
    MEMORY_YAML,
    check_writable,
    replace_files,
)
from autofdo_py.support.paths import StrPath

# The one pair that both clang 19 and clang 22 read.
_HEADER_VERSION, _MEMPROF_VERSION = 12, 3
_HEADER_SIZE = 72
_EMPTY_SUMMARY = 6, 0, 0, 0, 0, 0, 0, 0
_EMPTY_TABLE = 1, 0, 0

# In hundredths of an access per byte and second: far from cold, and far from hot.
_ORDINARY_DENSITY = 100

_LARGEST = {"I": 0xFFFFFFFF, "Q": LARGEST_VALUE}
# Without its counts, the size of a histogram would send LLVM through a null pointer.
_LIMITS = {
    name: _LARGEST[FIELD_CODES[each.tag]]
    for name, each in FIELDS.items()
    if each.tag in FIELD_CODES and name != "access_histogram_size"
}


@dataclass(frozen=True)
class ExportedMemory:
    """How many contexts were exported, and how to compile with them."""

    contexts: int
    cold: int
    clang_flags: tuple[str, ...]
    """What clang needs, besides the profile, to take the cold contexts for cold."""
    index_command: tuple[str, ...] | None
    """For YAML, the command that makes the indexed profile which clang reads."""
    compile_flags: tuple[str, ...]
    """All that clang needs: debug information, the indexed profile and `clang_flags`."""


def export_memory_profile(
    profile: StrPath,
    output: StrPath,
    format: Literal["llvm", "yaml"] = "llvm",
) -> ExportedMemory:
    """Write an indexed profile for -fmemory-profile-use, or YAML for llvm-profdata merge."""
    formats = {"llvm": (encode_indexed, LLVM_MEMORY), "yaml": (encode_yaml, MEMORY_YAML)}
    encode, kind = formats[format]
    check_writable(Path(output), kind)
    records = LlvmRecords(read_memory(profile))
    if not records.contexts:
        raise MemoryProfileError(
            f"{profile} has no allocations by compiled code, and LLVM's formats cannot hold "
            "LuaJIT's; `show --memory --json` prints those"
        )
    replace_files({Path(output): encode(records)}, kind)
    flags: tuple[str, ...] = ()
    if records.cold_seconds != COLD_SECONDS:
        flags = "-mllvm", f"-memprof-ave-lifetime-cold-threshold={records.cold_seconds}"
    indexed, index_command = os.fspath(output), None
    if format == "yaml":
        indexed += ".memprofdata"
        index_command = "llvm-profdata", "merge", os.fspath(output), "-o", indexed
    compile_flags = "-g", f"-fmemory-profile-use={indexed}", *flags
    return ExportedMemory(records.contexts, records.cold, flags, index_command, compile_flags)


@dataclass
class Record:
    allocations: list[tuple[Stack, list[int]]] = field(default_factory=list)
    """With the values of the schema's fields."""
    call_sites: list[tuple[Stack, list[int]]] = field(default_factory=list)
    """With the GUIDs of their callees."""


class LlvmRecords:
    """LuaJIT's contexts are left out, as they mean nothing to a compiler."""

    def __init__(self, memory: MemoryProfile) -> None:
        memory = _native_with_uniform_columns(memory)
        self.names = memory.names
        self.contexts = len(memory.contexts)
        self.cold = sum(verdict_of(each) == Verdict.COLD for each in memory.contexts.values())
        self.cold_seconds = _needed_cold_seconds(memory.contexts.values())
        """The lifetime threshold that clang must use."""
        blocks = {
            stack: {"total_size": 0} | _forcing_verdict(_with_narrow_count(each), self.cold_seconds)
            for stack, each in memory.contexts.items()
        }
        common = set(_LIMITS).intersection(*blocks.values())
        self.schema = [name for name in _LIMITS if name in common]

        records: dict[int, Record] = defaultdict(Record)
        for stack, block in sorted(blocks.items()):
            values = [min(block[name], _LIMITS[name]) for name in self.schema]
            for guid in allocating_functions(stack):
                records[guid].allocations.append((stack, values))
        for site in sorted(implied_call_sites(memory).union(memory.call_sites)):
            callees = sorted(memory.call_sites.get(site, ()))
            records[site.guid].call_sites.append((site.frames, callees))
        self.by_guid = dict(sorted(records.items()))


def _needed_cold_seconds(contexts: Iterable[Statistics]) -> int:
    """The greatest lifetime threshold, up to clang's default, that all cold contexts pass."""
    cold = (each for each in contexts if verdict_of(each) == Verdict.COLD)
    means = (each.get("total_lifetime", 0) // (each.get("alloc_count") or 1) for each in cold)
    return min(COLD_SECONDS, min(means, default=1000 * COLD_SECONDS) // 1000)


def _forcing_verdict(statistics: Statistics, cold_seconds: int) -> Statistics:
    """Return statistics that LLVM's rule calls cold exactly if we do, by changing the density."""
    verdict = verdict_of(statistics)
    if llvm_verdict(statistics, cold_seconds) == verdict != Verdict.UNKNOWN:
        return statistics
    count = statistics.get("alloc_count") or 1
    density = 0 if verdict == Verdict.COLD else _ORDINARY_DENSITY * count
    synthetic = {"alloc_count": count, "total_lifetime_access_density": density}
    return {"total_lifetime": 0} | statistics | synthetic


def _with_narrow_count(statistics: Statistics) -> Statistics:
    """LLVM counts allocations in 32 bits. Past that, scale the totals too, so that means stay."""
    count, limit = statistics.get("alloc_count", 0), _LIMITS["alloc_count"]
    if count <= limit:
        return statistics
    totals = {name: n * limit // count for name, n in statistics.items() if "total_" in name}
    return statistics | totals | {"alloc_count": limit}


def _native_with_uniform_columns(memory: MemoryProfile) -> MemoryProfile:
    """In a record with any column, clang ignores the frames that have none, and so can take a
    site for cold that is not. Such a record loses all its columns, and its contexts merge."""
    native = {stack: each for stack, each in memory.contexts.items() if "lua_site" not in each}
    chains = {chain for stack in native for chain in inline_chains(stack)}
    chains.update(site.frames for site in memory.call_sites)
    columnless = _columnless_functions(chains)
    cleared = {
        frame: frame._replace(column=0)
        for chain in chains
        for frame in chain
        if frame.column and frame.guid in columnless
    }

    def clear_columns(stack: Stack) -> Stack:
        return tuple(map(cleared.get, stack, stack)) if cleared else stack

    result = MemoryProfile(names=memory.names)
    for stack in sorted(native) if cleared else native:
        result.add_context(clear_columns(stack), native[stack])
    for site, callees in memory.call_sites.items():
        result.add_call_site(CallSite(site.guid, clear_columns(site.frames)), callees)
    return result


def _columnless_functions(chains: set[Stack]) -> set[int]:
    """Those seen without columns, and all that share a record with them through inlining."""
    neighbours: dict[int, set[int]] = defaultdict(set)
    pending = []
    for chain in chains:
        for frame in chain:
            neighbours[frame.guid].update(each.guid for each in chain)
        # clang's own calls lack a column only at line 0, which lies before the function.
        if not any(frame.column or frame.line_offset >> 31 for frame in chain):
            pending.append(chain[0].guid)
    found = set()
    while pending:
        found.add(guid := pending.pop())
        pending += neighbours.pop(guid, ())
    return found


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
