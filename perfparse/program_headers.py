"""Reading a mapped file's build id as the kernel does for its records: from the program headers.

The file may be another user's, so every read is bounded, and nothing is mapped: a mapping would
raise SIGBUS if the owner cut the file short.
"""

import os
from collections.abc import Iterator
from mmap import mmap
from struct import Struct, unpack_from
from typing import NamedTuple

BUILD_ID_BYTES = 20
"""As much of a build id as records hold."""

_MAX_SEGMENTS = 256
_MAX_NOTE_BYTES = 4096
_PT_LOAD, _PT_NOTE, _PF_X, _NT_GNU_BUILD_ID = 1, 4, 1, 3
# By class: e_phoff, e_ehsize and e_phnum; a program header; the order of its fields in Segment.
_LAYOUTS = {
    b"\x7fELF\x01\x01": (Struct("<28xI8xH2xH"), Struct("<3I4xI4xI4x"), (0, 4, 1, 2, 3)),
    b"\x7fELF\x02\x01": (Struct("<32xQ12xH2xH"), Struct("<2I2Q8xQ16x"), range(5)),
}


class Segment(NamedTuple):
    """One program header."""

    kind: int
    flags: int
    file_offset: int
    address: int
    size: int

    @property
    def is_code(self) -> bool:
        return self.kind == _PT_LOAD and bool(self.flags & _PF_X)


class ProgramHeaders:
    """Those of an open file, of which there are none unless it is a linked ELF file."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.header_bytes = 0
        """The size of the file's own header."""
        self.segments: list[Segment] = []
        start = self.read(0, 64)
        if len(start) == 64 and start[:6] in _LAYOUTS:
            header, entry, order = _LAYOUTS[start[:6]]
            table_offset, self.header_bytes, count = header.unpack_from(start)
            table = self.read(table_offset, min(count, _MAX_SEGMENTS) * entry.size)
            rows = entry.iter_unpack(table) if len(table) == count * entry.size else ()
            self.segments = [Segment(*(row[index] for index in order)) for row in rows]

    def read(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes of the file, from an offset that cannot be trusted."""
        return os.pread(self._fd, size, offset) if offset < 1 << 62 else b""

    def build_id(self) -> bytes | None:
        """Return the first that the notes hold, whatever its length."""
        for segment in self.segments:
            if segment.kind == _PT_NOTE:
                notes = self.read(segment.file_offset, min(segment.size, _MAX_NOTE_BYTES))
                for start, size in build_id_notes(notes, 0, len(notes)):
                    if build_id := notes[start : start + size]:
                        return build_id
        return None


def build_id_notes(data: bytes | mmap, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and the stated size of each build id among the ELF notes in a span."""
    at, end = start, min(end, len(data))
    while at + 16 <= end:
        name_size, value_size, kind, name = unpack_from("<3I4s", data, at)
        if (name_size, kind, name) == (4, _NT_GNU_BUILD_ID, b"GNU\0"):
            yield at + 16, value_size
        at += 12 + name_size + -name_size % 4 + value_size + -value_size % 4
