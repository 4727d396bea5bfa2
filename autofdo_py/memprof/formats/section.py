"""Encoding and decoding the memprof section of a profile. autofdo-py-profile(5) has the layout."""

import functools
import os
import struct
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autofdo_py.backends.afdo.format import ProfileFormatError
from autofdo_py.memprof.context_table import ContextTable, combine, compacted
from autofdo_py.memprof.formats.paged_tables import PagedTables, Table, pack_tables
from autofdo_py.memprof.mem_info import FIELDS, FIELDS_BY_TAG, LuaSite, Verdict
from autofdo_py.memprof.memory_profile import (
    CallSite,
    Frame,
    MemoryProfile,
    SourceLine,
    Stack,
    guid_of,
)

VERSION = 1
BUCKETS, FUNCTIONS, FRAMES, SCHEMA, CONTEXTS, CALL_SITES, LISTS, COUNTS, NAMES = range(9)

# A span is two u32: a first row of another table, and a number of rows.
Span = tuple[int, int]
FUNCTION = "<Q8I"  # GUID; spans of its name, contexts, frames and call sites
FRAME = "<4I"  # function, line offset, column, flags
FIELD = "<II"  # tag, width
CALL_SITE = "<4I"  # spans of its frames and callees
FRAME_WITH_LINE = f"{FRAME}3I"  # then a span of its path, and its line; older files lack these
IS_INLINE = 1
WIDTHS = 1, 2, 4, 8
_SPANS = np.dtype(("<u4", 4))
"""Of a context's stack and histogram. A bit for each field, and their values, follow."""


def bucket_of(guid: int, buckets: int) -> int:
    """By the high bits, so that functions in the order of their GUIDs are in that of buckets."""
    return (guid >> 32) * buckets >> 32


def encode(memory: MemoryProfile) -> bytes:
    """Return the section, whose bytes do not depend on the order the profile was built in."""
    return encode_table(combine([ContextTable.of(memory)]))


def encode_table(table: ContextTable) -> bytes:
    """Return the section for a table that `combine` has put in order."""
    return _Writer(table).section()


def decode(section: bytes | memoryview) -> MemoryProfile:
    return decode_table(section).profile()


def decode_table(section: bytes | memoryview) -> ContextTable:
    with _reading(section) as reader:
        return reader.read_all()


def lookup(section: bytes | memoryview, function: str) -> MemoryProfile:
    """Read only what is filed under one function, given by linkage name or hexadecimal GUID."""
    with _reading(section) as reader:
        return reader.read_function(guid_of(function)).profile()


@contextmanager
def _reading(section: bytes | memoryview) -> Iterator["_Reader"]:
    try:
        tables = PagedTables(section)
        if tables.version != VERSION:
            raise ProfileFormatError(
                f"its memprof section is of version {tables.version}, where this autofdo-py "
                f"reads {VERSION}; upgrade it"
            )
        yield _Reader(tables)
    except ValueError as error:
        raise ProfileFormatError(
            f"its memprof section is damaged: {error}; copy or make the profile again"
        ) from error


class _Reader:
    """Reads contexts, with the names of all functions and the lines of all frames that it meets."""

    def __init__(self, tables: PagedTables) -> None:
        self._rest = MemoryProfile()
        self._tables = tables
        self._function = functools.cache(self._read_function)
        self._frame = functools.cache(self._read_frame)
        self._unread = tables.length(LISTS) + tables.length(COUNTS)
        schema = list(tables.rows(SCHEMA, FIELD, 0, tables.length(SCHEMA)))
        self._bits: dict[str, int] = {}
        size = _SPANS.itemsize + -(-len(schema) // 8)
        fields = {
            "spans": (_SPANS, 0),
            "present": (np.dtype(f"V{size - _SPANS.itemsize}"), _SPANS.itemsize),
        }
        for bit, (tag, width) in enumerate(schema):
            if tag in FIELDS_BY_TAG:
                if width not in WIDTHS:
                    raise ValueError("a field has an impossible width")
                self._bits[FIELDS_BY_TAG[tag].name] = bit
                fields[FIELDS_BY_TAG[tag].name] = np.dtype(f"<u{width}"), size
            size += width
        if not size <= tables.row_size(CONTEXTS) < 1 << 31:
            raise ValueError("its rows have an impossible size")
        formats, offsets = map(list, zip(*fields.values(), strict=True))
        layout: Any = {"names": list(fields), "formats": formats, "offsets": offsets}
        self._context = np.dtype(layout | {"itemsize": tables.row_size(CONTEXTS)})

    def read_all(self) -> ContextTable:
        for index in range(self._tables.length(FUNCTIONS)):
            self._read_call_sites(index)
        return self._table(self._tables.raw(CONTEXTS, 0, self._tables.length(CONTEXTS)))

    def read_function(self, guid: int) -> ContextTable:
        bucket = bucket_of(guid, max(self._tables.length(BUCKETS) - 1, 0))
        first, end = self._tables.numbers(BUCKETS, "I", bucket, 2)
        rows = self._tables.rows(FUNCTIONS, FUNCTION, first, max(end - first, 0))
        contexts: list[int] = []
        for index, row in enumerate(rows, first):
            if row[0] == guid:
                contexts += self._list(*row[3:5])
                self._read_call_sites(index)
        return self._table(b"".join(self._tables.raw(CONTEXTS, n, 1) for n in contexts))

    def _table(self, contexts: bytes | memoryview) -> ContextTable:
        rows = np.frombuffer(contexts, self._context)
        firsts, depths, count_firsts, count_sizes = rows["spans"].T.astype(np.intp)
        if not depths.all():
            raise ValueError("a stack is empty")
        self._note_read(int(depths.sum()))
        indices = self._tables.runs(LISTS, np.dtype("<u4"), firsts, depths)
        if indices.max(initial=0) >= max(self._tables.length(FRAMES), 1):
            raise ValueError("an index is out of range")
        used, stacks = compacted(indices)
        histograms = {
            row: self._list(int(count_firsts[row]), int(count_sizes[row]), COUNTS, "Q")
            for row in np.flatnonzero(count_sizes).tolist()
        }
        numbers: dict[bytes, int] = defaultdict(count().__next__)
        schema_of_row = np.fromiter(map(numbers.__getitem__, rows["present"].tolist()), np.intp)
        schemas = [
            frozenset(name for name, bit in self._bits.items() if bitmap[bit // 8] >> bit % 8 & 1)
            for bitmap in numbers
        ]
        columns = {name: rows[name] for name in set().union(*schemas)}
        frames = list(map(self._frame, used))
        table = ContextTable(
            frames, stacks, depths, columns, schemas, schema_of_row, histograms, self._rest
        )
        for name, kind in (("verdict", Verdict), ("lua_site", LuaSite)):
            for value in np.unique(columns[name][table.has(name)]) if name in columns else ():
                kind(int(value))
        return table

    def _read_call_sites(self, function: int) -> None:
        guid, *_, first, length = self._function(function)
        for row in self._tables.rows(CALL_SITES, CALL_SITE, first, length):
            callees = frozenset(self._function(index)[0] for index in self._list(*row[2:]))
            self._rest.add_call_site(CallSite(guid, self._stack(*row[:2])), callees)

    def _stack(self, first: int, depth: int) -> Stack:
        if not depth:
            raise ValueError("a stack is empty")
        return tuple(map(self._frame, self._list(first, depth)))

    def _list(self, first: int, size: int, table: int = LISTS, code: str = "I") -> tuple[int, ...]:
        self._note_read(size)
        return self._tables.numbers(table, code, first, size)

    def _note_read(self, size: int) -> None:
        # Lists that overlapped could make a small section stand for any amount of memory.
        self._unread -= size
        if self._unread < 0:
            raise ValueError("its lists overlap")

    def _read_frame(self, index: int) -> Frame:
        has_line = self._tables.row_size(FRAMES) >= struct.calcsize(FRAME_WITH_LINE)
        [row] = self._tables.rows(FRAMES, FRAME_WITH_LINE if has_line else FRAME, index, 1)
        function, line_offset, column, flags, *place = row
        guid = self._function(function)[0]
        if place and place[2]:
            path = os.fsdecode(bytes(self._tables.raw(NAMES, *place[:2])))
            self._rest.source_lines[guid, line_offset] = SourceLine(path, place[2])
        return Frame(guid, line_offset, column, bool(flags & IS_INLINE))

    def _read_function(self, index: int) -> tuple[int, ...]:
        [row] = self._tables.rows(FUNCTIONS, FUNCTION, index, 1)
        if name := self._tables.raw(NAMES, *row[1:3]):
            self._rest.names[row[0]] = os.fsdecode(bytes(name))
        return row


class _Writer:
    def __init__(self, table: ContextTable) -> None:
        self._table = table
        self._lists: list[int] = []
        """All but the stacks of the contexts, which come before these."""
        self._counts: list[int] = []
        self._names = bytearray()
        self._sites = sorted(sites := table.rest.call_sites)
        guids = {frame.guid for frame in table.frames} | {site.guid for site in sites}
        guids.update(table.rest.names, *sites.values())
        self._functions = {guid: index for index, guid in enumerate(sorted(guids))}

    def section(self) -> bytes:
        index = self._functions
        homes = [bucket_of(guid, len(index)) for guid in index]
        buckets = [bisect_left(homes, bucket) for bucket in range(max(len(index), 1) + 1)]
        schema, contexts = self._context_tables()
        functions, frames = self._function_table(), self._frame_table()
        call_sites = self._call_site_table()
        lists = np.append(self._table.stacks.view(np.uint32), np.array(self._lists, np.uint32))
        tables = [
            _array(np.array(buckets, "<u4")),
            functions,
            frames,
            schema,
            contexts,
            call_sites,
            _array(lists.astype("<u4", copy=False)),
            _array(np.array(self._counts, "<u8")),
            (1, memoryview(self._names)),
        ]
        return pack_tables(VERSION, tables)

    def _context_tables(self) -> tuple[Table, Table]:
        table = self._table
        used = [table.schemas[index] for index in set(table.schema_of_row.tolist())]
        names = sorted(set().union(*used), key=lambda name: FIELDS[name].tag)
        widths = [np.min_scalar_type(table.columns[name].max()).itemsize for name in names]
        rows = np.zeros(
            len(table),
            [
                ("spans", _SPANS),
                ("present", "u1", (-(-len(names) // 8),)),
                *((name, f"<u{width}") for name, width in zip(names, widths, strict=True)),
            ],
        )
        rows["spans"][:, 0], rows["spans"][:, 1] = table.starts, table.depths
        for row, histogram in sorted(table.histograms.items()):
            rows["spans"][row, 2:] = _append(self._counts, histogram)
        if names:
            bits = [[name in schema for name in names] for schema in table.schemas]
            rows["present"] = np.packbits(bits, axis=1, bitorder="little")[table.schema_of_row]
        for name in names:
            rows[name] = table.columns[name]
        tags = [FIELDS[name].tag for name in names]
        return _rows(FIELD, zip(tags, widths, strict=True)), _array(rows)

    def _function_table(self) -> Table:
        of_frames, of_sites = [f.guid for f in self._table.frames], [s.guid for s in self._sites]
        filed = {guid: rows.tolist() for guid, rows in self._table.filed_rows().items()}
        rows = [
            (
                guid,
                *self._add_name(self._table.rest.names.get(guid, "")),
                *self._add_list(filed.get(guid, ())),
                *_span_of(of_frames, guid),
                *_span_of(of_sites, guid),
            )
            for guid in self._functions
        ]
        return _rows(FUNCTION, rows)

    def _frame_table(self) -> Table:
        span_of_path = functools.cache(self._add_name)
        rows = []
        for guid, offset, column, is_inline in self._table.frames:
            path, line = self._table.rest.source_lines.get((guid, offset), ("", 0))
            frame = self._functions[guid], offset, column, is_inline
            rows.append((*frame, *span_of_path(path), line))
        return _rows(FRAME_WITH_LINE, rows)

    def _add_name(self, name: str) -> Span:
        return _append(self._names, os.fsencode(name))

    def _call_site_table(self) -> Table:
        frames, callees = self._table.frames, self._table.rest.call_sites
        rows = [
            (
                *self._add_list(bisect_left(frames, frame) for frame in site.frames),
                *self._add_list(sorted(self._functions[guid] for guid in callees[site])),
            )
            for site in self._sites
        ]
        return _rows(CALL_SITE, rows)

    def _add_list(self, numbers: Iterable[int]) -> Span:
        first, length = _append(self._lists, numbers)
        return len(self._table.stacks) + first if length else 0, length


def _append(table: list[int] | bytearray, rows: Iterable[int]) -> Span:
    first = len(table)
    table.extend(rows)
    return _span(first, len(table))


def _span_of(sorted_guids: list[int], guid: int) -> Span:
    return _span(bisect_left(sorted_guids, guid), bisect_left(sorted_guids, guid + 1))


def _span(first: int, end: int) -> Span:
    return (first, end - first) if end > first else (0, 0)


def _rows(row_layout: str, rows: Iterable[tuple[int, ...]]) -> Table:
    packer = struct.Struct(row_layout)
    return packer.size, memoryview(b"".join([packer.pack(*row) for row in rows]))


def _array(rows: NDArray[Any]) -> Table:
    return rows.itemsize, rows.view(np.uint8).data
