"""Judging from the sampled addresses alone whether a module can be a given binary."""

import numpy as np
from numpy.typing import NDArray

from autofdo_py.aggregate.counts import AddressCounts, Module
from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.elf import NO_ADDRESS, ElfFile
from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.flow.samples import Placed, PlacedCounts

PAGE_SIZES = (4096, 16384, 65536)
MAX_MISFIT = 0.02
"""The share of distinct addresses that may miss: hardware errs, and so does a disassembler."""


def proof_of_fit(counts: AddressCounts, module: Module, disassembler: Disassembler) -> int | None:
    """How many distinct addresses and branches speak for the binary; None if it cannot be it."""
    program = disassembler.program
    if not (module.is_kernel or _mapping_fits(counts, program.code)):
        return None
    placed = PlacedCounts.of(counts, module, program)
    code = disassembler.decode(placed.functions(program))

    (sampled,) = placed.addresses.addresses
    # The PLT and some start-up code have no symbols, and so say nothing.
    sampled = sampled[(sampled == NO_ADDRESS) | (program.functions.index_at(sampled) >= 0)]
    on_instructions = code.index_of(sampled) >= 0
    inside = [program.functions.index_at(end) >= 0 for end in placed.branches.addresses]
    # Interrupts leave the program from any instruction, so only branches within it are judged.
    on_branches = _are_branches(code, placed.branches)[inside[0] & inside[1]]

    fits = np.concatenate([on_instructions, on_branches])
    if np.count_nonzero(~fits) > MAX_MISFIT * len(fits):
        return None
    # Where all instructions have one size, any address is on a boundary.
    return len(on_branches) if program.code.machine == "aarch64" else len(fits)


def _are_branches(code: Instructions, branches: Placed) -> NDArray[np.bool_]:
    """Whether each source is a branch instruction that can go to its recorded target."""
    source, target = map(code.index_of, branches.addresses)
    fits = (source >= 0) & (target >= 0)
    source, target = source[fits], target[fits]
    is_direct = code.are(Kind.CALL, Kind.JUMP, Kind.CONDITIONAL)[source]
    as_written = code.target[source] == code.address[target]
    fits[fits] = np.where(is_direct, as_written, code.kind[source] >= Kind.CALL)
    return fits


def _mapping_fits(counts: AddressCounts, elf: ElfFile) -> bool:
    """Whether some mapping ends with a code segment, or is the whole image that loaders reserve."""
    mapped_ends = {offset + length for offset, length in counts.mappings}
    ends = [elf.loaded_size, *(each.file_offset + each.size for each in elf.code_segments)]
    return any(end + -end % page in mapped_ends for end in ends for page in PAGE_SIZES)
