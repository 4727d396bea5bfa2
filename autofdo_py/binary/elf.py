"""An ELF file's segments, sections, notes and symbol table, over a read-only mapping."""

import functools
import io
import mmap
import os
import stat
import struct
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from elftools.construct import ConstructError
from elftools.elf.constants import P_FLAGS, SH_FLAGS, SHN_INDICES
from elftools.elf.structs import ELFStructs
from numpy.typing import NDArray

from autofdo_py.binary.errors import BinaryError, FormatError, reading
from autofdo_py.binary.symbols import SymbolTable
from autofdo_py.support.paths import StrPath
from perfparse.program_headers import build_id_notes

NO_ADDRESS = -1
"""Kernel addresses are negative as int64, so test for this value and never for the sign."""

_MACHINES = {"EM_X86_64": "x86_64", "EM_386": "i386", "EM_AARCH64": "aarch64"}
_RELATIVE_RELOCATION = {"x86_64": 8, "aarch64": 1027}
FUNCTION_RELOCATIONS = {"x86_64": (6, 7, 37), "aarch64": (1025, 1026, 1032)}
"""GLOB_DAT, JUMP_SLOT and IRELATIVE, whose slots the loader fills with a function."""
RELA = np.dtype([("address", "<i8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])

ZLIB, ZSTD = 1, 2

MAX_DECOMPRESSED_SIZE = 16 << 30
MAX_COMPRESSION_RATIO = 1100  # Just above the most that zlib can do.
_ANY_RATIO_UP_TO = 64 << 20  # zstd shrinks the abbreviations of many similar units to nothing.


class Segment(NamedTuple):
    """The part of a PT_LOAD segment that comes from the file."""

    file_offset: int
    address: int
    size: int


def signed(address: int) -> int:
    """Return an address as an int64 holds it."""
    return (address + (1 << 63)) % (1 << 64) - (1 << 63)


class ElfFile:
    """A little-endian ELF file of either class. It holds no file position, so forks share it."""

    def __init__(self, path: StrPath) -> None:
        self.path = os.fspath(path)
        self._data = _map_file(self.path)
        with reading(self.path, "ELF headers"):
            self._structs = ELFStructs(little_endian=True, elfclass=32 * self._data[4])
            self._structs.create_basic_structs()
            header = self._parse(self._structs.Elf_Ehdr, 0)
            self._structs.create_advanced_structs(header.e_type, header.e_machine)
            self.machine = _MACHINES.get(
                header.e_machine, str(header.e_machine).removeprefix("EM_").lower()
            )
            self.is_relocatable: bool = header.e_type == "ET_REL"
            self._program_headers = self._table(
                self._structs.Elf_Phdr, header.e_phoff, header.e_phnum
            )
            self._section_headers, self._section_names = self._read_sections(header)
            self.is_executable: bool = header.e_type == "ET_EXEC" or any(
                p.p_type == "PT_INTERP" for p in self._program_headers
            )
            loads = [p for p in self._program_headers if p.p_type == "PT_LOAD"]
            self._segments = [self._segment(p) for p in loads]
            self.code_segments = [
                self._segment(p) for p in loads if p.p_flags & P_FLAGS.PF_X and p.p_filesz
            ]
            lowest = min((p.p_vaddr - p.p_offset for p in loads), default=0)
            self.loaded_size: int = max((p.p_vaddr + p.p_memsz - lowest for p in loads), default=0)
            self.build_id = self._read_build_id()

    @functools.cached_property
    def has_code(self) -> bool:
        """Whether the instructions are here, which they are not in a separate debug file."""
        code = [s for s in self._section_headers if s.sh_flags & SH_FLAGS.SHF_EXECINSTR]
        return bool(self.code_segments) and all(s.sh_type != "SHT_NOBITS" for s in code)

    def has_same_code(self, other: "ElfFile") -> bool:
        """Whether two files have the same instructions at the same addresses."""
        return self.code_segments == other.code_segments and self._code() == other._code()

    def addresses_of(self, file_offsets: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Translate file offsets to link-time addresses; NO_ADDRESS outside the code."""
        offsets = np.asarray(file_offsets, np.uint64)
        addresses = np.full(offsets.shape, NO_ADDRESS, np.int64)
        for segment in self.code_segments:
            into_segment = offsets - np.uint64(segment.file_offset)
            inside = into_segment < segment.size
            addresses[inside] = into_segment[inside].astype(np.int64) + segment.address
        return addresses

    def read(self, address: int, size: int) -> bytes:
        """Return up to `size` loaded bytes: fewer at a segment's end, none outside."""
        for segment in self._segments:
            skipped = int(address) - segment.address
            if 0 <= skipped < segment.size:
                start = segment.file_offset + skipped
                return self._data[start : start + min(max(int(size), 0), segment.size - skipped)]
        return b""

    def read_pointers(self, address: int, count: int) -> NDArray[np.int64]:
        """Return up to `count` 8-byte pointers, as they would be with the file loaded at 0."""
        raw = self.read(address, 8 * count)
        pointers = np.frombuffer(raw, "<i8", len(raw) // 8).copy()
        places, values = self._relative_relocations
        first, last = places.searchsorted([address, signed(int(address) + 8 * len(pointers))])
        slots, misaligned = np.divmod(places[first:last] - address, 8)
        pointers[slots[misaligned == 0]] = values[first:last][misaligned == 0]
        return pointers

    def section_pointers(self, name: str) -> NDArray[np.int64]:
        """Return the pointers that a section such as .init_array holds, if it is there."""
        found = [
            self.read_pointers(h.sh_addr, h.sh_size // 8) for _, h in self._sections_named(name)
        ]
        return np.concatenate([np.empty(0, np.int64), *found])

    @functools.cached_property
    def symbols(self) -> SymbolTable:
        """The full symbol table, else the dynamic one, else an empty one."""
        return self._symbol_table("SHT_SYMTAB", "SHT_DYNSYM")

    @functools.cached_property
    def own_function_slots(self) -> dict[int, int]:
        """The GOT slots that name a function of this file, each with the function's address."""
        table = self._relocations(*FUNCTION_RELOCATIONS.get(self.machine, ()))
        table = table[table["symbol"] > 0]  # a static program has no dynamic symbols
        with reading(self.path, "relocations"):
            addresses = self._symbol_table("SHT_DYNSYM").function_addresses(table["symbol"])
        slots = zip(table["address"].tolist(), addresses.tolist(), strict=True)
        return {slot: address for slot, address in slots if address}

    def symbol_address(self, name: str) -> int | None:
        """Return the address of a defined symbol of any type."""
        return self.symbols.address_of(name)

    @property
    def comment_producers(self) -> list[str]:
        """The strings of .comment: one for each distinct compiler, start-up files included."""
        texts = self.section(".comment").tobytes().split(b"\0")
        return [os.fsdecode(text) for text in texts if text]

    def has_section(self, name: str) -> bool:
        """Whether the section is here with contents, compressed or not."""
        return bool(self._sections_named(name))

    def section(self, name: str) -> memoryview:
        """Return a section's decompressed contents, which are empty if it is absent."""
        return next(self.sections(name), memoryview(b""))

    def sections(self, name: str) -> Iterator[memoryview]:
        """Yield the contents of each section of this name; a .dwo file can have many."""
        for stored_name, header in self._sections_named(name):
            with reading(self.path, f"section {name}"):
                contents = self._decompressed(header, gnu_style=stored_name != name)
            yield contents

    def release_pages(self) -> None:
        """Let go of the pages read so far; the kernel brings them back when needed."""
        self._data.madvise(mmap.MADV_DONTNEED)

    def crc32(self) -> int:
        """Return the checksum by which a debug link names this file."""
        return zlib.crc32(self._data)

    def _symbol_table(self, *kinds: str) -> SymbolTable:
        """The first of these that there is."""
        tables = [table for kind in kinds for table in self._sections_of_type(kind)]
        if not tables:
            return SymbolTable(memoryview(b""), b"", self._structs.elfclass)
        with reading(self.path, "symbol table"):
            names = self._contents(self._section_headers[tables[0].sh_link]).tobytes()
            return SymbolTable(self._contents(tables[0]), names, self._structs.elfclass)

    @functools.cached_property
    def _relative_relocations(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        table = self._relocations(_RELATIVE_RELOCATION.get(self.machine, -1))
        order = table["address"].argsort()
        return table["address"][order], table["addend"][order]

    def _relocations(self, *types: int) -> NDArray[np.void]:
        """Those that the loader applies."""
        with reading(self.path, "relocations"):
            raw = b"".join(
                self._contents(s)
                for s in self._sections_of_type("SHT_RELA")
                if s.sh_flags & SH_FLAGS.SHF_ALLOC
            )
        table = np.frombuffer(raw, RELA, len(raw) // RELA.itemsize)
        return table[np.isin(table["type"], types)]

    def _code(self) -> list[memoryview]:
        # A code segment can start with the file's header, which stripping changes.
        view, header = memoryview(self._data), self._structs.Elf_Ehdr.sizeof()
        return [view[max(at, header) : at + size] for at, _, size in self.code_segments]

    def _end(self, offset: int, size: int) -> int:
        if offset + size > len(self._data):
            raise FormatError(f"the file ends at byte {len(self._data)}, before its contents do")
        return offset + size

    def _parse(self, layout: Any, offset: int) -> Any:
        try:
            return layout.parse(self._data[offset : self._end(offset, layout.sizeof())])
        except ConstructError as error:
            raise FormatError(f"the header at byte {offset} is not valid") from error

    def _table(self, layout: Any, offset: int, count: int) -> list[Any]:
        size = layout.sizeof()
        offsets = range(offset, self._end(offset, count * size), size)
        return [self._parse(layout, start) for start in offsets]

    def _read_sections(self, header: Any) -> tuple[list[Any], dict[str, list[Any]]]:
        if not header.e_shoff:
            return [], {}
        # Counts too large for the file header are kept in section 0.
        first = self._parse(self._structs.Elf_Shdr, header.e_shoff)
        headers = self._table(
            self._structs.Elf_Shdr, header.e_shoff, header.e_shnum or first.sh_size
        )
        escaped = header.e_shstrndx == SHN_INDICES.SHN_XINDEX
        names = self._contents(headers[first.sh_link if escaped else header.e_shstrndx]).tobytes()
        by_name: dict[str, list[Any]] = {}
        for section in headers:
            if section.sh_type != "SHT_NOBITS" and section.sh_size:
                name = names[section.sh_name : names.index(0, section.sh_name)]
                by_name.setdefault(os.fsdecode(name), []).append(section)
        return headers, by_name

    def _segment(self, header: Any) -> Segment:
        # eu-strip leaves the original sizes in a debug file, so a short file is no damage.
        offset = min(header.p_offset, len(self._data))
        return Segment(
            offset, signed(header.p_vaddr), min(header.p_filesz, len(self._data) - offset)
        )

    def _sections_of_type(self, kind: str) -> list[Any]:
        return [s for s in self._section_headers if s.sh_type == kind]

    def _sections_named(self, name: str) -> list[tuple[str, Any]]:
        spellings = dict.fromkeys([name, name.replace(".debug_", ".zdebug_")])
        return [(n, header) for n in spellings for header in self._section_names.get(n, ())]

    def _contents(self, header: Any) -> memoryview:
        return memoryview(self._data)[
            header.sh_offset : self._end(header.sh_offset, header.sh_size)
        ]

    def _decompressed(self, header: Any, gnu_style: bool) -> memoryview:
        stored = self._contents(header)
        if gnu_style:
            return decompress(ZLIB, stored[12:], struct.unpack_from(">Q", stored, 4)[0])
        if header.sh_flags & SH_FLAGS.SHF_COMPRESSED:
            layout = self._structs.Elf_Chdr
            size = self._parse(layout, header.sh_offset).ch_size
            return decompress(stored[0], stored[layout.sizeof() :], size)
        return stored

    def _read_build_id(self) -> bytes | None:
        areas = [(s.sh_offset, s.sh_size) for s in self._sections_of_type("SHT_NOTE")] or [
            (p.p_offset, p.p_filesz) for p in self._program_headers if p.p_type == "PT_NOTE"
        ]
        for offset, size in areas:
            for start, length in build_id_notes(self._data, offset, offset + size):
                return self._data[start : self._end(start, length)] or None
        return None


def _map_file(path: str) -> mmap.mmap:
    try:
        # Opening a pipe would block, and a path can come from inside another file.
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise BinaryError(f"{path} is not a regular file; name the profiled program itself")
        with Path(path).open("rb") as file:
            _check_identity(path, file.read(8))
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise BinaryError(f"cannot open {path}: {error.strerror}") from error


def _check_identity(path: str, start: bytes) -> None:
    if start in (b"PERFILE2", b"2ELIFREP"):
        raise BinaryError(f"{path} is a perf recording, not a binary; the arguments look swapped")
    if start[:5] not in (b"\x7fELF\x01", b"\x7fELF\x02"):
        raise BinaryError(f"{path} is not an ELF file; name the compiled program or library")
    if start[5:6] != b"\x01":
        raise BinaryError(f"{path} is not little-endian, and only such binaries are supported")


def decompress(method: int, stored: memoryview, size: int) -> memoryview:
    """Return the `size` bytes that a compressed section expands to, within stated limits."""
    if size > min(
        MAX_DECOMPRESSED_SIZE, max(_ANY_RATIO_UP_TO, MAX_COMPRESSION_RATIO * len(stored))
    ):
        raise FormatError(
            f"it claims to expand to {size} bytes, and the limit is "
            f"{MAX_DECOMPRESSED_SIZE >> 30} GiB or {MAX_COMPRESSION_RATIO} times its stored size"
        )
    if method not in (ZLIB, ZSTD):
        raise FormatError(f"its compression method {method} is unknown")
    # A bytearray grows in place, where one call would hold the section twice at its end.
    contents = bytearray()
    for piece in _zlib_pieces(stored) if method == ZLIB else _zstd_pieces(stored):
        contents += piece
        if len(contents) > size:
            break
    if len(contents) != size:
        raise FormatError("it does not expand to the size it states")
    return memoryview(contents)


def _zlib_pieces(stored: memoryview) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    step = 1 << 15
    try:
        for start in range(0, len(stored), step):
            if not stream.eof:
                yield stream.decompress(stored[start : start + step])
    except zlib.error as error:
        raise FormatError(str(error)) from error


def _zstd_pieces(stored: memoryview) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    try:
        # A file reader, because lld writes one frame for each shard of a section.
        with zstd.ZstdFile(io.BytesIO(stored)) as frames:
            while piece := frames.read(1 << 20):
                yield piece
    except (zstd.ZstdError, EOFError) as error:
        raise FormatError(str(error)) from error
