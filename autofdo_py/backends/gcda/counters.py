"""The counters of a .gcda file, from fitted flows: whole numbers that GCC finds consistent."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, islice

from autofdo_py.backends.gcda.edge_counts import fit_arcs
from autofdo_py.backends.gcda.format import (
    ENTRY,
    EXIT,
    FAKE,
    ON_TREE,
    Arc,
    CounterKind,
    encode_counts,
    public_ident,
    release_of,
)
from autofdo_py.backends.gcda.graphs import Graph
from autofdo_py.backends.gcda.source_counts import counts_by_graph
from autofdo_py.backends.gcda.value_counters import value_counters
from autofdo_py.profile.model import SourceProfile

MAX_COUNT = 1 << 30  # the file's summary has 32 bits for the largest
MOST_SEARCHED = 200  # arcs, for a way round a loop


def unit_counts(
    profile: SourceProfile,
    version: int,
    graphs: list[Graph],
    least_total: int = 0,
    largest: int = 0,
) -> bytes | None:
    """A unit's .gcda file, if it has counts. A function without any is not in it, and not cold.

    If the profile is a part of one, `largest` is the top count of the whole.
    """
    largest = largest or max([1, *(body.largest for body in profile.functions.values())])
    scale = min(1.0, MAX_COUNT / largest)
    measured = counts_by_graph(profile, graphs, least_total, largest)
    if release_of(version) >= 16:
        # The edges of a computed goto have no counters, and are read as never taken. From that,
        # `determine_unlikely_bbs` makes the whole function cold, even after an instrumented run.
        measured = {graph: each for graph, each in measured.items() if not graph.has_computed_goto}
    idents = {graph.notes.linkage_name: graph.notes.ident for graph in graphs}

    def ident_of(name: str) -> int:
        """GCC puts a star before a name that the source gave with `asm`."""
        return idents.get(name) or public_ident("*" * (name in profile.asm_labels) + name)

    functions = []
    for graph, flows in fit_arcs(measured).items():
        arcs = graph.notes.arcs
        # GCC scales an inlined callee by the count of its call, which samples may have missed.
        needed = [at for at, n in measured[graph].inlined_totals.items() if n > least_total]
        if counts := whole_counts(arcs, (flows * scale).tolist(), needed):
            enter_unseen_loops(arcs, counts, math.ceil(least_total * scale))
            counted = [n for arc, n in zip(arcs, counts, strict=True) if not arc.flags & ON_TREE]
            values = value_counters(graph, measured[graph], counts, ident_of, release_of(version))
            functions.append((graph.notes, {CounterKind.ARCS: counted} | values))
            for twin in dict.fromkeys(measured[graph].twins):
                if twin not in measured:
                    functions.append((twin.notes, {CounterKind.ARCS: counted}))
    return encode_counts(version, round(largest * scale), functions) if functions else None


def whole_counts(
    arcs: Sequence[Arc], flows: Sequence[float], needed: Sequence[int] = ()
) -> list[int] | None:
    """Round the flows so that they are exactly conserved, and all that runs is entered.

    GCC derives most arcs from the others, and stops at a negative one. None if that cannot be
    avoided, or if the function is never left. The `needed` blocks run at least once.
    """
    counts = _round_along_tree(arcs, flows)
    passes = _Passes(arcs, flows, counts)
    if not all(passes.add(arc, -count) for arc, count in enumerate(counts) if count < 0):
        return None
    entered = {arc.target for arc, count in zip(arcs, counts, strict=True) if count}
    for block in needed:
        is_entered = block in entered or block in passes.reached
        if not is_entered and not (block in passes.way_in and passes.add(passes.way_in[block], 1)):
            return None
    if not any(counts) and not passes.add(0, 1):
        return None
    # What is left are loops that nothing enters.
    for arc in sorted(range(len(arcs)), key=lambda arc: -counts[arc]):
        if counts[arc] and arcs[arc].source not in passes.reached and not passes.add(arc, 1):
            return None
    passes.finish()
    return counts


class _Passes:
    """Adds executions of the whole function to `counts`, each through a given arc.

    The ways to and from that arc are counted only at the end, since many passes share them.
    """

    def __init__(self, arcs: Sequence[Arc], flows: Sequence[float], counts: list[int]) -> None:
        self._arcs, self._counts = arcs, counts
        self.way_in, self._way_out = (_likeliest_ways(arcs, flows, end) for end in (ENTRY, EXIT))
        self._coming, self._going = {ENTRY: 0}, {EXIT: 0}
        """The passes from ENTRY to a block, and from one to EXIT. Blocks on their ways have 0."""
        self.reached = {ENTRY}
        """The blocks to which arcs that run lead from ENTRY."""
        self._beyond: dict[int, list[int]] = defaultdict(list)
        for arc in compress(arcs, (count > 0 for count in counts)):
            self._note_running(arc)

    def add(self, through: int, times: int) -> bool:
        """Return whether there is such a pass."""
        source, target, _ = self._arcs[through]
        if source not in self.way_in or target not in self._way_out:
            return False
        self._counts[through] += times
        if self._counts[through]:
            self._note_running(self._arcs[through])
        for start, ways, passes, far in self._directions(source, target):
            block = start
            while block not in passes:
                passes[block] = 0
                self._note_running(arc := self._arcs[ways[block]])
                block = arc[far]
            passes[start] += times
        return True

    def finish(self) -> None:
        for root, ways, passes, far in self._directions(ENTRY, EXIT):
            for block, arc in reversed(ways.items()):  # the furthest first
                if block != root and block in passes:
                    self._counts[arc] += passes[block]
                    passes[self._arcs[arc][far]] += passes[block]

    def _directions(
        self, source: int, target: int
    ) -> list[tuple[int, dict[int, int], dict[int, int], int]]:
        """Back from one block and on from another, each with the end of an arc that leads on."""
        return [(source, self.way_in, self._coming, 0), (target, self._way_out, self._going, 1)]

    def _note_running(self, arc: Arc) -> None:
        self._beyond[arc.source].append(arc.target)
        pending = [arc.source] * (arc.source in self.reached)
        for block in pending:  # which grows meanwhile
            self.reached.add(block)
            pending += self._beyond.pop(block, ())


def enter_unseen_loops(arcs: Sequence[Arc], counts: list[int], rare: int) -> None:
    """Go once round each loop without counts whose header ran, but at most `rare` times.

    Samples can miss such a loop. If GCC proves that it is entered, the zero spreads to all the
    code after it, however hot that is.
    """
    executions, leaving = defaultdict[int, int](int), defaultdict(list)
    for number, arc in enumerate(arcs):
        executions[arc.target] += counts[number]
        if not arc.flags & FAKE:
            leaving[arc.source].append(number)
    headers = [block for block, count in executions.items() if 0 < count <= rare]
    for header in headers:  # which grows meanwhile
        came_by: dict[int, int] = {}
        pending = [header]
        ways = ((block, number) for block in pending for number in leaving[block])
        for block, number in islice(ways, MOST_SEARCHED):  # `pending` grows meanwhile
            target = arcs[number].target
            is_unseen = not executions[target] or (target == header != block)
            if is_unseen and target not in came_by:
                came_by[target] = number
                pending += [target] * (target != header)
        block = header
        while block in came_by:
            counts[number := came_by.pop(block)] += 1
            executions[block] += 1
            headers += [block] * (block != header)
            block = arcs[number].source


def _round_along_tree(arcs: Sequence[Arc], flows: Sequence[float]) -> list[int]:
    """Round the arcs off a maximum spanning tree. The busy ones on it take up the errors."""
    leader = {EXIT: ENTRY}

    def find(block: int) -> int:
        while (above := leader.get(block, block)) != block:
            leader[block], block = leader.get(above, above), above
        return block

    counts, surplus = [0] * len(arcs), defaultdict[int, int](int)
    tree = defaultdict(list)
    for number in sorted(range(len(arcs)), key=lambda number: -flows[number]):
        source, target = (ENTRY if end == EXIT else end for end in arcs[number][:2])
        if find(source) != find(target):
            leader[find(source)] = find(target)
            tree[source].append((number, target, -1))
            tree[target].append((number, source, 1))
        else:
            counts[number] = round(flows[number])
            surplus[source] -= counts[number]
            surplus[target] += counts[number]
    order = [(-1, ENTRY, 0, ENTRY)]
    for came_by, block, _, _ in order:  # which grows meanwhile
        order += [(arc, other, sign, block) for arc, other, sign in tree[block] if arc != came_by]
    for arc, block, sign, parent in reversed(order[1:]):
        counts[arc] = sign * surplus[block]
        surplus[parent] += surplus[block]
    return counts


def _likeliest_ways(arcs: Sequence[Arc], flows: Sequence[float], start: int) -> dict[int, int]:
    """For each block, the arc that joins it to a busy path from ENTRY, or to EXIT."""
    near, far = (0, 1) if start == ENTRY else (1, 0)
    touching = defaultdict(list)
    for number, arc in enumerate(arcs):
        touching[arc[near]].append(number)
    ways: dict[int, int] = {}
    pending = [(0.0, start, -1)]
    while pending:
        cost, block, way = heapq.heappop(pending)
        if block not in ways:
            ways[block] = way
            for number in touching[block]:
                step = (1 + 1000 * bool(arcs[number].flags & FAKE)) / math.sqrt(1 + flows[number])
                heapq.heappush(pending, (cost + step, arcs[number][far], number))
    return ways
