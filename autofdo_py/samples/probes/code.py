"""The code of a mapped file, decoded a stretch at a time from addresses that are known to run.

So it needs no symbols, and data among the code is never taken for instructions. The file may be
another user's. It is read and not mapped, as a mapping raises SIGBUS if its file is cut short.
"""

import struct
from typing import BinaryIO, NamedTuple

import capstone  # noqa: F401  # loaded now, and not in the time of the program
import numpy as np
from numpy.typing import ArrayLike

from autofdo_py.binary.disassembly import INSTRUCTION_SETS
from autofdo_py.binary.elf import RELA
from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.symbols import SymbolTable
from autofdo_py.samples.probes import aarch64_sites, x86_sites
from autofdo_py.samples.probes.sites import Lines, Site, SiteKind, SiteReader
from perfparse.program_headers import ProgramHeaders

SITE_READERS: dict[str, SiteReader] = {"x86_64": x86_sites, "aarch64": aarch64_sites}

_BLOCK_FUNCTIONS = "memcpy", "memmove", "memset", "mempcpy"
# The relocations GLOB_DAT, JUMP_SLOT and IRELATIVE, whose slots the loader fills with a function.
_IMPORTS = {"x86_64": (6, 7, 37), "aarch64": (1025, 1026, 1032)}
_MAX_TABLE_BYTES = 64 << 20
_MAX_SECTIONS = 256
_SECTION_TABLE = struct.Struct("<40xQ12xH2x")  # e_shoff and e_shnum
_SECTION = np.dtype(
    {
        "names": ["type", "offset", "size", "link"],
        "formats": ["<u4", "<u8", "<u8", "<u4"],
        "offsets": [4, 24, 32, 40],
        "itemsize": 64,
    }
)
_SYMTAB, _RELA, _DYNSYM = 2, 4, 11
_STRETCH_BYTES = 64


class Stretch(NamedTuple):
    """Straight-line code, by its last instruction: a branch, a division, or just the last read."""

    kind: Kind
    after: int = 0
    target: int = 0
    """Of a direct branch, unless that leaves the file."""
    site: Site | None = None


class Code:
    """Raises OSError, ValueError or IndexError for a file that is damaged, or not 64-bit ELF."""

    def __init__(self, file: BinaryIO, machine: str) -> None:
        self._file = file  # which must stay open
        self._headers = ProgramHeaders(file.fileno())
        self._segments = [each for each in self._headers.segments if each.is_code]
        self._reader = SITE_READERS[machine]
        self._capstone = INSTRUCTION_SETS[machine].open_capstone(machine)
        self._stretches: dict[int, Stretch] = {}
        self._by_end: dict[int, Stretch] = {}
        self._imports, self._block_functions = _find_imports(self._headers, machine)

    def address_of(self, file_offset: int) -> int | None:
        """The ELF address of a byte of code."""
        for _, _, offset, address, size in self._segments:
            if 0 <= file_offset - offset < size:
                return address + file_offset - offset
        return None

    def offset_of(self, address: int) -> int | None:
        """The opposite."""
        for _, _, offset, start, size in self._segments:
            if 0 <= address - start < size:
                return offset + address - start
        return None

    def stretch_from(self, address: int) -> Stretch:
        """All the stretches that end alike share one site."""
        if address not in self._stretches:
            listing, at, kind, target = self._first_stop(address)
            if kind is Kind.TRAP:
                self._stretches[address] = Stretch(kind)
            else:
                if (end := listing[at][0]) not in self._by_end:
                    self._by_end[end] = self._stretch(listing, at, kind, target)
                self._stretches[address] = self._by_end[end]
        return self._stretches[address]

    def _stretch(self, listing: Lines, at: int, kind: Kind, target: int) -> Stretch:
        address, size, _, _ = listing[at]
        slot = None
        if kind in (Kind.CALL, Kind.JUMP):
            slot = self._slot_of_stub(target)
        elif kind in (Kind.INDIRECT_CALL, Kind.INDIRECT_JUMP):
            slot = self._reader.slot_at(listing, at)
        is_block_operation = (slot or target) in self._block_functions
        if slot in self._imports or is_block_operation:
            site = Site(SiteKind.BLOCK_OPERATION, address, self._reader.BLOCK_ARGUMENTS)
            kind = Kind.PLAIN if kind <= Kind.INDIRECT_CALL else Kind.RETURN
            is_stub = not target and self._slot_of_stub(address) and kind is Kind.RETURN
            return Stretch(
                kind, address + size, 0, site if is_block_operation > bool(is_stub) else None
            )
        if kind in (Kind.PLAIN, Kind.CALL, Kind.JUMP, Kind.RETURN):
            return Stretch(kind, address + size, target)
        return Stretch(kind, address + size, target, self._reader.site_at(listing, at, kind))

    def _slot_of_stub(self, address: int) -> int | None:
        """Of the PLT entry at this address, if it is one."""
        listing, at, kind, _ = self._first_stop(address, 24)
        return self._reader.slot_at(listing, at) if kind is Kind.INDIRECT_JUMP else None

    def _first_stop(self, address: int, size: int = _STRETCH_BYTES) -> tuple[Lines, int, Kind, int]:
        """Some instructions, and the index, kind and target of the first that is not plain."""
        start = address - self._reader.LOOK_BACK
        if (offset := self.offset_of(start)) is None:
            return [], 0, Kind.TRAP, 0
        try:
            code = self._headers.read(offset, address - start + size)
        except OSError:  # as when a file on NFS has been replaced
            code = b""
        listing = list(self._capstone.disasm_lite(code, start))
        for at, (here, _, mnemonic, operands) in enumerate(listing):
            if here >= address:
                kind, target = self._reader.classify(mnemonic, operands)
                if kind is not Kind.PLAIN or at == len(listing) - 1:
                    return listing, at, kind, target
        return [], 0, Kind.TRAP, 0


def _find_imports(file: ProgramHeaders, machine: str) -> tuple[set[int], set[int]]:
    """The slots of imported functions; and the slots and addresses of memcpy and its kin."""
    if file.read(0, 6) != b"\x7fELF\x02\x01" or len(header := file.read(0, 64)) < 64:
        raise ValueError("the file is not 64-bit ELF")
    table_at, count = _SECTION_TABLE.unpack(header)
    sections = np.frombuffer(file.read(table_at, min(count, _MAX_SECTIONS) * 64), _SECTION).tolist()
    kinds = [kind for kind, *_ in sections]

    def contents(index: int) -> bytes:
        _, offset, size, _ = sections[index]
        return file.read(offset, size) if size <= _MAX_TABLE_BYTES else b""

    def symbols(kind: int) -> SymbolTable:
        index = kinds.index(kind)
        return SymbolTable(memoryview(contents(index)), contents(sections[index][3]), 64)

    imported: ArrayLike = []
    defined: set[int] = set()
    if _DYNSYM in kinds:
        imported = symbols(_DYNSYM).indices_of(_BLOCK_FUNCTIONS)
    if _SYMTAB in kinds and not np.size(imported):  # it may be linked statically
        defined = set(filter(None, map(symbols(_SYMTAB).address_of, _BLOCK_FUNCTIONS)))
    tables = [index for index, kind in enumerate(kinds) if kind == _RELA]
    is_sane = sum(sections[index][2] for index in tables) <= _MAX_TABLE_BYTES
    data = b"".join(map(contents, tables * is_sane))
    slots = np.frombuffer(data, RELA, len(data) // RELA.itemsize)
    slots = slots[np.isin(slots["type"], _IMPORTS[machine])]
    is_block = np.isin(slots["symbol"], imported) | np.isin(slots["addend"], list(defined))
    return set(slots["address"].tolist()), defined | set(slots["address"][is_block].tolist())
