"""One function's counts beside its source, or beside line offsets where there is none."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from autofdo_py.profile.model import LOCATION_MASK, Function, busiest_by_line, unpack
from autofdo_py.profile.name_search import short_name
from autofdo_py.profile.names import demangled
from autofdo_py.report.functions import Breakdown, FunctionCounts
from autofdo_py.report.sources import CONTEXT_LINES, NoSourceError, SourceFinder, sole_definition
from autofdo_py.support.text_table import Row, Table

_NAMES_SHOWN = 4


@dataclass(slots=True)
class Line:
    """Each count is the sum over all places where the function was inlined or stands alone."""

    number: int | None = None
    text: str | None = None
    count: int | None = None
    """0 if it is cold, and None if the profile says nothing of it."""
    blocks: dict[int, int] = field(default_factory=dict)
    """By discriminator."""
    inlined: dict[FunctionCounts, int] = field(default_factory=dict)
    """The total of each callee at this line."""
    targets: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Listing:
    function: FunctionCounts
    lines: dict[int, Line]
    """By rising offset."""
    callers: dict[FunctionCounts, int]
    """Its total in each function that it was inlined into, largest first."""
    place: str
    """Where it is defined, as `path:line`, if that is known."""
    problem: str
    """Why there is no source; otherwise empty."""


def list_function(breakdown: Breakdown, function: FunctionCounts, finder: SourceFinder) -> Listing:
    lines = _counted_lines(function)
    definitions = breakdown.definitions(Function(function.name, function.file))
    place, problem = "", ""
    try:
        source = finder.find(definitions, lines)
    except NoSourceError as error:
        problem = str(error)
        if known := sole_definition(definitions):
            place = f"{known.path}:{known.line}"
    else:
        place = f"{source.path}:{source.first_line}"
        near = {at + n for at in (0, *lines) for n in range(-CONTEXT_LINES, CONTEXT_LINES + 1)}
        for offset in near.intersection(range(len(source.lines))):
            lines[offset].number = source.first_line + offset
            lines[offset].text = source.lines[offset].replace("\f", "").expandtabs()
    callers = Counter[FunctionCounts]()
    for occurrence in function.occurrences:
        if occurrence.caller and occurrence.caller is not function and occurrence.total:
            callers[occurrence.caller] += occurrence.total
    ordered = dict(sorted(lines.items()))
    return Listing(function, ordered, dict(callers.most_common()), place, problem)


def largest_first(counts: dict[Any, int]) -> list[tuple[Any, int]]:
    return Counter(counts).most_common()


def as_json(breakdown: Breakdown, listing: Listing) -> dict[str, Any]:
    def totals(functions: dict[FunctionCounts, int]) -> list[dict[str, Any]]:
        return [
            {"name": each.name, "demangled": demangled(each.name), "total": total}
            for each, total in largest_first(functions)
        ]

    lines = [
        {
            "offset": offset,
            "line": line.number,
            "text": line.text,
            "count": line.count,
            "discriminators": line.blocks,
            "inlined": totals(line.inlined),
            "targets": line.targets,
        }
        for offset, line in listing.lines.items()
    ]
    return breakdown.row_json(listing.function) | {
        "source": listing.place or None,
        "source_problem": listing.problem or None,
        "inlined_into": totals(listing.callers),
        "lines": lines,
    }


def _counted_lines(function: FunctionCounts) -> defaultdict[int, Line]:
    lines = defaultdict[int, Line](Line)
    for at, count in function.lines.items():
        lines[unpack(at)[0]].count = count
    for occurrence in function.occurrences:
        for at, count in busiest_by_line(occurrence.instance.counts, LOCATION_MASK).items():
            offset, block = unpack(at)
            blocks = lines[offset].blocks
            blocks[block] = blocks.get(block, 0) + count
        for at, calls in occurrence.instance.targets.items():
            line = lines[unpack(at)[0]]
            line.targets = Counter(line.targets) + Counter(calls)
        for at, callee in occurrence.callees:
            inlined = lines[unpack(at)[0]].inlined
            inlined[callee.function] = inlined.get(callee.function, 0) + callee.total
    return lines


def as_table(breakdown: Breakdown, listing: Listing) -> Table:
    function = listing.function
    entries = "" if function.entries is None else f", {breakdown.entries_text(function)} entries"
    heading = [
        function.title + (f" at {listing.place}" if listing.place else ""),
        f"{function.own:,} in its own lines ({breakdown.share(function.own):.1%}), "
        f"{function.total:,} with what is inlined{entries}",
    ]
    if listing.callers:
        heading.append(f"inlined into {_shares(listing.callers, function.total)}")
    if listing.problem:
        heading.append(f"no source, since {listing.problem}")
    header = "count", "offset" if listing.problem else "line", ""
    return Table(heading, header, list(_listing_rows(listing)))


def _listing_rows(listing: Listing) -> Iterator[Row]:
    previous = None
    for offset, line in listing.lines.items():
        if not listing.problem and previous not in (None, offset - 1):
            yield "", "...", ""
        previous = offset
        count = "" if line.count is None else f"{line.count:,}" if line.count else "cold"
        if line.text is None:
            yield count, f"{offset:+}", _blocks(line)
        else:
            yield count, str(line.number), line.text
        indent = (text := line.text or "").removesuffix(text.lstrip())
        for callee, total in largest_first(line.inlined):
            if total:
                yield "", "", f"{indent}  ^ inlined {short_name(callee.name)}: {total:,}"
        for target, calls in largest_first(line.targets):
            share = calls / sum(line.targets.values())
            yield "", "", f"{indent}  ^ calls {demangled(target)}: {calls:,} ({share:.0%})"


def _blocks(line: Line) -> str:
    differ = len(set(line.blocks.values())) > 1
    return "  ".join(f".{block}: {n:,}" for block, n in sorted(line.blocks.items()) if differ)


def _shares(functions: dict[FunctionCounts, int], whole: int) -> str:
    texts = [f"{short_name(each.name)} ({min(n / whole, 1):.0%})" for each, n in functions.items()]
    rest = texts[_NAMES_SHOWN:]
    return ", ".join(texts[:_NAMES_SHOWN]) + (f" and {len(rest):,} more" if rest else "")
