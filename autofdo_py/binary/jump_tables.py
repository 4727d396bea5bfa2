"""Finding where the indirect jumps of switches and computed gotos can go."""

from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.instructions import Instructions, Kind

MAX_GUESSES = 8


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
    for function in np.unique(code.function[jumps]).tolist():
        listing = disassembler.listing(function)
        position = {line[0]: index for index, line in enumerate(listing)}
        for jump in jumps[code.function[jumps] == function].tolist():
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
