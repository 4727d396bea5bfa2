"""The report: one HTML file, in which the scripts of page/ draw the data that it holds."""

import base64
import hashlib
import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from importlib import resources
from itertools import count
from pathlib import Path
from string import Template
from typing import Any

from autofdo_py.backends.afdo.profile_file import read_profile
from autofdo_py.memprof import views as memory
from autofdo_py.memprof.memory_profile import MemoryProfile
from autofdo_py.profile.model import Function, unpack
from autofdo_py.profile.name_search import short_name
from autofdo_py.profile.names import demangled, guid
from autofdo_py.report import branches, quality
from autofdo_py.report.calls import Call, Caller, CallKind
from autofdo_py.report.functions import Breakdown, FunctionCounts, Occurrence, explain_entries
from autofdo_py.report.listing import (
    LEGEND,
    UNKNOWN_CALLERS,
    Line,
    Lister,
    Listing,
    callee_name,
    headline,
)
from autofdo_py.report.sources import SourceFinder, sole_definition
from autofdo_py.support.output_files import REPORT, check_writable, replace_files
from autofdo_py.support.paths import StrPath

_SCRIPTS = "elements.js", "table.js", "flame.js", "places.js", "source.js", "main.js"

MAX_FUNCTIONS = 10_000
MAX_LISTED_LINES = 50_000
MAX_INLINED_CALL_LINES = 30_000
MAX_FLAME_FRAMES = 20_000
MAX_BRANCHES = 5_000
MAX_SITES = 1_000
MAX_NAME_LENGTH = 300
MAX_CALLERS = 100
MAX_CALLEES = 20
"""On one line."""
MAX_STACKS = 5
"""Of one allocation site."""
MAX_FRAMES = 12


def write_report(
    profile: StrPath, output: StrPath = "report.html", *, source_dirs: Iterable[StrPath] = ()
) -> int:
    """Write a profile's report, and return the number of functions whose source text it holds.

    `source_dirs` are searched before the paths that the profile gives.
    """
    check_writable(Path(output), REPORT)
    finder = SourceFinder(source_dirs)
    data = page_data(Path(profile).name, Breakdown(read_profile(profile)), finder)
    replace_files({Path(output): _page(data).encode()}, REPORT)
    return sum(not listing["problem"] for listing in data["listings"].values())


def _page(data: dict[str, Any]) -> str:
    style, script = _part("style.css"), "\n".join(['"use strict";', *map(_part, _SCRIPTS)])
    return Template(_part("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        # Without a "<", no name can end the element that holds this.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _part(name: str) -> str:
    return resources.files(__package__).joinpath("page", name).read_text("utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def page_data(title: str, breakdown: Breakdown, finder: SourceFinder) -> dict[str, Any]:
    """What the page shows, cut to a size that a browser takes at once. Long lists hold arrays."""
    file, judged = breakdown.file, quality.assess(breakdown)
    parts = _Parts(breakdown)
    return {
        "title": title,
        "facts": quality.facts(breakdown, judged),
        "verdict": [judged.verdict, judged.verdict.advice],
        "reasons": judged.reasons,
        "warnings": judged.warnings,
        "legend": LEGEND,
        "unit": quality.explain_counts(file.metadata),
        "estimates": quality.estimates_note(file.metadata),
        "entriesLegend": explain_entries({breakdown.entries_text(f) for f in breakdown.ranked}),
        "hottest": parts.hottest_line(),
        "total": breakdown.total,
        "functions": parts.functions(),
        "listings": parts.listings(finder),
        "flame": parts.flame(),
        "branches": parts.branches(),
        "memory": parts.memory(file.memory) if file.memory else None,
        "cuts": parts.cuts,
    }


class _Parts:
    """A function is referred to by its number among those that are kept."""

    def __init__(self, breakdown: Breakdown) -> None:
        self._breakdown = breakdown
        # By total, so that a thin wrapper around hot code stays in the flame graph.
        kept = set(heapq.nlargest(MAX_FUNCTIONS, breakdown.ranked, key=lambda each: each.total))
        self._numbers = dict(zip(filter(kept.__contains__, breakdown.ranked), count()))
        self.cuts: dict[str, list[str]] = defaultdict(list)
        """By section, sentences on what is left out."""

    def functions(self) -> list[Any]:
        self._note_cut("functions", len(self._numbers), len(self._breakdown.ranked), "functions")
        short = {each: _clipped(short_name(each.name)) for each in self._numbers}
        uses = Counter(short.values())
        rows = []
        for each in self._numbers:
            known = sole_definition(self._breakdown.definitions(each))
            rows.append(
                [
                    _clipped(demangled(each.name)),
                    short[each],
                    _tag(each) if uses[short[each]] > 1 else "",
                    self._breakdown.short_path(known.path if known else each.file),
                    known.line if known else None,
                    each.own,
                    each.total,
                    each.entries,
                    self._breakdown.entries_text(each),
                ]
            )
        return rows

    def hottest_line(self) -> tuple[int, int, int] | None:
        hottest = self._breakdown.hottest_line()
        if not hottest or hottest[0] not in self._numbers:
            return None
        return self._numbers[hottest[0]], *hottest[1:]

    def listings(self, finder: SourceFinder) -> dict[int, Any]:
        lister, size = Lister(self._breakdown, finder), 0
        listings: dict[FunctionCounts, Listing] = {}
        for function in sorted(self._numbers, key=lambda each: -each.total):
            if size >= MAX_LISTED_LINES:
                break
            listings[function] = listing = lister.list_function(function)
            size += _rows(listing.lines) + min(len(listing.callers), MAX_CALLERS)
        self._note_cut("functions", len(listings), len(self._numbers), "listings of lines")
        laid_out = {self._numbers[each.function]: self._listing(each) for each in listings.values()}
        self._add_inlined_calls(lister, listings, laid_out)
        return laid_out

    def flame(self) -> list[tuple[int, int, int]]:
        """Parent, function and total, largest first. Frame -1 is the whole profile."""
        frames: list[tuple[int, int, int]] = []
        pending: list[tuple[int, int, int, list[Occurrence]]] = []
        is_whole = True

        def offer(parent: int, occurrences: Iterable[Occurrence]) -> None:
            nonlocal is_whole
            groups = defaultdict(list)
            for each in occurrences:
                if each.function in self._numbers:
                    groups[self._numbers[each.function]].append(each)
                elif each.total:
                    is_whole = False
            for number, group in groups.items():
                if total := sum(each.total for each in group):
                    heapq.heappush(pending, (-total, parent, number, group))

        offer(-1, self._breakdown.roots)
        while pending and len(frames) < MAX_FLAME_FRAMES:
            total, parent, number, group = heapq.heappop(pending)
            frames.append((parent, number, -total))
            offer(len(frames) - 1, (callee for each in group for _, callee in each.callees))
        if pending or not is_whole:
            self.cuts["flame"].append(f"Only the {len(frames):,} widest frames are kept.")
        return frames

    def branches(self) -> list[Any]:
        ranked = branches.ranked_branches(self._breakdown.branches)
        self._note_cut("branches", MAX_BRANCHES, len(ranked), "branches")
        return [
            [
                branches.executions(counts),
                round(branches.taken_rate(counts), 4),
                branches.misprediction_rate(counts),
                counts.inferred,
                branches.is_direction_inferred(counts),
                branches.position(self._breakdown, site),
                _clipped(branches.inline_stack(site)),
                self._number_of(site.stack[-1][0]),
                unpack(site.stack[-1][1])[0],
            ]
            for site, counts in ranked[:MAX_BRANCHES]
        ]

    def memory(self, profile: MemoryProfile) -> dict[str, Any]:
        contexts, kinds = memory.memory_rows(profile), []
        of_site = defaultdict(list)
        for row in contexts:
            of_site[row.site_frame].append(row)
        for title, is_native, rows in memory.by_kind(memory.site_rows(profile, contexts)):
            kind = "allocation sites" if is_native else title
            self._note_cut("memory", MAX_SITES, len(rows), kind)
            shown = [
                _site(profile, row, of_site[row.site_frame] if is_native else [])
                for row in rows[:MAX_SITES]
            ]
            kinds.append({"title": kind, "native": is_native, "rows": shown})
        return {
            "headline": memory.headline(contexts),
            "total": sum(row.size for row in contexts),
            "kinds": kinds,
            "doubts": [*memory.doubt_lines(contexts)],
        }

    def _listing(self, listing: Listing) -> dict[str, Any]:
        lines, callers = listing.lines, listing.callers[:MAX_CALLERS]
        return {
            "place": listing.place,
            "problem": listing.problem,
            "caveat": listing.caveat,
            "headline": headline(self._breakdown, listing.function),
            "fewSamples": quality.few_samples_note(self._breakdown, listing.function),
            "copies": len(listing.function.occurrences),
            "callers": [self._caller(each) for each in callers],
            "moreCallers": len(listing.callers) - len(callers),
            "text": [
                [offset] if line.text is None else [offset, line.text, line.included_from]
                for offset, line in lines.items()
            ],
            "counts": self._counts(listing, lines),
            "inlinedAt": {},
        }

    def _add_inlined_calls(
        self, lister: Lister, listings: dict[FunctionCounts, Listing], laid_out: dict[int, Any]
    ) -> None:
        """Give the busiest inlined calls counts of their own, where the callee has other uses."""
        calls = [
            (call, listing)
            for listing in listings.values()
            for call, _, _ in listing.callers
            if call and call.caller in self._numbers
            if 0 < len(call.copies) < len(listing.function.occurrences)
        ]
        size = 0
        for call, listing in sorted(calls, key=lambda each: -each[0].total):
            if size >= MAX_INLINED_CALL_LINES:
                break
            lines = lister.counted_lines(call.copies)
            size += _rows(lines)
            site = f"{self._numbers[call.caller]}:{call.offset}"
            inlined_at = laid_out[self._numbers[listing.function]]["inlinedAt"]
            inlined_at[site] = self._counts(listing, lines)

    def _counts(self, listing: Listing, lines: dict[int, Line]) -> dict[int, Any]:
        counts = {}
        for offset, line in lines.items():
            calls = [self._callee(line, call) for call in line.calls[:MAX_CALLEES]]
            notes = listing.notes(line)
            if more := len(line.calls) - len(calls):
                notes.insert(0, f"and calls {more:,} more")
            if calls or notes:
                counts[offset] = [line.count, calls, notes]
            elif line.count is not None:
                counts[offset] = [line.count]
        return counts

    def _caller(self, caller: Caller) -> list[Any]:
        call, share = caller.call, caller.share and round(caller.share, 4)
        if not call:
            return [share, caller.calls, UNKNOWN_CALLERS]
        reference = self._reference(call.caller, short_name(call.caller.name))
        return [share, caller.calls, reference, call.offset, call.kind == CallKind.INLINED]

    def _callee(self, line: Line, call: Call) -> list[Any]:
        total, share = call.total if call.copies else None, line.share_of(call)
        return [
            self._reference(call.callee, callee_name(call)),
            call.count if call.is_seen else None,
            total,
            share and round(share, 3),
        ]

    def _reference(self, function: FunctionCounts | None, name: str) -> int | str:
        """A function that is not in the page is given by its name."""
        return self._numbers[function] if function in self._numbers else _clipped(name)

    def _number_of(self, function: Function) -> int | None:
        found = self._breakdown.find(function)
        return self._numbers.get(found) if found else None

    def _note_cut(self, section: str, kept: int, whole: int, what: str) -> None:
        if kept < whole:
            self.cuts[section].append(f"Only the top {kept:,} of {whole:,} {what} are kept.")


def _site(
    profile: MemoryProfile, site: memory.MemoryRow, contexts: list[memory.MemoryRow]
) -> list[Any]:
    stacks = [
        [
            f"{row.size:,} bytes in {row.count:,} allocation{'s' * (row.count != 1)}, "
            + memory.verdict_text(row),
            *_at_most(MAX_FRAMES, [*map(_clipped, memory.stack_lines(profile, row))]),
        ]
        for row in contexts[:MAX_STACKS]
    ]
    if more := contexts[MAX_STACKS:]:
        stacks.append([f"and {len(more):,} more, which autofdo-py show --memory --stacks lists"])
    name, verdict = _clipped(memory.readable_frames(profile, site)[0]), memory.verdict_text(site)
    return [site.size, site.count, site.live_size, site.mean_lifetime, verdict, name, stacks]


def _at_most(most: int, lines: list[str]) -> list[str]:
    return lines[:most] + [f"and {len(lines) - most:,} more"] * (len(lines) > most)


def _rows(lines: dict[int, Line]) -> int:
    """About how many rows these take, with the calls, branches and values under them."""
    return sum(1 + len(line.calls) + bool(line.splits or line.values) for line in lines.values())


def _tag(function: FunctionCounts) -> str:
    """Tells namesakes apart in a link, and is the same in the report of a later profile."""
    return f"{guid(f'{function.name} {function.file} {function.line}'):016x}"[:8]


def _clipped(name: str) -> str:
    """The middle of a long name is mostly template arguments."""
    half = MAX_NAME_LENGTH // 2
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[:half]}…{name[-half:]}"
