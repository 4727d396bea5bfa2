"""The constraint that flow is conserved. Flows are numbered nodes first, then edges."""

import numpy as np
from numpy.typing import NDArray

from autofdo_py.flow.graph import NOWHERE, FlowGraph

Floats = NDArray[np.float64]

IMBALANCE = 0.01  # relative; exceptions, longjmp and the recording's ends do break conservation
MAX_SHRINK, MAX_GROWTH = 0.2, 5.0  # per step


class Conservation:
    """What flows into each node, and what flows out of it, equals its count."""

    def __init__(self, graph: FlowGraph) -> None:
        from scipy import sparse

        nodes = np.arange(graph.nodes)
        edges = graph.nodes + np.arange(len(graph.way))
        enters, leaves = graph.target != NOWHERE, graph.source != NOWHERE
        terms = [
            (nodes, nodes, 1.0),
            (graph.target[enters], edges[enters], -1.0),
            (graph.call_target, graph.block_of[graph.call_site], -1.0),
            (graph.nodes + nodes, nodes, 1.0),
            (graph.nodes + graph.source[leaves], edges[leaves], -1.0),
        ]
        rows, columns, signs = np.hstack([np.broadcast_arrays(*term) for term in terms])
        self._imbalance = sparse.csr_array(
            (signs, (rows.astype(np.int32), columns.astype(np.int32))),
            shape=(2 * graph.nodes, graph.nodes + len(edges)),
        )
        self._nodes = graph.nodes

    def step(self, flows: Floats, slope: Floats, information: Floats) -> Floats:
        """One Newton step towards the likeliest flows that are conserved.

        It solves for one multiplier per constraint. Control-flow graphs are nearly trees, so the
        sparse factors, and with them the time, grow about linearly.
        """
        from scipy import sparse
        from scipy.sparse.linalg import splu

        wanted = flows * (1 + slope / information)
        variance = flows**2 / information
        tolerance = np.tile(IMBALANCE * flows[: self._nodes], 2) ** 2
        system = (self._imbalance * variance) @ self._imbalance.T + sparse.diags_array(tolerance)
        factors = splu(
            system.tocsc(),
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            relax=1,
            panel_size=1,
            options={"SymmetricMode": True},
        )
        multipliers = factors.solve(self._imbalance @ wanted)
        stepped: Floats = wanted - variance * (self._imbalance.T @ multipliers)
        return stepped.clip(MAX_SHRINK * flows, MAX_GROWTH * flows)
