"""Encoding and decoding the memprof section of a profile. autofdo-py-profile(5) has the layout."""

import functools
import os
import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autofdo_py.backends.afdo.format import ProfileFormatError
from autofdo_py.binary.intervals import distinct
from autofdo_py.memprof.context_table import ContextTable, combine, runs_of
from autofdo_py.memprof.formats.paged_tables import PagedTables, Table, pack_tables
from autofdo_py.memprof.mem_info import FIELDS, FIELDS_BY_TAG, LuaSite, Statistics, Verdict
from autofdo_py.memprof.memory_profile import CallSite, Frame, MemoryProfile, Stack, guid_of

VERSION = 1
BUCKETS, FUNCTIONS, FRAMES, SCHEMA, CONTEXTS, CALL_SITES, LISTS, COUNTS, NAMES = range(9)

# A span is two u32: a first row of another table, and a number of rows.
Span = tuple[int, int]
FUNCTION = "<Q8I"  # GUID; spans of its name, contexts, frames and call sites
FRAME = "<4I"  # function, line offset, column, flags
FIELD = "<II"  # tag, width
CONTEXT = "<4I"  # spans of its stack and histogram; a bit for each field and their values follow
CALL_SITE = "<4I"  # spans of its frames and callees
IS_INLINE = 1
CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}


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
    with _reading(section) as reader:
        reader.read_all()
    return reader.memory


def lookup(section: bytes | memoryview, function: str) -> MemoryProfile:
    """Read only what is filed under one function, given by linkage name or hexadecimal GUID."""
    with _reading(section) as reader:
        reader.read_function(guid_of(function))
    return reader.memory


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
    """Adds to `memory` what it is asked to read, with the names of all functions met."""

    def __init__(self, tables: PagedTables) -> None:
        self.memory = MemoryProfile()
        self._tables = tables
        self._function = functools.cache(self._read_function)
        self._frame = functools.cache(self._read_frame)
        self._absent = functools.cache(self._find_absent)
        self._unread = tables.length(LISTS) + tables.length(COUNTS)
        schema = list(tables.rows(SCHEMA, FIELD, 0, tables.length(SCHEMA)))
        self._known = [
            (bit, FIELDS_BY_TAG[tag].name)
            for bit, (tag, _) in enumerate(schema)
            if tag in FIELDS_BY_TAG
        ]
        if any(tag in FIELDS_BY_TAG and width not in CODES for tag, width in schema):
            raise ValueError("a field has an impossible width")
        codes = [CODES[width] if tag in FIELDS_BY_TAG else f"{width}x" for tag, width in schema]
        self._context_layout = f"{CONTEXT}{-(-len(schema) // 8)}s{''.join(codes)}"

    def read_all(self) -> None:
        self._read_contexts(0, self._tables.length(CONTEXTS))
        for index in range(self._tables.length(FUNCTIONS)):
            self._read_call_sites(index)

    def read_function(self, guid: int) -> None:
        bucket = bucket_of(guid, max(self._tables.length(BUCKETS) - 1, 0))
        first, end = self._tables.numbers(BUCKETS, "I", bucket, 2)
        rows = self._tables.rows(FUNCTIONS, FUNCTION, first, max(end - first, 0))
        for index, row in enumerate(rows, first):
            if row[0] == guid:
                for context in self._list(*row[3:5]):
                    self._read_contexts(context, 1)
                self._read_call_sites(index)

    def _read_contexts(self, first: int, length: int) -> None:
        names = [name for _, name in self._known]
        for row in self._tables.rows(CONTEXTS, self._context_layout, first, length):
            statistics: Statistics = dict(zip(names, row[5:], strict=True))
            for name in self._absent(row[4]):
                del statistics[name]
            Verdict(statistics.get("verdict", Verdict.UNKNOWN))
            LuaSite(statistics.get("lua_site", LuaSite.LINE))
            histogram = self._list(row[2], row[3], COUNTS, "Q") if row[3] else ()
            self.memory.add_context(self._stack(row[0], row[1]), statistics, histogram)

    def _find_absent(self, bitmap: bytes) -> list[str]:
        return [name for bit, name in self._known if not bitmap[bit // 8] >> bit % 8 & 1]

    def _read_call_sites(self, function: int) -> None:
        guid, *_, first, length = self._function(function)
        for row in self._tables.rows(CALL_SITES, CALL_SITE, first, length):
            callees = frozenset(self._function(index)[0] for index in self._list(*row[2:]))
            self.memory.add_call_site(CallSite(guid, self._stack(*row[:2])), callees)

    def _stack(self, first: int, depth: int) -> Stack:
        if not depth:
            raise ValueError("a stack is empty")
        return tuple(map(self._frame, self._list(first, depth)))

    def _list(self, first: int, size: int, table: int = LISTS, code: str = "I") -> tuple[int, ...]:
        # Lists that overlapped could make a small section stand for any amount of memory.
        self._unread -= size
        if self._unread < 0:
            raise ValueError("its lists overlap")
        return self._tables.numbers(table, code, first, size)

    def _read_frame(self, index: int) -> Frame:
        [(function, line_offset, column, flags)] = self._tables.rows(FRAMES, FRAME, index, 1)
        return Frame(self._function(function)[0], line_offset, column, bool(flags & IS_INLINE))

    def _read_function(self, index: int) -> tuple[int, ...]:
        [row] = self._tables.rows(FUNCTIONS, FUNCTION, index, 1)
        if name := self._tables.raw(NAMES, *row[1:3]):
            self.memory.names[row[0]] = os.fsdecode(bytes(name))
        return row


class _Writer:
    def __init__(self, table: ContextTable) -> None:
        self._table = table
        self._lists: list[int] = []
        """All but the stacks of the contexts, which come before these."""
        self._counts: list[int] = []
        self._sites = sorted(sites := table.rest.call_sites)
        guids = {frame.guid for frame in table.frames} | {site.guid for site in sites}
        guids.update(table.rest.names, *sites.values())
        self._functions = {guid: index for index, guid in enumerate(sorted(guids))}

    def section(self) -> bytes:
        index = self._functions
        homes = [bucket_of(guid, len(index)) for guid in index]
        buckets = [bisect_left(homes, bucket) for bucket in range(max(len(index), 1) + 1)]
        frames = [(index[guid], *rest) for guid, *rest in self._table.frames]
        schema, contexts = self._context_tables()
        functions, names = self._function_tables()
        call_sites = self._call_site_table()
        lists = np.append(self._table.stacks.view(np.uint32), np.array(self._lists, np.uint32))
        tables = [
            _array(np.array(buckets, "<u4")),
            functions,
            _rows(FRAME, frames),
            schema,
            contexts,
            call_sites,
            _array(lists.astype("<u4", copy=False)),
            _array(np.array(self._counts, "<u8")),
            names,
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
                ("spans", "<u4", 4),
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

    def _function_tables(self) -> tuple[Table, Table]:
        names = bytearray()
        of_frames, of_sites = [f.guid for f in self._table.frames], [s.guid for s in self._sites]
        rows = [
            (
                guid,
                *_append(names, os.fsencode(self._table.rest.names.get(guid, ""))),
                *self._add_list(contexts),
                *_span_of(of_frames, guid),
                *_span_of(of_sites, guid),
            )
            for guid, contexts in zip(self._functions, self._filed_contexts(), strict=True)
        ]
        return _rows(FUNCTION, rows), (1, memoryview(names))

    def _filed_contexts(self) -> list[list[int]]:
        """For each function, the rows whose leaf is in it, or is inlined into it."""
        table, starts = self._table, self._table.starts
        functions = np.array([self._functions[frame.guid] for frame in table.frames], np.intp)
        is_inline = np.array([frame.is_inline for frame in table.frames], np.bool_)
        lengths = np.ones(len(table), np.intp)
        open_rows = np.arange(len(table))
        while len(open_rows):
            last = table.stacks[starts[open_rows] + lengths[open_rows] - 1]
            open_rows = open_rows[is_inline[last] & (lengths[open_rows] < table.depths[open_rows])]
            lengths[open_rows] += 1
        owners = functions[runs_of(table.stacks, starts, lengths)]
        pairs = distinct(owners << 32 | np.arange(len(table)).repeat(lengths))
        bounds = pairs.searchsorted(np.arange(len(self._functions) + 1) << 32).tolist()
        rows = (pairs & 0xFFFFFFFF).tolist()
        return [rows[start:end] for start, end in pairwise(bounds)]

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
