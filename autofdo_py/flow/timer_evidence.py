"""What timer and cycle samples say about block counts.

A sample names the instruction that was next to retire. That one does run, however far the
interrupt skidded, so its samples are its count times a cost: mostly the wait for what came before.
Costs are wild. Many are 0, because instructions retire in groups, and a cache miss is a hundred
times the usual. So each is drawn from a mixture whose weights depend on the instruction before.
Around each level of the mixture, costs are spread exponentially, so that the levels blend.
The weights start from a generic guess and adapt to the processor that made the recording.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Kind
from autofdo_py.flow.executions import Floats, add_by
from autofdo_py.flow.graph import EdgeKind, FlowGraph

COST_LEVELS = np.array([0.01, 0.12, 0.35, 1.0, 2.8, 8.0, 24.0, 80.0, 400.0])  # 1 is ordinary
TYPICAL_COST = {Kind.NOP: 0.5, Kind.STACK: 0.8, Kind.LOAD: 1.5, Kind.ARITHMETIC: 3, Kind.SLOW: 10}
GUESS_STRENGTH = 30.0  # in well-sampled instructions of a class
COST_VARIANCE = 3.0  # relative; only sets the length of steps

# Besides a Kind, what comes before an instruction can be one of these.
_CALLER, _JUMP_OR_FALL, _JUMP = range(len(Kind), len(Kind) + 3)
_PREDECESSORS = _JUMP + 1
_CLASSES = 2 * _PREDECESSORS  # conditional jumps apart: processors fuse them with the comparison


class TimerEvidence:
    """Evidence from the samples on each instruction, in units of one ordinary instruction's."""

    def __init__(self, graph: FlowGraph, samples: Floats) -> None:
        classes = _cost_classes(graph)
        hit = samples > 0
        # The unsampled instructions of one class in one block all say the same.
        quiet, repeats = np.unique(
            (graph.blocks.of_instruction * _CLASSES + classes)[~hit], return_counts=True
        )
        classes = np.concatenate([classes[hit], quiet % _CLASSES])
        order = np.argsort(classes, kind="stable")
        self._bounds = classes[order].searchsorted(np.arange(_CLASSES + 1)).tolist()
        self._block = np.concatenate([graph.blocks.of_instruction[hit], quiet // _CLASSES])[order]
        self._samples = np.concatenate([samples[hit], np.zeros(len(quiet))])[order]
        self._repeats = np.concatenate([np.ones(np.count_nonzero(hit)), repeats])[order]
        self._guess, self._weights = _generic_weights(), _generic_weights()

    def score(self, flows: Floats) -> tuple[Floats, Floats]:
        """See `Evidence`. Each call also refits the mixtures to these flows."""
        count = flows[self._block]
        slope, size = np.zeros((2, len(count)))
        for number, (start, end) in enumerate(pairwise(self._bounds)):
            if start < end:
                own = slice(start, end)
                slope[own], size[own] = self._score_class(number, own, count[own])
        size = np.maximum(size, self._samples)
        information = size / (1 + COST_VARIANCE * size)
        return (
            add_by(self._block, slope * self._repeats, len(flows)),
            add_by(self._block, information * self._repeats, len(flows)),
        )

    def _score_class(self, number: int, own: slice, count: Floats) -> tuple[Floats, Floats]:
        """The slope, and the expected samples, of the instructions of one class."""
        samples, weights = self._samples[own], self._weights[:, number]
        # At each level, n samples have the geometric likelihood p (1 - p)^n.
        p = 1 / (1 + COST_LEVELS[:, None] * count)
        hit = slice(np.count_nonzero(samples))  # these come first
        odds = COST_LEVELS[:, None] * p[:, hit]
        likelihood = p.copy()
        likelihood[:, hit] *= np.exp(samples[hit] * np.log(odds / odds[-1]))
        # BLAS, unlike einsum, would round differently with each number of threads.
        total = np.einsum("l,li->i", weights, likelihood)
        slope = (samples + 1) * np.einsum("l,li,li->i", weights, likelihood, p) / total - 1
        size = count * np.einsum("l,li->i", weights * COST_LEVELS, likelihood) / total

        telling = self._repeats[own] * count / (1 + count)
        seen = weights * np.einsum("li,i->l", likelihood, telling / total)
        seen += GUESS_STRENGTH * self._guess[:, number]
        self._weights[:, number] = seen / seen.sum()
        return slope, size


def _cost_classes(graph: FlowGraph) -> NDArray[np.intp]:
    code = graph.code
    before = np.roll(code.kind, 1).astype(np.intp)
    jumps = np.isin(graph.kind, (EdgeKind.TAKEN, EdgeKind.CASE)) & (graph.target >= 0)
    labels = graph.blocks.first[graph.target[jumps]]
    before[labels] = np.where(before[labels] >= Kind.JUMP, _JUMP, _JUMP_OR_FALL)
    before[code.starts_function] = _CALLER
    classes: NDArray[np.intp] = 2 * before + (code.kind == Kind.CONDITIONAL)
    return classes


def _generic_weights() -> Floats:
    """By level and class: a share that is free, and a heavy-tailed bell around the typical cost."""
    typical = np.ones(_PREDECESSORS)
    typical[list(TYPICAL_COST)] = list(TYPICAL_COST.values())
    free = np.full(_PREDECESSORS, 0.3)
    free[[Kind.CONDITIONAL, _JUMP_OR_FALL, _JUMP]] = 0.5
    bell = (1 + np.log(COST_LEVELS[1:, None] / typical) ** 2 / 3) ** -2.5
    return np.vstack([free, (1 - free) * bell / bell.sum(axis=0)]).repeat(2, axis=1)
