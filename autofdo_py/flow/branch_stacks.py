"""Execution counts read straight off branch stacks."""

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.flow.executions import Calls, Executions, add_by, is_entry
from autofdo_py.flow.samples import Placed, PlacedCounts


def possible_ranges(
    code: Instructions, ranges: Placed
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.bool_]]:
    """The first and last instruction of each range, and whether code can run straight through.

    Hardware drops and repeats entries, which pairs a target with a source that did not follow it.
    """
    first, last = (code.index_of(addresses) for addresses in ranges.addresses)
    stops = code.kind >= Kind.JUMP
    stops[:-1] |= code.address[:-1] + code.size[:-1] != code.address[1:]
    stops_before: NDArray[np.intp] = np.cumsum(stops) - stops
    return first, last, (first >= 0) & (first <= last) & (stops_before[first] == stops_before[last])


def count_branch_stacks(code: Instructions, placed: PlacedCounts) -> Executions:
    """Add up the ranges that cover each instruction."""
    first, last, possible = possible_ranges(code, placed.ranges)
    first, last, weight = first[possible], last[possible], placed.ranges.weight[possible]
    starts = add_by(first, weight, len(code))
    # Weights are multiples of a power of two, so the running sum returns to exactly 0.
    count = np.cumsum(starts - add_by(last + 1, weight, len(code) + 1)[:-1])

    source, target = (code.index_of(addresses) for addresses in placed.branches.addresses)
    enters = is_entry(code, source, target)
    entries = add_by(target[enters], placed.branches.weight[enters], len(code))
    calls = recorded_calls(code, placed.branches)
    return Executions(code, count, count - starts, entries, calls)


def recorded_calls(code: Instructions, branches: Placed) -> Calls:
    """The branches that are calls or tail calls."""
    source, target = (code.index_of(addresses) for addresses in branches.addresses)
    leaves = (target < 0) & (code.kind[source] != Kind.RETURN)
    is_call = (source >= 0) & (leaves | is_entry(code, source, target))
    callee = np.where(target < 0, -1, code.function[target])
    return Calls.sorted(source[is_call], callee[is_call], branches.weight[is_call])
