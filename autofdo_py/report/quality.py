"""What tells whether a profile can be trusted."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import Any

from autofdo_py.backends.afdo.cold_counts import COLD, hot_threshold
from autofdo_py.backends.afdo.extensions import BRANCHES, MEASURED, MEMORY, METADATA, SOURCES
from autofdo_py.backends.afdo.profile_file import ProfileFile
from autofdo_py.backends.afdo.releases import name_readers
from autofdo_py.backends.afdo.sections import EXECUTIONS, Metadata, Origin
from autofdo_py.report.functions import Breakdown
from autofdo_py.samples.counts import GOOD_SAMPLES, SAMPLES_PER_BRANCH_STACK

BULK = 0.9
ENOUGH_ON_HOTTEST_LINE = 100
"""For a file that does not give its samples. create_gcov's counts are samples."""

_BRANCH_STACK = "branch stack"
_KINDS = {_BRANCH_STACK: "branch stacks", "spe": "SPE records", "ip": "address samples"}
_BINARIES_SHOWN = 5


@dataclass(frozen=True)
class Quality:
    """The names are the keys in JSON."""

    sections: list[str]
    skipped_sections: list[str]
    total: int
    functions: int
    placeholders: int
    hot_lines: int
    cold_lines: int
    functions_for_90_percent: int
    lines_for_90_percent: int
    warnings: list[str]


def assess(breakdown: Breakdown) -> Quality:
    file, profile = breakdown.file, breakdown.file.profile
    lines = [count for function in breakdown.ranked for count in function.lines.values()]
    least = hot_threshold(file.measured) if file.measured else file.hot_threshold or COLD + 1
    hot = sum(count >= least for count in lines)
    parts = {
        METADATA: file.metadata,
        MEASURED: file.measured,
        SOURCES: profile.definitions,
        BRANCHES: profile.branches,
        MEMORY: file.memory,
    }
    return Quality(
        sections=[tag for tag, part in parts.items() if part],
        skipped_sections=list(file.skipped),
        total=breakdown.total,
        functions=len(breakdown.ranked),
        placeholders=breakdown.placeholders,
        hot_lines=hot,
        cold_lines=len(lines) - hot,
        functions_for_90_percent=_needed_for_bulk(each.own for each in breakdown.ranked),
        lines_for_90_percent=_needed_for_bulk(lines),
        warnings=_warnings(file, max(lines, default=0)),
    )


def facts(file: ProfileFile, quality: Quality) -> list[tuple[str, str]]:
    """Headings, each with a sentence."""
    readers = f"GCC {file.metadata.gcc}" if file.metadata else name_readers(file.version)
    rows = [("written for", f"{readers} (file version {file.version})")]
    if quality.functions:
        rows += _origin_facts(file.metadata)
        more = f"; {quality.placeholders:,} more named only so as not to be cold"
        threshold = f" (from {file.hot_threshold:,} up)" if file.hot_threshold else ""
        rows += [
            (
                "functions",
                f"{quality.functions:,}, inlined ones too{more if quality.placeholders else ''}",
            ),
            ("lines", f"{quality.hot_lines:,} hot{threshold}, {quality.cold_lines:,} cold"),
            (
                "spread",
                f"{BULK:.0%} of the counts are in {quality.functions_for_90_percent:,} of the "
                f"functions and {quality.lines_for_90_percent:,} of the lines",
            ),
        ]
    unknown = [f"{tag} (unknown to this version)" for tag in quality.skipped_sections]
    return [*rows, ("sections", ", ".join(quality.sections + unknown) or "none")]


def as_json(file: ProfileFile, quality: Quality) -> dict[str, Any]:
    return {"metadata": file.metadata and asdict(file.metadata), "quality": asdict(quality)}


def _needed_for_bulk(counts: Iterable[int]) -> int:
    running = [0, *accumulate(sorted(counts, reverse=True))]
    return bisect_left(running, BULK * running[-1])


def _origin_facts(metadata: Metadata | None) -> list[tuple[str, str]]:
    origins = sorted(metadata.binaries if metadata else (), key=lambda each: -each.samples)
    rows = [("samples", _describe(each)) for each in origins[:_BINARIES_SHOWN]]
    if rest := origins[_BINARIES_SHOWN:]:
        rows.append(("samples", f"{sum(each.samples for each in rest):,} in {len(rest):,} more"))
    if not (metadata and origins):
        return [("samples", "unknown: the file does not say")]
    unit = f"relative ({metadata.unit or 'unit unknown'})"
    how = {each.inferred for each in origins}
    method = "inferred from the control-flow graph" if any(how) else "measured"
    method = f"partly {method}" if len(how) > 1 else method
    return [*rows, ("counts", f"{EXECUTIONS if metadata.unit == EXECUTIONS else unit}, {method}")]


def _describe(origin: Origin) -> str:
    build = f"GCC {origin.built_by}" if origin.built_by else "not GCC"
    build += f", build id {origin.build_id[:12]}" if origin.build_id else ""
    kind = _KINDS.get(origin.kind, origin.kind)
    return f"{origin.samples:,} {kind} of {origin.event} in {origin.name} ({build})"


def _warnings(file: ProfileFile, largest: int) -> list[str]:
    if not largest:
        empty = "the profile has no counts; record the program while it does typical work"
        return [] if file.memory else [empty]
    thin = "the profile is thin, so code that matters may look cold"
    if not (file.metadata and (origins := file.metadata.binaries)):
        few = f"{thin}: its largest count is {largest}; record for longer, or merge more runs"
        return [few] if largest < ENOUGH_ON_HOTTEST_LINE else []
    warnings = []
    worth = sum(
        each.samples * (SAMPLES_PER_BRANCH_STACK if each.kind == _BRANCH_STACK else 1)
        for each in origins
    )
    if worth < GOOD_SAMPLES:
        times = math.ceil(GOOD_SAMPLES / max(worth, 1))
        warnings.append(f"{thin}; record {times:,} times as long, or merge more runs")
    busiest, reader = max(origins, key=lambda each: each.samples), file.metadata.gcc
    if busiest.built_by != reader:
        warnings.append(
            f"{busiest.name} was not built by GCC {reader}, so some counts will miss their "
            "blocks; for the best result, profile a build by that release"
        )
    return warnings
