"""Rewriting the branches into and out of thunks as the indirect branches that they stand for."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.elf import NO_ADDRESS
from autofdo_py.binary.intervals import IntervalMap
from autofdo_py.binary.thunks import Thunk
from autofdo_py.flow.executions import Floats, add_by
from autofdo_py.flow.samples import Placed, PlacedCounts
from autofdo_py.samples.counts import CountTable

_Addresses = NDArray[np.int64]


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

    def add(rows: NDArray[np.intp] | int, shares: Floats, start: int, ends: _Addresses) -> None:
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
    distinct, firsts = np.unique(keys[rows], return_index=True)
    return dict(zip(distinct.tolist(), np.split(rows, firsts[1:]), strict=False))
