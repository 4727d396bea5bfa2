"""What breakpoint probes say about flows: the shares in which each probed branch went its ways.

They say nothing of how often a site ran, since the prober chose how many hits to take.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.flow.executions import Calls, Floats, Values, add_by
from autofdo_py.flow.graph import EdgeKind, FlowGraph
from autofdo_py.flow.network import OUTSIDE, Shares
from autofdo_py.flow.placed_counts import Placed, PlacedCounts
from autofdo_py.samples.counts import rare_cycle

Indices = NDArray[np.intp]

IMAGINED_PASSES = 0.1  # each way; far below 1, since most branches go just one way
BURST_VARIANCE = 0.3  # of the logarithm of a branch's odds, from one burst to another
CYCLES = 3  # that a burst needs in order to count in full
ONE_SIDED_PASSES = 50  # the most that a burst is worth if none has seen the other way
TARGET_PASSES = 0.3  # what a hit at an indirect branch is worth, as the next often repeats it
LEAST_VALUE_HITS = 20  # more than one burst has


class Directions(NamedTuple):
    """By probed jump."""

    jump: Indices
    """An instruction."""
    taken: Floats
    """The probability."""
    passes: Floats
    """How many independent executions that is worth."""
    measured: Floats
    """The share that was seen taken. Unlike the probability, it can be 0 or 1."""


def estimate_directions(code: Instructions, probed: Placed) -> Directions:
    """Each burst counts alike, as each started at a random time, unless it was too short.

    A burst must span the distance between a jump's lone exceptions, such as the exits of a loop.
    """
    table = probed.table
    jump, of_row = np.unique(code.index_of(probed.addresses[0]), return_inverse=True)

    def total(column: ArrayLike) -> Floats:
        return add_by(of_row, column, len(jump))

    hits, bursts = table["samples"].clip(min=1), table["bursts"].clip(min=1)
    length, taken_by_row = hits / bursts, table["taken_weight"] / table["weight"].clip(min=1)
    longest = np.zeros(len(jump))
    np.maximum.at(longest, of_row, length)
    cycle = rare_cycle(total(hits), total(hits * taken_by_row), total(table["switches"]))
    trust = np.minimum(length / np.minimum(CYCLES * cycle, longest)[of_row], 1) ** 2
    taken = total(trust * bursts * taken_by_row) / (visits := total(trust * bursts))
    # Runs of one direction make hits worth less: see the variance of a two-state Markov chain.
    seen, changes, spread = (
        total(trust * hits),
        total(trust * table["switches"]),
        taken * (1 - taken),
    )
    mixing = np.minimum((changes + 0.5) / (2 * seen * spread + 0.5), 1)
    passes = 1 / ((2 - mixing) / (mixing * seen) + BURST_VARIANCE * spread / visits)
    # Every burst at a long loop may have started with it, and so have seen the same.
    one_sided = np.minimum(longest * np.sqrt(visits), ONE_SIDED_PASSES * visits)
    passes = np.where(spread > 0, np.maximum(passes, visits / 2), one_sided)
    chance = (taken * passes + IMAGINED_PASSES) / (passes + 2 * IMAGINED_PASSES)
    known = (jump >= 0) & (code.kind[jump] == Kind.CONDITIONAL)
    return Directions(jump[known], chance[known], passes[known], taken[known])


class _Terms(NamedTuple):
    """Each is a share of a block's flow that goes along an edge."""

    edge: Indices
    block: Indices
    share: Floats
    passes: Floats


def probed_shares(graph: FlowGraph, placed: PlacedCounts) -> Shares | None:
    """None if nothing was probed."""
    if not (len(placed.directions.table) or len(placed.targets.table)):
        return None
    parts = _direction_terms(graph, placed.directions), _target_terms(graph, placed.targets)
    edge, block, share, passes = _Terms._make(map(np.concatenate, zip(*parts, strict=True)))
    part, constraint = np.unique(edge, return_inverse=True)
    return Shares(graph.nodes + part, constraint, block, share, passes)


def _edge_out_of(graph: FlowGraph, kind: EdgeKind) -> Indices:
    edges = np.full(graph.nodes, -1)
    edges[graph.source[graph.kind == kind]] = np.flatnonzero(graph.kind == kind)
    return edges


def _direction_terms(graph: FlowGraph, probed: Placed) -> _Terms:
    """Of the rarer way. Conservation gives the other."""
    jump, taken, passes, _ = estimate_directions(graph.code, probed)
    block = graph.blocks.of_instruction[jump]
    jumps, falls = (_edge_out_of(graph, k)[block] for k in (EdgeKind.TAKEN, EdgeKind.FALL_THROUGH))
    terms = np.where(taken < 0.5, jumps, falls), block, np.minimum(taken, 1 - taken), passes
    return _Terms._make(column[(jumps >= 0) & (falls >= 0)] for column in terms)


def _target_terms(graph: FlowGraph, probed: Placed) -> _Terms:
    """Of the cases of tables, and of the entries of functions that are called through pointers."""
    code, block_of = graph.code, graph.blocks.of_instruction
    site, target = (code.index_of(addresses) for addresses in probed.addresses)
    hits = add_by(site + 1, probed.samples)[site + 1]
    dispatch = _edge_out_of(graph, EdgeKind.DISPATCH)[block_of[site]]
    is_switch = (dispatch >= 0) & (code.kind[site] == Kind.INDIRECT_JUMP)
    source = np.where(is_switch, graph.target[dispatch], OUTSIDE)
    edges = np.flatnonzero(np.isin(graph.kind, (EdgeKind.CASE, EdgeKind.ENTER)))
    ends = zip(graph.source[edges].tolist(), graph.target[edges].tolist(), strict=True)
    by_ends = dict(zip(ends, edges.tolist(), strict=True))
    wanted = zip(source.tolist(), block_of[target].tolist(), strict=True)
    edge = np.array([by_ends.get(pair, -1) for pair in wanted], np.intp)
    known = (site >= 0) & (target >= 0) & (edge >= 0)
    share = probed.samples / (hits + 1)  # so that none is certain
    # Jumps that were not probed add to the cases of a table that several share.
    jumps_through = np.bincount(
        graph.target[graph.kind == EdgeKind.DISPATCH], minlength=graph.nodes
    )
    passes = TARGET_PASSES * hits
    passes = np.where(is_switch & (jumps_through[source] == 1), passes, np.minimum(passes, 10))
    return _Terms(edge[known], block_of[site[known]], share[known], passes[known])


def probed_calls(code: Instructions, count: Floats, probed: Placed) -> Calls:
    """Share the executions of each probed indirect call or tail call among its callees."""
    site, target = (code.index_of(addresses) for addresses in probed.addresses)
    enters = (target >= 0) & code.starts_function[target]
    # A pointer that was overwritten before it was read can lead into the middle of a function.
    hits = probed.samples * (enters | (target < 0) | (code.kind[site] != Kind.INDIRECT_CALL))
    share = hits / add_by(site + 1, hits)[site + 1].clip(min=1)
    is_call = (site >= 0) & (hits > 0) & (enters | (code.kind[site] == Kind.INDIRECT_CALL))
    callee = np.where(enters, code.function[target], -1)
    return Calls.sorted(site[is_call], callee[is_call], (count[site] * share)[is_call])


def probed_values(code: Instructions, count: Floats, probed: Placed) -> Values:
    """Share the executions of each well-probed site among the bars of each of its histograms."""
    site = code.index_of(probed.addresses[0])
    kind, number = probed.table.keys[:, 1:].T
    _, histogram = np.unique(np.stack([site, kind.astype(np.intp)]), axis=1, return_inverse=True)
    hits = add_by(histogram, probed.samples)[histogram]
    kept = (site >= 0) & (hits >= LEAST_VALUE_HITS)
    executions = count[site] * probed.samples / hits.clip(min=1)
    return Values(site[kept], kind[kept], number[kept], executions[kept])
