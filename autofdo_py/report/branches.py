"""A branch profile as ranked rows and as JSON."""

from typing import Any

from autofdo_py.profile.model import BranchCounts, BranchSite, Function, Location, unpack
from autofdo_py.profile.name_search import short_name
from autofdo_py.profile.names import demangled, standalone_name
from autofdo_py.report.functions import Breakdown
from autofdo_py.report.sources import sole_definition
from autofdo_py.support.text_table import Row, Table

Branch = tuple[BranchSite, BranchCounts]

INFERRED_MARK = "~ marks figures that were inferred, and not observed"
LEAST_PROBED_SHARE = 0.9
"""Of a branch's executions. The rest may be in copies that were not probed."""


def ranked_branches(branches: dict[BranchSite, BranchCounts]) -> list[Branch]:
    """By falling executions."""
    return sorted(branches.items(), key=lambda branch: (-executions(branch[1]), branch[0]))


def executions(counts: BranchCounts) -> int:
    return counts.taken + counts.not_taken


def is_probed(counts: BranchCounts) -> bool:
    return counts.probed > LEAST_PROBED_SHARE * executions(counts)


def is_direction_inferred(counts: BranchCounts) -> bool:
    return counts.inferred and not is_probed(counts)


def taken_rate(counts: BranchCounts) -> float:
    """As probes measured it, if they did. The fitted counts also give flow to ways never taken."""
    if is_probed(counts):
        return counts.probed_taken / counts.probed
    return counts.taken / (executions(counts) or 1)


def misprediction_rate(counts: BranchCounts) -> float | None:
    """None where the hardware did not tell."""
    return counts.mispredicted / counts.judged if counts.judged else None


def position(breakdown: Breakdown, site: BranchSite) -> str:
    """`json.c:34:8`, or with a line offset, `+2:8`."""
    function, location = site.stack[-1]
    line = breakdown.position(function, unpack(location)[0])
    return f"{line}:{site.column}" if site.column else line


def inline_stack(site: BranchSite) -> str:
    """The function that has the branch, and those that it was inlined into."""
    return " < ".join(short_name(function.name) for function, _ in reversed(site.stack))


def is_within(site: BranchSite, name: str) -> bool:
    """Whether a branch is in a function, or in what is inlined into it."""
    return any(standalone_name(function.name) == name for function, _ in site.stack)


def as_json(breakdown: Breakdown, branches: list[Branch]) -> dict[str, Any]:
    rows = [
        {
            "frames": [_frame(breakdown, *each) for each in reversed(site.stack)],
            "column": site.column,
            **counts._asdict(),
            "misprediction_rate": misprediction_rate(counts),
        }
        for site, counts in branches
    ]
    return {"branches": rows}


def _frame(breakdown: Breakdown, function: Function, location: Location) -> dict[str, Any]:
    offset, discriminator = unpack(location)
    known = sole_definition(breakdown.definitions(function))
    return {
        "name": function.name,
        "demangled": demangled(function.name),
        "offset": offset,
        "discriminator": discriminator,
        "path": known and known.path,
        "line": known and known.line + offset,
    }


def as_table(breakdown: Breakdown, ranked: list[Branch], top: int) -> Table:
    heading = [f"{len(ranked):,} conditional branches, by executions"]
    if any(counts.inferred for _, counts in ranked[:top]):
        heading.append(INFERRED_MARK)
    header = "executions", "taken", "mispredicted", "position", "function < inlined into"
    rows: list[Row] = []
    for site, counts in ranked[:top]:
        missed = misprediction_rate(counts)
        rows.append(
            (
                f"{'~' * counts.inferred}{executions(counts):,}",
                f"{'~' * is_direction_inferred(counts)}{taken_rate(counts):.1%}",
                "-" if missed is None else f"{missed:.1%}",
                position(breakdown, site),
                inline_stack(site),
            )
        )
    return Table(heading, header, rows)
