"""Finding the conserved flows that fit the evidence best."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from autofdo_py.flow.evidence import BranchPrior, Evidence, doubt_hidden_entries
from autofdo_py.flow.executions import Floats
from autofdo_py.flow.graph import NOWHERE, FlowGraph

STEPS = 16
MAX_FACTOR = 5.0  # by which one step may change a flow
LEAST_CURVATURE = 0.01  # for flows that nothing bears on but their neighbours
LEAST_FLOW = 1e-7
IMBALANCE = 0.005  # relative; exceptions, longjmp and the recording's ends do break conservation


def fit_flows(graph: FlowGraph, block_guess: Floats, observed: Sequence[Evidence]) -> Floats:
    """Return the flow of each node and then of each edge, by Newton's method.

    A step solves for one multiplier per constraint. Control-flow graphs are nearly trees, so the
    sparse factors, and with them the time, grow about linearly with the code.
    """
    evidence = [*observed, BranchPrior(graph), doubt_hidden_entries(graph)]
    imbalance = _imbalance_matrix(graph)
    flows = _starting_flows(graph, block_guess)
    node_of_row = np.tile(np.arange(graph.nodes), 2)
    for step in range(STEPS):
        slope, curvature = np.sum([each.score(flows) for each in evidence], axis=0)
        curvature += LEAST_CURVATURE
        wanted = flows * (1 + slope / curvature)
        variance = flows**2 / curvature
        tolerance = (IMBALANCE * flows[node_of_row]) ** 2
        system = (imbalance * variance) @ imbalance.T + sparse.diags_array(tolerance)
        factors = _factorize(system, is_ordered=step > 0)
        multipliers = factors.solve(imbalance @ wanted)
        stepped = wanted - variance * (imbalance.T @ multipliers)
        flows = stepped.clip(np.maximum(flows / MAX_FACTOR, LEAST_FLOW), flows * MAX_FACTOR)
        if step == 0:  # finding a good order is half the work, and it never changes
            order = np.argsort(factors.perm_c)
            imbalance, node_of_row = imbalance[order], node_of_row[order]
    return flows


def _imbalance_matrix(graph: FlowGraph) -> Any:
    """Maps flows to each node's count less its inflow, and then to its count less its outflow."""
    nodes = np.arange(graph.nodes)
    edges = graph.nodes + np.arange(len(graph.way))
    enters, leaves = graph.target != NOWHERE, graph.source != NOWHERE
    terms = [
        (nodes, nodes, 1),
        (graph.target[enters], edges[enters], -1),
        (graph.call_target, graph.block_of[graph.call_site], -1),
        (graph.nodes + nodes, nodes, 1),
        (graph.nodes + graph.source[leaves], edges[leaves], -1),
    ]
    rows, columns, signs = np.hstack([np.broadcast_arrays(*term) for term in terms], dtype=np.int32)
    shape = 2 * graph.nodes, graph.nodes + len(edges)
    return sparse.csr_array((signs.astype(float), (rows, columns)), shape=shape)


def _starting_flows(graph: FlowGraph, block_guess: Floats) -> Floats:
    nodes = np.zeros(graph.nodes)
    nodes[: len(block_guess)] = block_guess
    to_table = graph.target >= len(block_guess)
    np.add.at(nodes, graph.target[to_table], nodes[graph.source[to_table]])
    shared = nodes[graph.source] / np.bincount(graph.source + 1)[graph.source + 1]
    return np.append(nodes, np.where(graph.source == NOWHERE, nodes[graph.target] / 4, shared))


def _factorize(matrix: Any, is_ordered: bool) -> Any:
    # It is positive definite, so needs no pivoting, and supernodes only cost time when so sparse.
    return splu(
        matrix.tocsc(),
        permc_spec="NATURAL" if is_ordered else "MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        relax=1,
        panel_size=1,
        options={"SymmetricMode": True},
    )
