"""Laying a memory profile out as the tables of its section."""

import functools
import os
import struct
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import count, repeat

from autofdo_py.formats.memory.paged_tables import pack_tables
from autofdo_py.formats.memory.section_layout import (
    CALL_SITE,
    CODES,
    CONTEXT,
    FIELD,
    FRAME,
    FUNCTION,
    VERSION,
    bucket_of,
)
from autofdo_py.memprof.fields import FIELDS
from autofdo_py.memprof.model import (
    Frame,
    MemoryProfile,
    allocating_functions,
)

Span = tuple[int, int]


def _pack(layout: str, rows: Iterable[tuple[object, ...]]) -> tuple[int, bytes]:
    packer = struct.Struct(layout)
    return packer.size, b"".join([packer.pack(*row) for row in rows])


def _pack_numbers(code: str, numbers: list[int]) -> tuple[int, bytes]:
    return struct.calcsize(code), struct.pack(f"<{len(numbers)}{code}", *numbers)


def _append(table: list[int] | bytearray, rows: Iterable[int]) -> Span:
    first = len(table)
    table.extend(rows)
    return (first, len(table) - first) if len(table) > first else (0, 0)


class SectionWriter:
    def __init__(self, memory: MemoryProfile) -> None:
        self._memory = memory
        self._lists: list[int] = []
        self._counts: list[int] = []
        self._filed: dict[int, list[int]] = defaultdict(list)
        self._sites = sorted(memory.call_sites)
        # Hashing frames is most of the work, so number them in one pass and renumber after.
        met: dict[Frame, int] = defaultdict(count().__next__)
        stacks = [*memory.contexts, *(site.frames for site in self._sites)]
        as_met = [tuple(map(met.__getitem__, stack)) for stack in stacks]
        self._frames = sorted(met)
        rank = {met[frame]: index for index, frame in enumerate(self._frames)}
        self._stacks = [tuple(map(rank.__getitem__, stack)) for stack in as_met]
        guids = {frame.guid for frame in met}.union(memory.names, *memory.call_sites.values())
        guids.update(site.guid for site in self._sites)
        self._functions = {guid: index for index, guid in enumerate(sorted(guids))}

    def section(self) -> bytes:
        index = self._functions
        homes = [bucket_of(guid, len(index)) for guid in index]
        buckets = [bisect_left(homes, bucket) for bucket in range(max(len(index), 1) + 1)]
        frames = [(index[guid], *rest) for guid, *rest in self._frames]
        schema, contexts = self._context_tables()
        site_stacks = self._stacks[len(self._memory.contexts) :]
        sites = [
            (
                *_append(self._lists, stack),
                *_append(self._lists, sorted(map(index.__getitem__, self._memory.call_sites[s]))),
            )
            for s, stack in zip(self._sites, site_stacks, strict=True)
        ]
        functions, names = self._function_tables()
        tables = [
            _pack_numbers("I", buckets),
            functions,
            _pack(FRAME, frames),
            schema,
            contexts,
            _pack(CALL_SITE, sites),
            _pack_numbers("I", self._lists),
            _pack_numbers("Q", self._counts),
            names,
        ]
        return pack_tables(VERSION, tables)

    def _context_tables(self) -> tuple[tuple[int, bytes], tuple[int, bytes]]:
        contexts, histograms = self._memory.contexts, self._memory.histograms
        names = sorted(set().union(*contexts.values()), key=lambda name: FIELDS[name].tag)
        bitmap_size = -(-len(names) // 8)

        @functools.cache
        def bitmap(present: tuple[str, ...]) -> bytes:
            return sum(1 << names.index(name) for name in present).to_bytes(bitmap_size, "little")

        rows = []
        ordered = sorted(zip(self._stacks, contexts.items(), strict=False))
        for number, (frames, (stack, statistics)) in enumerate(ordered):
            for guid in allocating_functions(stack):
                self._filed[guid].append(number)
            rows.append(
                (
                    *_append(self._lists, frames),
                    *_append(self._counts, histograms.get(stack, ()) if histograms else ()),
                    bitmap(tuple(statistics)),
                    *map(statistics.get, names, repeat(0)),
                )
            )
        largest = list(map(max, zip(*rows, strict=True)))[5:]
        widths = [next(width for width in CODES if not value >> 8 * width) for value in largest]
        schema = [(FIELDS[name].tag, width) for name, width in zip(names, widths, strict=True)]
        layout = f"{CONTEXT}{bitmap_size}s{''.join(CODES[width] for width in widths)}"
        return _pack(FIELD, schema), _pack(layout, rows)

    def _function_tables(self) -> tuple[tuple[int, bytes], tuple[int, bytes]]:
        def span(guids: list[int], guid: int) -> Span:
            first, end = bisect_left(guids, guid), bisect_left(guids, guid + 1)
            return (first, end - first) if end > first else (0, 0)

        names = bytearray()
        of_frames, of_sites = [f.guid for f in self._frames], [s.guid for s in self._sites]
        rows = [
            (
                guid,
                *_append(names, os.fsencode(self._memory.names.get(guid, ""))),
                *_append(self._lists, self._filed.get(guid, ())),
                *span(of_frames, guid),
                *span(of_sites, guid),
            )
            for guid in self._functions
        ]
        return _pack(FUNCTION, rows), (1, bytes(names))
