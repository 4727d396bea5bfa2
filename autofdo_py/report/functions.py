"""The counts of each function of the source, wherever it was inlined."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from pathlib import PurePath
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
    unpack,
)
from autofdo_py.profile.names import demangled, standalone_name
from autofdo_py.report.inlined_entries import inlined_entries
from autofdo_py.report.sources import sole_definition
from autofdo_py.support.paths import base_name
from autofdo_py.support.text_table import Row, Table

MOST_UNCOUNTED = 0.25
"""A line gets no count if it has none in this share of its function's calls."""

_MARKS = {
    "<=": "<= marks entries that may have been raised, so that GCC takes the function for hot",
    "-": "- stands for the entries of a function that is only inlined, which the file lacks",
    "?": "? marks a function that was not seen to run; its counts are guesses",
}


class Occurrence(NamedTuple):
    """A function's code in one place: standing alone, or inlined at one call."""

    function: "FunctionCounts"
    caller: "FunctionCounts | None"
    instance: Instance
    entries: int
    lines: dict[Location, int]
    uncounted: tuple[Location, ...]
    """The lines of which only a bound is known."""
    total: int
    callees: list[tuple[Location, "Occurrence"]]


@dataclass(eq=False, slots=True)
class FunctionCounts:
    """A line counts as its busiest block, since releases divide lines differently."""

    name: str
    file: str
    line: int = 0
    """Where it is defined, if only that tells it from another of the same name and file."""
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
    def is_unseen(self) -> bool:
        return all(each.instance.is_unseen for each in self.occurrences)


class Breakdown:
    """A profile's functions and inline stacks, with every execution counted once."""

    def __init__(self, file: ProfileFile) -> None:
        """A file without measured counts loses its floors."""
        self.file = file
        heads = {function: body.head for function, body in file.profile.counted.items()}
        self.written = len(heads)
        """The functions that have counts in GCC's part, which the summary of a conversion gives."""
        self.placeholders = len(file.profile.functions) - len(heads)
        if file.measured:
            bodies = {f: body for f, body in file.measured.functions.items() if body.total}
        elif remove_floors(file.profile, file.metadata):
            bodies = bodies_without_copies(file)
        else:  # create_gcov's, where a recursive function could pass for copied
            bodies = file.profile.counted
        self._functions: dict[tuple[str, str, int], FunctionCounts] = {}
        self.roots: list[Occurrence] = []
        for function, body in bodies.items():
            self.roots.append(root := self._add(function, body, body.head, ()))
            root.function.entries = heads.get(function)
        for each in self._functions.values():
            each.lines = add_lines(each.occurrences)
            if file.measured:
                each.entries = sum(occurrence.entries for occurrence in each.occurrences)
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
        name, get = standalone_name(function.name), self._functions.get
        if found := get((name, function.file, 0)) or get((name, "", 0)):
            return found
        # A body that has namesakes may be filed under its whole path, which calls to it lack.
        bodies = [
            each
            for each in self._bodies_by_name.get(name, [])
            if "/" in each.file and function.file in ("", PurePath(each.file).name)
        ]
        return bodies[0] if len(bodies) == 1 else None

    def find_target(self, name: str) -> FunctionCounts | None:
        """The target of an indirect call has no file, so namesakes cannot be told apart."""
        bodies = self._bodies_by_name.get(standalone_name(name), [])
        return bodies[0] if len(bodies) == 1 else None

    def definitions(self, function: Function | FunctionCounts) -> list[Definition]:
        """Several places if functions share the name, and the file does not tell them apart."""
        name = standalone_name(function.name)
        if len(named := self._definitions.get(name, [])) < 2:
            return named
        if function.file:
            own = [each for each in named if _is_in(each, function.file)]
        else:
            statics = self._static_files.get(name, ())
            own = [each for each in named if not any(_is_in(each, file) for file in statics)]
        if isinstance(function, FunctionCounts) and function.line:
            own = [each for each in own if each.line == function.line]
        return own or named

    def title(self, function: FunctionCounts) -> str:
        file = self.short_path(function.file)
        place = f"{file}:{function.line}" if function.line else file
        return demangled(function.name) + (f" ({place})" if file else "")

    def short_path(self, path: str) -> str:
        """The base name, with as many folders as tell it from the profile's other files."""
        return self._short_paths.get(path) or base_name(path)

    def position(self, function: Function | FunctionCounts, offset: int) -> str:
        """`json.c:34`, or `+2` if it is not known where the function starts."""
        if known := sole_definition(self.definitions(function)):
            return f"{self.short_path(known.path)}:{known.line + offset}"
        return f"{offset:+}"

    def hottest_line(self) -> tuple[FunctionCounts, int, int] | None:
        """Its function, line offset and count."""
        lines = (
            (each, at, count)
            for each in self.ranked
            for at, count in each.lines.items()
            if at or len(each.lines) == 1  # the line with the name only counts the entries
        )
        function, at, count = max(lines, key=lambda line: line[2], default=(None, 0, 0))
        return (function, unpack(at)[0], count) if function and count else None

    def entries_text(self, function: FunctionCounts) -> str:
        if function.entries is None:
            return "-"
        if function.is_unseen:
            return "?"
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
            "seen": not function.is_unseen,
        }

    @cached_property
    def _definitions(self) -> dict[str, list[Definition]]:
        by_name = defaultdict(list)
        for definition in sorted(self.file.profile.definitions):
            by_name[definition.name].append(definition)
        return by_name

    @cached_property
    def _short_paths(self) -> dict[str, str]:
        """Of the files that share their base name."""
        by_name = defaultdict(list)
        for path in {each.path for each in self.file.profile.definitions}:
            by_name[base_name(path)].append(path)
        short: dict[str, str] = {}
        for paths in (each for each in by_name.values() if len(each) > 1):
            for depth in range(max(path.count("/") for path in paths) + 1, 1, -1):
                ends = {path: "/".join(path.split("/")[-depth:]) for path in paths}
                uses = Counter(ends.values())
                short |= {path: end for path, end in ends.items() if uses[end] == 1}
        return short

    @cached_property
    def _static_files(self) -> dict[str, set[str]]:
        """By name, the files that have a static function of it."""
        profile, files = self.file.measured or self.file.profile, defaultdict(set)
        inlined = (callee for instance in profile.walk() for _, callee in instance.inlined)
        for name, file in {*profile.functions, *inlined}:
            files[standalone_name(name)].add(file)
        return files

    @cached_property
    def _bodies_by_name(self) -> dict[str, list[FunctionCounts]]:
        by_name = defaultdict(list)
        for function in dict.fromkeys(root.function for root in self.roots):
            by_name[function.name].append(function)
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
        self, key: Function, instance: Instance, entries: int, callers: tuple[FunctionCounts, ...]
    ) -> Occurrence:
        file, line = self._place(key, instance) if callers else (key.file, 0)
        identity = standalone_name(key.name), file, line
        if not (function := self._functions.get(identity)):
            function = self._functions[identity] = FunctionCounts(*identity)
        lines, bounded = instance.line_counts()
        if self.file.measured and entries:
            lines[0] = max(lines.get(0, 0), entries)
        total = sum(lines.values())
        function.own += total
        callees = []
        if instance.inlined:
            # GCC's part of a file has neither these heads nor the columns to find them by.
            heads = inlined_entries(instance) if self.file.measured else repeat(0)
            stack = *callers, function
            for ((at, callee), inlined), head in zip(instance.inlined.items(), heads, strict=False):
                callees.append((at, occurrence := self._add(callee, inlined, head, stack)))
                total += occurrence.total
        if function not in callers:
            function.total += total
        caller = callers[-1] if callers else None
        uncounted = tuple(bounded.difference(lines))
        occurrence = Occurrence(
            function, caller, instance, entries, lines, uncounted, total, callees
        )
        function.occurrences.append(occurrence)
        return occurrence

    def _place(self, function: Function, inlined: Instance) -> tuple[str, int]:
        """The file of an inlined function, and its line if only that tells it from a namesake.

        Local overloads have no linkage names where they are inlined. And after a merge, some copies
        may have just the base name of a file that others give whole.
        """
        if not (function.file and inlined.line) or len(known := self.definitions(function)) < 2:
            return function.file, 0
        own = [each for each in known if each.line == inlined.line]
        if (
            len(own) == 1
            and own[0].path != function.file
            and own[0].path in self._static_files[own[0].name]
        ):
            return self._place(function._replace(file=own[0].path), inlined)
        return function.file, inlined.line if 0 < len(own) < len(known) else 0


def add_lines(occurrences: Sequence[Occurrence]) -> dict[Location, int]:
    """The count of each line over some copies of one function."""
    lines: dict[Location, int] = {}
    uncounted: dict[Location, int] = {}
    for each in occurrences:
        lines |= {at: lines.get(at, 0) + n for at, n in each.lines.items()} if lines else each.lines
        for line in each.uncounted:
            uncounted[line] = uncounted.get(line, 0) + max(each.entries, 1)
    most = MOST_UNCOUNTED * sum(each.entries for each in occurrences)
    for line, entries in uncounted.items():
        if entries > most or not lines.get(line):
            lines.pop(line, None)
    return lines


def _is_in(definition: Definition, file: str) -> bool:
    return file in (definition.path, base_name(definition.path))


def explain_entries(texts: Collection[str]) -> list[str]:
    """What the marks among some results of `Breakdown.entries_text` mean."""
    return [meaning for mark, meaning in _MARKS.items() if any(t.startswith(mark) for t in texts)]


def as_tables(breakdown: Breakdown, top: int, heading: list[str]) -> Iterator[Table]:
    rows: list[Row] = [
        (
            f"{breakdown.share(each.own):.1%}",
            f"{each.own:,}",
            f"{each.total:,}",
            breakdown.entries_text(each),
            breakdown.title(each),
        )
        for each in breakdown.ranked[:top]
    ]
    yield Table(heading, ("share", "self", "with inlined", "entries", "function"), rows)
    if legend := explain_entries([row[3] for row in rows]):
        yield Table(legend, (), [])
