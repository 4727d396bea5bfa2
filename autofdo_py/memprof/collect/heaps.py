"""The sampled blocks of each process, joined with the accesses to them by address and time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from autofdo_py.memprof.collect.address_candidates import Role
from autofdo_py.memprof.collect.allocation_log import ALLOCATED, Numbers, Records
from autofdo_py.memprof.collect.data_accesses import expand
from autofdo_py.memprof.collect.hotness import BLOCK, NEVER, ContextTotals
from perfparse.abi import NO_TASK
from perfparse.chunks import Indices
from perfparse.sideband import Comm, Exit, Fork, TaskRecord

_NEIGHBOURHOOD = 2  # times the bytes that a block stands for, on each side
_BLOCKS_PER_HEAP = 128  # keeping a process that has ended costs as much as this many blocks

Spans = tuple[Numbers, Numbers]
"""Starts, and ends that lie just outside."""


class _Heap:
    """One process from its fork or exec on. It also has what its parent had at the fork."""

    def __init__(self, pid: int, start: int, parent: _Heap | None) -> None:
        self.start, self.end = start, NEVER
        self.threads = {pid}
        self.parent = parent
        self.children: set[_Heap] = set()
        self.blocks = np.empty(0, BLOCK)

    def apply(self, events: Records, contexts: Numbers) -> None:
        """A block dies at the next event at its address, even if its own free was missed."""
        new = np.empty(len(events), BLOCK)
        for name in ("address", "size", "weight"):
            new[name] = events[name]
        new["alloc_time"], new["free_time"] = events["time"], NEVER
        new["context"] = np.where(events["kind"] == ALLOCATED, contexts, -1)
        blocks = np.concatenate([self.blocks, new.take(new["alloc_time"].argsort(kind="stable"))])
        blocks = blocks.take(blocks["address"].argsort(kind="stable"))
        addresses, freed = blocks["address"], blocks["free_time"][:-1]
        np.minimum(
            freed, blocks["alloc_time"][1:], out=freed, where=addresses[1:] == addresses[:-1]
        )
        self.blocks = blocks.compress(blocks["context"] >= 0)

    def attribute(self, accesses: Records, totals: ContextTotals) -> None:
        """Count accesses for the blocks that hold them, or else for those around them."""
        if len(self.blocks) and len(accesses):
            recent = self.blocks.compress(self.blocks["free_time"] > accesses["time"].min())
            blocks, found = _find(recent, accesses, 0)
            totals.add_accesses(blocks, accesses.take(found))
            accesses = np.delete(accesses, found)
            sure = accesses.compress(accesses["role"] != Role.CANDIDATE)
            blocks, found = _find(recent.compress(recent["weight"] > 1), sure, 1)
            totals.add_nearby(blocks, sure.take(found))
        if self.parent and len(accesses):
            accesses["time"] = self.start
            self.parent.attribute(accesses, totals)

    def free_times(self) -> Numbers:
        """When each block was freed. The heap itself counts as some more, freed at its end."""
        times = np.append(self.blocks["free_time"], np.full(_BLOCKS_PER_HEAP, self.end))
        return times.clip(max=self.end)

    def retire(self, horizon: int, totals: ContextTotals) -> None:
        """Count and drop the blocks that had died by then, unless a child still has its copy."""
        if not len(blocks := self.blocks):
            return
        deaths = blocks["free_time"].clip(max=self.end)
        forks = np.sort([child.start for child in self.children]).astype(np.int64)
        is_inherited = forks.searchsorted(blocks["alloc_time"]) < forks.searchsorted(deaths)
        if (is_over := (deaths <= horizon) & ~is_inherited).any():
            totals.add_blocks(blocks.compress(is_over), self.end)
            self.blocks = blocks.compress(~is_over)


def _find(blocks: Records, accesses: Records, widening: int) -> tuple[Records, Indices]:
    reach = (blocks["size"] * blocks["weight"] * widening * _NEIGHBOURHOOD).astype(np.int64)
    extents = blocks["address"] - reach, blocks["address"] + blocks["size"] + reach
    lives = blocks["alloc_time"], blocks["free_time"]
    holders, found = points_in_boxes(accesses["address"], accesses["time"], extents, lives)
    return blocks.take(holders), found


class Heaps:
    """Holds the blocks that samples may still come for, and hands all else to `totals`."""

    def __init__(self, totals: ContextTotals) -> None:
        self._totals = totals
        self._by_pid: dict[int, list[_Heap]] = defaultdict(list)
        self._retired_until = 0
        self.unplaced_accesses = 0.0
        """At most this many were in samples that came too late, or with no time or process."""

    def follow(self, changes: Iterable[tuple[int, TaskRecord]]) -> None:
        """Take in task records, in time order."""
        for time, record in changes:
            if isinstance(record, Fork) and record.pid != record.parent_pid:
                self._begin(record.pid, time, self._current(record.parent_pid))
            elif isinstance(record, Comm) and record.is_exec:
                self._begin(record.pid, time, None)
            elif isinstance(record, Fork) and (heap := self._current(record.pid)):
                heap.threads.add(record.tid)
            elif isinstance(record, Exit) and (heap := self._current(record.pid)):
                heap.threads.discard(record.tid)
                heap.end = NEVER if heap.threads else time

    def join(self, events: Records, contexts: Numbers, accesses: Records) -> None:
        """Take all allocations and frees up to some time, and accesses from before it."""
        is_unplaced = (accesses["time"] < self._retired_until) | (accesses["pid"] == NO_TASK)
        self.unplaced_accesses += float(accesses["at_most"][is_unplaced].sum())
        for heap, rows in self._split(events):
            heap.apply(events.take(rows), contexts[rows])
        for heap, rows in self._split(accesses):
            heap.attribute(accesses.take(rows), self._totals)

    def retire(self, horizon: int, spare: int) -> None:
        """Drop the blocks and processes that had died by then, except the last `spare` blocks."""
        free_times = np.concatenate([[0], *(heap.free_times() for _, heap in self._all())])
        free_times = np.sort(free_times[(free_times <= horizon) & (free_times < NEVER)])
        self._retired_until = max(
            self._retired_until, int(free_times[max(len(free_times) - 1 - spare, 0)])
        )
        for pid, heap in sorted(self._all(), key=lambda each: -each[1].start):
            heap.retire(self._retired_until, self._totals)
            if heap.end <= self._retired_until and not heap.children:
                if heap.parent:
                    heap.parent.children.remove(heap)
                self._by_pid[pid].remove(heap)
                if not self._by_pid[pid]:
                    del self._by_pid[pid]

    def end_all(self, time: int) -> None:
        """Take the processes that are still running to have ended."""
        for _, heap in self._all():
            heap.end = min(heap.end, time)

    def _all(self) -> list[tuple[int, _Heap]]:
        return [(pid, heap) for pid, heaps in self._by_pid.items() for heap in heaps]

    def _current(self, pid: int) -> _Heap | None:
        return self._by_pid[pid][-1] if pid in self._by_pid else None

    def _begin(self, pid: int, time: int, parent: _Heap | None) -> None:
        if previous := self._current(pid):
            previous.end = min(previous.end, time)
        self._by_pid[pid].append(heap := _Heap(pid, time, parent))
        if parent:
            parent.children.add(heap)

    def _split(self, records: Records) -> Iterator[tuple[_Heap, Indices]]:
        """Yield each heap with the rows of its process and time."""
        order = records["pid"].argsort(kind="stable")
        pids, firsts = np.unique(records["pid"][order], return_index=True)
        for pid, rows in zip(pids.tolist(), np.split(order, firsts[1:]), strict=False):
            heaps = self._by_pid.get(pid, [])
            owners = np.searchsorted([heap.start for heap in heaps[1:]], records["time"][rows])
            for index, heap in enumerate(heaps):
                if len(own := rows[owners == index]):
                    yield heap, own


def points_in_boxes(
    addresses: Numbers, times: Numbers, extents: Spans, lives: Spans
) -> tuple[Indices, Indices]:
    """Return the box and the point of each pair in which the one holds the other.

    A box is a block's addresses over its lifetime, and a point is an access.
    Each box is searched along the axis that has fewer candidates: a short life has few samples,
    and a long one leaves few other blocks room at its address.
    """
    axes = (addresses, extents), (times, lives)
    orders = [values.argsort() for values, _ in axes]
    bounds = [
        values[order].searchsorted(spans)
        for (values, spans), order in zip(axes, orders, strict=True)
    ]
    by_time = bounds[1][1] - bounds[1][0] < bounds[0][1] - bounds[0][0]
    first, after = np.where(by_time, bounds[1] + len(addresses), bounds[0])
    boxes, candidates = expand(first, after)
    points = np.concatenate(orders)[candidates]
    for values, (starts, ends) in axes:
        inside = (starts[boxes] <= values[points]) & (values[points] < ends[boxes])
        boxes, points = boxes[inside], points[inside]
    return boxes, points
