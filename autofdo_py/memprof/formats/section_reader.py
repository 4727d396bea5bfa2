"""Reading all of the memprof section, or what one function needs of it."""

import functools
import os

from autofdo_py.memprof.fields import FIELDS_BY_TAG, LuaSite, Statistics, Verdict
from autofdo_py.memprof.formats.paged_tables import PagedTables
from autofdo_py.memprof.formats.section_layout import (
    BUCKETS,
    CALL_SITE,
    CALL_SITES,
    CODES,
    CONTEXT,
    CONTEXTS,
    COUNTS,
    FIELD,
    FRAME,
    FRAMES,
    FUNCTION,
    FUNCTIONS,
    IS_INLINE,
    LISTS,
    NAMES,
    SCHEMA,
    bucket_of,
)
from autofdo_py.memprof.model import (
    CallSite,
    Frame,
    MemoryProfile,
    Stack,
)


class SectionReader:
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
