"""Disassembling functions with capstone, and finding the jump tables of their switches."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice, pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary import aarch64, x86
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.instructions import Instructions, Kind, Lines, Listing
from autofdo_py.binary.intervals import distinct
from autofdo_py.binary.program import Program
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.workers import map_in_workers

# capstone's cs_insn. Viewing its array in place is four times as fast as a tuple per instruction.
CS_INSN = np.dtype(
    [
        ("id", "u4"),
        ("address", "i8"),
        ("size", "u2"),
        ("bytes", "u1", 24),
        ("mnemonic", "u1", 32),
        ("op_str", "u1", 160),
        ("detail", "uintp"),
    ],
    align=True,
)
BATCH = 8192  # instructions decoded at a time; keeps capstone's large records in the CPU's cache
CODE_BYTES_PER_WORKER = 96 << 10

PLT_ENTRY_BYTES = 24
MAX_GUESSES = 8  # at the table of one indirect jump


class UnsupportedMachineError(AutofdoError):
    """The binary is for a processor whose instructions we do not know."""


class InstructionSet(Protocol):
    """What the modules `x86` and `aarch64` provide."""

    def open_capstone(self, machine: str) -> Any: ...
    def kind_of(self, mnemonic: str) -> Kind: ...
    def classify(
        self, records: NDArray[Any], kind: NDArray[np.uint8]
    ) -> tuple[NDArray[np.uint8], NDArray[np.int64]]: ...
    def possible_calls(self, code: bytes) -> tuple[NDArray[np.intp], NDArray[np.int64]]: ...
    def slot_at(self, listing: Lines, at: int) -> int | None: ...
    def unknown_size(self, code: bytes) -> int: ...
    def jump_tables(
        self, elf: ElfFile, listing: Listing, jump: int
    ) -> Iterator[tuple[int, int, NDArray[np.int64]]]: ...


INSTRUCTION_SETS: dict[str, InstructionSet] = {"x86_64": x86, "i386": x86, "aarch64": aarch64}


def list_code(instruction_set: InstructionSet, capstone: Any, address: int, code: bytes) -> Listing:
    """List the instructions that capstone knows."""
    lines = Listing()
    at = 0
    while at < len(code):
        for _, size, mnemonic, operands in capstone.disasm_lite(code[at:], address + at):
            lines.append((address + at, size, mnemonic, operands))
            at += size
        at += instruction_set.unknown_size(code[at:])
    return lines


class Disassembler:
    """Decodes the functions of one program."""

    def __init__(self, program: Program, jobs: int = 1) -> None:
        machine = program.code.machine
        if machine not in INSTRUCTION_SETS:
            raise UnsupportedMachineError(
                f"{program.code.path} is for {machine}; only x86 and AArch64 are supported"
            )
        self.program = program
        self._jobs = jobs
        self.instruction_set = INSTRUCTION_SETS[machine]
        self._capstone = self.instruction_set.open_capstone(machine)
        self._kinds = {0: Kind.PLAIN}  # by capstone's instruction id; 0 is one that it lacks
        self._latest: tuple[NDArray[np.integer], Instructions] | None = None

    def decode(self, functions: NDArray[np.integer]) -> Instructions:
        """Decode the functions with these distinct indices."""
        # The code that was decoded to check the fit of a recording is next needed to convert it.
        if not self._latest or not np.array_equal(self._latest[0], functions):
            self._latest = functions, self._decode_in_workers(functions)
        return self._latest[1]

    def _decode_in_workers(self, functions: NDArray[np.integer]) -> Instructions:
        symbols = self.program.functions
        size = int((symbols.ends[functions] - symbols.starts[functions]).sum())
        workers = max(min(self._jobs, size // CODE_BYTES_PER_WORKER), 1)
        shares = [functions[first::workers] for first in range(workers)]
        return Instructions.join(list(map_in_workers(self._decode_share, shares, workers)))

    def _decode_share(self, functions: NDArray[np.integer]) -> Instructions:
        parts = []
        records = np.zeros(2 * BATCH, CS_INSN)
        owners = np.zeros(2 * BATCH, np.int32)
        addresses, sizes, filled = records["address"], records["size"], 0
        for function in functions.tolist():
            address, code = self._code(function)
            while code:
                count = self._decode_into(records[filled:], address, code)
                owners[filled : filled + count] = function
                filled += count
                end = addresses.item(filled - 1) + sizes.item(filled - 1)
                address, code = end, code[end - address :]
                if filled >= BATCH:
                    parts.append(self._columns(records[:filled], owners[:filled]))
                    filled = 0
        return Instructions.join([*parts, self._columns(records[:filled], owners[:filled])])

    def possible_calls(
        self, callers: NDArray[np.intp]
    ) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
        """The address and callee of each direct call in some functions, without decoding them.

        On x86, the middle of another instruction can look like one.
        """
        functions = self.program.functions
        pieces = [self._code(function)[1] for function in callers.tolist()]
        offsets = np.cumsum([0, *map(len, pieces)])
        sites, targets = self.instruction_set.possible_calls(b"".join(pieces))
        piece = offsets.searchsorted(sites, "right") - 1
        shift = functions.starts[callers[piece]] - offsets[piece]
        sites, targets = sites + shift, self.past_plt(targets + shift)
        callees = functions.index_at(targets)
        is_call = (callees >= 0) & (functions.starts[callees] == targets)
        return sites[is_call], callees[is_call]

    def past_plt(self, targets: NDArray[np.int64]) -> NDArray[np.int64]:
        """Replace each PLT entry that is for one of the binary's own functions by that function.

        A shared library calls its exported functions so, since another file may define them first.
        """
        if not self.program.code.own_function_slots:
            return targets
        outside = self.program.functions.index_at(targets) < 0
        entries = distinct(targets[outside])
        ends = np.array(list(map(self._end_of_plt_entry, entries.tolist())), np.int64)
        resolved = targets.copy()
        resolved[outside] = ends[entries.searchsorted(targets[outside])]
        return resolved

    def _end_of_plt_entry(self, address: int) -> int:
        elf = self.program.code
        lines = list(self._capstone.disasm_lite(elf.read(address, PLT_ENTRY_BYTES), address))
        for at, (_, _, mnemonic, _) in enumerate(lines):
            if self.instruction_set.kind_of(mnemonic.rpartition(" ")[2]) >= Kind.CALL:
                slot = self.instruction_set.slot_at(lines, at)
                return elf.own_function_slots.get(slot or 0, address)
        return address

    def listing(self, function: int) -> Listing:
        """A function as text."""
        return list_code(self.instruction_set, self._capstone, *self._code(function))

    def _code(self, function: int) -> tuple[int, bytes]:
        functions = self.program.functions
        start, end = int(functions.starts[function]), int(functions.ends[function])
        return start, self.program.code.read(start, end - start)

    def _decode_into(self, records: NDArray[Any], address: int, code: bytes) -> int:
        """Decode up to BATCH instructions, and at least one; return how many."""
        from capstone import _cs, _cs_insn

        decoded = ctypes.POINTER(_cs_insn)()
        count: int = _cs.cs_disasm(
            self._capstone.csh, code, len(code), address, BATCH, ctypes.byref(decoded)
        )
        if not count:
            records[0] = (0, address, self.instruction_set.unknown_size(code), 0, 0, 0, 0)
            return 1
        ctypes.memmove(records.ctypes.data, decoded, count * CS_INSN.itemsize)
        _cs.cs_free(decoded, count)
        return count

    def _columns(self, records: NDArray[Any], owners: NDArray[np.int32]) -> Instructions:
        ids = records["id"].astype(np.intp)
        kinds = np.zeros(ids.max(initial=0) + 1, np.uint8)
        for number in np.flatnonzero(np.bincount(ids)).tolist():
            if number not in self._kinds:
                self._kinds[number] = self.instruction_set.kind_of(self._capstone.insn_name(number))
            kinds[number] = self._kinds[number]
        kind, target = self.instruction_set.classify(records, kinds[ids])
        size = records["size"].astype(np.uint8)
        return Instructions(records["address"].copy(), size, kind, target, owners.copy())


@dataclass
class JumpTable:
    """The jumps through one table and its entries, all as instruction indices."""

    entry_size: int
    targets: NDArray[np.intp]
    jumps: list[int]


def find_jump_tables(disassembler: Disassembler, code: Instructions) -> list[JumpTable]:
    """Return the tables that can be found. Other indirect jumps are mostly tail calls."""
    jumps = np.flatnonzero(code.kind == Kind.INDIRECT_JUMP)
    tables: dict[int, JumpTable] = {}
    for function, own_jumps in groupby(jumps.tolist(), code.function.item):
        listing = disassembler.listing(function)
        position = {line[0]: index for index, line in enumerate(listing)}
        for jump in own_jumps:
            guesses = disassembler.instruction_set.jump_tables(
                disassembler.program.code, listing, position[int(code.address[jump])]
            )
            for address, entry_size, addresses in islice(guesses, MAX_GUESSES):
                if address not in tables:
                    targets = _leading_labels(disassembler, code, function, addresses)
                    if len(targets) < 2:
                        continue
                    tables[address] = JumpTable(entry_size, targets, [])
                tables[address].jumps.append(jump)
                break
    starts = sorted(tables)
    for start, following in pairwise(starts):
        table = tables[start]
        table.targets = table.targets[: max(1, (following - start) // table.entry_size)]
    return list(tables.values())


def _leading_labels(
    disassembler: Disassembler, code: Instructions, function: int, addresses: NDArray[np.int64]
) -> NDArray[np.intp]:
    """The entries before the first that is not an instruction of the function or its cold part."""
    targets = code.index_of(addresses)
    owners = np.where(targets >= 0, code.function[targets], -1)
    functions = disassembler.program.functions
    for at in np.flatnonzero(owners != function).tolist():
        owner = functions.index_at(addresses[at : at + 1])[0]
        if owner < 0 or not is_cold_part(functions.names(owner)):
            targets = targets[:at]
            break
    return targets[targets >= 0]


def is_cold_part(names: list[str]) -> bool:
    """Whether a symbol is the split-off cold code of a function, and not itself a function."""
    return any("cold" in name.split(".")[1:] for name in names)
