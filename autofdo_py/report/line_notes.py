"""Which way a line's branches went and which values it saw, as phrases to put beside it."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from autofdo_py.profile.model import BY_TABLE, COLUMN_SHIFT, BranchCounts, Position, Split, unpack
from autofdo_py.report.branches import LEAST_PROBED_SHARE
from autofdo_py.support.values import MAX_EXACT_SIZE, OTHER_DIVISORS, Value, ValueKind, histogram

MOST_BRANCHES = 4
MOST_PARTS = 4
LEAST_BRANCH_SHARE = 0.01
"""Of the busiest branch on the line. A macro can have dozens that hardly run."""

_TAKEN, _NOT_TAKEN, _OTHERWISE = "taken", "not taken", "otherwise"


@dataclass
class _Branch:
    column: int
    is_table: bool
    ways: Counter[str] = field(default_factory=Counter)
    inferred: bool = False
    """Whether its executions were. Probes may still have measured the direction."""
    probed_ways: Counter[str] = field(default_factory=Counter)


def branch_notes(
    splits: Mapping[Split, BranchCounts], line_at: Callable[[Position], str | None]
) -> list[str]:
    """Describe the splits of one line. `line_at` names a destination, if it is known and listed.

    A jump may test the opposite of the source, so its ways are named by where they lead.
    """
    branches: dict[object, _Branch] = {}
    for split, counts in sorted(splits.items()):
        is_table, ways = split.falls_to == BY_TABLE, _name_ways(split, line_at)
        # Copies of a condition add up only where their destinations show which way is which.
        kind = None if is_table else split if _TAKEN in ways else frozenset(ways)
        new = _Branch(split.position >> COLUMN_SHIFT, is_table)
        branch = branches.setdefault((new.column, kind), new)
        branch.ways.update(dict(zip(ways, (counts.taken, counts.not_taken), strict=False)))
        probed = counts.probed_taken, counts.probed - counts.probed_taken
        branch.probed_ways.update(dict(zip(ways, probed, strict=False)))
        branch.inferred |= counts.inferred
    ranked = sorted(branches.values(), key=lambda each: -each.ways.total())
    least = max(1, LEAST_BRANCH_SHARE * ranked[0].ways.total()) if ranked else 1
    ranked = [each for each in ranked if each.ways.total() >= least]
    shown = sorted(ranked[:MOST_BRANCHES], key=lambda each: each.column)
    notes = [_describe(each, shown[0].column != shown[-1].column) for each in shown]
    return notes + [f"and {len(ranked) - len(shown):,} more branches"] * (len(ranked) > len(shown))


def _name_ways(split: Split, line_at: Callable[[Position], str | None]) -> tuple[str, ...]:
    def name(destination: Position) -> str:
        # GCC gives the line with the function's name to code that belongs to no statement.
        leaves = unpack(destination)[0] not in (0, unpack(split.position)[0])
        line = line_at(destination) if leaves and destination < BY_TABLE else None
        return f"to {line}" if line else _OTHERWISE

    if split.falls_to == BY_TABLE:
        return (name(split.taken_to),)
    ways = name(split.taken_to), name(split.falls_to)
    return ways if ways[0] != ways[1] else (_TAKEN, _NOT_TAKEN)


def _describe(branch: _Branch, with_column: bool) -> str:
    what = "jump table" if branch.is_table else "branch"
    column = f" at column {branch.column}" if with_column and branch.column else ""
    ways, times, mark = branch.ways, branch.ways.total(), "~" * branch.inferred
    if branch.probed_ways.total() > LEAST_PROBED_SHARE * times:
        ways, mark = branch.probed_ways, ""
    odds = (
        f"{_percent(ways[_TAKEN] / ways.total(), mark)} taken"
        if _TAKEN in ways
        else _shares(ways, mark)
    )
    return f"{what}{column}, {'~' * branch.inferred}{times:,} times: {odds}"


def _shares(counts: Mapping[str, int], mark: str = "") -> str:
    ranked = sorted(counts.items(), key=lambda each: (each[0] == _OTHERWISE, -each[1]))
    if rest := ranked[MOST_PARTS:]:
        ranked[MOST_PARTS:] = [(_OTHERWISE, sum(count for _, count in rest))]
    total = sum(counts.values())
    return ", ".join(f"{_percent(count / total, mark)} {name}" for name, count in ranked)


def _percent(share: float, mark: str) -> str:
    """To a compiler, rarely and never are different things."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return mark + ("<0.1%" if share < 0.5 else ">99.9%")
    return f"{mark}{100 * share:.1f}".removesuffix(".0") + "%"


def _size(size: int) -> str:
    return f"{'about ' * (size > MAX_EXACT_SIZE)}{size:,} byte{'s' * (size != 1)}"


_HISTOGRAMS: dict[ValueKind, tuple[str, Callable[[int], str]]] = {
    ValueKind.SIZE: ("size", _size),
    ValueKind.ALIGNMENT: ("destination", lambda n: f"aligned to {n}"),
    ValueKind.DIVISOR: (
        "divisor",
        lambda n: _OTHERWISE if n == OTHER_DIVISORS else f"equal to {n:,}",
    ),
    ValueKind.POWER_OF_TWO: ("divisor", lambda n: "a power of two" if n else "no power of two"),
    ValueKind.QUOTIENT: ("quotient", lambda n: f"equal to {n}" if n < 2 else "2 or more"),
}


def value_notes(sites: Mapping[int, dict[Value, int]]) -> Iterator[str]:
    """Describe the probed values of one line, which are given by column."""
    for column, values in sorted(sites.items()):
        at = f" at column {column}" if len(sites) > 1 else ""
        for kind, (title, name) in _HISTOGRAMS.items():
            if bars := {name(n): count for n, count in histogram(values, kind).items() if count}:
                yield f"{title}{at}: {_shares(bars)}"


def splits_json(
    splits: Mapping[Split, BranchCounts], trusted: Container[Position]
) -> list[dict[str, Any]]:
    def offset(destination: Position) -> int | None:
        return unpack(destination)[0] if destination in trusted else None

    return [
        {
            "column": split.position >> COLUMN_SHIFT,
            "table": split.falls_to == BY_TABLE,
            "taken_to": offset(split.taken_to),
            "falls_to": offset(split.falls_to),
            **counts._asdict(),
        }
        for split, counts in sorted(splits.items())
    ]


def values_json(sites: Mapping[int, dict[Value, int]]) -> list[dict[str, Any]]:
    return [
        {"column": column, "kind": kind.name.lower(), "histogram": bars}
        for column, values in sorted(sites.items())
        for kind in ValueKind
        if (bars := histogram(values, kind))
    ]
