"""Which code is known to have run. The fitted flow cannot tell, as it keeps every edge possible."""

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.flow.graph import FlowGraph
from autofdo_py.flow.network import OUTSIDE
from autofdo_py.flow.placed_counts import PlacedCounts


def seen_to_run(
    graph: FlowGraph, placed: PlacedCounts, is_sampled: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """By instruction: whether a sample or a probe shows that it ran, there or next to it."""
    block_of = graph.blocks.of_instruction
    seen = np.zeros(graph.nodes, np.bool_)
    seen[block_of[is_sampled]] = True
    seen[block_of[_recorded_instructions(graph.code, placed)]] = True
    given, implied = _implications(graph)
    while (follows := seen[given]).any():
        seen[implied[follows]] = True
        given, implied = given[~seen[implied]], implied[~seen[implied]]
    return seen[block_of]


def _recorded_instructions(code: Instructions, placed: PlacedCounts) -> NDArray[np.intp]:
    """The ends of recorded branches, probed sites and the ways they went, and returning calls."""
    parts = placed.branches, placed.directions, placed.targets, placed.values
    found = [code.index_of(part.addresses.ravel()) for part in parts]
    jump, table = code.index_of(placed.directions.addresses[0]), placed.directions.table
    taken = jump[(jump >= 0) & (table["taken_weight"] > 0)]
    fallen = jump[(jump >= 0) & (table["taken_weight"] < table["weight"])]
    found += map(code.index_of, (code.target[taken], code.address[fallen] + code.size[fallen]))
    # Even a stale return address on the stack was put there by a call that ran.
    after = code.index_of(placed.callers.addresses[1])
    call = after[(after > 0) & ~code.starts_function[after]] - 1
    index = np.concatenate([*found, call[code.are(Kind.CALL, Kind.INDIRECT_CALL)[call]]])
    return index[index >= 0]


def _implications(graph: FlowGraph) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Pairs of nodes, of which the second has run if the first has."""
    source, target = graph.source, graph.target
    is_inner = (source != OUTSIDE) & (target != OUTSIDE)
    only_way_out = is_inner & (np.bincount(source + 1)[source + 1] == 1)
    only_way_in = is_inner & (np.bincount(target + 1)[target + 1] == 1)
    starts = graph.code.starts_function[graph.blocks.first]
    entry = np.flatnonzero(starts)[np.cumsum(starts) - 1]
    # A function's cold part has many ways in, and its first block is just one of them.
    block = np.flatnonzero(~graph.is_cold)
    return (
        np.concatenate([source[only_way_out], target[only_way_in], graph.caller, block]),
        np.concatenate([target[only_way_out], source[only_way_in], graph.callee, entry[block]]),
    )
