"""Giving the measured counts to the functions of one unit, as GCC has inlined them by then.

The profiled binary inlined more than GCC has when it reads edge counts. Where a caller's graph
still has the call, the counts of the inlined copy are the callee's, and otherwise the caller's.
"""

import functools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from autofdo_py.backends.gcda.graphs import Call, Graph, Place
from autofdo_py.backends.gcda.unit_source import source_of
from autofdo_py.profile.model import (
    BY_TABLE,
    COLUMN_SHIFT,
    Function,
    Instance,
    Position,
    SourceProfile,
    Trait,
    unpack,
)
from autofdo_py.profile.names import standalone_name
from autofdo_py.profile.stale.fingerprints import Key, key_of
from autofdo_py.profile.stale.matching import match_profile
from autofdo_py.support.paths import base_name
from autofdo_py.support.values import Value

MOST_MISPLACED = 0.2
"""If a larger share of an instance's statements is not in a graph, it is of another function."""

Way = tuple[Place | None, int]
"""One way out of a branch: the first statement on it if that is known, and its executions."""


@dataclass
class SourceCounts:
    """All that was measured of one graph's statements, wherever their copies ended up."""

    entries: int = 0
    total: int = 0
    """The sum of the counts, with all that was inlined into the function."""
    stale_total: int = 0
    """The part of that which has no place in today's source."""
    counts: dict[Place, dict[int, int]] = field(default_factory=lambda: defaultdict(Counter))
    """By place and discriminator."""
    traits: dict[Place, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    """How much of each place's count was observed in each way."""
    calls: Counter[Place] = field(default_factory=Counter)
    """The entries of the callees that were inlined later."""
    inlined_totals: Counter[int] = field(default_factory=Counter)
    """The sum of those callees' counts, by the block of the call, where it has but one."""
    splits: dict[Place, list[tuple[Way, Way]]] = field(default_factory=lambda: defaultdict(list))
    table_jumps: dict[Place, list[Way]] = field(default_factory=lambda: defaultdict(list))
    targets: dict[Place, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    values: dict[Place, Counter[Value]] = field(default_factory=lambda: defaultdict(Counter))
    twins: list[Graph] = field(default_factory=list)
    """Identical functions that `-fipa-icf` replaced by this one, so that it has their counts."""


def counts_by_graph(
    profile: SourceProfile, graphs: list[Graph], least_total: int = 0, largest: int = 0
) -> dict[Graph, SourceCounts]:
    """Only the graphs that have enough counts, and whose source still fits them."""
    matched = match_profile(profile, source_of(graphs), largest)
    sorter = _Sorter(graphs, matched.rewritten)
    for function, body in matched.profile.functions.items():
        sorter.add_function(function, body)
    return {
        graph: found
        for graph, found in sorter.counts.items()
        if found.total >= max(least_total, 1, 2 * found.stale_total)
    }


class _Sorter:
    def __init__(self, graphs: list[Graph], rewritten: set[Key]) -> None:
        self._rewritten = rewritten
        self.counts: dict[Graph, SourceCounts] = defaultdict(SourceCounts)
        self._by_name = {graph.notes.linkage_name: graph for graph in graphs}
        self._by_line = defaultdict(list)
        for graph in graphs:
            self._by_line[graph.notes.line].append(graph)
        self._calls_in = functools.cache(_calls_by_place)

    def add_function(self, function: Function, body: Instance) -> None:
        self._add_entered(self._graph_of(function, body.line), function, body)

    def _graph_of(self, function: Function, line: int) -> Graph | None:
        """By its linkage name or, for the C++ functions to which DWARF gives none, by its place."""
        named = self._by_name.get(standalone_name(function.name))
        if named or not function.file:
            return named if named and _may_be_in(function, named) else None
        placed = [graph for graph in self._by_line[line] if _may_be_in(function, graph)]
        return placed[0] if len(placed) == 1 and not function.name.startswith("_Z") else None

    def _add_entered(self, graph: Graph | None, function: Function, instance: Instance) -> None:
        if graph:
            self.counts[graph].entries += instance.head
            self.counts[graph].total += instance.total
        if not (graph and self._add(graph, function, instance)):
            for (_, inlined), callee in instance.inlined.items():
                self.add_function(inlined, callee)

    def _add(self, graph: Graph, owner: Function, instance: Instance) -> bool:
        """Add the instance's counts if its statements are in the graph, and return if they are."""
        found = self.counts[graph]

        def place_of(position: Position) -> Place:
            return instance.line + unpack(position)[0], position >> COLUMN_SHIFT

        def fits(place: Place) -> bool:
            return place in graph.markers or place in graph.statements

        # GCC's DWARF loses the scope of some inlined code. Its lines are mostly earlier ones.
        marked = {
            place_of(at)
            for at in instance.counts
            if not instance.traits.get(at, 0) & Trait.INSTRUCTION and unpack(at)[0] >= 0
        }
        checked = sorted(marked)[1:]  # the first is the prologue's, which is no statement
        is_misplaced = sum(not fits(place) for place in checked) > MOST_MISPLACED * len(checked)
        if is_misplaced or (self._rewritten and key_of(owner, instance.line) in self._rewritten):
            found.stale_total += instance.total
            return False
        for at, count in instance.counts.items():
            found.counts[place := place_of(at)][unpack(at)[1]] += count
            found.traits[place][instance.traits.get(at, 0)] += count or 1
        for (at, *destinations), ways in instance.splits.items():
            taken, falls = (None if to >= BY_TABLE else place_of(to) for to in destinations)
            if BY_TABLE in destinations:
                found.table_jumps[place_of(at)].append((taken, ways.taken))
            else:
                found.splits[place_of(at)].append(((taken, ways.taken), (falls, ways.not_taken)))
        for at, targets in instance.targets.items():
            found.targets[place_of(at)].update(targets)
        for at, values in instance.values.items():
            found.values[place_of(at)].update(values)
        for (at, function), callee in instance.inlined.items():
            place = place_of(at)
            calls = self._calls_in(graph).get(place, [])
            if call := next((c for c in calls if self._may_call(c, function, callee.line)), None):
                found.calls[place] += callee.head
                if sum(each.callee == call.callee for each in calls) == 1:
                    found.inlined_totals[call.block] += callee.total
                if not call.callee:
                    found.targets[place][function.name] += callee.head
                own = self._called_graph(call.callee) or self._graph_of(function, callee.line)
                self._add_entered(own, function, callee)
            elif twin := self._folded_into(function, callee.line, calls):
                found.calls[place] += callee.head
                original, folded = twin
                self._add_entered(original, function, callee)
                self.counts[original].twins.append(folded)
            elif not self._add(graph, function, callee):
                self.add_function(function, callee)  # its call may have moved, and be inlined later
        return True

    def _may_call(self, call: Call, function: Function, line: int) -> bool:
        if graph := self._called_graph(call.callee):
            return graph.notes.line == line or graph is self._graph_of(function, line)
        return call.callee.removeprefix("*") in ("", standalone_name(function.name))

    def _folded_into(
        self, function: Function, line: int, calls: list[Call]
    ) -> tuple[Graph, Graph] | None:
        """The graph of an inlined function, and one of the same shape that the source calls."""
        original = self._graph_of(function, line)
        for folded in filter(None, (self._called_graph(call.callee) for call in calls)):
            if original and folded.notes.arcs == original.notes.arcs and folded.notes.blocks > 3:
                return original, folded
        return None

    def _called_graph(self, name: str) -> Graph | None:
        """A call names the complete constructor, which is mostly an alias of the base one."""
        name = name.removeprefix("*")
        return self._by_name.get(name) or self._by_name.get(
            re.sub(r"(?<=[CD])1(?=[EIB])", "2", name)
        )


def _may_be_in(function: Function, graph: Graph) -> bool:
    return not function.file or base_name(function.file) == base_name(graph.notes.path)


def _calls_by_place(graph: Graph) -> dict[Place, list[Call]]:
    """Direct calls first."""
    calls = defaultdict(list)
    for call in sorted(graph.calls, key=lambda call: not call.callee):
        calls[call.place].append(call)
    return calls
