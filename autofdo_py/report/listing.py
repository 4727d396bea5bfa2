"""One function's counts beside its source, or beside line offsets where there is none."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from autofdo_py.profile.model import (
    COLUMN_SHIFT,
    LOCATION_MASK,
    OTHER_TARGETS,
    BranchCounts,
    Instance,
    Position,
    Split,
    Trait,
    add_branch,
    busiest_by_line,
    unpack,
)
from autofdo_py.profile.name_search import short_name
from autofdo_py.profile.names import demangled
from autofdo_py.report import line_notes, quality
from autofdo_py.report.calls import (
    Call,
    Caller,
    CallGraph,
    CallKind,
    callee_json,
    caller_json,
    calls_by_line,
    calls_from,
)
from autofdo_py.report.functions import (
    Breakdown,
    FunctionCounts,
    Occurrence,
    add_lines,
    explain_entries,
)
from autofdo_py.report.sources import NoSourceError, SourceFinder, sole_definition
from autofdo_py.support.text_table import Row, Table
from autofdo_py.support.values import Value

CONTEXT_LINES = 8
UNKNOWN_CALLERS = "(unknown callers: in another binary, or not seen)"
UNKNOWN_TARGETS = "another binary, or an unknown target"
STRAY_LINE = "code of this function to which GCC gave a line outside it"
LEGEND = {
    "cold": "cold marks code that was not seen to run",
    "blank": "a blank count is unknown: the line has no code, or GCC moved or merged its code",
    "inferred": "in the note on a branch, ~ marks the figures that are estimates",
    "unseen": "? marks a call that is in the code, but was not seen to run",
}


@dataclass(slots=True)
class Line:
    """Each count is the sum over some of the places where the function's code stands."""

    number: int | None = None
    text: str | None = None
    included_from: str | None = None
    """The file that has the line, if the function's body includes it."""
    count: int | None = None
    """0 if it is cold, and None if the profile says nothing of it."""
    blocks: dict[int, int] = field(default_factory=dict)
    """By discriminator."""
    calls: list[Call] = field(default_factory=list)
    splits: dict[Split, BranchCounts] = field(default_factory=dict)
    destinations: set[Position] = field(default_factory=set)
    """Those of the splits that can be trusted."""
    values: dict[int, dict[Value, int]] = field(default_factory=dict)
    """By column."""

    def share_of(self, call: Call) -> float | None:
        """Of a target, its share of the line's indirect calls."""
        calls = sum(each.count for each in self.calls if each.kind == CallKind.TARGET)
        return call.count / calls if call.kind == CallKind.TARGET and calls else None


@dataclass(frozen=True)
class Listing:
    function: FunctionCounts
    lines: dict[int, Line]
    """By rising offset, and after them those of included files."""
    callers: list[Caller]
    place: str
    """Where it is defined, as `path:line`, if that is known."""
    problem: str
    """Why there is no source; otherwise empty."""
    caveat: str

    def notes(self, line: Line) -> list[str]:
        """The branch probabilities and probed values of a line, in any copies of the function."""
        branches = line_notes.branch_notes(line.splits, partial(self._destination, line))
        stray = [STRAY_LINE] * (not self.problem and line.text is None)
        return [*stray, *branches, *line_notes.value_notes(line.values)]

    def _destination(self, origin: Line, position: Position) -> str | None:
        if position not in origin.destinations:
            return None
        offset = unpack(position)[0]
        if self.problem:
            return f"{offset:+}"
        line = self.lines.get(offset)
        return f"line {line.number}" if line and line.number else None


class Lister:
    def __init__(self, breakdown: Breakdown, finder: SourceFinder) -> None:
        self._breakdown, self._finder, self._graph = breakdown, finder, CallGraph(breakdown)

    def list_function(self, function: FunctionCounts) -> Listing:
        lines = self.counted_lines(function.occurrences)
        definitions = self._breakdown.definitions(function)
        place, problem, caveat = "", "", ""
        counted = {n for n, line in lines.items() if line.count is not None or line.calls}
        try:
            source = self._finder.find(definitions, counted)
        except NoSourceError as error:
            problem = str(error)
            if known := sole_definition(definitions):
                place = f"{known.path}:{known.line}"
        else:
            place, caveat = f"{source.path}:{source.first_line}", source.caveat
            near = {at + n for at in (0, *lines) for n in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
            own = {n: (None, source.lines[n]) for n in near if 0 <= n < len(source.lines)}
            for offset, (file, text) in {**own, **source.included}.items():
                line = lines[offset]
                line.number, line.included_from = source.first_line + offset, file
                line.text = text.replace("\f", "").expandtabs()
            for stray in lines.keys() - counted - own.keys():
                del lines[stray]
            _mend_opening_brace(lines, source.lines, function.entries)
        ordered = sorted(lines.items(), key=lambda each: (each[1].included_from or "", each[0]))
        callers = self._graph.callers(function)
        return Listing(function, dict(ordered), callers, place, problem, caveat)

    def counted_lines(self, copies: Sequence[Occurrence]) -> defaultdict[int, Line]:
        """What the profile says of each line offset in some copies of a function."""
        lines = defaultdict[int, Line](Line)
        for at, count in add_lines(copies).items():
            lines[unpack(at)[0]].count = count
        for offset, count in calls_by_line(copies).items():
            if lines[offset].count is None:
                lines[offset].count = count
        for instance in (each.instance for each in copies):
            for at, count in busiest_by_line(instance.counts, LOCATION_MASK).items():
                offset, block = unpack(at)
                blocks = lines[offset].blocks
                blocks[block] = blocks.get(block, 0) + count
            for split, counts in instance.splits.items():
                line = lines[unpack(split.position)[0]]
                add_branch(line.splits, split, counts)
                line.destinations.update(at for at in split[1:] if _is_statement(instance, at))
            for at, values in instance.values.items():
                sites, column = lines[unpack(at)[0]].values, at >> COLUMN_SHIFT
                sites[column] = Counter(sites.get(column)) + Counter(values)
        for call in calls_from(self._breakdown, copies):
            lines[call.offset].calls.append(call)
        return lines


def _is_statement(instance: Instance, position: Position) -> bool:
    """Not if only a plain instruction has the position.

    GCC moves those about, and one that it makes up takes the line of whatever lies before it.
    """
    return position in instance.counts and not instance.traits.get(position, 0) & Trait.INSTRUCTION


def _mend_opening_brace(lines: dict[int, Line], text: list[str], entries: int | None) -> None:
    """The brace stands for the prologue, which inlined calls lack, and GCC may put after a test."""
    offset = next((n for n, each in enumerate(text) if "{" in each), 0)
    if text[offset].strip() == "{" and (line := lines.get(offset)) and line.count is not None:
        line.count = max(line.count, entries or 0)
        for each in lines.values():
            each.destinations = {at for at in each.destinations if unpack(at)[0] != offset}


def as_json(breakdown: Breakdown, listing: Listing) -> dict[str, Any]:
    def totals(inlined: Iterable[tuple[FunctionCounts | None, int]]) -> list[dict[str, Any]]:
        sums = Counter[FunctionCounts | None]()
        for function, total in inlined:
            sums[function] += total
        return [
            {"name": each.name, "demangled": demangled(each.name), "total": total}
            for each, total in sums.most_common()
            if each and total
        ]

    lines = [
        {
            "offset": offset,
            "line": line.number,
            "text": line.text,
            "included_from": line.included_from,
            "count": line.count,
            "discriminators": line.blocks,
            "inlined": totals((call.callee, call.total) for call in line.calls),
            "targets": {c.name: c.count for c in line.calls if c.kind == CallKind.TARGET},
            "branches": line_notes.splits_json(line.splits, line.destinations),
            "values": line_notes.values_json(line.values),
        }
        for offset, line in listing.lines.items()
    ]
    function = listing.function
    elsewhere = (each for each in function.occurrences if each.caller is not function)
    return breakdown.row_json(function) | {
        "source": listing.place or None,
        "source_problem": listing.problem or None,
        "inlined_into": totals((each.caller, each.total) for each in elsewhere),
        "callers": [caller_json(each) for each in listing.callers],
        "callees": [callee_json(call) for line in listing.lines.values() for call in line.calls],
        "lines": lines,
    }


def headline(breakdown: Breakdown, function: FunctionCounts) -> str:
    entries = "" if function.entries is None else f", {breakdown.entries_text(function)} entries"
    return (
        f"{function.own:,} in its own lines ({breakdown.share(function.own):.1%}), "
        f"{function.total:,} with what is inlined{entries}"
    )


def as_tables(breakdown: Breakdown, listing: Listing, top: int) -> Iterator[Table]:
    """The `top` callers, the lines, and what their marks mean."""
    function = listing.function
    heading = [
        breakdown.title(function) + (f" at {listing.place}" if listing.place else ""),
        headline(breakdown, function),
    ]
    estimates = quality.estimates_note(breakdown.file.metadata)
    heading += filter(None, [estimates, quality.few_samples_note(breakdown, function)])
    if listing.problem:
        heading.append(f"no source, since {listing.problem}")
    if listing.caveat:
        heading.append(listing.caveat)
    callers = [_caller_row(breakdown, each) for each in listing.callers[:top]]
    if rest := listing.callers[top:]:
        callers.append((f"{sum(each.share or 0 for each in rest):.1%}", "", f"{len(rest):,} more"))
    yield Table(heading, ("share", "calls", "caller"), callers)
    yield Table([], ("count", "offset" if listing.problem else "line", ""), [*_rows(listing)])
    lines = listing.lines.values()
    occurs = {
        "cold": any(line.count == 0 for line in lines),
        "blank": any(line.count is None for line in lines),
        "inferred": any(each.inferred for line in lines for each in line.splits.values()),
        "unseen": any(each.share is None for each in listing.callers[:top])
        or not all(call.is_seen for line in lines for call in line.calls),
    }
    legend = [meaning for mark, meaning in LEGEND.items() if occurs[mark]]
    if function.entries:
        legend += explain_entries([breakdown.entries_text(function)])
    if legend:
        yield Table(legend, (), [])


def _caller_row(breakdown: Breakdown, caller: Caller) -> Row:
    name = UNKNOWN_CALLERS
    if call := caller.call:
        name = f"{short_name(call.caller.name)} at {breakdown.position(call.caller, call.offset)}"
        name += " (inlined)" * (call.kind == CallKind.INLINED)
    if caller.share is None:
        return "?", "?", name
    return f"{caller.share:.1%}", f"{caller.calls:,}" if caller.calls else "", name


def _rows(listing: Listing) -> Iterator[Row]:
    previous, file = None, None
    for offset, line in listing.lines.items():
        if line.included_from != file:
            file = line.included_from
            yield "", "...", f"in {file}:"
        elif not listing.problem and previous not in (None, offset - 1):
            yield "", "...", ""
        previous = offset
        count = "" if line.count is None else f"{line.count:,}" if line.count else "cold"
        if line.text is None:
            yield count, f"{offset:+}", _blocks(line)
        else:
            yield count, str(line.number), line.text
        indent = (text := line.text or "").removesuffix(text.lstrip())
        for note in *(_call_note(line, call) for call in line.calls), *listing.notes(line):
            yield "", "", f"{indent}  ^ {note}"


def callee_name(call: Call, spell: Callable[[str], str] = short_name) -> str:
    return UNKNOWN_TARGETS if call.name == OTHER_TARGETS else spell(call.name)


def _call_note(line: Line, call: Call) -> str:
    if not call.is_seen:
        return f"{'inlined' if call.copies else 'calls'} {callee_name(call)}: ?"
    if call.kind == CallKind.INLINED:
        calls = f"{call.count:,} calls, " if call.count else ""
        return f"inlined {callee_name(call)}: {calls}{call.total:,} in its lines"
    if (share := line.share_of(call)) is None:
        return f"calls {callee_name(call)}: {call.count:,}"
    return f"calls {callee_name(call, demangled)}: {call.count:,} ({share:.0%})"


def _blocks(line: Line) -> str:
    differ = len(set(line.blocks.values())) > 1
    return "  ".join(f".{block}: {n:,}" for block, n in sorted(line.blocks.items()) if differ)
