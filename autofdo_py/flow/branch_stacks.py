"""Execution counts read straight off branch stacks, and the ways that branches went."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.flow.executions import Calls, Executions, Floats, Jumps, add_by, is_entry
from autofdo_py.flow.placed_counts import Placed, PlacedCounts
from autofdo_py.samples.counts import SampleKind

LEAST_PROBED_PASSES = 10
"""With fewer independent executions, probes do not count as having measured a jump's direction."""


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
    is_jump = (source >= 0) & (target >= 0)
    is_jump &= code.are(Kind.CONDITIONAL, Kind.JUMP, Kind.INDIRECT_JUMP)[source]
    jumps = Jumps(source[is_jump], target[is_jump], placed.branches.weight[is_jump])
    return Executions(code, count, count - starts, entries, calls, jumps)


def recorded_calls(code: Instructions, branches: Placed) -> Calls:
    """The branches that are calls or tail calls."""
    source, target = (code.index_of(addresses) for addresses in branches.addresses)
    leaves = (target < 0) & (code.kind[source] != Kind.RETURN)
    is_call = (source >= 0) & (leaves | is_entry(code, source, target))
    callee = np.where(target < 0, -1, code.function[target])
    return Calls.sorted(source[is_call], callee[is_call], branches.weight[is_call])


class Outcomes(NamedTuple):
    columns: Floats
    """The numbers of `BranchCounts`, in its order, by instruction."""
    inferred: bool


def branch_outcomes(executions: Executions, placed: PlacedCounts, kind: SampleKind) -> Outcomes:
    """Only the entries of conditional branches mean anything."""
    code = executions.code
    not_taken = np.minimum(np.append(executions.fallen_through[1:], 0), executions.count)
    taken = executions.count - not_taken
    judged, mispredicted = np.zeros((2, len(code)))
    ways = [(taken, placed.branches, "samples", "mispredicted")]
    if kind is SampleKind.SPE:  # a branch stack holds taken branches alone
        ways.append((not_taken, placed.addresses, "not_taken", "not_taken_mispredicted"))
    # Hardware that does not report mispredictions reports none.
    if any(table.table[wrong].any() for _, table, _, wrong in ways):
        for executed, table, every, wrong in ways:
            seen = table.by_instruction(code, every)
            judged += executed * (seen > 0)
            mispredicted += executed * table.by_instruction(code, wrong) / np.where(seen, seen, 1)
    probed, probed_taken = np.zeros((2, len(code)))
    if executions.inferred and len(placed.directions.table):
        from autofdo_py.flow.probe_evidence import estimate_directions

        jump, _, passes, share = estimate_directions(code, placed.directions)
        probed[jump] = executions.count[jump] * (passes >= LEAST_PROBED_PASSES)
        probed_taken[jump] = probed[jump] * share
    columns = taken, not_taken, judged, mispredicted, probed, probed_taken
    return Outcomes(np.stack(columns), executions.inferred)
