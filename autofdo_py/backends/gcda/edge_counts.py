"""Fitting conserved edge counts to what was measured of a unit's statements."""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from autofdo_py.backends.gcda.format import ENTRY, EXIT, FAKE
from autofdo_py.backends.gcda.graphs import Graph, Place, Statement
from autofdo_py.backends.gcda.observations import AbsoluteErrors, Costs, Observation, floors
from autofdo_py.backends.gcda.source_counts import SourceCounts, Way
from autofdo_py.flow.executions import Floats
from autofdo_py.flow.network import OUTSIDE, BranchPrior, Network, fit_flows
from autofdo_py.profile.model import Trait

RESOLUTION = 1e-5
"""Of a function's largest count. Flows are in this unit, and one below a half is written as 0."""
GUESS_STRENGTH = 0.1  # imagined passes through each branch, which go as GCC guessed
STEPS, IMBALANCE = 14, 1e-5
MOST_SEARCHED = 12  # blocks around a statement
MOST_PREDECESSORS = 100  # of one of those, which may be where all cases of a switch join


ENTRIES = CALL = Costs(2, 2)
JUMP = Costs(5, 0.6)
"""Jump threading removes the copies of a condition whose outcome is known, so more may have run."""
MARKER, BARE_MARKER, PARTIAL_MARKER = Costs(1, 1), Costs(0.6, 0.3), Costs(1, 0)
INLINED_CALL = SPLIT = Costs(0.7, 0.7)
KNOWN_SPLIT, CASE = Costs(2, 0.7), Costs(2, 0.3)
"""A way out of a branch or a switch, whose destination shows which arc it is."""
INSTRUCTION, MOVED_INSTRUCTION = Costs(0.3, 0.3), Costs(0, 0.3)
NO_RETURN, EXCEPTION, ABNORMAL_EDGE = Costs(0, 8), Costs(0, 0.5), Costs(0, 0.01)
"""These are of arcs that are taken to be 0: a call returns, and does not throw."""
MACRO, COPIES = Costs(0.5, 0.5), Costs(1.5, 0.5)
"""Factors for a place that has several blocks."""


class _Function:
    """One graph's part of the unit's network."""

    def __init__(
        self, graph: Graph, measured: SourceCounts, first_node: int, first_arc: int
    ) -> None:
        self.graph, self.measured = graph, measured
        self._node, self.first_arc = first_node - 2, first_arc  # ENTRY and EXIT are no nodes
        self.arcs = graph.notes.arcs
        counts = (n for each in measured.counts.values() for n in each.values())
        self.unit = max(1.0, RESOLUTION * max(measured.entries, 1, *counts))
        self._ways_out: dict[int, list[int]] = defaultdict(list)
        self._predecessors: dict[int, list[int]] = defaultdict(list)
        for number, arc in enumerate(self.arcs):
            if not arc.flags & FAKE:
                self._ways_out[arc.source].append(number)
                self._predecessors[arc.target].append(arc.source)

    @cached_property
    def _replaced_loops(self) -> set[int]:
        """The blocks of the plain loops without calls, on whose lines no jump ran.

        If one ran at all, it had become a call such as memset, or straight code. Its statements
        were then counted once for many passes.
        """
        lines = {line for line, _ in (*self.measured.splits, *self.measured.table_jumps)}
        placed = itertools.chain(self.graph.markers.items(), self.graph.branches.items())
        kept = {each.block for (line, _), own in placed if line in lines for each in own}
        kept |= {call.block for call in self.graph.calls}
        blocks = set()
        for fork, ways in list(self._ways_out.items()):
            for way in ways if len(ways) == 2 and fork not in kept else ():
                loop = [self.arcs[way].target]
                while len(onward := self._ways_out[loop[-1]]) == 1 and len(loop) < MOST_SEARCHED:
                    loop.append(self.arcs[onward[0]].target)
                if loop[-1] == fork and not kept.intersection(loop):
                    blocks.update(loop)
        return blocks

    def ends(self) -> Iterator[tuple[int, int, float]]:
        """The nodes of each arc, and GCC's guess of its probability."""
        for source, target, _ in self.arcs:
            yield (
                OUTSIDE if source == ENTRY else self._node + source,
                OUTSIDE if target == EXIT else self._node + target,
                self.graph.guesses.get((source, target), 0.5),
            )

    def observations(self) -> Iterator[Observation]:
        graph, measured = self.graph, self.measured
        entering = [self.first_arc + number for number in self._ways_out[ENTRY]]
        yield Observation(entering, max(measured.entries, 1) / self.unit, ENTRIES)
        for number, (source, target, flags) in enumerate(self.arcs):
            ways = len(self._ways_out[source])
            if flags & FAKE:
                costs = NO_RETURN if ways and source != ENTRY else ABNORMAL_EDGE
                yield Observation([self.first_arc + number], 0, costs)
            elif ways > 1 and not graph.guesses.get((source, target), 1):
                yield Observation([self.first_arc + number], 0, EXCEPTION)
        for place, count in measured.calls.items():
            if place not in measured.counts or place in graph.markers:
                yield from self._observe(place, graph.branches[place], {0: count}, INLINED_CALL)
        calls = {call.place for call in graph.calls}
        for place, counts in measured.counts.items():
            ((traits, _),) = measured.traits[place].most_common(1)
            statements = graph.markers.get(place)
            if traits & Trait.INSTRUCTION:
                statements = graph.statements.get(place)
                costs = MOVED_INSTRUCTION if traits & Trait.BOUND else INSTRUCTION
            elif traits & Trait.BRANCH:
                statements = graph.branches.get(place) or graph.statements.get(place)
                costs = CALL if place in calls else JUMP
            elif any(each & Trait.PARTIAL for each in measured.traits[place]):
                costs = PARTIAL_MARKER
            else:
                costs = BARE_MARKER if traits & Trait.NO_CODE else MARKER
            yield from self._observe(place, statements, counts, costs)
        for place in sorted({*measured.splits, *measured.table_jumps}):
            fork = self._only_fork(place)
            if fork is not None and len(self._ways_out[fork]) > 2:
                yield from self._observe_cases(place, fork)

    def _only_fork(self, place: Place) -> int | None:
        """The block that branches at a place, unless there are several."""
        statements = self.graph.branches.get(place) or self.graph.statements.get(place, set())
        forks = {each.block for each in statements if len(self._ways_out[each.block]) > 1}
        return forks.pop() if len(forks) == 1 else None

    def _observe(
        self,
        place: Place,
        statements: set[Statement] | None,
        counts: dict[int, int],
        costs: Costs,
    ) -> Iterator[Observation]:
        """A macro's statements share a place. From GCC 13 on, discriminators tell them apart."""
        by_discriminator = defaultdict(list)
        for block, discriminator in sorted(statements or ()):
            by_discriminator[discriminator].append(block)
        if len(by_discriminator) > 1 and counts.keys() <= by_discriminator.keys():
            groups = [(by_discriminator[each], count) for each, count in counts.items()]
        else:
            blocks = sorted({block for each in by_discriminator.values() for block in each})
            groups = [(blocks, max(counts.values()))] if blocks else []
        for blocks, count in groups:
            every = set(blocks)
            copies = [b for b in blocks if len(blocks) == 1 or not self._continues(b, every, place)]
            if self._replaced_loops.intersection(blocks):
                costs = costs._replace(above=0)
            factors = MACRO if len(copies) < len(blocks) else COPIES if copies[1:] else (1, 1)
            nodes = [self._node + block for block in copies]
            yield Observation(nodes, count / self.unit, Costs(*map(operator.mul, costs, factors)))

    def _continues(self, block: int, blocks: set[int], place: Place) -> bool:
        """Whether a block follows an earlier one of these, with no other statement between.

        It is then a further part of a macro or an expression, and no copy that adds to the count.
        """
        marked = self.graph.marked
        if marked.get(block, [place])[0] != place:
            return False
        pending = [block]
        for each in pending:  # which grows meanwhile
            for before in self._predecessors[each][:MOST_PREDECESSORS]:
                is_member = before < block and before in blocks
                if is_member and (
                    place not in marked.get(before, ()) or marked[before][-1] == place
                ):
                    return True
                if before not in marked and before not in pending and len(pending) < MOST_SEARCHED:
                    pending.append(before)
        return False

    def split_observations(self, flows: Floats | None) -> Iterator[Observation]:
        """Without `flows`, those whose destinations show which way is which. With them, the rest,
        turned the way that fits the flows better."""
        for place, splits in self.measured.splits.items():
            fork = self._only_fork(place)
            if fork is None or len(arcs := self._ways_out[fork]) > 2:
                continue
            turns = [self._turn(fork, arcs, split) for split in splits]
            if all(turns) == (flows is not None):
                continue
            totals, costs = [0, 0], KNOWN_SPLIT if flows is None else SPLIT
            for turn, ((_, taken), (_, not_taken)) in zip(turns, splits, strict=True):
                if not turn and flows is not None:
                    first, second = flows[self.first_arc + np.array(arcs)]
                    turn = 1 if (first >= second) == (taken >= not_taken) else -1
                totals[turn < 0] += taken
                totals[turn > 0] += not_taken
            for arc, count in zip(arcs, totals, strict=True):
                yield Observation([self.first_arc + arc], count / self.unit, costs)

    def _observe_cases(self, place: Place, switch: int) -> Iterator[Observation]:
        """A switch became jumps of any kind. Each way out of them belongs to the nearest case."""
        cases_near: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for arc in self._ways_out[switch]:
            for block, distance in self._distances(self.arcs[arc].target, switch).items():
                cases_near[block] = sorted([*cases_near[block], (distance, arc)])[:2]
        by_place: Counter[Place] = Counter()
        splits, table = (
            self.measured.splits.get(place, []),
            self.measured.table_jumps.get(place, []),
        )
        for destination, count in itertools.chain(table, *splits):
            if destination and destination != place:
                by_place[destination] += count
        totals: Counter[int] = Counter()
        for destination, count in by_place.items():
            near = {case for each in self._at(destination) for case in cases_near[each.block]}
            least = min(near, default=(0, 0))[0]
            if len(nearest := [arc for distance, arc in near if distance == least]) == 1:
                totals[nearest[0]] += count
        for arc, count in totals.items():
            yield Observation([self.first_arc + arc], count / self.unit, CASE)

    def _turn(self, fork: int, arcs: list[int], split: tuple[Way, Way]) -> int:
        """1 if the jump is taken along the first arc, -1 if along the second, and 0 if unknown."""
        reached = [self._distances(self.arcs[arc].target, fork) for arc in arcs]
        votes = 0
        for sign, (place, _) in zip((1, -1), split, strict=True):
            first, second = (self._distance(place, each) for each in reached)
            votes += sign * ((first < second) - (first > second))
        return (votes > 0) - (votes < 0)

    def _at(self, place: Place | None) -> set[Statement]:
        graph = self.graph
        return (place and (graph.markers.get(place) or graph.statements.get(place))) or set()

    def _distance(self, place: Place | None, distances: dict[int, int]) -> int:
        return min((distances.get(s.block, MOST_SEARCHED) for s in self._at(place)), default=0)

    def _distances(self, start: int, fork: int) -> dict[int, int]:
        distances, pending = {start: 0}, [start]
        for block in pending:  # which grows meanwhile
            for arc in () if block == fork else self._ways_out[block]:
                if len(pending) == MOST_SEARCHED:
                    return distances
                if (target := self.arcs[arc].target) not in distances:
                    distances[target] = distances[block] + 1
                    pending.append(target)
        return distances


def fit_arcs(measured: dict[Graph, SourceCounts]) -> dict[Graph, Floats]:
    """The executions of each arc of each graph, conserved but for rounding errors."""
    if not measured:
        return {}
    nodes = sum(graph.notes.blocks - 2 for graph in measured)
    functions, node, arc = [], 0, nodes
    for graph, counts in measured.items():
        functions.append(_Function(graph, counts, node, arc))
        node, arc = node + graph.notes.blocks - 2, arc + len(graph.notes.arcs)
    source, target, guess = np.array([end for each in functions for end in each.ends()]).T
    network = Network(nodes, source.astype(np.intp), target.astype(np.intp))
    prior = BranchPrior(network, GUESS_STRENGTH * guess.clip(min=1e-3))

    observations = [each for function in functions for each in function.observations()]
    observations += [each for function in functions for each in function.split_observations(None)]
    flows = _first_guess(network, observations)
    flows = fit_flows(network, flows, [AbsoluteErrors(observations, 1.0), prior], STEPS, IMBALANCE)
    observations += floors(network, observations, flows, guess)
    observations += [each for function in functions for each in function.split_observations(flows)]
    flows = fit_flows(network, flows, [AbsoluteErrors(observations, 0.2), prior], STEPS, IMBALANCE)
    flows[flows < 0.5] = 0
    return {f.graph: f.unit * flows[f.first_arc : f.first_arc + len(f.arcs)] for f in functions}


def _first_guess(network: Network, observations: list[Observation]) -> Floats:
    """A hundredth of the busiest flow that a function can have, or what was observed if more."""
    flows = np.full(network.nodes + len(network.source), 0.01 / RESOLUTION)
    for each in observations:
        for flow in each.flows:
            flows[flow] = max(flows[flow], each.executions / len(each.flows))
    return flows
