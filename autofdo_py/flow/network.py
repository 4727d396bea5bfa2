"""A flow network, and the solver that finds the conserved flows which fit the evidence best.

Nothing here knows of machine code. Flows are numbered nodes first, and then edges.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from autofdo_py.flow.executions import Floats, add_by
from autofdo_py.flow.normal_equations import NormalEquations

Indices = NDArray[np.intp]

OUTSIDE = -1  # the end of an edge that is not in the network
MAX_FACTOR = 5.0  # by which one step may change a flow
LEAST_CURVATURE = 0.01  # for flows that nothing bears on but their neighbours
LEAST_FLOW = 1e-7


@dataclass(frozen=True)
class Network:
    """A node's flow is the sum of the edges into it, and also of those out of it."""

    nodes: int
    source: Indices
    """By edge."""
    target: Indices
    caller: Indices = field(default_factory=lambda: np.zeros(0, np.intp))
    """By call. A call adds the flow of one node to what enters another, and takes none away."""
    callee: Indices = field(default_factory=lambda: np.zeros(0, np.intp))


class Evidence(Protocol):
    """Observations or a prior."""

    def score(self, flows: Floats) -> tuple[Floats, Floats]:
        """The log-likelihood's slope and curvature, by the logarithm of each flow."""


@dataclass(frozen=True)
class SampleCounts:
    """Negative binomial counts, each with a mean of `exposure` times one flow."""

    flow: Indices
    samples: Floats | float
    exposure: Floats | float
    variance: float
    """Of the exposure, relative; 0 makes the counts Poisson."""

    def score(self, flows: Floats) -> tuple[Floats, Floats]:
        expected = self.exposure * flows[self.flow]
        damping = 1 / (1 + self.variance * expected)
        return (
            add_by(self.flow, (self.samples - expected) * damping, len(flows)),
            add_by(self.flow, np.maximum(expected, self.samples) * damping, len(flows)),
        )


class BranchPrior:
    """Keeps every edge possible, so that a lack of samples makes code rare and not dead."""

    def __init__(self, network: Network, passes: Floats) -> None:
        """`passes` are imagined executions of each edge, which weigh as much as observed ones."""
        source = network.source
        choices = np.flatnonzero((source != OUTSIDE) & (np.bincount(source + 1)[source + 1] > 1))
        self._flow, self._source = network.nodes + choices, source[choices]
        self._passes = passes[choices]
        self._totals = add_by(self._source, self._passes)[self._source]

    def score(self, flows: Floats) -> tuple[Floats, Floats]:
        leaving = add_by(self._source, flows[self._flow])[self._source]
        return SampleCounts(self._flow, self._passes, self._totals / leaving, 0.0).score(flows)


@dataclass(frozen=True)
class Shares:
    """Flows that were each seen to be the sum of some shares of others.

    Such evidence says nothing of the flows' common size, which no curvature by single flows can
    express. So the solver takes it as further constraints, each with a tolerance.
    """

    part: Indices
    """By constraint: a flow."""
    constraint: Indices
    """By term, as are the rest."""
    whole: Indices
    share: Floats
    passes: Floats
    """How many independent executions of the whole the share is worth."""

    def places(self) -> tuple[Indices, Indices]:
        """The constraint and the flow of each entry of their matrix."""
        rows = np.append(np.arange(len(self.part)), self.constraint)
        return rows, np.append(self.part, self.whole)

    def linearised(self, flows: Floats) -> tuple[Floats, Floats, Floats]:
        """The constraints near these flows: entries, what they should give, and the tolerances."""
        rows, terms = len(self.part), self.share * flows[self.whole]
        expected = add_by(self.constraint, terms, rows)
        ratio = flows[self.part] / expected
        binomial = terms * flows[self.whole] * (1 - self.share) / self.passes
        return (
            np.append(np.ones(rows), -ratio[self.constraint] * self.share),
            expected - flows[self.part],
            np.maximum(ratio, 0.5) * add_by(self.constraint, binomial, rows),
        )


_NO_SHARES = Shares(*np.zeros((3, 0), np.intp), *np.zeros((2, 0)))


def fit_flows(
    network: Network,
    flows: Floats,
    evidence: Sequence[Evidence],
    steps: int,
    imbalance: float,
    shares: Shares | None = None,
) -> Floats:
    """Improve a guess of the flows by Newton's method, allowing each node a relative imbalance.

    A step finds what each flow's own evidence wants, and then the least change that conserves it.
    """
    shares = shares or _NO_SHARES
    rows, columns, signs = _conservation_matrix(network)
    share_rows, share_columns = shares.places()
    balances = 2 * network.nodes
    rows, columns = np.append(rows, balances + share_rows), np.append(columns, share_columns)
    equations = NormalEquations(rows, columns, (balances + len(shares.part), len(flows)))
    for _ in range(steps):
        slope, curvature = np.sum([each.score(flows) for each in evidence], axis=0)
        curvature += LEAST_CURVATURE
        wanted = flows * (1 + slope / curvature)
        entries, goal, tolerance = shares.linearised(flows)
        entries = np.append(signs, entries)
        tolerance = np.append(np.tile((imbalance * flows[: network.nodes]) ** 2, 2), tolerance)
        excess = add_by(rows, entries * wanted[columns], len(tolerance))
        excess[balances:] -= goal
        stepped = wanted - equations.least_change(entries, flows**2 / curvature, excess, tolerance)
        flows = stepped.clip(np.maximum(flows / MAX_FACTOR, LEAST_FLOW), flows * MAX_FACTOR)
    return flows


def _conservation_matrix(network: Network) -> tuple[Indices, Indices, Floats]:
    """Rows, columns and entries, for each node's count less its inflow, and then its outflow."""
    nodes = np.arange(network.nodes)
    edges = network.nodes + np.arange(len(network.source))
    enters, leaves = network.target != OUTSIDE, network.source != OUTSIDE
    terms = [
        (nodes, nodes, 1),
        (network.target[enters], edges[enters], -1),
        (network.callee, network.caller, -1),
        (network.nodes + nodes, nodes, 1),
        (network.nodes + network.source[leaves], edges[leaves], -1),
    ]
    rows, columns, signs = np.hstack([np.broadcast_arrays(*term) for term in terms], dtype=np.intp)
    return rows, columns, signs.astype(np.float64)
