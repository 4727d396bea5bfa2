"""The counters of a .gcda file, from fitted flows: whole numbers that GCC finds consistent."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby

from autofdo_py.backends.gcda.edge_counts import fit_arcs
from autofdo_py.backends.gcda.format import (
    ENTRY,
    EXIT,
    FAKE,
    ON_TREE,
    Arc,
    CounterKind,
    Counters,
    encode_counts,
    public_ident,
)
from autofdo_py.backends.gcda.graphs import Graph
from autofdo_py.backends.gcda.source_counts import SourceCounts, counts_by_graph
from autofdo_py.profile.model import OTHER_TARGETS, SourceProfile

MAX_COUNT = 1 << 30  # the file's summary has 32 bits for the largest
MOST_TARGETS = 4


def unit_counts(profile: SourceProfile, version: int, graphs: list[Graph]) -> bytes | None:
    """A unit's .gcda file, if it has counts. A function without any is not in it, and not cold."""
    largest = max(body.largest for body in profile.functions.values())
    scale = min(1.0, MAX_COUNT / largest)
    measured = counts_by_graph(profile, graphs)
    idents = {graph.notes.linkage_name: graph.notes.ident for graph in graphs}
    functions = []
    for graph, flows in fit_arcs(measured).items():
        arcs = graph.notes.arcs
        if counts := whole_counts(arcs, (flows * scale).tolist()):
            counted = [n for arc, n in zip(arcs, counts, strict=True) if not arc.flags & ON_TREE]
            values = _value_counters(
                graph, measured[graph], counts, lambda name: idents.get(name) or public_ident(name)
            )
            functions.append((graph.notes, {CounterKind.ARCS: counted} | values))
    return encode_counts(version, round(largest * scale), functions) if functions else None


def whole_counts(arcs: Sequence[Arc], flows: Sequence[float]) -> list[int] | None:
    """Round the flows so that they are exactly conserved, and all that runs is entered.

    GCC derives most arcs from the others, and stops at a negative one. None if that cannot be
    avoided, or if the function is never left.
    """
    counts = _round_along_tree(arcs, flows)
    way_in, way_out = (_likeliest_ways(arcs, flows, end) for end in (ENTRY, EXIT))

    def add_pass(through: int, times: int) -> bool:
        source, target, _ = arcs[through]
        if source not in way_in or target not in way_out:
            return False
        counts[through] += times
        while source != ENTRY:
            counts[way_in[source]] += times
            source = arcs[way_in[source]].source
        while target != EXIT:
            counts[way_out[target]] += times
            target = arcs[way_out[target]].target
        return True

    if not all(add_pass(arc, -counts[arc]) for arc in range(len(arcs)) if counts[arc] < 0):
        return None
    if not any(counts) and not add_pass(0, 1):
        return None
    while unreached := _unreached(arcs, counts):
        if not add_pass(max(unreached, key=counts.__getitem__), 1):
            return None
    return counts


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


def _unreached(arcs: Sequence[Arc], counts: list[int]) -> list[int]:
    """The arcs with counts to which no such arcs lead from ENTRY: loops that nothing enters."""
    leaving = defaultdict(list)
    for number, count in enumerate(counts):
        if count:
            leaving[arcs[number].source].append(number)
    reached = [ENTRY]
    for block in reached:  # which grows meanwhile
        reached += [arcs[number].target for number in leaving.pop(block, ())]
    return [number for numbers in leaving.values() for number in numbers]


def _value_counters(
    graph: Graph, measured: SourceCounts, counts: list[int], ident_of: Callable[[str], int]
) -> Counters:
    """The targets of indirect calls. The other histograms must then be there, and say nothing."""
    indirect = [call for call in graph.calls if not call.callee]
    runs = [(site, len(list(same))) for site, same in groupby(graph.value_sites)]
    calls = sum(number for site, number in runs if graph.is_indirect_call(site))
    if len(indirect) != calls or not any(measured.targets.get(call.place) for call in indirect):
        return {}
    executions = defaultdict[int, int](int)
    for arc, count in zip(graph.notes.arcs, counts, strict=True):
        executions[arc.target] += count
    histograms = []
    for call in indirect:
        targets, total = measured.targets[call.place], executions[call.block]
        shares = [
            (ident_of(name), total * count // targets.total())
            for name, count in targets.most_common(MOST_TARGETS)
            if name != OTHER_TARGETS and count
        ]
        histograms += [total, len(shares), *(number for pair in shares for number in pair)]
    # An unsigned remainder has three histograms. From zeros, GCC would expect powers of two.
    remainders = sum(number == 3 and " % " in site for site, number in runs)
    values = {
        CounterKind.INDIRECT_CALL: histograms,
        CounterKind.TOPN: [0, 0] * (len(graph.value_sites) - calls),
        CounterKind.POW2: [1, 0] * remainders,
    }
    return {kind: each for kind, each in values.items() if each}
