"""A memory profile as NumPy columns, for the steps that see each frame of each context."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, pairwise, repeat
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.intervals import distinct
from autofdo_py.memprof.mem_info import added_histograms, merged
from autofdo_py.memprof.memory_profile import CallSite, Frame, MemoryProfile, Stack

Indices = NDArray[np.intp]
Integers = NDArray[np.integer]
Columns = dict[str, NDArray[np.unsignedinteger]]
Element = TypeVar("Element", bound=np.generic)

_BATCH = 8192  # rows at a time; keeps the temporary arrays in the CPU's cache


@dataclass
class ContextTable:
    """A row for each context. Until `combine` has run, a stack may recur or be empty."""

    frames: list[Frame]
    stacks: NDArray[np.int32]
    """The indices in `frames` of all stacks, one after the other."""
    depths: Indices
    columns: Columns
    """By field; 0 in a row that lacks the field."""
    schemas: list[frozenset[str]]
    schema_of_row: Indices
    """Which of `schemas` lists the fields that a row has."""
    histograms: dict[int, tuple[int, ...]]
    """By row."""
    rest: MemoryProfile
    """The names, source lines and call sites."""

    def __len__(self) -> int:
        return len(self.depths)

    @property
    def starts(self) -> Indices:
        return self.depths.cumsum() - self.depths

    @classmethod
    def of(cls, memory: MemoryProfile) -> Self:
        contexts, rows = memory.contexts, list(memory.contexts.values())
        frames: dict[Frame, int] = defaultdict(count().__next__)
        schemas: dict[frozenset[str], int] = defaultdict(count().__next__)
        stacks = np.fromiter(map(frames.__getitem__, chain.from_iterable(contexts)), np.int32)
        schema_of_row = np.fromiter(map(schemas.__getitem__, map(frozenset, rows)), np.intp)
        columns: Columns = {
            name: np.fromiter(map(dict.get, rows, repeat(name), repeat(0)), np.uint64)
            for name in set().union(*schemas)
        }
        numbered = enumerate(contexts if memory.histograms else ())
        histograms = {
            row: each for row, stack in numbered if (each := memory.histograms.get(stack))
        }
        depths = np.fromiter(map(len, contexts), np.intp)
        rest = replace(memory, contexts={}, histograms={})
        return cls(
            list(frames), stacks, depths, columns, list(schemas), schema_of_row, histograms, rest
        )

    def profile(self) -> MemoryProfile:
        memory = MemoryProfile()
        memory.add(self.rest)
        frames = list(map(self.frames.__getitem__, self.stacks.tolist()))
        values = zip(*(each.tolist() for each in self.columns.values()), repeat(0), strict=False)
        absent = [self.columns.keys() - schema for schema in self.schemas]
        bounds = pairwise([0, *self.depths.cumsum().tolist()])
        for row, ((start, end), schema) in enumerate(zip(bounds, self.schema_of_row, strict=True)):
            statistics = dict(zip(self.columns, next(values), strict=False))
            for name in absent[schema]:
                del statistics[name]
            memory.add_context(tuple(frames[start:end]), statistics, self.histograms.get(row, ()))
        return memory

    def has(self, name: str) -> NDArray[np.bool_]:
        """Whether each row has a field."""
        return np.array([name in schema for schema in self.schemas], np.bool_)[self.schema_of_row]

    def where(self, is_kept: NDArray[np.bool_]) -> Self:
        """Some of the rows."""
        if is_kept.all():
            return self
        new_row = is_kept.cumsum() - 1
        return replace(
            self,
            stacks=self.stacks[is_kept.repeat(self.depths)],
            depths=self.depths[is_kept],
            columns={name: column[is_kept] for name, column in self.columns.items()},
            schema_of_row=self.schema_of_row[is_kept],
            histograms={int(new_row[n]): h for n, h in self.histograms.items() if is_kept[n]},
        )

    def filed_rows(self) -> dict[int, Indices]:
        """For each function, the rows whose leaf is in it, or is inlined into it."""
        of_frames = np.array([frame.guid for frame in self.frames], np.uint64)
        distinct_guids, functions = np.unique(of_frames, return_inverse=True)
        guids = distinct_guids.tolist()
        is_inline, starts = self._is_inline(), self.starts
        lengths = np.ones(len(self), np.intp)
        open_rows = np.arange(len(self))
        while len(open_rows):
            last = self.stacks[starts[open_rows] + lengths[open_rows] - 1]
            open_rows = open_rows[is_inline[last] & (lengths[open_rows] < self.depths[open_rows])]
            lengths[open_rows] += 1
        owners = functions[runs_of(self.stacks, starts, lengths)].astype(np.int64)
        pairs = distinct(owners << 32 | np.arange(len(self)).repeat(lengths))
        bounds = pairwise(pairs.searchsorted(np.arange(len(guids) + 1) << 32).tolist())
        rows = pairs & 0xFFFFFFFF
        return {guid: rows[a:b] for guid, (a, b) in zip(guids, bounds, strict=True) if b > a}

    def inline_chains(self) -> set[tuple[bool, Stack]]:
        """The frames of each distinct call instruction, and whether it is the leaf of a stack."""
        size, starts = len(self.frames), self.starts
        goes_on = self._is_inline()[self.stacks]
        goes_on[starts + self.depths - 1] = False
        # Each round numbers the distinct beginnings of chains, which are a frame longer each time.
        numbers: Integers = self.stacks.copy()
        numbers[starts] += size
        is_first = ~np.roll(goes_on, 1)
        beginnings: list[tuple[bool, Stack]]
        beginnings = [(leaf, (frame,)) for leaf in (False, True) for frame in self.frames]
        chains = {beginnings[n] for n in _occurring(numbers[is_first & ~goes_on])}
        at = np.flatnonzero(is_first & goes_on)
        numbers = numbers[at]
        while len(at):
            at += 1
            keys = numbers.astype(np.int64) * size + self.stacks[at]
            known = distinct(keys)
            beginnings = [
                (beginnings[before][0], (*beginnings[before][1], self.frames[frame]))
                for before, frame in map(divmod, known.tolist(), repeat(size))
            ]
            numbers, is_open = known.searchsorted(keys), goes_on[at]
            chains.update(beginnings[n] for n in _occurring(numbers[~is_open]))
            at, numbers = at[is_open], numbers[is_open]
        return chains

    def _is_inline(self) -> NDArray[np.bool_]:
        return np.array([frame.is_inline for frame in self.frames], np.bool_)


def implied_call_sites(chains: set[tuple[bool, Stack]]) -> set[CallSite]:
    """Every frame of a context but its leaf makes a call site in that frame's function."""
    return {CallSite(frame.guid, chain) for is_leaf, chain in chains for frame in chain[is_leaf:]}


def _occurring(numbers: Integers) -> list[int]:
    """The distinct values among small numbers, found without sorting."""
    is_there = np.zeros(int(numbers.max(initial=0)) + 1, np.bool_)
    is_there[numbers] = True
    found: list[int] = np.flatnonzero(is_there).tolist()
    return found


def compacted(numbers: Integers) -> tuple[list[int], NDArray[np.int32]]:
    """The distinct values among small numbers, and the place of each number among those."""
    found = _occurring(numbers)
    places = np.zeros(max(found, default=0) + 1, np.int32)
    places[found] = np.arange(len(found))
    return found, places[numbers]


def runs_of(flat: NDArray[Element], starts: Integers, lengths: Integers) -> NDArray[Element]:
    """Join the runs of `flat` that have these starts and lengths."""
    joined = np.empty(int(lengths.sum()), flat.dtype)
    filled = 0
    for first in range(0, len(starts), _BATCH):
        sizes = lengths[first : first + _BATCH].astype(np.intp)
        positions = (starts[first : first + _BATCH] - sizes.cumsum() + sizes).repeat(sizes)
        positions += np.arange(len(positions))
        joined[filled : filled + len(positions)] = flat.take(positions)
        filled += len(positions)
    return joined


def combine(tables: Sequence[ContextTable]) -> ContextTable:
    """Merge tables, oldest first, into one whose frames and stacks are sorted and distinct."""
    whole = _concatenate(tables)
    text = whole.stacks.astype(">u4").tobytes()
    ends = (4 * whole.depths.cumsum()).tolist()
    keys = [text[start:end] for start, end in pairwise([0, *ends])]
    ordered = sorted(np.flatnonzero(whole.depths).tolist(), key=keys.__getitem__)
    keys = list(map(keys.__getitem__, ordered))
    is_first = np.fromiter(map(operator.ne, keys, [None, *keys]), np.bool_)
    order, firsts = np.array(ordered, np.intp), np.flatnonzero(is_first)
    kept = order[firsts]

    # Round n merges into each stack's first row the row that is its n-th repetition.
    ends_at = np.append(firsts[1:], len(order))
    repeated = np.arange(len(firsts))
    for step in count(1):
        repeated = repeated[firsts[repeated] + step < ends_at[repeated]]
        if not len(repeated):
            break
        _merge_rows(whole, kept[repeated], order[firsts[repeated] + step])

    new_row = np.full(len(whole), -1)
    new_row[order] = is_first.cumsum() - 1
    histograms: dict[int, tuple[int, ...]] = {}
    for row, histogram in whole.histograms.items():
        if (target := int(new_row[row])) >= 0:
            histograms[target] = added_histograms(histograms.get(target, ()), histogram)
    return ContextTable(
        whole.frames,
        runs_of(whole.stacks, whole.starts[kept], whole.depths[kept]),
        whole.depths[kept],
        {name: whole.columns.pop(name).take(kept) for name in list(whole.columns)},
        whole.schemas,
        whole.schema_of_row[kept],
        histograms,
        whole.rest,
    )


def _concatenate(tables: Sequence[ContextTable]) -> ContextTable:
    rest = MemoryProfile()
    histograms: dict[int, tuple[int, ...]] = {}
    rows = 0
    for table in tables:
        rest.add(table.rest)
        histograms.update((rows + row, each) for row, each in table.histograms.items())
        rows += len(table)
    of_sites = {frame for site in rest.call_sites for frame in site.frames}
    frames = sorted(of_sites.union(*(table.frames for table in tables)))
    schemas = list({schema for table in tables for schema in table.schemas})
    columns: Columns = {
        name: np.concatenate(
            [table.columns.get(name, np.zeros(len(table), np.uint8)) for table in tables],
            dtype=np.uint64,
        )
        for name in set().union(*schemas)
    }
    stacks = _renumbered(frames, [(table.frames, table.stacks) for table in tables])
    schema_of_row = _renumbered(schemas, [(t.schemas, t.schema_of_row) for t in tables])
    depths = np.concatenate([table.depths for table in tables])
    return ContextTable(
        frames, stacks, depths, columns, schemas, schema_of_row.astype(np.intp), histograms, rest
    )


def _renumbered(items: list[Any], parts: list[tuple[list[Any], NDArray[Any]]]) -> NDArray[np.int32]:
    """Turn indices, each into the list of its part, into one array of indices into `items`."""
    index = {item: number for number, item in enumerate(items)}
    return np.concatenate(
        [np.fromiter(map(index.__getitem__, own), np.int32)[each] for own, each in parts]
    )


def _merge_rows(table: ContextTable, older: Indices, newer: Indices) -> None:
    """Merge rows into others, a whole column at a time for each pair of schemas."""
    of_row, known = table.schema_of_row, len(table.schemas)
    pairs = of_row[older] * known + of_row[newer]
    for pair in set(pairs.tolist()):
        into, taken = older[pairs == pair], newer[pairs == pair]
        whole = merged(
            {name: table.columns[name][into] for name in table.schemas[pair // known]},
            {name: table.columns[name][taken] for name in table.schemas[pair % known]},
        )
        for name, column in table.columns.items():
            column[into] = whole.get(name, 0)
        if (schema := frozenset(whole)) not in table.schemas:
            table.schemas.append(schema)
        of_row[into] = table.schemas.index(schema)
