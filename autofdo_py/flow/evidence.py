"""What bears on the flows of a graph, which are numbered nodes first, then edges."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from autofdo_py.flow.executions import Floats, add_by
from autofdo_py.flow.graph import NOWHERE, FlowGraph, Way

# Imagined passes along each kind of edge. Far below 1, since most branches go just one way.
FALL_PRIOR, FORWARD_PRIOR, BACKWARD_PRIOR, COLD_PRIOR = 0.1, 0.07, 0.15, 0.005
SURPRISE_EXPOSURE, SURPRISE_VARIANCE = 30.0, 0.25


class Evidence(Protocol):
    def score(self, flows: Floats) -> tuple[Floats, Floats]:
        """The log-likelihood's slope and curvature, by the logarithm of each flow."""


@dataclass(frozen=True)
class Counts:
    """Negative binomial counts, each with a mean of `exposure` times one flow."""

    flow: NDArray[np.intp]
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

    def __init__(self, graph: FlowGraph) -> None:
        source, target, way = graph.source, graph.target, graph.way
        passes = np.where(way == Way.FALL, FALL_PRIOR, FORWARD_PRIOR)
        passes[(way == Way.TAKEN) & (target != NOWHERE) & (target <= source)] = BACKWARD_PRIOR
        is_cold = np.zeros(graph.nodes + 1, np.bool_)  # the extra entry is for NOWHERE
        is_cold[: len(graph.is_cold)] = graph.is_cold
        passes[is_cold[target] & ~is_cold[source]] = COLD_PRIOR
        choices = np.flatnonzero((source != NOWHERE) & (np.bincount(source + 1)[source + 1] > 1))
        self._flow, self._source = graph.nodes + choices, source[choices]
        self._passes = passes[choices]
        self._totals = add_by(self._source, self._passes)[self._source]

    def score(self, flows: Floats) -> tuple[Floats, Floats]:
        leaving = add_by(self._source, flows[self._flow])[self._source]
        return Counts(self._flow, self._passes, self._totals / leaving, 0.0).score(flows)


def doubt_hidden_entries(graph: FlowGraph) -> Counts:
    """Prefer the ways into code that the graph shows. Enough samples overrule this."""
    jumps = (graph.way == Way.TAKEN) & (graph.target != NOWHERE)
    function = graph.code.function[graph.first]
    source, target = graph.source[jumps], graph.target[jumps]
    called = np.append(graph.call_target, target[function[source] != function[target]])
    hidden = (graph.way == Way.STRAY) | ((graph.way == Way.ENTER) & np.isin(graph.target, called))
    return Counts(graph.nodes + np.flatnonzero(hidden), 0.0, SURPRISE_EXPOSURE, SURPRISE_VARIANCE)
