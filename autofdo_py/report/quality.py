"""What tells whether a profile can be trusted."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from itertools import accumulate
from typing import Any

from autofdo_py.backends.afdo.cold_counts import COLD, hot_threshold
from autofdo_py.backends.afdo.extensions import BRANCHES, MEASURED, MEMORY, METADATA, SOURCES
from autofdo_py.backends.afdo.profile_file import ProfileFile
from autofdo_py.backends.afdo.releases import name_readers
from autofdo_py.backends.afdo.sections import EXECUTIONS, Metadata, Origin
from autofdo_py.profile.name_search import short_name
from autofdo_py.report.functions import Breakdown, FunctionCounts
from autofdo_py.samples.counts import GOOD_SAMPLES, LEAST_SAMPLES, SAMPLES_PER_BRANCH_STACK

BULK = 0.9
ENOUGH_ON_HOTTEST_LINE = 100
"""For a file that does not give its samples. create_gcov's counts are samples."""

_BRANCH_STACK = "branch stack"
_KINDS = {_BRANCH_STACK: "branch stacks", "spe": "SPE records", "ip": "address samples"}
_RELATIVE = "relative (in proportion to executions)"
_BINARIES_SHOWN = 5
_THIN = "the profile is thin, so code that matters may look cold"


class Verdict(StrEnum):
    """Whether to build with a profile, from best to worst."""

    GOOD = "good"
    WEAK = "weak"
    MEMORY = "memory"
    BAD = "bad"

    @property
    def advice(self) -> str:
        return {
            Verdict.GOOD: "good to build with",
            Verdict.WEAK: "usable, but a better profile may gain more",
            Verdict.MEMORY: "a memory profile, and not one to build with",
            Verdict.BAD: "do not build with it",
        }[self]


_Finding = tuple[Verdict, str]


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
    verdict: Verdict
    reasons: list[str]
    """For the verdict, apart from those that call for action, which are the warnings."""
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
    findings, faults = _findings(file, max(lines, default=0)), (Verdict.WEAK, Verdict.BAD)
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
        verdict=max((verdict for verdict, _ in findings), key=list(Verdict).index),
        reasons=[text for verdict, text in findings if verdict not in faults],
        warnings=[text for verdict, text in findings if verdict in faults],
    )


def facts(breakdown: Breakdown, quality: Quality) -> list[tuple[str, str]]:
    """Headings, each with a sentence."""
    file = breakdown.file
    readers = f"GCC {file.metadata.gcc}" if file.metadata else name_readers(file.version)
    rows = [("written for", f"{readers} (file version {file.version})")]
    if quality.functions:
        rows += _origin_facts(file.metadata)
        functions = f"{quality.functions:,}, inlined ones too"
        if breakdown.written != quality.functions:
            functions = f"{breakdown.written:,} written for GCC; in all {functions}"
        if quality.placeholders:
            functions += f"; {quality.placeholders:,} more named only so as not to be cold"
        threshold = f" (from {file.hot_threshold:,} up)" if file.hot_threshold else ""
        rows += [
            ("functions", functions),
            (
                "lines",
                f"{quality.hot_lines:,} hot{threshold}, which GCC optimises for speed; "
                f"{quality.cold_lines:,} cold, which ran rarely or never",
            ),
            (
                "spread",
                f"{BULK:.0%} of the counts are in {quality.functions_for_90_percent:,} of the "
                f"functions and {quality.lines_for_90_percent:,} of the lines",
            ),
        ]
    unknown = [f"{tag} (unknown to this version)" for tag in quality.skipped_sections]
    return [*rows, ("sections", ", ".join(quality.sections + unknown) or "none")]


def as_lines(breakdown: Breakdown, quality: Quality) -> list[str]:
    rows = [("verdict", quality.verdict.advice)]
    rows += [("warning", each) for each in quality.warnings]
    rows += [("checked", each) for each in quality.reasons]
    rows += facts(breakdown, quality)
    if hottest := breakdown.hottest_line():
        function, offset, count = hottest
        place = f"{breakdown.position(function, offset)} in {short_name(function.name)}"
        rows.append(("hottest", f"{place}, with a count of {count:,}"))
    return [f"{label + ':':13}{text}" for label, text in rows]


def as_json(file: ProfileFile, quality: Quality) -> dict[str, Any]:
    return {"metadata": file.metadata and asdict(file.metadata), "quality": asdict(quality)}


def explain_counts(metadata: Metadata | None) -> str:
    if metadata and metadata.unit == EXECUTIONS:
        return "Counts say how often lines ran, and not for how long"
    return "Counts are relative: they compare how often lines ran, and not for how long"


def estimates_note(metadata: Metadata | None) -> str:
    """Empty unless counts were inferred."""
    inferred = [each.inferred for each in (metadata.binaries if metadata else ())]
    if not any(inferred):
        return ""
    return (
        f"{'all' if all(inferred) else 'some'} counts are estimates from samples, "
        "and too low where GCC optimised a line away on some paths"
    )


def few_samples_note(breakdown: Breakdown, function: FunctionCounts) -> str:
    """Empty if there are enough. A file has no samples by function, so this goes by its counts."""
    origins = breakdown.file.metadata.binaries if breakdown.file.metadata else ()
    samples = breakdown.share(function.total) * sum(each.samples for each in origins)
    if not origins or samples >= LEAST_SAMPLES or any(o.kind == _BRANCH_STACK for o in origins):
        return ""
    few = f"roughly {float(f'{samples:.1g}'):.0f}" if samples >= 2 else "hardly any"
    return f"by its share, this function has {few} samples, so its counts may be far off"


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
    unit = EXECUTIONS if metadata.unit == EXECUTIONS else _RELATIVE
    how = {each.inferred for each in origins}
    method = "inferred from the control-flow graph" if any(how) else "measured"
    method = f"partly {method}" if len(how) > 1 else method
    return [*rows, ("counts", f"{unit}, {method}")]


def _describe(origin: Origin) -> str:
    build = f"GCC {origin.built_by}" if origin.built_by else "not GCC"
    build += f", build id {origin.build_id[:12]}" if origin.build_id else ""
    kind = _KINDS.get(origin.kind, origin.kind)
    return f"{origin.samples:,} {kind} of {origin.event} in {origin.name} ({build})"


def _findings(file: ProfileFile, largest: int) -> list[_Finding]:
    if not largest:
        if file.memory:
            return [(Verdict.MEMORY, "it has no execution counts, which are what GCC reads")]
        empty = "the profile has no counts; record the program while it does typical work"
        return [(Verdict.BAD, empty)]
    if file.metadata and (origins := file.metadata.binaries):
        return [_enough_samples(origins), _same_release(origins, file.metadata.gcc)]
    found = f"its largest count is {largest:,}"
    if largest >= ENOUGH_ON_HOTTEST_LINE:
        unknown = "the file does not say how many samples it has"
        return [(Verdict.GOOD, f"{found}, and {ENOUGH_ON_HOTTEST_LINE} is enough; {unknown}")]
    remedy = "record for longer, or merge more runs"
    return [(Verdict.WEAK, f"{_THIN}: {found}, and {ENOUGH_ON_HOTTEST_LINE} is enough; {remedy}")]


def _enough_samples(origins: Sequence[Origin]) -> _Finding:
    stacks = sum(each.samples for each in origins if each.kind == _BRANCH_STACK)
    others = sum(each.samples for each in origins) - stacks
    worth = stacks * SAMPLES_PER_BRANCH_STACK + others
    if stacks and not others:
        found = f"it has {stacks:,} branch stacks, and {GOOD_SAMPLES // SAMPLES_PER_BRANCH_STACK:,}"
    else:
        found = f"it has {'the worth of ' * bool(stacks)}{worth:,} samples, and {GOOD_SAMPLES:,}"
    found += " are enough"
    if worth >= GOOD_SAMPLES:
        return Verdict.GOOD, found
    remedy = f"record {math.ceil(GOOD_SAMPLES / max(worth, 1)):,} times as long, or merge more runs"
    if worth < LEAST_SAMPLES:
        return Verdict.BAD, f"the profile is so thin that it is mostly chance: {found}; {remedy}"
    return Verdict.WEAK, f"{_THIN}: {found}; {remedy}"


def _same_release(origins: Sequence[Origin], reader: int) -> _Finding:
    busiest = max(origins, key=lambda each: each.samples)
    if busiest.built_by == reader:
        names = {each.name for each in origins}
        others = {each.name for each in origins if each.built_by != reader}
        if len(names) == 1:
            built = busiest.name
        elif others:
            built = f"{len(names - others):,} of the {len(names):,} binaries, the busiest included"
        else:
            built = "both binaries" if len(names) == 2 else f"all {len(names):,} binaries"
        return Verdict.GOOD, f"it is written for GCC {reader}, which also built {built}"
    return Verdict.WEAK, (
        f"{busiest.name} was not built by GCC {reader}, so some counts will miss their "
        "blocks; for the best result, profile a build by that release"
    )
