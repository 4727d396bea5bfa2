"""Tables that can be read in part, with a checksum for each page, so that a part is verified."""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autofdo_py.memprof.context_table import Integers, runs_of

PAGE = 4096
_CRC = struct.Struct("<I")
_HEAD = struct.Struct("<II")  # version, tables
_PLACE = struct.Struct("<QII")  # offset, rows, the bytes in each

Table = tuple[int, memoryview]
"""The size of a row, and the bytes of all rows."""


def pack_tables(version: int, tables: Sequence[Table]) -> bytes:
    body = bytearray(_HEAD.pack(version, len(tables)) + bytes(_PLACE.size * len(tables)))
    for number, (row_size, rows) in enumerate(tables):
        place = len(body), len(rows) // row_size, row_size
        _PLACE.pack_into(body, _HEAD.size + number * _PLACE.size, *place)
        body += rows
        body += bytes(-len(body) % 8)
    pages = (memoryview(body)[start : start + PAGE] for start in range(0, len(body), PAGE))
    return b"".join([body, *(_CRC.pack(zlib.crc32(page)) for page in pages)])


class PagedTables:
    """Raises ValueError for any damage in what is read."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = memoryview(data)
        pages = -(-len(data) // (PAGE + _CRC.size))
        self._body = self._data[: max(len(data) - pages * _CRC.size, 0)]
        self._unverified = set(range(pages))
        self.version, count = _HEAD.unpack(self._read(0, _HEAD.size))
        self._places = list(_PLACE.iter_unpack(self._read(_HEAD.size, count * _PLACE.size)))

    def length(self, table: int) -> int:
        return self._place(table)[1]

    def row_size(self, table: int) -> int:
        return self._place(table)[2]

    def raw(self, table: int, first: int, count: int) -> memoryview:
        """The bytes of some rows."""
        offset, rows, size = self._place(table)
        if first + count > rows:
            raise ValueError("an index is out of range")
        return self._read(offset + first * size, count * size)

    def rows(self, table: int, layout: str, first: int, count: int) -> Iterator[tuple[Any, ...]]:
        """Rows may have grown since `layout`; the rest of each is skipped."""
        rest = self.row_size(table) - struct.calcsize(layout)
        if rest < 0:
            raise ValueError("its rows are too short")
        return struct.iter_unpack(f"{layout}{rest}x", self.raw(table, first, count))

    def numbers(self, table: int, code: str, first: int, count: int) -> tuple[int, ...]:
        """Rows of a table that is a plain array, of the type with this `struct` code."""
        if self.row_size(table) != struct.calcsize(code):
            raise ValueError("an array has the wrong width")
        return struct.unpack(f"<{count}{code}", self.raw(table, first, count))

    def runs(
        self, table: int, row: np.dtype[Any], firsts: Integers, counts: Integers
    ) -> NDArray[Any]:
        """Many runs of rows, joined. `row` must have the size of the table's rows."""
        offset, rows, size = self._place(table)
        firsts, counts = firsts.astype(np.int64), counts.astype(np.int64)
        if size != row.itemsize:
            raise ValueError("an array has the wrong width")
        if (firsts + counts > rows).any() or offset + rows * size > len(self._body):
            raise ValueError("an index is out of range")
        starts, ends = (offset + size * each[counts > 0] for each in (firsts, firsts + counts))
        pages = len(self._body) // PAGE + 2
        begun, ended = (np.bincount(n, minlength=pages) for n in (starts // PAGE, -(-ends // PAGE)))
        self._verify(np.flatnonzero((begun - ended).cumsum()).tolist())
        return runs_of(np.frombuffer(self._body, row, rows, offset), firsts, counts)

    def _place(self, table: int) -> tuple[int, ...]:
        if table >= len(self._places):
            raise ValueError("a table is missing")
        return self._places[table]

    def _read(self, start: int, size: int) -> memoryview:
        body = self._body
        if start + size > len(body):
            raise ValueError("it is cut short, or an offset is out of range")
        self._verify(range(start // PAGE, -(-(start + size) // PAGE)))
        return body[start : start + size]

    def _verify(self, pages: Iterable[int]) -> None:
        for page in self._unverified.intersection(pages):
            (crc,) = _CRC.unpack_from(self._data, len(self._body) + page * _CRC.size)
            if zlib.crc32(self._body[page * PAGE : (page + 1) * PAGE]) != crc:
                raise ValueError(f"page {page} fails its checksum")
            self._unverified.remove(page)
