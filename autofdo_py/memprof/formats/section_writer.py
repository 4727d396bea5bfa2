"""Laying a memory profile out as the tables of its section."""

import os
import struct
from bisect import bisect_left
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.intervals import distinct
from autofdo_py.memprof.fields import FIELDS
from autofdo_py.memprof.formats import section_layout as layout
from autofdo_py.memprof.formats.paged_tables import Table, pack_tables
from autofdo_py.memprof.table import ContextTable, runs_of

Span = tuple[int, int]


def encode_table(table: ContextTable) -> bytes:
    """Return the section for a table that `combine` has put in order."""
    return _Writer(table).section()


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
        homes = [layout.bucket_of(guid, len(index)) for guid in index]
        buckets = [bisect_left(homes, bucket) for bucket in range(max(len(index), 1) + 1)]
        frames = [(index[guid], *rest) for guid, *rest in self._table.frames]
        schema, contexts = self._context_tables()
        functions, names = self._function_tables()
        call_sites = self._call_site_table()
        lists = np.append(self._table.stacks.view(np.uint32), np.array(self._lists, np.uint32))
        tables = [
            _array(np.array(buckets, "<u4")),
            functions,
            _rows(layout.FRAME, frames),
            schema,
            contexts,
            call_sites,
            _array(lists.astype("<u4", copy=False)),
            _array(np.array(self._counts, "<u8")),
            names,
        ]
        return pack_tables(layout.VERSION, tables)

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
        return _rows(layout.FIELD, zip(tags, widths, strict=True)), _array(rows)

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
        return _rows(layout.FUNCTION, rows), (1, memoryview(names))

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
        return _rows(layout.CALL_SITE, rows)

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
