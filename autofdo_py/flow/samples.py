"""Placing address counts on a program's instructions."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.elf import NO_ADDRESS
from autofdo_py.binary.instructions import Instructions
from autofdo_py.binary.program import Program
from autofdo_py.flow.executions import add_by
from autofdo_py.samples.counts import OUTSIDE, WEIGHT_SCALE, AddressCounts, CountTable, Module


@dataclass(frozen=True)
class Placed:
    """A count table whose keys have become ELF addresses."""

    addresses: NDArray[np.int64]  # one row per column of the table's keys
    table: CountTable

    @property
    def samples(self) -> NDArray[np.int64]:
        return self.table["samples"]

    @property
    def weight(self) -> NDArray[np.float64]:
        return self.table["weight"] / WEIGHT_SCALE

    @property
    def period(self) -> float:
        """The mean weight of a sample."""
        return float(self.weight.sum() / max(self.samples.sum(), 1)) or 1.0

    def by_instruction(self, code: Instructions, column: str = "weight") -> NDArray[np.float64]:
        """Spread a column of weights over the instructions that the first keys name."""
        index = code.index_of(self.addresses[0])
        weights = self.table[column][index >= 0] / WEIGHT_SCALE
        return add_by(index[index >= 0], weights, len(code))


@dataclass(frozen=True)
class PlacedCounts:
    """The address counts of one module, in the ELF addresses of its program."""

    ranges: Placed
    branches: Placed
    addresses: Placed
    callers: Placed

    @classmethod
    def of(cls, counts: AddressCounts, module: Module, program: Program) -> Self:
        def place(table: CountTable) -> Placed:
            offsets = table.keys.T.ravel()
            if module.anchor_symbol is None:
                addresses = program.code.addresses_of(offsets)
            else:
                anchor = program.symbol_address(module.anchor_symbol) or 0
                addresses = offsets.astype(np.int64) + anchor
            addresses[offsets == OUTSIDE] = NO_ADDRESS
            return Placed(addresses.reshape(table.keys.T.shape), table)

        return cls(*map(place, (counts.ranges, counts.branches, counts.addresses, counts.callers)))

    def missed_share(self, program: Program) -> float:
        """About how much ran in functions without samples."""
        seen = self.ranges if len(self.ranges.samples) else self.addresses
        samples = np.bincount(program.functions.index_at(seen.addresses[0]) + 1, seen.samples)
        return self.unseen_share(samples)

    def unseen_share(self, samples: NDArray[np.number[Any]]) -> float:
        """Good and Turing's estimate, from the samples of each part: as much as was seen just once.

        A loop repeats its ranges within one stack, so a few stacks can have no part that is alone.
        """
        singles = float(np.count_nonzero(samples == 1) / max(samples.sum(), 1))
        return max(singles, self.share_of_a_sample)

    @property
    def share_of_a_sample(self) -> float:
        """Whatever ran less than this is likely to have been missed."""
        return 1 / (int(self.addresses.samples.sum()) or int(self.ranges.samples.sum()) or 1)

    def functions(self, program: Program) -> NDArray[np.intp]:
        """The functions in which something was seen to run."""
        seen = [part.addresses.ravel() for part in (self.ranges, self.branches, self.addresses)]
        functions = np.unique(program.functions.index_at(np.concatenate(seen)))
        return functions[functions >= 0]
