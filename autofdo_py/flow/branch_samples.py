"""What Arm SPE records and sparse branch stacks say about blocks and edges."""

import numpy as np

from autofdo_py.binary.instructions import Kind
from autofdo_py.flow.evidence import Counts
from autofdo_py.flow.executions import Floats, add_by
from autofdo_py.flow.graph import NOWHERE, FlowGraph, Way
from autofdo_py.flow.samples import Placed, PlacedCounts

VARIANCE = 0.001
OPERATIONS_VARIANCE = (
    0.02  # hardware samples micro-operations, of which an instruction has 1 or more
)


def spe_evidence(
    graph: FlowGraph, placed: PlacedCounts, period: float, branches_only: bool
) -> list[Counts]:
    """Each record is one chance in `period` for one instruction; a branch's shows its edge too."""
    code = graph.code
    samples = placed.addresses.by_instruction(code) / period
    not_taken = placed.addresses.by_instruction(code, "not_taken_weight") / period
    # Direct jumps are left to their edges, so that no record counts twice.
    watched = ~code.are(Kind.JUMP, Kind.CONDITIONAL)
    if branches_only:
        watched &= (code.kind >= Kind.CALL) & (code.kind != Kind.TRAP)
    in_block = add_by(graph.block_of, samples * watched)
    exposure = add_by(graph.block_of, watched)
    falls = np.flatnonzero(graph.way == Way.FALL)
    falls = falls[code.kind[graph.last[graph.source[falls]]] == Kind.CONDITIONAL]
    return [
        Counts(np.arange(len(in_block)), in_block, exposure, OPERATIONS_VARIANCE),
        Counts(graph.nodes + falls, not_taken[graph.last[graph.source[falls]]], 1.0, VARIANCE),
        taken_evidence(graph, placed.branches, period),
    ]


def stack_evidence(
    graph: FlowGraph, covered: Floats, branches: Placed, period: float
) -> list[Counts]:
    """`covered` is the weight of the ranges over each instruction."""
    blocks = np.arange(len(graph.first))
    return [
        Counts(blocks, covered[graph.last] / period, 1.0, VARIANCE),
        taken_evidence(graph, branches, period),
    ]


def taken_evidence(graph: FlowGraph, branches: Placed, period: float) -> Counts:
    """Match taken branches to the edges of jumps, table entries and indirect calls."""
    code = graph.code
    source, target = (code.index_of(addresses) for addresses in branches.addresses)
    kind = np.where(source < 0, Kind.INDIRECT_CALL, code.kind[source])
    table_of = np.full(graph.nodes, NOWHERE)
    dispatches = graph.way == Way.DISPATCH
    table_of[graph.source[dispatches]] = graph.target[dispatches]
    block = graph.block_of[source]
    start = np.select(
        [kind == Kind.INDIRECT_CALL, kind == Kind.INDIRECT_JUMP], [NOWHERE, table_of[block]], block
    )
    end = np.where(target < 0, NOWHERE, graph.block_of[target])
    usable = (kind >= Kind.INDIRECT_CALL) & (kind <= Kind.INDIRECT_JUMP)
    usable &= (target < 0) | (graph.first[end] == target)

    edges = np.flatnonzero(np.isin(graph.way, (Way.TAKEN, Way.CASE, Way.ENTER)))
    stride = graph.nodes + 1
    keys = np.append(
        graph.source[edges] * stride + graph.target[edges], (start * stride + end)[usable]
    )
    distinct, key_of = np.unique(keys, return_inverse=True)
    weights = add_by(key_of[len(edges) :], branches.weight[usable], len(distinct))
    return Counts(graph.nodes + edges, weights[key_of[: len(edges)]] / period, 1.0, VARIANCE)
