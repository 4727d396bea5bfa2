"""Judging from the recorded mappings and addresses whether a module can be a given binary.

Recordings hold file offsets. A tool that rewrites a linked file, as patchelf does, keeps the build
id and the addresses of the code, but may move it in the file by whole pages. That is the `shift`:
a recorded offset minus the offset of the same instruction in the given binary.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.elf import NO_ADDRESS, ElfFile
from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.flow.placed_counts import Placed, PlacedCounts
from autofdo_py.samples.counts import OUTSIDE, TABLES, AddressCounts, CountTable, Module

MIN_PROOF = 8
"""Distinct addresses that must fit where nothing else speaks for the binary."""
MAX_MISFIT = 0.02
"""The share of distinct addresses that may miss: hardware errs, and so does a disassembler."""
MAX_MISFIT_WITH_ID = 0.25
"""The same where the build ids agree. In the wrong x86 code, about 70% miss."""

_MAX_SHIFTS = 8  # that are tried; each needs its own disassembly


class Fit(NamedTuple):
    """How the distinct sampled addresses and branches lie on a binary's instructions."""

    shift: int
    checked: int
    misfits: int
    proof: int
    """Those that fit, and in other code might not have."""

    @property
    def is_close(self) -> bool:
        return self.misfits <= MAX_MISFIT * self.checked

    @property
    def is_proven(self) -> bool:
        return self.is_close and self.proof >= MIN_PROOF

    @property
    def is_refuted(self) -> bool:
        """Whether so many miss that not even an equal build id outweighs them."""
        return self.misfits > MAX_MISFIT_WITH_ID * self.checked


def fit_with_id(counts: AddressCounts, module: Module, disassembler: Disassembler) -> Fit | None:
    """Find the shift of a module that has the binary's build id; None if its code is another."""
    shifts, possible = _shifts(counts, disassembler.program.code)
    fits = [_measure(counts, module, disassembler, shift) for shift in shifts]
    # Several shifts mean that data was mapped as executable, or two layouts ran under one path.
    fits = [fit for fit in fits if (fit.is_close if len(shifts) > 1 else not fit.is_refuted)]
    if fits:
        return fits[0] if len(fits) == 1 else None
    if len(shifts) > 1 and 0 in shifts:
        return None
    for shift in possible:
        if (fit := _measure(counts, module, disassembler, shift)).is_proven:
            return fit
    fit = _measure(counts, module, disassembler, 0)
    return None if fit.is_refuted else fit


def fit_without_id(counts: AddressCounts, module: Module, disassembler: Disassembler) -> Fit | None:
    """Find the shift of a module that no build id speaks for; None if it cannot be the binary."""
    elf = disassembler.program.code
    is_in_place = module.is_kernel or module.is_copy or ends_in_place(counts, elf)
    if is_in_place and (fit := _measure(counts, module, disassembler, 0)).is_close:
        return fit
    shifts = [] if module.is_kernel else _shifts(counts, elf)[0]
    fits = (_measure(counts, module, disassembler, shift) for shift in shifts if shift)
    return next((fit for fit in fits if fit.is_proven), None)


def unshifted(counts: AddressCounts, shift: int) -> AddressCounts:
    """The counts by the file offsets of the given binary."""
    if not shift:
        return counts

    def moved(table: CountTable, offsets: int) -> CountTable:
        keys = table.keys.copy()
        keys[:, :offsets] -= np.uint64(shift % 2**64) * (keys[:, :offsets] != OUTSIDE)
        return CountTable(keys, table.columns)

    tables = {name: moved(getattr(counts, name), shape.offsets) for name, shape in TABLES.items()}
    return AddressCounts(counts.samples, counts.mappings, **tables)


def ends_in_place(counts: AddressCounts, elf: ElfFile) -> bool:
    """Whether some mapping ends with a code segment, or is the whole image that loaders reserve."""
    mapped_ends = {offset + length for offset, length in counts.mappings}
    ends = [elf.loaded_size, *(each.file_offset + each.size for each in elf.code_segments)]
    return any(end + -end % page in mapped_ends for end in ends for page in _page_sizes(elf))


def _page_sizes(elf: ElfFile) -> tuple[int, ...]:
    return (4096, 16384, 65536) if elf.machine == "aarch64" else (4096,)


def _shifts(counts: AddressCounts, elf: ElfFile) -> tuple[list[int], list[int]]:
    """The shifts that make a mapping end with a code segment: the likely ones, and the others.

    A shift is likely if the mapping has the segment's size too. Other mappings are pieces of a
    segment, or are of a file in which the start of the segment was changed.
    """
    spans = [
        (page, start - start % page, start + size + -(start + size) % page)
        for page in _page_sizes(elf)
        for start, _, size in elf.code_segments
    ]
    same_size, same_end = set(), set()
    for offset, length in counts.mappings:
        possible = [(first, end) for page, first, end in spans if not (offset | length) % page]
        whole = {offset - first for first, end in possible if end - first == length}
        same_size |= whole & {0} or whole  # two segments may have one size
        same_end |= {offset + length - end for _, end in possible}
    if not same_size and not ends_in_place(counts, elf):
        # A piece of the segment would not reach past its end.
        same_size = {shift for shift in same_end if shift > 0}
    return sorted(same_size, key=abs)[:_MAX_SHIFTS], sorted(same_end, key=abs)[:_MAX_SHIFTS]


def _measure(counts: AddressCounts, module: Module, disassembler: Disassembler, shift: int) -> Fit:
    program = disassembler.program
    placed = PlacedCounts.of(unshifted(counts, shift), module, program)
    code = disassembler.decode(placed.functions(program))

    (sampled,) = placed.addresses.addresses
    # The PLT and some start-up code have no symbols, and so say nothing.
    sampled = sampled[(sampled == NO_ADDRESS) | (program.functions.index_at(sampled) >= 0)]
    on_instructions = code.index_of(sampled) >= 0
    inside = [program.functions.index_at(end) >= 0 for end in placed.branches.addresses]
    # Interrupts leave the program from any instruction, so only branches within it are judged.
    on_branches = _are_branches(code, placed.branches)[inside[0] & inside[1]]

    fits = np.concatenate([on_instructions, on_branches])
    # Where all instructions have one size, any address is on a boundary.
    telling = on_branches if program.code.machine == "aarch64" else fits
    return Fit(shift, len(fits), int(np.count_nonzero(~fits)), int(np.count_nonzero(telling)))


def _are_branches(code: Instructions, branches: Placed) -> NDArray[np.bool_]:
    """Whether each source is a branch instruction that can go to its recorded target."""
    source, target = map(code.index_of, branches.addresses)
    fits = (source >= 0) & (target >= 0)
    source, target = source[fits], target[fits]
    is_direct = code.are(Kind.CALL, Kind.JUMP, Kind.CONDITIONAL)[source]
    as_written = code.target[source] == code.address[target]
    fits[fits] = np.where(is_direct, as_written, code.kind[source] >= Kind.CALL)
    return fits
