"""Writing a memory profile for clang: as LLVM's indexed profile, or as YAML for llvm-profdata."""

import functools
import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from autofdo_py.memprof.context_table import (
    Columns,
    ContextTable,
    Indices,
    combine,
    implied_call_sites,
)
from autofdo_py.memprof.formats.afdo_file import read_memory_table
from autofdo_py.memprof.formats.llvm_reader import (
    FIELD_CODES,
    FRAME,
    HAS_MEMPROF,
    INDEXED_MAGIC,
    block_fields,
)
from autofdo_py.memprof.mem_info import (
    COLD_SECONDS,
    FIELDS,
    LARGEST_VALUE,
    RULE_FIELDS,
    Verdict,
    llvm_verdict,
)
from autofdo_py.memprof.memory_profile import (
    CallSite,
    Frame,
    MemoryProfile,
    MemoryProfileError,
    Stack,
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

_ALWAYS_EXPORTED = "total_size", *RULE_FIELDS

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
    records = LlvmRecords(read_memory_table(profile))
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
    rows: Indices = field(default_factory=lambda: np.empty(0, np.intp))
    """The contexts that are filed under the function."""
    call_sites: list[tuple[Stack, list[int]]] = field(default_factory=list)
    """With the GUIDs of their callees."""


class LlvmRecords:
    """LuaJIT's contexts are left out, as they mean nothing to a compiler."""

    def __init__(self, table: ContextTable) -> None:
        table, chains = _with_uniform_columns(table.where(~table.has("lua_site")))
        self.table = table
        self.contexts = len(table)
        absent = np.zeros(len(table), np.uint8)
        self.schema = [n for n in _LIMITS if n in _ALWAYS_EXPORTED or table.has(n).all()]
        columns: Columns = {name: table.columns.get(name, absent) for name in self.schema}
        columns |= {n: np.where(table.has(n), columns[n], np.uint64(0)) for n in _ALWAYS_EXPORTED}
        verdicts = np.where(table.has("verdict"), table.columns.get("verdict", 0), Verdict.UNKNOWN)
        is_cold = verdicts == Verdict.COLD
        self.cold = int(is_cold.sum())
        means = columns["total_lifetime"][is_cold] // columns["alloc_count"][is_cold].clip(min=1)
        self.cold_seconds = int(means.min(initial=1000 * COLD_SECONDS)) // 1000
        """The greatest lifetime threshold, up to clang's default, that all cold contexts pass."""
        _narrow_counts(columns)
        is_measured = np.logical_and.reduce([table.has(name) for name in RULE_FIELDS])
        is_agreed = is_measured & (llvm_verdict(columns, self.cold_seconds) == verdicts)
        _force_verdicts(columns, is_cold, ~is_agreed)

        self.blocks = np.empty(len(table), block_fields([FIELDS[n].tag for n in self.schema]))
        """The MemInfoBlock of each context."""
        for name, column in columns.items():
            is_narrow = column.itemsize <= self.blocks[name].itemsize
            self.blocks[name] = column if is_narrow else column.clip(max=_LIMITS[name])

        records = defaultdict(Record, {g: Record(rows) for g, rows in table.filed_rows().items()})
        for site in sorted(implied_call_sites(chains).union(table.rest.call_sites)):
            callees = sorted(table.rest.call_sites.get(site, ()))
            records[site.guid].call_sites.append((site.frames, callees))
        self.by_guid = dict(sorted(records.items()))


def _force_verdicts(columns: Columns, is_cold: NDArray[np.bool_], where: NDArray[np.bool_]) -> None:
    """Change the density of some rows, so that LLVM's rule calls them cold exactly if we do."""
    counts = columns["alloc_count"][where].clip(min=1)
    columns["alloc_count"][where] = counts
    columns["total_lifetime_access_density"][where] = _ORDINARY_DENSITY * counts * ~is_cold[where]


def _narrow_counts(columns: Columns) -> None:
    """LLVM counts allocations in 32 bits. Past that, scale the totals too, so that means stay."""
    limit = _LIMITS["alloc_count"]
    if (is_wide := columns["alloc_count"] > limit).any():
        counts = columns["alloc_count"][is_wide].astype(object)  # products pass 64 bits
        for name in [name for name in columns if name.startswith("total_")]:
            columns[name] = columns[name].copy()
            columns[name][is_wide] = columns[name][is_wide].astype(object) * limit // counts
        columns["alloc_count"][is_wide] = limit


def _with_uniform_columns(table: ContextTable) -> tuple[ContextTable, set[tuple[bool, Stack]]]:
    """In a record with any column, clang ignores the frames that have none, and so can take a
    site for cold that is not. Such a record loses all its columns, and its contexts merge.

    Also returns the table's `inline_chains`.
    """
    chains, sites = table.inline_chains(), table.rest.call_sites
    columnless = _columnless_functions({c for _, c in chains} | {site.frames for site in sites})

    def cleared(frames: Iterable[Frame]) -> Stack:
        return tuple(f._replace(column=0) if f.guid in columnless else f for f in frames)

    rest = MemoryProfile(names=table.rest.names)
    for site, callees in sites.items():
        rest.add_call_site(CallSite(site.guid, cleared(site.frames)), callees)
    frames = list(cleared(table.frames))
    uniform = replace(table, frames=frames, rest=rest)
    if frames == table.frames:
        return uniform, chains
    return combine([uniform]), {(is_leaf, cleared(chain)) for is_leaf, chain in chains}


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
    table = records.table
    starts = table.starts
    entries = np.empty(len(table), [("stack", "<u4"), ("block", f"V{records.blocks.itemsize}")])
    entries["stack"] = starts + np.arange(len(table))
    entries["block"] = records.blocks.view(entries["block"].dtype)
    of_contexts = np.insert(table.stacks, starts, table.depths).astype("<i4", copy=False)

    frames: dict[Frame, int] = defaultdict(count(len(table.frames)).__next__)
    frames.update(zip(table.frames, count()))
    of_sites: list[int] = []

    @functools.cache
    def stack_id(stack: Stack) -> bytes:
        position = len(of_contexts) + len(of_sites)
        of_sites.extend([len(stack), *map(frames.__getitem__, stack)])
        return struct.pack("<I", position)

    items = {
        guid: b"".join(
            [
                _words(len(record.rows)),
                entries.take(record.rows).data,
                _words(len(record.call_sites)),
                *(stack_id(stack) for stack, _ in record.call_sites),
            ]
        )
        for guid, record in records.by_guid.items()
    }
    start = len(out)
    out += _words(0, 0, 0, 0, len(tags), *tags)
    only_in_sites = [frame for frame, number in frames.items() if number >= len(table.frames)]
    out += b"".join(FRAME.pack(*frame) for frame in [*table.frames, *only_in_sites])
    stacks_at = len(out)
    out += of_contexts.data
    out += struct.pack(f"<{len(of_sites)}I", *of_sites)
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
    names = records.table.rest.names
    plain = {g: f'"{n}"' for g, n in names.items() if re.fullmatch(r"(?a)[^\W\d]\w*", n)}
    keys = [name.title().replace("_", "") for name in records.schema]

    def function(guid: int) -> str:
        return plain.get(guid) or f"{guid:#018x}"

    def frame_lines(stack: Iterable[Frame]) -> Iterator[str]:
        for guid, offset, column, is_inline in stack:
            yield (
                f"          - {{ Function: {function(guid)}, LineOffset: {offset}, "
                f"Column: {column}, IsInlineFrame: {'true' if is_inline else 'false'} }}"
            )

    table, starts = records.table, records.table.starts
    yield from ("---", "HeapProfileRecords:")
    for guid, record in records.by_guid.items():
        yield f"  - GUID: {function(guid)}"
        yield f"    AllocSites:{'' if len(record.rows) else ' []'}"
        for row, values in zip(record.rows, records.blocks[record.rows].tolist(), strict=True):
            stack = tuple(table.frames[n] for n in table.stacks[starts[row] :][: table.depths[row]])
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
