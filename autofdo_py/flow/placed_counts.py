"""Address counts, placed on the instructions of a program."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.elf import NO_ADDRESS
from autofdo_py.binary.instructions import Instructions
from autofdo_py.binary.intervals import IntervalMap, distinct
from autofdo_py.binary.program import Program
from autofdo_py.binary.spectre_thunks import Thunk
from autofdo_py.flow.executions import Floats, add_by
from autofdo_py.samples.counts import (
    OUTSIDE,
    TABLES,
    WEIGHT_SCALE,
    AddressCounts,
    CountTable,
    Module,
)


@dataclass(frozen=True)
class Placed:
    """A count table whose keys have become ELF addresses."""

    addresses: NDArray[np.int64]  # one row per column of the table's keys that has offsets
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
    directions: Placed
    targets: Placed
    values: Placed

    @classmethod
    def of(cls, counts: AddressCounts, module: Module, program: Program) -> Self:
        def place(table: CountTable, columns: int) -> Placed:
            offsets = table.keys.T[:columns].ravel()
            if module.anchor_symbol is None:
                addresses = program.code.addresses_of(offsets)
            else:
                anchor = program.symbol_address(module.anchor_symbol) or 0
                addresses = offsets.astype(np.int64) + anchor
            addresses[offsets == OUTSIDE] = NO_ADDRESS
            return Placed(addresses.reshape(columns, len(table)), table)

        return cls(**{name: place(getattr(counts, name), n) for name, (_, n) in TABLES.items()})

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
        parts = (
            self.ranges,
            self.branches,
            self.addresses,
            self.directions,
            self.targets,
            self.values,
        )
        seen = [part.addresses.ravel() for part in parts]
        functions = distinct(program.functions.index_at(distinct(np.concatenate(seen))))
        return functions[functions >= 0]


def bypass_thunks(placed: PlacedCounts, thunks: list[Thunk]) -> PlacedCounts:
    """Let each branch into a thunk end where the thunk went, or at NO_ADDRESS if that is unknown.

    Branch stacks show this for each site of an x86 retpoline, and `placed.callers` keeps it.
    Otherwise it follows only if the thunk was used by one site or went to one target.
    """
    branches = placed.branches
    if not thunks or not len(branches.samples):
        return placed
    source, target = branches.addresses
    owner_at = IntervalMap([(t.start, t.end, n) for n, t in enumerate(thunks)]).owner_at
    from_thunk, to_thunk = owner_at(source), owner_at(target)
    is_entry = (to_thunk >= 0) & np.isin(source, np.concatenate([t.sites for t in thunks]))
    is_exit = (from_thunk >= 0) & (to_thunk < 0)
    entries_of, exits_of = _group(to_thunk, is_entry), _group(from_thunk, is_exit)
    passed_to, passed_from = placed.callers.addresses
    passages_of = _group(passed_from, np.isin(passed_from, source[is_entry]))

    # A new branch is a share of a recorded one: its row, the share, its source and its target.
    kept = np.flatnonzero((from_thunk < 0) & (to_thunk < 0))
    new = [(kept, np.ones(len(kept)), source[kept], target[kept])]

    def add(
        rows: NDArray[np.intp] | int, shares: Floats, start: int, ends: NDArray[np.int64]
    ) -> None:
        new.append((np.broadcast_to(rows, len(ends)), shares, np.full(len(ends), start), ends))

    weight, none = branches.weight, np.empty(0, np.intp)
    for number in sorted(entries_of.keys() | exits_of.keys()):
        entries, exits = entries_of.get(number, none), exits_of.get(number, none)
        explained = np.zeros(len(exits))
        for entry in entries.tolist():
            if (passages := passages_of.get(int(source[entry]))) is not None:
                ends, seen = passed_to[passages], placed.callers.samples[passages]
            elif len(exits) and 1 in (len(entries), len(exits)):
                ends, seen = target[exits], branches.samples[exits]
            else:
                ends, seen = np.array([NO_ADDRESS]), np.array([1])
            shares = seen / max(seen.sum(), 1)
            add(entry, shares, source[entry], ends)
            exit_of, end_of = np.nonzero(target[exits, None] == ends)
            explained += add_by(exit_of, weight[entry] * shares[end_of], len(exits))
        # What no site accounts for still entered the target.
        unexplained = 1 - explained / np.maximum(weight[exits], 1e-9)
        add(exits, unexplained.clip(min=0), NO_ADDRESS, target[exits])

    rows, shares, *pairs = map(np.concatenate, zip(*new, strict=True))
    columns = {name: np.rint(each[rows] * shares) for name, each in branches.table.columns.items()}
    table = CountTable(np.stack(pairs, axis=1).view(np.uint64), columns)
    return replace(placed, branches=Placed(table.keys.T.view(np.int64), table))


def _group(keys: NDArray[np.integer], wanted: NDArray[np.bool_]) -> dict[int, NDArray[np.intp]]:
    """The wanted rows that have each key."""
    rows = np.flatnonzero(wanted)
    rows = rows[np.argsort(keys[rows], kind="stable")]
    each, firsts = np.unique(keys[rows], return_index=True)
    return dict(zip(each.tolist(), np.split(rows, firsts[1:]), strict=False))
