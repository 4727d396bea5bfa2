"""A memory profile as ranked rows, as tables of text and as JSON."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from autofdo_py.memprof.doubts import Explanation, explain
from autofdo_py.memprof.mem_info import FIELDS, LuaSite, Statistics, merged, verdict_of
from autofdo_py.memprof.memory_profile import Frame, MemoryProfile, Stack
from autofdo_py.memprof.sites import Sites
from autofdo_py.profile.name_search import short_name
from autofdo_py.profile.names import demangled
from autofdo_py.support.text_table import Row, Table

_NATIVE = "native"
_KINDS = {
    _NATIVE: "allocation contexts",
    "line": "Lua lines",
    "c_function": "C functions",
    "trace": "JIT traces",
    "internal": "LuaJIT itself",
}
"""The kinds of context, each with a heading, in the order to show them."""

_CHUNK_NAME_WIDTH = 60
_OF_SITES = {
    *("alloc_count", "total_size", "total_lifetime", "live_count", "live_size"),
    *("verdict", "doubt", "needed_lifetime"),
}
"""The statistics that are added up over the contexts of a site."""


@dataclass(frozen=True)
class MemoryRow:
    """One allocation context, or all that share a site."""

    kind: str
    """`native`, or for LuaJIT `line`, `c_function`, `trace` or `internal`."""
    stack: Stack
    """Of a site, its one frame."""
    site: str
    """Its leaf, as text: `_Z4makev+2:10`, `@app.lua:9` or `TRACE [1] started at @app.lua:6`."""
    size: int
    """The bytes allocated, and those that reallocations asked for."""
    count: int
    """The allocations and reallocations."""
    verdict: str
    """`cold`, `not cold` or `unknown`."""
    statistics: Statistics
    """By the names in `memprof.mem_info.FIELDS`. Lifetimes are in milliseconds."""
    wrappers: int = 0
    """How many frames at the start of the stack are an allocator's wrappers."""
    contexts: int = 1

    @property
    def mean_lifetime(self) -> float | None:
        """In seconds, if it was measured."""
        total = self.statistics.get("total_lifetime")
        return None if total is None or not self.count else total / self.count / 1000

    @property
    def live_size(self) -> int | None:
        """The bytes that were never freed, if that was measured."""
        if self.kind != _NATIVE:
            return max(self.size - self.statistics.get("released_size", 0), 0)
        return self.statistics.get("live_size")

    @property
    def site_frame(self) -> Frame:
        """What all the contexts of one site have in common."""
        return self.stack[self.wrappers]._replace(column=0, is_inline=False)

    @property
    def doubt(self) -> Explanation | None:
        """Why the verdict is unknown, if it is."""
        return explain(self.statistics)


ORDERS: dict[str, Callable[[MemoryRow], float | None]] = {
    "bytes": lambda row: row.size,
    "count": lambda row: row.count,
    "lifetime": lambda row: row.mean_lifetime,
    "live": lambda row: row.live_size,
}


def memory_rows(
    memory: MemoryProfile, order: str = "bytes", wrappers: Collection[str] = ()
) -> list[MemoryRow]:
    """Every context, by one of the `ORDERS`. `wrappers` names more of an allocator's wrappers."""
    sites = Sites(memory, wrappers)
    rows = []
    for stack, statistics in memory.contexts.items():
        folded = 0 if "lua_site" in statistics else len(stack) - len(sites.unwrapped(stack))
        rows.append(_row(memory, stack, statistics, folded))
    return _ranked(rows, order)


def site_rows(
    memory: MemoryProfile, rows: list[MemoryRow], order: str = "bytes"
) -> list[MemoryRow]:
    """The contexts added up by site. LuaJIT's are sites already."""
    sites = [row for row in rows if row.kind != _NATIVE]
    parts: dict[Frame, list[Statistics]] = defaultdict(list)
    for row in rows:
        if row.kind == _NATIVE:
            statistics = {name: row.statistics[name] for name in row.statistics.keys() & _OF_SITES}
            parts[row.site_frame].append(statistics)
    for frame, each in parts.items():
        sites.append(_row(memory, (frame,), functools.reduce(merged, each), 0, len(each)))
    return _ranked(sites, order)


def _row(
    memory: MemoryProfile, stack: Stack, statistics: Statistics, wrappers: int, contexts: int = 1
) -> MemoryRow:
    get = statistics.get
    kind = LuaSite(get("lua_site", 0)).name.lower() if get("lua_site") else _NATIVE
    size = get("total_size", 0) + get("realloc_new_size", 0)
    count = get("alloc_count", 0) + get("realloc_count", 0)
    verdict = verdict_of(statistics).name.lower().replace("_", " ")
    site = _site(memory, kind, stack)
    return MemoryRow(kind, stack, site, size, count, verdict, statistics, wrappers, contexts)


def _ranked(rows: list[MemoryRow], order: str) -> list[MemoryRow]:
    key = ORDERS[order]
    return sorted(rows, key=lambda r: (-(key(r) or 0), -r.size, -r.count, r.site, r.stack))


def frame_texts(memory: MemoryProfile, stack: Stack) -> list[str]:
    """The frames of a native context, leaf first: name, line offset, column, and if inlined."""
    return [
        f"{memory.name_of(guid)}{_signed(offset):+}"
        + (f":{column}" if column else "")
        + (" (inlined)" if is_inline else "")
        for guid, offset, column, is_inline in stack
    ]


def readable_frame(memory: MemoryProfile, frame: Frame) -> str:
    """Such as `Box::grow at box.cc:12`. Without its line, `Box::grow(int)+1`."""
    name = memory.name_of(frame.guid)
    if not (source := memory.source_lines.get(frame[:2])):
        return demangled(name) + frame_texts(memory, (frame,))[0].removeprefix(name)
    place = f"{PurePath(source.path).name}:{source.line}"
    return f"{short_name(name)} at {place}" + " (inlined)" * frame.is_inline


def readable_frames(memory: MemoryProfile, row: MemoryRow) -> list[str]:
    """From the site outwards, without the wrappers before it."""
    if row.kind != _NATIVE:
        return [row.site]
    return [readable_frame(memory, frame) for frame in row.stack[row.wrappers :]]


def by_kind(ranked: list[MemoryRow]) -> Iterator[tuple[str, bool, list[MemoryRow]]]:
    """For each kind of context that occurs: its heading, whether it is native, and its rows."""
    for kind, title in _KINDS.items():
        if rows := [row for row in ranked if row.kind == kind]:
            yield title, kind == _NATIVE, rows


def headline(rows: list[MemoryRow]) -> str:
    verdicts = Counter(row.verdict for row in rows)
    live = [size for row in rows if (size := row.live_size) is not None]
    at_exit = f", {sum(live):,} of them live at exit" if live else ""
    return (
        f"{len(rows):,} allocation contexts, {sum(row.count for row in rows):,} allocations, "
        f"{sum(row.size for row in rows):,} bytes{at_exit}; {verdicts['cold']:,} cold, "
        f"{verdicts['not cold']:,} not cold, {verdicts['unknown']:,} unknown"
    )


def as_tables(
    memory: MemoryProfile,
    top: int,
    *,
    stacks: bool = False,
    order: str = "bytes",
    wrappers: Collection[str] = (),
) -> Iterator[Table]:
    """The headline, the `top` sites of each kind, and why verdicts are unknown.

    With `stacks`, each context has a row of its own, and all its frames.
    """
    contexts = memory_rows(memory, order, wrappers)
    yield Table([headline(contexts)], (), [])
    whole = sum(row.size for row in contexts) or 1
    ranked = contexts if stacks else site_rows(memory, contexts, order)
    for title, is_native, of_kind in by_kind(ranked):
        rows: list[Row] = []
        for row in of_kind[:top]:
            live = "-" if row.live_size is None else f"{row.live_size:,}"
            cells = f"{row.size / whole:.1%}", f"{row.size:,}", f"{row.count:,}", live
            if not is_native:
                rows.append((*cells, row.site))
                continue
            lifetime = "-" if row.mean_lifetime is None else f"{row.mean_lifetime:,.3f} s"
            rows.append((*cells, lifetime, verdict_text(row), readable_frames(memory, row)[0]))
            if stacks:
                rows += [(*[""] * 6, f"  {line}") for line in stack_lines(memory, row)]
        last = ("lifetime", "verdict", title if stacks else "sites") if is_native else (title,)
        yield Table([], ("share", "bytes", "allocations", "live at exit", *last), rows)
    if lines := [*doubt_lines(contexts)]:
        yield Table(lines, (), [])


def verdict_text(row: MemoryRow) -> str:
    return f"{row.verdict}: {row.doubt.label}" if row.doubt else row.verdict


def stack_lines(memory: MemoryProfile, row: MemoryRow) -> Iterator[str]:
    """All that a native context has to say beyond its site."""
    for frame in reversed(row.stack[: row.wrappers]):
        yield f"through {readable_frame(memory, frame)}"
    yield from (f"from {caller}" for caller in readable_frames(memory, row)[1:])
    if row.doubt and (needed := row.statistics.get("needed_lifetime")):
        yield f"could be shown cold if its blocks lived for {needed / 1000:,.1f} s"


def doubt_lines(contexts: list[MemoryRow]) -> Iterator[str]:
    """Each reason for the verdict unknown with its remedy, that of the most bytes first."""
    sizes: dict[Explanation, list[int]] = defaultdict(list)
    for row in contexts:
        if doubt := row.doubt:
            sizes[doubt].append(row.size)
    for doubt, each in sorted(sizes.items(), key=lambda item: (-sum(item[1]), item[0])):
        extent = f"{len(each):,} context{'s' * (len(each) != 1)}, {sum(each):,} bytes"
        yield f"unknown: {doubt.label} ({extent}): {doubt.reason}."
        yield f"  To settle it, {doubt.remedy}."


def as_json(
    memory: MemoryProfile,
    top: int | None = None,
    *,
    order: str = "bytes",
    wrappers: Collection[str] = (),
) -> dict[str, Any]:
    """The ranked contexts and sites. A GUID is a string, since JSON readers round large numbers."""
    contexts = memory_rows(memory, order, wrappers)
    sites = site_rows(memory, contexts, order)
    return {
        "contexts": [_row_json(memory, row) for row in contexts[:top]],
        "sites": [_row_json(memory, row) | {"contexts": row.contexts} for row in sites[:top]],
    }


def _row_json(memory: MemoryProfile, row: MemoryRow) -> dict[str, Any]:
    frames = [
        {
            "function": memory.names.get(guid),
            "guid": f"{guid:#018x}",
            "line_offset": _signed(offset),
            "column": column,
            "inlined": is_inline,
            "file": (source := memory.source_lines.get((guid, offset))) and source.path,
            "line": source and source.line,
            "wrapper": depth < row.wrappers,
        }
        for depth, (guid, offset, column, is_inline) in enumerate(row.stack)
    ]
    return {
        "kind": row.kind,
        "site": row.site,
        "bytes": row.size,
        "allocations": row.count,
        "live_bytes": row.live_size,
        "verdict": row.verdict,
        "doubt": row.doubt and row.doubt._asdict(),
        "frames": frames,
        "statistics": {
            name: row.statistics[name]
            for name in FIELDS
            if name in row.statistics and name not in ("verdict", "doubt", "lua_site")
        },
        "histogram": memory.histograms.get(row.stack, ()),
    }


def _site(memory: MemoryProfile, kind: str, stack: Stack) -> str:
    if kind == _NATIVE:
        return frame_texts(memory, stack[:1])[0]
    name = memory.name_of(stack[0].guid)
    if kind == "line":
        return f"{_chunk_title(name)}:{stack[0].line_offset}"
    if kind != "trace":
        return name
    reuse = f" (use {stack[0].line_offset + 1} of its number)" if stack[0].line_offset else ""
    start = f" started at {_site(memory, 'line', stack[1:])}" if stack[1:] else ""
    return name + start + reuse


def _chunk_title(name: str) -> str:
    """A chunk that was loaded from a string is named by all of its source."""
    if name.startswith(("@", "=")):
        return name
    start = name.strip().partition("\n")[0][:_CHUNK_NAME_WIDTH]
    return f'[string "{start}{"" if start == name else "..."}"]'


def _signed(offset: int) -> int:
    return offset - (offset >> 31 << 32)
