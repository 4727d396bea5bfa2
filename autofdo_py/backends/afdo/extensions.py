"""The sections that follow GCC's part of a profile. autofdo-py-profile(5) has the layout."""

import struct
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from autofdo_py.backends.afdo.format import ProfileFormatError

MAGIC = b"\x89AFDOEXT"
"""Both opens and closes the extensions, so that a file that has lost its end is noticed."""
VERSION = 1
METADATA, MEASURED, SOURCES = "metadata", "measured", "sources"
BRANCHES, MEMORY = "branches", "memprof"

_ALIGNMENT = 8
_ENTRY = struct.Struct("<8sQQI4x")  # tag, offset, size, CRC
_INDEX_END = struct.Struct("<QI")  # the size of GCC's part, the number of entries
_FOOTER = struct.Struct("<II8s")  # the CRC of the entries and the above, the version, the magic


class _Entry(NamedTuple):
    offset: int
    size: int
    crc: int


def attach(bare: bytes | memoryview, sections: Mapping[str, bytes | memoryview]) -> bytes:
    """Return GCC's part followed by the sections, which go by tags of up to 8 characters."""
    if not sections:
        return bytes(bare)
    out = bytearray(bare) + MAGIC
    index = bytearray()
    for tag, contents in sorted(sections.items()):
        out += bytes(-len(out) % _ALIGNMENT)
        index += _ENTRY.pack(tag.encode("latin-1"), len(out), len(contents), zlib.crc32(contents))
        out += contents
    index += _INDEX_END.pack(len(bare), len(sections))
    return b"".join([out, index, _FOOTER.pack(zlib.crc32(index), VERSION, MAGIC)])


class Directory:
    """Finds the parts of a file, and reads no more of it than is asked for."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._entries: dict[str, _Entry] = {}
        self.bare = data
        """GCC's part."""
        if data[-len(MAGIC) :] == MAGIC:
            self._read_index()
        elif _has_trace_of_extensions(bytes(data)):
            raise _damaged("they do not end with their footer; the file may be cut short")

    @property
    def tags(self) -> list[str]:
        return list(self._entries)

    @property
    def digest(self) -> str:
        """Tells this file from others by its contents alone, in 16 hexadecimal digits."""
        import hashlib

        return hashlib.sha256(self._data).hexdigest()[:16]

    def section(self, tag: str, *, verify: bool = True) -> memoryview | None:
        """The contents of a section, if there is one. Verifying reads all of it."""
        if not (entry := self._entries.get(tag)):
            return None
        contents = self._data[entry.offset : entry.offset + entry.size]
        if verify and zlib.crc32(contents) != entry.crc:
            raise _damaged(f"the {tag} section fails its checksum")
        return contents

    def sections(self) -> dict[str, memoryview]:
        """All sections, known or not, verified."""
        return {tag: each for tag in self._entries if (each := self.section(tag)) is not None}

    def _read_index(self) -> None:
        data, end = self._data, len(self._data) - _FOOTER.size
        if end < _INDEX_END.size:
            raise _damaged("the file is too short for them")
        crc, version, _ = _FOOTER.unpack(data[end:])
        bare_size, count = _INDEX_END.unpack(data[end - _INDEX_END.size : end])
        start = end - _INDEX_END.size - count * _ENTRY.size
        if version != VERSION:
            raise ProfileFormatError(
                f"its extensions are damaged, or are of version {version}, where this autofdo-py "
                f"reads {VERSION}; upgrade it"
            )
        if start < 0 or zlib.crc32(data[start:end]) != crc:
            raise _damaged("their directory fails its checksum")
        if data[bare_size : bare_size + len(MAGIC)] != MAGIC:
            raise _damaged("they do not start where their directory says")
        self.bare = data[:bare_size]
        for tag, *place in _ENTRY.iter_unpack(data[start : end - _INDEX_END.size]):
            entry = self._entries[tag.rstrip(b"\0").decode("latin-1")] = _Entry(*place)
            if not bare_size <= entry.offset <= start - entry.size:
                raise _damaged("a section lies outside them")


def _has_trace_of_extensions(data: bytes) -> bool:
    return MAGIC in data or data.endswith(tuple(MAGIC[:size] for size in range(1, len(MAGIC))))


def _damaged(problem: str) -> ProfileFormatError:
    return ProfileFormatError(f"its extensions are damaged: {problem}")
