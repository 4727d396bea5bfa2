"""The code of a mapped file, decoded a stretch at a time from addresses that are known to run.

So it needs no symbols, and data among the code is never taken for instructions. The file may be
another user's. It is read and not mapped, as a mapping raises SIGBUS if its file is cut short.
"""

from typing import NamedTuple

import capstone  # noqa: F401  # loaded now, and not in the time of the program

from autofdo_py.binary.disassembly import INSTRUCTION_SETS
from autofdo_py.binary.instructions import Kind, Lines
from autofdo_py.samples.probes import aarch64_sites, x86_sites
from autofdo_py.samples.probes.imports import find_imports
from autofdo_py.samples.probes.sites import Site, SiteKind, SiteReader
from perfparse.program_headers import ProgramHeaders

SITE_READERS: dict[str, SiteReader] = {"x86_64": x86_sites, "aarch64": aarch64_sites}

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

    def __init__(self, headers: ProgramHeaders, machine: str) -> None:
        self._headers = headers  # whose file must stay open
        self._segments = [each for each in self._headers.segments if each.is_code]
        self._reader = SITE_READERS[machine]
        self._capstone = INSTRUCTION_SETS[machine].open_capstone(machine)
        self._slot_at = INSTRUCTION_SETS[machine].slot_at
        self._stretches: dict[int, Stretch] = {}
        self._by_end: dict[int, Stretch] = {}
        self._imports, self._block_functions = find_imports(headers, machine)

    def address_of(self, file_offset: int) -> int | None:
        """The ELF address of a byte of code."""
        for _, _, offset, address, size in self._segments:
            if 0 <= file_offset - offset < size:
                return address + file_offset - offset
        return None

    def offset_of(self, address: int) -> int | None:
        """The file offset of a byte of code."""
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
            slot = self._slot_at(listing, at)
        is_block_operation = (slot or target) in self._block_functions
        if slot in self._imports or is_block_operation:
            # The callee is not followed, so a call is passed over and a tail call returns.
            kind = Kind.PLAIN if kind <= Kind.INDIRECT_CALL else Kind.RETURN
            # The jump in a PLT entry serves all callers, and is on no line of the source.
            is_stub = kind is Kind.RETURN and not target and self._slot_of_stub(address)
            site = Site(SiteKind.BLOCK_OPERATION, address, self._reader.BLOCK_ARGUMENTS)
            return Stretch(
                kind, address + size, 0, site if is_block_operation and not is_stub else None
            )
        if kind in (Kind.PLAIN, Kind.CALL, Kind.JUMP, Kind.RETURN):
            return Stretch(kind, address + size, target)
        return Stretch(kind, address + size, target, self._reader.site_at(listing, at, kind))

    def _slot_of_stub(self, address: int) -> int | None:
        """Of the PLT entry at this address, if it is one."""
        listing, at, kind, _ = self._first_stop(address, 24)
        return self._slot_at(listing, at) if kind is Kind.INDIRECT_JUMP else None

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
