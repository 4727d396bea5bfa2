"""A memory profile as ranked rows, as tables of text and as JSON."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autofdo_py.memprof.mem_info import FIELDS, LuaSite, Statistics, verdict_of
from autofdo_py.memprof.memory_profile import MemoryProfile, Stack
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
_CALLERS_SHOWN = 4


@dataclass(frozen=True)
class MemoryRow:
    """One allocation context."""

    kind: str
    """`native`, or for LuaJIT `line`, `c_function`, `trace` or `internal`."""
    stack: Stack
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

    @property
    def mean_lifetime(self) -> float | None:
        """In seconds, if it was measured."""
        total = self.statistics.get("total_lifetime")
        return None if total is None or not self.count else total / self.count / 1000


def memory_rows(memory: MemoryProfile) -> list[MemoryRow]:
    """Every context, by falling size."""
    rows = []
    for stack, statistics in memory.contexts.items():
        get = statistics.get
        kind = LuaSite(get("lua_site", 0)).name.lower() if get("lua_site") else _NATIVE
        rows.append(
            MemoryRow(
                kind,
                stack,
                _site(memory, kind, stack),
                get("total_size", 0) + get("realloc_new_size", 0),
                get("alloc_count", 0) + get("realloc_count", 0),
                verdict_of(statistics).name.lower().replace("_", " "),
                statistics,
            )
        )
    return sorted(rows, key=lambda row: (-row.size, -row.count, row.site, row.stack))


def frame_texts(memory: MemoryProfile, stack: Stack) -> list[str]:
    """The frames of a native context, leaf first: name, line offset, column, and if inlined."""
    return [
        f"{memory.name_of(guid)}{_signed(offset):+}"
        + (f":{column}" if column else "")
        + (" (inlined)" if is_inline else "")
        for guid, offset, column, is_inline in stack
    ]


def readable_frames(memory: MemoryProfile, row: MemoryRow) -> list[str]:
    """Leaf first, and demangled."""
    if row.kind != _NATIVE:
        return [row.site]
    names = [memory.name_of(frame.guid) for frame in row.stack]
    texts = zip(names, frame_texts(memory, row.stack), strict=True)
    return [demangled(name) + text.removeprefix(name) for name, text in texts]


def by_kind(ranked: list[MemoryRow]) -> Iterator[tuple[str, bool, list[MemoryRow]]]:
    """For each kind of context that occurs: its heading, whether it is native, and its rows."""
    for kind, title in _KINDS.items():
        if rows := [row for row in ranked if row.kind == kind]:
            yield title, kind == _NATIVE, rows


def headline(rows: list[MemoryRow]) -> str:
    verdicts = Counter(row.verdict for row in rows)
    return (
        f"{len(rows):,} allocation contexts, {sum(row.count for row in rows):,} allocations, "
        f"{sum(row.size for row in rows):,} bytes; {verdicts['cold']:,} cold, "
        f"{verdicts['not cold']:,} not cold, {verdicts['unknown']:,} unknown"
    )


def as_tables(memory: MemoryProfile, top: int) -> Iterator[Table]:
    """The headline, and then the `top` contexts of each kind."""
    ranked = memory_rows(memory)
    yield Table([headline(ranked)], (), [])
    whole = sum(row.size for row in ranked) or 1
    for title, is_native, of_kind in by_kind(ranked):
        rows: list[Row] = []
        for row in of_kind[:top]:
            cells = f"{row.size / whole:.1%}", f"{row.size:,}", f"{row.count:,}"
            if not is_native:
                rows.append((*cells, row.site))
                continue
            lifetime = "-" if row.mean_lifetime is None else f"{row.mean_lifetime:,.3f} s"
            leaf, *callers = readable_frames(memory, row)
            rows.append((*cells, lifetime, row.verdict, leaf))
            rows += [(*[""] * 5, f"  from {caller}") for caller in callers[:_CALLERS_SHOWN]]
            if rest := callers[_CALLERS_SHOWN:]:
                rows.append((*[""] * 5, f"  and {len(rest):,} more"))
        native = ("lifetime", "verdict") * is_native
        yield Table([], ("share", "bytes", "allocations", *native, title), rows)


def as_json(memory: MemoryProfile, top: int | None = None) -> dict[str, Any]:
    """The ranked contexts. A GUID is a string, since JSON readers round large numbers."""
    return {"contexts": [_row_json(memory, row) for row in memory_rows(memory)[:top]]}


def _row_json(memory: MemoryProfile, row: MemoryRow) -> dict[str, Any]:
    frames = [
        {
            "function": memory.names.get(guid),
            "guid": f"{guid:#018x}",
            "line_offset": _signed(offset),
            "column": column,
            "inlined": is_inline,
        }
        for guid, offset, column, is_inline in row.stack
    ]
    return {
        "kind": row.kind,
        "site": row.site,
        "bytes": row.size,
        "allocations": row.count,
        "verdict": row.verdict,
        "frames": frames,
        "statistics": {
            name: row.statistics[name]
            for name in FIELDS
            if name in row.statistics and name not in ("verdict", "lua_site")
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
