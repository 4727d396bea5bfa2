"""The views of a profile as tables of text. The last column of each may have any length."""

from collections.abc import Iterator

from autofdo_py.profile.name_search import short_name
from autofdo_py.profile.names import demangled
from autofdo_py.report import branches
from autofdo_py.report.functions import Breakdown, FunctionCounts
from autofdo_py.report.listing import Line, Listing, largest_first
from autofdo_py.support.text_table import Row, Table

_NAMES_SHOWN = 4


def function_table(breakdown: Breakdown, top: int) -> Table:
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


def listing_table(breakdown: Breakdown, listing: Listing) -> Table:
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


def branch_table(breakdown: Breakdown, ranked: list[branches.Branch], top: int) -> Table:
    heading = [f"{len(ranked):,} conditional branches, by executions"]
    if any(counts.inferred for _, counts in ranked[:top]):
        heading.append("~ marks counts that were inferred, and not observed")
    header = "executions", "taken", "mispredicted", "position", "function < inlined into"
    rows: list[Row] = []
    for site, counts in ranked[:top]:
        mark, missed = "~" * counts.inferred, branches.misprediction_rate(counts)
        rows.append(
            (
                f"{mark}{branches.executions(counts):,}",
                f"{mark}{branches.taken_rate(counts):.1%}",
                "-" if missed is None else f"{missed:.1%}",
                branches.position(breakdown, site),
                branches.inline_stack(site),
            )
        )
    return Table(heading, header, rows)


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
