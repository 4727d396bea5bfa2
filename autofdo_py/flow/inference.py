"""Executions from samples that are too few, or too indirect, to be counted as they are."""

import numpy as np

from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.flow.branch_samples import spe_evidence, stack_evidence
from autofdo_py.flow.branch_stacks import count_branch_stacks, recorded_calls
from autofdo_py.flow.evidence import Evidence
from autofdo_py.flow.executions import Calls, Executions, Floats, add_by, is_entry
from autofdo_py.flow.fit import fit_flows
from autofdo_py.flow.graph import NOWHERE, FlowGraph, Way
from autofdo_py.flow.samples import Placed, PlacedCounts
from autofdo_py.flow.time_samples import TimeSamples
from autofdo_py.samples.counts import Event, SampleKind, Unit

# Rough, and only the scale of the whole profile depends on them.
INSTRUCTIONS_PER = {Unit.NANOSECONDS: 5.0, Unit.CYCLES: 1.5, Unit.TAKEN_BRANCHES: 10.0}
MIN_CALLER_SAMPLES = 5  # at one call site, before its targets' shares mean anything


def infer_executions(graph: FlowGraph, placed: PlacedCounts, event: Event) -> Executions:
    """Fit conserved flows to the samples, of whatever kind they are."""
    code = graph.code
    evidence: list[Evidence]
    if event.kind is SampleKind.BRANCH_STACK and len(placed.ranges.samples):
        period, weights = placed.ranges.period, count_branch_stacks(code, placed).count
        evidence = [*stack_evidence(graph, weights, placed.branches, period)]
        flows = period * fit_flows(graph, _guess(graph, weights / period), evidence)
    elif event.kind is SampleKind.SPE:
        period, weights = placed.addresses.period, placed.addresses.by_instruction(code)
        evidence = [*spe_evidence(graph, placed, period, event.branches_only)]
        flows = period * fit_flows(graph, _guess(graph, weights / period), evidence)
    else:
        weights = placed.addresses.by_instruction(code)
        samples = weights / placed.addresses.period
        flows = fit_flows(graph, _guess(graph, samples), [TimeSamples(graph, samples)])
        instructions = weights.sum() * INSTRUCTIONS_PER.get(event.unit, 1.0)
        flows *= instructions / flows[graph.block_of].sum()
    return _executions(graph, flows, placed)


def _guess(graph: FlowGraph, samples: Floats) -> Floats:
    """Each block's samples per instruction, drawn towards those of its function."""
    function = graph.code.function
    density = add_by(function, samples) / np.bincount(function).clip(min=1)
    padded = add_by(graph.block_of, samples) + 3 * density[function[graph.first]] + 0.01
    guess: Floats = padded / (np.bincount(graph.block_of) + 3)
    return guess


def _executions(graph: FlowGraph, flows: Floats, placed: PlacedCounts) -> Executions:
    code = graph.code
    count, edge_flows = flows[graph.block_of], flows[graph.nodes :]
    into_block = (graph.target != NOWHERE) & (graph.way != Way.DISPATCH)
    way, flow = graph.way[into_block], edge_flows[into_block]
    target = graph.first[graph.target[into_block]]
    from_block = np.isin(way, (Way.FALL, Way.TAKEN))
    source = np.where(from_block, graph.last[graph.source[into_block] * from_block], -1)

    fallen_into = count.copy()
    fallen_into[graph.first] = 0
    fallen_into[target[way == Way.FALL]] = flow[way == Way.FALL]
    loops_back = from_block & ~is_entry(code, source, target)
    entries = (count - add_by(target, flow * loops_back, len(code))).clip(min=0)

    if len(placed.branches.samples):
        calls = recorded_calls(code, placed.branches)
    else:
        indirect = add_by(target, flow * (way == Way.ENTER), len(code))
        calls = _inferred_calls(code, count, _sampled_calls(code, placed.callers, indirect))
    return Executions(code, count, fallen_into, entries * code.starts_function, calls)


def _inferred_calls(code: Instructions, count: Floats, sampled: Calls) -> Calls:
    """Add the direct calls, and the indirect ones whose targets no sample shows."""
    sites = np.setdiff1d(np.flatnonzero(code.are(Kind.CALL, Kind.INDIRECT_CALL)), sampled.site)
    target = code.index_of(code.target[sites])
    callees = np.where((code.kind[sites] == Kind.CALL) & (target >= 0), code.function[target], -1)
    return Calls.sorted(
        np.append(sites, sampled.site),
        np.append(callees, sampled.callee),
        np.append(count[sites], sampled.count),
    )


def _sampled_calls(code: Instructions, callers: Placed, indirect_entries: Floats) -> Calls:
    """Share each function's indirect entries among the call sites seen in its samples."""
    sampled, returns_to = (code.index_of(addresses) for addresses in callers.addresses)
    has_frame = add_by(code.function, code.are(Kind.STACK, Kind.CALL, Kind.INDIRECT_CALL)) > 0
    return_on_top = code.starts_function | (code.kind == Kind.RETURN) | ~has_frame[code.function]
    usable = (sampled >= 0) & (returns_to > 0) & return_on_top[sampled]
    usable &= code.kind[returns_to - 1] == Kind.INDIRECT_CALL
    site, callee = returns_to[usable] - 1, code.function[sampled[usable]].astype(np.intp)
    samples = callers.samples[usable]
    entries = add_by(code.function, indirect_entries)[callee]
    count = entries * samples / add_by(callee, samples)[callee]
    telling = add_by(site, samples)[site] >= MIN_CALLER_SAMPLES
    return Calls.sorted(site[telling], callee[telling], count[telling])
