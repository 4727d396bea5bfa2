"""Joining the shim's log with perf's records while the program runs."""

import os
import platform
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import pmu
from autofdo_py.memprof.collect.accesses import TOUCH, AccessReader
from autofdo_py.memprof.collect.code_places import CodePlaces
from autofdo_py.memprof.collect.evidence import BLOCK, Evidence
from autofdo_py.memprof.collect.heaps import NEVER, Heaps
from autofdo_py.memprof.collect.log import EVENT, STACK, TRANSFERRED, AllocationLog, Records
from autofdo_py.memprof.collect.matching import Numbers
from autofdo_py.memprof.collect.registers import UNTAGGED
from autofdo_py.memprof.fields import AccessSource
from perfparse.header import Header
from perfparse.ordering import Step

_ROUNDS_OF_DELAY = 3  # perf's records of a round are shown two rounds later
_STACKS_AT_ONCE = 4096

# These samples wait in a buffer of the CPU until it fills or their thread is switched out, which no
# time limits (arm_spe_pmu_stop; pebs_update_threshold, for large PEBS). Freed blocks wait for them.
_LATE_SOURCES = AccessSource.SPE | AccessSource.PEBS
_FREED_BLOCKS_KEPT = 1 << 16


class Join:
    """Takes records of both kinds, with times on one clock, and sums them up by call stack."""

    def __init__(self, shim: Path, machine: str) -> None:
        self.places = CodePlaces(shim)
        self.accesses = AccessReader(self.places, machine)
        self.evidence = Evidence()
        self.contexts = {b"": 0}
        """By the bytes of a stack's places, leaf first. The empty stack is for lost ones."""
        self._context_of_id: dict[int, int] = {}
        self._heaps = Heaps(self.evidence)
        self._stacks, self._events = _Waiting(STACK), _Waiting(EVENT)
        self._touches = _Waiting(TOUCH)

    def observe(self, header: Header, step: Step) -> None:
        """Take perf's next records."""
        self.places.apply(step.changes)
        self._heaps.follow(step.changes)
        self._touches.batches += self.accesses.read(header, step)

    def add_log(self, events: Records, stacks: Records) -> None:
        """Take the shim's next records."""
        events["address"] &= UNTAGGED
        is_transfer = events["kind"] == TRANSFERRED
        self._touches.batches.append(self.accesses.from_transfers(events.compress(is_transfer)))
        self._events.batches.append(events.compress(~is_transfer))
        self._stacks.batches.append(stacks)

    def advance(self, horizon: int) -> None:
        """Join what happened up to a time, of which only late samples may be missing."""
        self._join(horizon)
        is_late = self.accesses.sources & _LATE_SOURCES
        self._heaps.retire(horizon, spare=_FREED_BLOCKS_KEPT if is_late else 0)
        self.places.processes.forget_before(horizon)

    def finish(self, time: int) -> None:
        """Count the blocks that are still alive as freed at this time."""
        self._heaps.end_all(time)
        self._join(NEVER)
        self._heaps.retire(NEVER, spare=0)
        # An access that could not be placed may have been to any context.
        blocks, touches = np.zeros(len(self.contexts), BLOCK), np.zeros(len(self.contexts), TOUCH)
        blocks["context"], touches["at_most"] = range(len(blocks)), self._heaps.unplaced_accesses
        self.evidence.add_nearby(blocks, touches)

    def _join(self, horizon: int) -> None:
        stacks = self._stacks.take(horizon)
        for first in range(0, len(stacks), _STACKS_AT_ONCE):
            self._add_stacks(stacks[first : first + _STACKS_AT_ONCE])
        events = self._events.take(horizon)
        self._heaps.join(events, self._contexts_of(events), self._touches.take(horizon))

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


class _Waiting:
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

    def follow(self, rounds: Iterable[list[pmu.Chunk]]) -> Iterator[list[pmu.Chunk]]:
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
