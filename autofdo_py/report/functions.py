"""The counts of each function of the source, wherever it was inlined."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from autofdo_py.backends.afdo.cold_counts import bodies_without_copies, remove_floors
from autofdo_py.backends.afdo.profile_file import ProfileFile
from autofdo_py.backends.afdo.releases import DIALECTS, nearest_release
from autofdo_py.backends.afdo.rules import HEAD_COVERS_ENTRY
from autofdo_py.profile.model import (
    BranchCounts,
    BranchSite,
    Definition,
    Function,
    Instance,
    Location,
)
from autofdo_py.profile.names import demangled, standalone_name
from autofdo_py.support.text_table import Row, Table

MOST_UNCOUNTED = 0.25
"""A line gets no count if it has none in this share of its function's calls."""


class Occurrence(NamedTuple):
    """A function's code in one place: standing alone, or inlined at one call."""

    function: "FunctionCounts"
    caller: "FunctionCounts | None"
    instance: Instance
    total: int
    callees: list[tuple[Location, "Occurrence"]]


@dataclass(eq=False, slots=True)
class FunctionCounts:
    """A line counts as its busiest block, since releases divide lines differently."""

    name: str
    file: str
    own: int = 0
    """The sum of its lines."""
    total: int = 0
    """The same, with all that is inlined into it."""
    entries: int | None = None
    """Inlined calls count too. Without measured counts, None if it is only inlined."""
    lines: dict[Location, int] = field(default_factory=dict)
    """Without discriminators. Code that is cold has 0."""
    occurrences: list[Occurrence] = field(default_factory=list, repr=False)

    @property
    def title(self) -> str:
        return demangled(self.name) + (f" ({self.file})" if self.file else "")


class Breakdown:
    """A profile's functions and inline stacks, with every execution counted once."""

    def __init__(self, file: ProfileFile) -> None:
        """The file loses its floors."""
        self.file = file
        heads = {function: body.head for function, body in file.profile.counted.items()}
        self.placeholders = len(file.profile.functions) - len(heads)
        # A file without floors is create_gcov's, where a recursive function could pass for copied.
        had_floors = remove_floors(file.profile, file.metadata)
        if file.measured:
            bodies = {f: body for f, body in file.measured.functions.items() if body.total}
        else:
            bodies = bodies_without_copies(file) if had_floors else file.profile.counted
        self._functions: dict[Function, FunctionCounts] = {}
        self._uncounted = Counter[tuple[FunctionCounts, Location]]()
        """The entries of the copies of a function in which one of its lines has only a bound."""
        self.roots: list[Occurrence] = []
        for function, body in bodies.items():
            self.roots.append(root := self._add(function, body, ()))
            root.function.entries = heads.get(function)
        for each in self._functions.values() if file.measured else ():
            each.entries = sum(occurrence.instance.head for occurrence in each.occurrences)
        for (each, line), entries in self._uncounted.items():
            if not each.lines.get(line) or entries > MOST_UNCOUNTED * (each.entries or 0):
                each.lines.pop(line, None)
        self.ranked = sorted(self._functions.values(), key=lambda f: (-f.own, f.name, f.file))
        self.total = sum(root.total for root in self.roots)

    @cached_property
    def branches(self) -> dict[BranchSite, BranchCounts]:
        file = self.file
        return file.measured.branches_by_site() if file.measured else file.profile.branches

    def share(self, count: int) -> float:
        return count / (self.total or 1)

    def find(self, function: Function) -> FunctionCounts | None:
        """Look a function up by any of the names that it has in the file."""
        name = standalone_name(function.name)
        return self._functions.get(Function(name, function.file)) or self._functions.get(
            Function(name)
        )

    def definitions(self, function: Function) -> list[Definition]:
        """Several places if functions share the name, and the file does not tell them apart."""
        named = self._definitions.get(standalone_name(function.name), [])
        return [d for d in named if function.file in (d.path, d.path.rpartition("/")[2])] or named

    def entries_text(self, function: FunctionCounts) -> str:
        if function.entries is None:
            return "-"
        is_bound = function.total and 0 < function.entries <= self._most_raised_head
        return f"{'<=' if is_bound else ''}{function.entries:,}"

    def row_json(self, function: FunctionCounts) -> dict[str, Any]:
        return {
            "name": function.name,
            "demangled": demangled(function.name),
            "file": function.file,
            "share": self.share(function.own),
            "self": function.own,
            "with_inlined": function.total,
            "entries": function.entries,
        }

    @cached_property
    def _definitions(self) -> dict[str, list[Definition]]:
        by_name = defaultdict(list)
        for definition in sorted(self.file.profile.definitions):
            by_name[definition.name].append(definition)
        return by_name

    @cached_property
    def _most_raised_head(self) -> int:
        """For some releases, a hot function's entries were raised to the least hot count."""
        metadata = self.file.metadata
        if self.file.measured or not metadata:
            return 0
        if HEAD_COVERS_ENTRY not in DIALECTS[nearest_release(metadata.gcc)].rules:
            return 0
        counts = (n for each in self.file.profile.walk() for n in each.counts.values())
        return min(filter(None, counts), default=0)

    def _add(
        self, key: Function, instance: Instance, callers: tuple[FunctionCounts, ...]
    ) -> Occurrence:
        key = Function(standalone_name(key.name), key.file)
        function = self._functions.get(key) or self._functions.setdefault(key, FunctionCounts(*key))
        lines, bounded = instance.line_counts()
        if self.file.measured and instance.head:
            lines[0] = max(lines.get(0, 0), instance.head)
        total = sum(lines.values())
        function.own += total
        for line, count in lines.items():
            function.lines[line] = function.lines.get(line, 0) + count
        for line in bounded - lines.keys():
            self._uncounted[function, line] += max(instance.head, 1)
        callees = []
        for (at, callee), inlined in instance.inlined.items():
            callees.append((at, occurrence := self._add(callee, inlined, (*callers, function))))
            total += occurrence.total
        if function not in callers:
            function.total += total
        caller = callers[-1] if callers else None
        function.occurrences.append(Occurrence(function, caller, instance, total, callees))
        return function.occurrences[-1]


def as_table(breakdown: Breakdown, top: int) -> Table:
    rows: list[Row] = [
        (
            f"{breakdown.share(each.own):.1%}",
            f"{each.own:,}",
            f"{each.total:,}",
            breakdown.entries_text(each),
            each.title,
        )
        for each in breakdown.ranked[:top]
    ]
    return Table([], ("share", "self", "with inlined", "entries", "function"), rows)
