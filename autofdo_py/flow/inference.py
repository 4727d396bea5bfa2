"""Executions from samples that are too few, or too indirect, to be counted as they are."""

from dataclasses import replace

import numpy as np

from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.flow.branch_stacks import count_branch_stacks, recorded_calls
from autofdo_py.flow.executions import Calls, Executions, Floats, Jumps, add_by, is_entry
from autofdo_py.flow.graph import EdgeKind, FlowGraph
from autofdo_py.flow.network import OUTSIDE, Evidence, SampleCounts, Shares, fit_flows
from autofdo_py.flow.placed_counts import Placed, PlacedCounts
from autofdo_py.flow.probe_evidence import probed_calls, probed_shares
from autofdo_py.flow.seen_code import seen_to_run
from autofdo_py.flow.timer_evidence import TimerEvidence
from autofdo_py.samples.counts import Event, SampleKind, Unit

# Rough, and only the scale of the whole profile depends on them.
INSTRUCTIONS_PER = {Unit.NANOSECONDS: 5.0, Unit.CYCLES: 1.5, Unit.TAKEN_BRANCHES: 10.0}
STEPS = 16
IMBALANCE = 0.005  # exceptions, longjmp and the ends of the recording do break conservation
MIN_CALLER_SAMPLES = 5  # at one call site, before its targets' shares mean anything
VARIANCE = 0.001  # of the sampling period, relative
OPERATIONS_VARIANCE = 0.02  # SPE samples micro-operations, of which an instruction has 1 or more


def infer_executions(graph: FlowGraph, placed: PlacedCounts, event: Event) -> Executions:
    """Fit conserved flows to the samples, of whatever kind they are."""
    code = graph.code
    evidence: list[Evidence]
    if event.kind is SampleKind.BRANCH_STACK and len(placed.ranges.samples):
        period, weights = placed.ranges.period, count_branch_stacks(code, placed).count
        evidence = [*_stack_evidence(graph, weights, placed.branches, period)]
        flows = period * _fit(graph, weights / period, evidence)
    elif event.kind is SampleKind.SPE:
        period, weights = placed.addresses.period, placed.addresses.by_instruction(code)
        evidence = [*_spe_evidence(graph, placed, period, event.branches_only)]
        flows = period * _fit(graph, weights / period, evidence)
    else:
        weights = placed.addresses.by_instruction(code)
        samples = weights / placed.addresses.period
        flows = _fit(graph, samples, [TimerEvidence(graph, samples)], probed_shares(graph, placed))
        instructions = weights.sum() * INSTRUCTIONS_PER.get(event.unit, 1.0)
        flows *= instructions / flows[graph.blocks.of_instruction].sum()
    is_seen = seen_to_run(graph, placed, weights > 0)
    return replace(_executions(graph, flows, placed), is_seen=is_seen)


def _fit(
    graph: FlowGraph, samples: Floats, observed: list[Evidence], shares: Shares | None = None
) -> Floats:
    evidence = [*observed, *graph.priors()]
    return fit_flows(graph, _first_guess(graph, samples), evidence, STEPS, IMBALANCE, shares)


def _first_guess(graph: FlowGraph, samples: Floats) -> Floats:
    """Each block's samples per instruction, drawn towards those of its function; even branches."""
    function, blocks = graph.code.function, graph.blocks
    density = add_by(function, samples) / np.bincount(function).clip(min=1)
    padded = add_by(blocks.of_instruction, samples) + 3 * density[function[blocks.first]] + 0.01
    nodes = np.zeros(graph.nodes)
    nodes[: len(blocks)] = padded / (np.bincount(blocks.of_instruction) + 3)
    to_table = graph.target >= len(blocks)
    np.add.at(nodes, graph.target[to_table], nodes[graph.source[to_table]])
    shared = nodes[graph.source] / np.bincount(graph.source + 1)[graph.source + 1]
    return np.append(nodes, np.where(graph.source == OUTSIDE, nodes[graph.target] / 4, shared))


def _executions(graph: FlowGraph, flows: Floats, placed: PlacedCounts) -> Executions:
    code = graph.code
    count, edge_flows = flows[graph.blocks.of_instruction], flows[graph.nodes :]
    into_block = (graph.target != OUTSIDE) & (graph.kind != EdgeKind.DISPATCH)
    kind, flow = graph.kind[into_block], edge_flows[into_block]
    target = graph.blocks.first[graph.target[into_block]]
    from_block = np.isin(kind, (EdgeKind.FALL_THROUGH, EdgeKind.TAKEN))
    source = np.where(from_block, graph.blocks.last[graph.source[into_block] * from_block], -1)

    fallen_through = count.copy()
    fallen_through[graph.blocks.first] = 0
    fallen_through[target[kind == EdgeKind.FALL_THROUGH]] = flow[kind == EdgeKind.FALL_THROUGH]
    loops_back = from_block & ~is_entry(code, source, target)
    entries = (count - add_by(target, flow * loops_back, len(code))).clip(min=0)

    if len(placed.branches.samples):
        calls = recorded_calls(code, placed.branches)
    else:
        indirect = add_by(target, flow * (kind == EdgeKind.ENTER), len(code))
        calls = probed_calls(code, count, placed.targets)
        calls = calls.filled_from(_sampled_calls(code, placed.callers, indirect))
        calls = calls.filled_from(_plain_calls(code, count))
    entries *= code.starts_function
    return Executions(code, count, fallen_through, entries, calls, _jumps(graph, flows))


def _jumps(graph: FlowGraph, flows: Floats) -> Jumps:
    """All the cases of a table are given to the busiest of the jumps through it."""
    edge_flows, blocks = flows[graph.nodes :], graph.blocks
    taken = np.flatnonzero((graph.kind == EdgeKind.TAKEN) & (graph.target != OUTSIDE))
    dispatch, case = (
        np.flatnonzero(graph.kind == kind) for kind in (EdgeKind.DISPATCH, EdgeKind.CASE)
    )
    busiest = np.zeros(graph.nodes, np.intp)
    dispatch = dispatch[np.argsort(edge_flows[dispatch], kind="stable")]
    busiest[graph.target[dispatch]] = graph.source[dispatch]
    source = np.append(graph.source[taken], busiest[graph.source[case]])
    edges = np.append(taken, case)
    return Jumps(blocks.last[source], blocks.first[graph.target[edges]], edge_flows[edges])


def _plain_calls(code: Instructions, count: Floats) -> Calls:
    """Every call, as far as the code alone shows its callee."""
    sites = np.flatnonzero(code.are(Kind.CALL, Kind.INDIRECT_CALL))
    target = code.index_of(code.target[sites])
    callees = np.where((code.kind[sites] == Kind.CALL) & (target >= 0), code.function[target], -1)
    return Calls(sites, callees.astype(np.intp), count[sites])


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


def _spe_evidence(
    graph: FlowGraph, placed: PlacedCounts, period: float, branches_only: bool
) -> list[SampleCounts]:
    """Each record is one chance in `period` for one instruction; a branch's shows its edge too."""
    code = graph.code
    samples = placed.addresses.by_instruction(code) / period
    not_taken = placed.addresses.by_instruction(code, "not_taken_weight") / period
    # Direct jumps are left to their edges, so that no record counts twice.
    watched = ~code.are(Kind.JUMP, Kind.CONDITIONAL)
    if branches_only:
        watched &= (code.kind >= Kind.CALL) & (code.kind != Kind.TRAP)
    in_block = add_by(graph.blocks.of_instruction, samples * watched)
    exposure = add_by(graph.blocks.of_instruction, watched)
    falls = np.flatnonzero(graph.kind == EdgeKind.FALL_THROUGH)
    falls = falls[code.kind[graph.blocks.last[graph.source[falls]]] == Kind.CONDITIONAL]
    return [
        SampleCounts(np.arange(len(in_block)), in_block, exposure, OPERATIONS_VARIANCE),
        SampleCounts(
            graph.nodes + falls, not_taken[graph.blocks.last[graph.source[falls]]], 1.0, VARIANCE
        ),
        _taken_evidence(graph, placed.branches, period),
    ]


def _stack_evidence(
    graph: FlowGraph, covered: Floats, branches: Placed, period: float
) -> list[SampleCounts]:
    """`covered` is the weight of the ranges over each instruction."""
    blocks = np.arange(len(graph.blocks))
    return [
        SampleCounts(blocks, covered[graph.blocks.last] / period, 1.0, VARIANCE),
        _taken_evidence(graph, branches, period),
    ]


def _taken_evidence(graph: FlowGraph, branches: Placed, period: float) -> SampleCounts:
    """Match taken branches to the edges of jumps, table entries and indirect calls."""
    code = graph.code
    source, target = (code.index_of(addresses) for addresses in branches.addresses)
    kind = np.where(source < 0, Kind.INDIRECT_CALL, code.kind[source])
    table_of = np.full(graph.nodes, OUTSIDE)
    dispatches = graph.kind == EdgeKind.DISPATCH
    table_of[graph.source[dispatches]] = graph.target[dispatches]
    block = graph.blocks.of_instruction[source]
    start = np.select(
        [kind == Kind.INDIRECT_CALL, kind == Kind.INDIRECT_JUMP], [OUTSIDE, table_of[block]], block
    )
    end = np.where(target < 0, OUTSIDE, graph.blocks.of_instruction[target])
    usable = (kind >= Kind.INDIRECT_CALL) & (kind <= Kind.INDIRECT_JUMP)
    usable &= (target < 0) | (graph.blocks.first[end] == target)

    edges = np.flatnonzero(np.isin(graph.kind, (EdgeKind.TAKEN, EdgeKind.CASE, EdgeKind.ENTER)))
    stride = graph.nodes + 1
    keys = np.append(
        graph.source[edges] * stride + graph.target[edges], (start * stride + end)[usable]
    )
    distinct, key_of = np.unique(keys, return_inverse=True)
    weights = add_by(key_of[len(edges) :], branches.weight[usable], len(distinct))
    return SampleCounts(graph.nodes + edges, weights[key_of[: len(edges)]] / period, 1.0, VARIANCE)
