"""The layout that the sources and branches sections share: strings, then tables of fixed rows."""

import os
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from autofdo_py.backends.afdo.format import ProfileFormatError
from perfparse.byte_reader import ByteReader

_U32 = struct.Struct("<I")
_TABLE_HEAD = struct.Struct("<II")  # rows, and the bytes in each

Row = tuple[int, ...]


def pack_strings(strings: Collection[str]) -> bytes:
    text = b"".join(os.fsencode(string) + b"\0" for string in strings)
    return _U32.pack(len(text)) + text


def pack_table(layout: struct.Struct, rows: Collection[Row]) -> bytes:
    return _TABLE_HEAD.pack(len(rows), layout.size) + b"".join(layout.pack(*row) for row in rows)


class TableReader:
    def __init__(self, section: memoryview) -> None:
        self._bytes = ByteReader(section, lambda *_: ValueError("it is cut short"))

    def strings(self) -> list[str]:
        return [os.fsdecode(each) for each in bytes(self._bytes.sized()).split(b"\0")[:-1]]

    def table(self, layout: struct.Struct) -> Iterator[Row]:
        """Rows may have grown since `layout`; the rest of each is skipped."""
        rows, size = self._bytes.read(_TABLE_HEAD)
        if size < layout.size:
            raise ValueError("its rows are too short")
        padded = f"{layout.format}{size - layout.size}x"
        return struct.iter_unpack(padded, self._bytes.take(rows * size))


@contextmanager
def reading(tag: str, section: memoryview) -> Iterator[TableReader]:
    """Report a ValueError, or an index that is out of range, as damage to the section."""
    try:
        yield TableReader(section)
    except (ValueError, IndexError) as error:
        raise ProfileFormatError(f"its {tag} section is damaged: {error}") from error
