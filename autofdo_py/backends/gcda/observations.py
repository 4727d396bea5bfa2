"""Observations of a network's flows, as evidence for the solver.

Optimisation moves, merges and drops statements, so some observations are grossly wrong. Each
therefore costs its absolute error, and the flow follows the majority.
"""

from typing import NamedTuple

import numpy as np

from autofdo_py.flow.executions import Floats, add_by
from autofdo_py.flow.network import OUTSIDE, Network

LEAST_OF_GUESS = 0.02
MOST_FOLLOWED = 12  # nodes after an edge


class Costs(NamedTuple):
    """Of each execution by which the fit is below an observation, and above it."""

    below: float
    above: float


FLOOR = Costs(20, 0)


class Observation(NamedTuple):
    """The sum of some flows was measured as `executions`."""

    flows: list[int]
    executions: float
    costs: Costs


class AbsoluteErrors:
    """Evidence that costs each observation's weight times its error, rounded off near 0."""

    def __init__(self, observations: list[Observation], slack: float) -> None:
        sizes = [len(each.flows) for each in observations]
        self._of_term = np.repeat(np.arange(len(observations)), sizes)
        self._flow = np.array([flow for each in observations for flow in each.flows], np.intp)
        self._count, self._below, self._above = np.array(
            [(each.executions, *each.costs) for each in observations]
        ).T
        self._slack = slack

    def score(self, flows: Floats) -> tuple[Floats, Floats]:
        """Each call also narrows the rounding, so that early steps are not stuck at a corner."""
        terms = flows[self._flow]
        fitted = add_by(self._of_term, terms, len(self._count))
        error = self._count - fitted
        rounding = 1 + np.sqrt(self._count) + self._slack * np.maximum(self._count, fitted)
        self._slack = max(0.7 * self._slack, 0.01)
        stiffness = np.where(error > 0, self._below, self._above) / np.hypot(error, rounding)
        slope = (stiffness * error)[self._of_term] * terms
        curvature = (stiffness * fitted)[self._of_term] * terms
        return add_by(self._flow, slope, len(flows)), add_by(self._flow, curvature, len(flows))


def floors(
    network: Network, observations: list[Observation], flows: Floats, guesses: Floats
) -> list[Observation]:
    """Give each edge at least a part of its guessed probability, unless it was seen to run less.

    A way that left no code of its own has no count. The least error then often puts it at exactly
    0, merely because a count elsewhere is too low, and GCC would take hot code for never run.
    """
    source = network.source
    least = LEAST_OF_GUESS * guesses * flows[source] * (source != OUTSIDE) * (guesses < 1)
    least = np.minimum(least, _room(network, observations, flows))
    edges = np.flatnonzero(least > 1).tolist()
    return [Observation([network.nodes + edge], least[edge], FLOOR) for edge in edges]


def _room(network: Network, observations: list[Observation], flows: Floats) -> Floats:
    """By edge, the most that can go that way without exceeding a count.

    Where it joins other flows it must be a small part of them, or it could empty a loop's exit.
    """
    bounds = [np.inf] * len(flows)
    for members, executions, costs in observations:
        for flow in members if costs.above else ():
            bounds[flow] = min(bounds[flow], executions)
    nodes = network.nodes
    node_bounds, edge_bounds = np.array([*bounds[:nodes], 0]), np.array(bounds[nodes:])
    through = np.append(LEAST_OF_GUESS * flows[:nodes], 0)  # the last is for OUTSIDE
    for _ in range(MOST_FOLLOWED):
        room: Floats = np.minimum(edge_bounds, through[network.target])
        np.maximum.at(through, network.source, np.minimum(room, node_bounds[network.source]))
    return room
