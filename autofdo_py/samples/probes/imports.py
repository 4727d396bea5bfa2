"""Which calls of a mapped file go to other files, and which go to memcpy and its kin.

The file may be another user's, so every read is bounded.
"""

import struct

import numpy as np
from numpy.typing import ArrayLike

from autofdo_py.binary.elf import FUNCTION_RELOCATIONS, RELA
from autofdo_py.binary.symbols import SymbolTable
from perfparse.program_headers import ProgramHeaders

_BLOCK_FUNCTIONS = "memcpy", "memmove", "memset", "mempcpy"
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


def find_imports(file: ProgramHeaders, machine: str) -> tuple[set[int], set[int]]:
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
    is_too_large = sum(sections[index][2] for index in tables) > _MAX_TABLE_BYTES
    data = b"" if is_too_large else b"".join(map(contents, tables))
    slots = np.frombuffer(data, RELA, len(data) // RELA.itemsize)
    slots = slots[np.isin(slots["type"], FUNCTION_RELOCATIONS[machine])]
    is_block = np.isin(slots["symbol"], imported) | np.isin(slots["addend"], list(defined))
    return set(slots["address"].tolist()), defined | set(slots["address"][is_block].tolist())
