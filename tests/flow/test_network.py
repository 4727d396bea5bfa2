"""The solver on graphs of awkward shapes, against dense linear algebra."""

import tracemalloc

import numpy as np
import pytest

from autofdo_py.flow.executions import add_by
from autofdo_py.flow.network import OUTSIDE, BranchPrior, Network, SampleCounts, fit_flows
from autofdo_py.flow.normal_equations import NormalEquations


def closed(nodes, source, target, *calls):
    """With a way into the first node, and one out of the last."""
    ends = np.append(source, [OUTSIDE, nodes - 1]), np.append(target, [0, OUTSIDE])
    return Network(nodes, *ends, *calls)


def chain(nodes):
    return closed(nodes, np.arange(nodes - 1), np.arange(1, nodes))


def state_machine(nodes):
    gotos = np.random.default_rng(1).integers(nodes, size=2 * (nodes - 1))
    return closed(nodes, np.tile(np.arange(nodes - 1), 3), np.append(np.arange(1, nodes), gotos))


def grid(nodes):
    width, source = int(nodes**0.5), np.arange(nodes - 1)
    down = np.minimum(source + width, nodes - 1)
    return closed(nodes, np.tile(source, 2), np.append(source + 1, down))


def block_of_calls(nodes):
    callees = np.arange(1, nodes)
    source, target = np.append(OUTSIDE, np.arange(nodes)), np.append(0, np.full(nodes, OUTSIDE))
    return Network(nodes, source, target, np.zeros_like(callees), callees)


SHAPES = [chain, state_machine, grid, block_of_calls]


def fit(network, steps):
    samples = np.random.default_rng(2).poisson(50, network.nodes).astype(float)
    evidence = [
        SampleCounts(np.arange(network.nodes), samples, 1.0, 0.01),
        BranchPrior(network, np.full(len(network.source), 0.1)),
    ]
    guess = np.full(network.nodes + len(network.source), 30.0)
    return fit_flows(network, guess, evidence, steps, 0.005)


@pytest.mark.parametrize("shape", SHAPES)
def test_memory_grows_linearly(shape):
    """A step passes over its arrays a bounded number of times, so this bounds the time too."""

    def peak_bytes(nodes):
        network = shape(nodes)
        tracemalloc.start()
        try:
            fit(network, steps=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(10_000) < 12 * peak_bytes(1000)


@pytest.mark.parametrize("shape", SHAPES)
def test_flows_are_conserved(shape):
    network = shape(2000)
    flows = fit(network, steps=16)
    nodes, edges = np.split(flows, [network.nodes])
    called = add_by(network.callee, nodes[network.caller], network.nodes)
    assert add_by(network.target + 1, edges, network.nodes + 1)[1:] + called == pytest.approx(
        nodes, rel=0.02
    )
    assert add_by(network.source + 1, edges)[1:] == pytest.approx(nodes, rel=0.02)
    assert np.median(nodes) == pytest.approx(50, rel=0.2)


@pytest.mark.parametrize("entries", [0, 300, 900, 4000])
def test_the_least_change_is_that_of_a_dense_solver(entries):
    """The larger cases have a core, columns that are split, and several entries at one place."""
    chance = np.random.default_rng(3)
    height, width = 200, 400
    rows, columns = chance.integers(height, size=entries), chance.integers(width, size=entries)
    values, excess = chance.normal(size=entries), chance.normal(size=height)
    variance, tolerance = chance.lognormal(size=width), chance.lognormal(-3, size=height)
    matrix = np.zeros((height, width))
    np.add.at(matrix, (rows, columns), values)
    system = matrix * variance @ matrix.T + np.diag(tolerance)

    equations = NormalEquations(rows, columns, matrix.shape)
    assert equations.least_change(values, variance, excess, tolerance) == pytest.approx(
        variance * (matrix.T @ np.linalg.solve(system, excess)), abs=1e-4
    )
