"""Running a command with the shim preloaded, and joining the shim's log with perf's samples."""

import os
import platform
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import pmu
from autofdo_py.memprof.collect.address_candidates import ARCHITECTURES
from autofdo_py.memprof.collect.allocation_log import (
    EVENT,
    STACK,
    TRANSFERRED,
    AllocationLog,
    Numbers,
    Records,
)
from autofdo_py.memprof.collect.call_stacks import StackSymbolizer
from autofdo_py.memprof.collect.code_places import CodePlaces
from autofdo_py.memprof.collect.data_accesses import ACCESS, ADDRESS_MASK, AccessReader
from autofdo_py.memprof.collect.heaps import Heaps
from autofdo_py.memprof.collect.hotness import BLOCK, NEVER, ContextTotals, judge, statistics
from autofdo_py.memprof.collect.preload import ShimError, build_shim, check_program
from autofdo_py.memprof.mem_info import COLD_SECONDS, AccessSource, Doubt
from autofdo_py.memprof.memory_profile import MemoryProfile, Stack
from autofdo_py.profile.producer import newest_gcc_release
from autofdo_py.samples.counts import RecordingCounts
from autofdo_py.samples.live import LiveRun, sample_command
from autofdo_py.support.paths import StrPath
from perfparse.header import Header
from perfparse.ordering import Step

_TOLERATED_LOSS = 0.02  # the share of perf's samples; losing more rules out cold verdicts
_ROUNDS_OF_DELAY = 3  # perf's records of a round are shown two rounds later
_STACKS_AT_ONCE = 4096

# These samples wait in a buffer of the CPU until it fills or their thread is switched out, which no
# time limits (arm_spe_pmu_stop; pebs_update_threshold, for large PEBS). Freed blocks wait for them.
_LATE_SOURCES = AccessSource.SPE | AccessSource.PEBS
_FREED_BLOCKS_KEPT = 1 << 16


@dataclass(frozen=True)
class MemoryRun:
    """One run of a command, with its allocations."""

    run: LiveRun
    memory: MemoryProfile
    notes: list[str]
    """What the user should know of."""
    built_by: int | None
    """The newest GCC release that built one of the binaries."""
    why_empty: str | None
    """Why `memory` has no contexts, if it has none. It is also among the notes."""


def collect_memory_profile(
    command: Sequence[str],
    *,
    binaries: Sequence[StrPath] = (),
    debug_dirs: Sequence[StrPath] = (),
    cold_seconds: float = COLD_SECONDS,
    **sampling: Any,
) -> MemoryRun:
    """Like `sample_command`, whose keywords it takes, but sample allocations and accesses too.

    Frames are kept if they lie in `binaries`; by default, in any that is not the system's.
    A context is cold only if its blocks live for `cold_seconds` on average.
    """
    if platform.machine() not in ARCHITECTURES:
        raise ShimError(f"allocations can be recorded only on {' and '.join(ARCHITECTURES)}")
    shim = build_shim()
    if command:
        check_program(command[0], shim)
    collector = Collector(shim)
    run = sample_command(command, **sampling, watcher=collector)
    lost = collector.finish()
    join, reader = collector.join, collector.join.access_reader

    symbolizer = StackSymbolizer(binaries, debug_dirs, shim)
    numbers: dict[Stack, int] = {(): 0}
    stacks = symbolizer.stacks(join.contexts, join.places.files)
    groups = np.array([numbers.setdefault(stack, len(numbers)) for stack in stacks])
    sums = join.totals.regrouped(groups)
    kept = np.flatnonzero(sums["sampled_blocks"][1:]) + 1

    is_complete = not lost and run.counts.lost <= _TOLERATED_LOSS * run.counts.samples.total()
    # Blocks live on in a process that is left running, and it may yet use them.
    gap = Doubt.LEFT_RUNNING if run.left_running else None if is_complete else Doubt.RECORDS_LOST
    verdicts = judge(sums[kept], reader, cold_seconds, gap, run.unfinished_periods)
    distinct = list(numbers)
    judged = statistics(sums[kept], verdicts, reader.sources)
    contexts = dict(zip((distinct[number] for number in kept), judged, strict=True))
    memory = replace(symbolizer.known.about(set().union(*contexts)), contexts=contexts)

    notes, why_empty = symbolizer.notes, _why_empty(sums)
    if not is_complete and sums["sampled_blocks"].any():
        lost += run.counts.lost
        notes.append(f"{lost:,} records were lost, so totals may be low and nothing is called cold")
    notes += [why_empty] if why_empty else _notes(sums, cold_seconds)
    producers = (each for program in symbolizer.programs for each in program.code.comment_producers)
    run = replace(run, counts=_without(run.counts, os.path.realpath(shim)))
    return MemoryRun(run, memory, notes, newest_gcc_release(producers), why_empty)


def _why_empty(sums: Records) -> str | None:
    """Row 0 of the sums is for the allocations with no frame in the user's source."""
    if not sums["sampled_blocks"].any():
        return (
            "no allocation was seen; the program must be linked dynamically, have no allocator "
            "of its own linked in, and be started with LD_PRELOAD left as it is"
        )
    if not sums["sampled_blocks"][1:].any():
        return "no allocation came from a program of your own that was built with -g"
    return None


def _notes(sums: Records, cold_seconds: float) -> Iterator[str]:
    if (share := sums["size"][0] / max(sums["size"].sum(), 1)) >= 0.01:
        yield f"left out {share:.0%} of the bytes, allocated by no code of your own with -g"
    if (longest := np.nanmax(sums["max_lifetime"])) < cold_seconds:
        yield (
            f"nothing can be cold, as no block lived for {cold_seconds:g} s (the longest: "
            f"{longest:.1f} s); --cold-lifetime sets another threshold"
        )


def _without(counts: RecordingCounts, path: str) -> RecordingCounts:
    """The counts as if the module at this path had not run."""
    left_out = {key: each for key, each in counts.modules.items() if key[0].path == path}
    samples = Counter(
        {e: int(each.addresses["samples"].sum()) for (_, e), each in left_out.items()}
    )
    modules = {key: each for key, each in counts.modules.items() if key not in left_out}
    return replace(counts, modules=modules, samples=counts.samples - samples)


class Join:
    """Totals the shim's records and perf's by call stack. Their times must be on one clock."""

    def __init__(self, shim: Path, machine: str) -> None:
        self.places = CodePlaces(shim)
        self.access_reader = AccessReader(self.places, machine)
        self.totals = ContextTotals()
        self.contexts = {b"": 0}
        """By the bytes of a stack's places, leaf first. The empty stack is for lost ones."""
        self._context_of_id: dict[int, int] = {}
        self._heaps = Heaps(self.totals)
        self._stacks, self._events = _PendingRecords(STACK), _PendingRecords(EVENT)
        self._accesses = _PendingRecords(ACCESS)

    def observe(self, header: Header, step: Step) -> None:
        """Take perf's next records."""
        self.places.apply(step.changes)
        self._heaps.follow(step.changes)
        self._accesses.batches += self.access_reader.read(header, step)

    def add_log(self, events: Records, stacks: Records) -> None:
        """Take the shim's next records."""
        events["address"] &= ADDRESS_MASK
        is_transfer = events["kind"] == TRANSFERRED
        self._accesses.batches.append(
            self.access_reader.from_transfers(events.compress(is_transfer))
        )
        self._events.batches.append(events.compress(~is_transfer))
        self._stacks.batches.append(stacks)

    def advance(self, horizon: int) -> None:
        """Join what happened up to a time, of which only late samples may be missing."""
        self._join(horizon)
        is_late = self.access_reader.sources & _LATE_SOURCES
        self._heaps.retire(horizon, spare=_FREED_BLOCKS_KEPT if is_late else 0)
        self.places.processes.forget_before(horizon)

    def finish(self, time: int) -> None:
        """Count the blocks that are still alive as freed at this time."""
        self._heaps.end_all(time)
        self._join(NEVER)
        self._heaps.retire(NEVER, spare=0)
        # An access that could not be placed may have been to any context.
        blocks, accesses = np.zeros(len(self.contexts), BLOCK), np.zeros(len(self.contexts), ACCESS)
        blocks["context"], accesses["at_most"] = range(len(blocks)), self._heaps.unplaced_accesses
        self.totals.add_nearby(blocks, accesses)

    def _join(self, horizon: int) -> None:
        stacks = self._stacks.take(horizon)
        for first in range(0, len(stacks), _STACKS_AT_ONCE):
            self._add_stacks(stacks[first : first + _STACKS_AT_ONCE])
        events = self._events.take(horizon)
        self._heaps.join(events, self._contexts_of(events), self._accesses.take(horizon))

    def _add_stacks(self, stacks: Records) -> None:
        calls = stacks["frames"] - (stacks["frames"] != 0)
        places = self.places.locate(stacks["pid"], stacks["time"].astype(np.uint64), calls)
        for stack_id, row in zip(stacks["id"].tolist(), places, strict=True):
            key = row[row != 0].tobytes()
            self._context_of_id[stack_id] = self.contexts.setdefault(key, len(self.contexts))

    def _contexts_of(self, events: Records) -> Numbers:
        ids, inverse = np.unique(events["stack"], return_inverse=True)
        contexts = [self._context_of_id.get(each, 0) for each in ids.tolist()]
        return np.array(contexts, np.int64)[inverse]


class _PendingRecords:
    """Records that are ahead of the join."""

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        self._dtype = dtype
        self.batches: list[Records] = []

    def take(self, horizon: int) -> Records:
        due, waiting = [np.empty(0, self._dtype)], []
        for batch in self.batches:
            is_due = batch["time"] <= horizon
            due.append(batch.compress(is_due))
            if not is_due.all():
                waiting.append(batch.compress(~is_due) if is_due.any() else batch)
        self.batches = waiting
        return np.concatenate(due)


class Collector:
    """The `AccessWatcher` that preloads the shim and feeds a join."""

    def __init__(self, shim: Path) -> None:
        self._shim = shim
        self.join = Join(shim, platform.machine())
        self.observe = self.join.observe
        self._readings: deque[tuple[int, int]] = deque(maxlen=_ROUNDS_OF_DELAY + 1)

    def prepare(self, cleanup: ExitStack) -> Mapping[str, str]:
        self._log = AllocationLog(cleanup)
        self._clock = pmu.RecordClock(pmu.Machine(), cleanup)
        self._readings.append(self._clock.read())
        preloaded = filter(None, [str(self._shim), os.environ.get("LD_PRELOAD")])
        return {**self._log.variables, "LD_PRELOAD": ":".join(preloaded)}

    def follow(self, rounds: Iterable[list[pmu.RingData]]) -> Iterator[list[pmu.RingData]]:
        with self._log.draining():
            for chunks in rounds:
                self._read_log()
                yield chunks
                self.join.advance(self._readings[0][1])
        self._read_log()

    def finish(self) -> int:
        """End the join, and return how many records the shim lost."""
        self.join.finish(self._readings[-1][1])
        return self._log.lost

    def _read_log(self) -> None:
        logged = self._log.events.take(), self._log.stacks.take()
        self._readings.append(self._clock.read())
        monotonic, recorded = np.array(self._readings).T
        for records in logged:
            drift = np.interp(records["time"], monotonic, recorded - monotonic)
            records["time"] += drift.astype(np.int64)
        self.join.add_log(*logged)
