"""Moving the breakpoints among the sites, in rounds, within a budget of the program's time.

A round starts from the newest samples. They name threads that are running and code that those are
in, so each phase of a program is probed in proportion to its time, and in its middle. A breakpoint
that waited for a phase to come would see the start of it every time.
"""

import errno
import os
import random
import struct
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import pmu
from autofdo_py.samples.counts import Module, RecordingCounts
from autofdo_py.samples.probes.files import Place, ProbedFiles
from autofdo_py.samples.probes.sites import Operand, SiteKind, Words
from autofdo_py.samples.probes.tally import Tally
from perfparse.abi import Record

NEWEST_SAMPLES = 6
BURST_NS = 1_000_000
"""Of a thread's time, within which a burst must start."""
LONGEST_WAIT_SECONDS = 0.02  # for threads that are asleep
SHORTEST_REST_SECONDS, LONGEST_REST_SECONDS = 0.001, 0.05
MOST_SAVED_NS = 3_000_000
DISTURBED_NS = 30_000
"""A sample this close to a hit may have been taken in the time that the hit cost."""
MOST_REFUSALS = 20

_HEADER = struct.Struct("=I2xH")  # of a record: its type and size
_SAMPLE = struct.Struct("=16xQIIQ")  # what every source's samples start with


class _Sample(NamedTuple):
    address: int
    pid: int
    tid: int
    time: int


class _Probe(NamedTuple):
    tally: Tally
    place: Place
    burst: pmu.Burst


class Prober:
    """Is called between a sampler's rounds. `cleanup` closes the files that it opens.

    It probes only the processes and the files that the two functions accept.
    """

    def __init__(
        self,
        source: pmu.Source,
        cleanup: ExitStack,
        is_wanted_process: Callable[[int], bool] = lambda _: True,
        is_wanted_file: Callable[[Module], bool] = lambda _: True,
    ) -> None:
        self._source = source
        self._machine = pmu.Machine()
        self._is_wanted_process = is_wanted_process
        self._files = ProbedFiles(self._machine.architecture, is_wanted_file, cleanup)
        self._chance = random.Random()
        self._credit_ns = 0.0
        self._last_round = time.monotonic()
        self._gaps: deque[int] = deque(maxlen=64)
        self._refusals: Counter[int] = Counter()
        self._bursts = 0
        self.due = self._last_round
        """When to call next, on the monotonic clock."""
        self.hits = self.discarded_samples = 0
        self.cost_ns = 0.0

    def __call__(self, drain: Callable[[], list[pmu.RingData]]) -> list[pmu.RingData]:
        """Probe once if the budget allows, and return what was drained meanwhile."""
        started = time.thread_time_ns()
        chunks = drain()
        samples = [sample for chunk in chunks for _, _, sample in _samples_in(chunk.records)]
        newest = sorted(samples, key=lambda sample: sample.time)[-NEWEST_SAMPLES:]
        wanted = [each for each in newest if self._is_wanted_process(each.pid)]
        places = [(each, self._files.place(each.pid, each.tid, each.address)) for each in wanted]
        share = sum(self._files.is_wanted_process(each.pid) for each in wanted) / max(
            len(newest), 1
        )
        self._earn(share * len(samples) / self._source.hertz)
        stalled_ns = 0.0
        if self._credit_ns >= 0:
            stalled_ns, times = self._probe(self._choose(places))
            chunks += [self._undisturbed(chunk, times) for chunk in drain()] if times else []
        # Our own time is taken from the program if that would use every CPU.
        own_ns = (time.thread_time_ns() - started) / len(self._machine.allowed_cpus)
        self.cost_ns += stalled_ns + own_ns
        self._credit_ns = max(self._credit_ns - own_ns * bool(share), -MOST_SAVED_NS) - stalled_ns
        rest = (
            -self._credit_ns / 1e9 / self._source.probe_overhead
            if share
            else 10 / self._source.hertz
        )
        # A round must not keep step with a program that works by the clock.
        rest = min(max(rest, SHORTEST_REST_SECONDS), LONGEST_REST_SECONDS) * self._chance.uniform(
            1, 1.3
        )
        self.due = time.monotonic() + (float("inf") if self._is_refused() else rest)
        return chunks

    def added_to(self, counts: RecordingCounts) -> RecordingCounts:
        """The counts of the samples, with what the probes found, or with why they found nothing."""
        modules = dict(counts.modules)
        for file in self._files:
            own = [key for key in modules if file.is_of(key[0]) and not key[0].is_copy]
            if key := max(own, key=lambda key: modules[key].samples, default=None):
                modules[key] = file.added_to(modules[key])
        warnings = counts.warnings
        if self._refusals.total() > 4 * self._bursts:
            ((number, _),) = self._refusals.most_common(1)
            warnings = [*warnings, f"went on without probes: {pmu.explain_no_breakpoints(number)}"]
        return replace(counts, modules=modules, warnings=warnings)

    def _is_refused(self) -> bool:
        """Whether the machine has no breakpoints. A debugger may give back those that it holds."""
        lasting = sum(n for number, n in self._refusals.items() if number != errno.ENOSPC)
        return not self._bursts and lasting >= MOST_REFUSALS

    def _earn(self, cpu_seconds: float) -> None:
        """More threads earn no more than one, since all may wait at a barrier for that one."""
        now = time.monotonic()
        seconds, self._last_round = min(cpu_seconds, now - self._last_round), now
        earned = 1e9 * seconds * self._source.probe_overhead
        self._credit_ns = min(self._credit_ns + earned, MOST_SAVED_NS)

    def _choose(self, places: list[tuple[_Sample, Place | None]]) -> list[tuple[Tally, Place]]:
        """Of the sites that lie ahead of the samples, those that are best worth a burst."""
        ahead: dict[Tally, Place] = {}
        for sample, place in places:
            if place:
                ahead |= dict.fromkeys(
                    place.file.walk(sample.address - place.bias, self._chance), place
                )
        if self._source.shows_branches:
            values = SiteKind.BLOCK_OPERATION, SiteKind.DIVISION
            ahead = {tally: place for tally, place in ahead.items() if tally.site.kind in values}
        return sorted(ahead.items(), key=lambda item: -item[0].worth())[: pmu.BREAKPOINTS]

    def _probe(self, chosen: list[tuple[Tally, Place]]) -> tuple[float, dict[int, Words]]:
        """Return for how long the threads were stopped, and when each was hit."""
        started = time.thread_time_ns()
        with ExitStack() as armed:
            probes, wanted = [], 0
            for tally, place in chosen:
                site, hits = tally.site, round(tally.wanted_hits() * self._chance.uniform(0.8, 1.2))
                registers = [number for each in site.operands for number, _ in each.registers]
                address = place.bias + site.address - site.lead
                try:
                    burst = pmu.Burst(place.tid, address, registers, hits, self._machine)
                except OSError as error:
                    self._refusals[error.errno or 0] += error.errno != errno.ESRCH
                    continue
                armed.callback(burst.close)
                probes.append(_Probe(tally, place, burst))
                self._bursts, wanted = self._bursts + 1, wanted + hits
            arming_ns = time.thread_time_ns() - started
            pause, waited = (BURST_NS / 2 + wanted * self._hit_ns()) / 1e9, 0.0
            while probes and waited < LONGEST_WAIT_SECONDS:
                time.sleep(pause)
                waited += pause
                if any(each.burst.was_hit() for each in probes):
                    break
                pause *= 2
            results = [(each, each.burst.hits()) for each in probes]
        times: dict[int, Words] = {}
        for probe, hits in results:
            times[probe.place.tid] = np.append(times.get(probe.place.tid, hits.time[:0]), hits.time)
        for own in times.values():
            own.sort()
            if len(own) > 8:
                self._gaps.append(int(np.median(np.diff(own))))
        for probe, hits in results:
            self._record(probe, hits, wanted * self._hit_ns())
        hit_count = sum(map(len, times.values()))
        self.hits += hit_count
        # Arming and disarming interrupt the thread for less time than they take us.
        return ARMING_SHARE * arming_ns + hit_count * self._hit_ns(), times

    def _hit_ns(self) -> float:
        """What a hit costs: the time between two in the denser bursts."""
        return sorted(self._gaps)[len(self._gaps) // 4] if self._gaps else DISTURBED_NS / 3

    def _record(self, probe: _Probe, hits: pmu.Hits, stalled_ns: float) -> None:
        tally, place, _ = probe
        if len(hits) and hits.thread_time[0] < BURST_NS + stalled_ns and place.is_still_mapped():
            try:
                operands = [_evaluate(each, hits, place) for each in tally.site.operands]
            except (OSError, OverflowError):  # we may not read its memory, or that is gone
                tally.misses += 10
                return
            if tally.site.kind is SiteKind.TARGET:
                is_here = (operands[0] >= place.mapping.start) & (operands[0] < place.mapping.end)
                operands = [(operands[0] - np.uint64(place.bias % 2**64)) * is_here]
            tally.add(operands)
        else:
            tally.misses += 1

    def _undisturbed(self, chunk: pmu.RingData, hit_times: dict[int, Words]) -> pmu.RingData:
        """A timer goes on during a hit, and would make the site look like the slowest of code."""
        kept, position = [], 0
        for start, end, sample in _samples_in(chunk.records):
            times = hit_times.get(sample.tid, np.zeros(0, np.uint64))
            if (abs(times.view(np.int64) - sample.time) < DISTURBED_NS).any():
                kept.append(chunk.records[position:start])
                position = end
                self.discarded_samples += 1
        return replace(chunk, records=b"".join([*kept, chunk.records[position:]]))


ARMING_SHARE = 0.3


def _samples_in(records: bytes) -> list[tuple[int, int, _Sample]]:
    """With the start and end of each one's record."""
    samples, start = [], 0
    while start < len(records):
        kind, size = _HEADER.unpack_from(records, start)
        if kind == Record.SAMPLE:
            samples.append(
                (start, start + size, _Sample._make(_SAMPLE.unpack_from(records, start)))
            )
        start += size
    return samples


def _evaluate(operand: Operand, hits: pmu.Hits, place: Place) -> Words:
    """Memory is read a moment after the hit, which does for tables of functions and of sizes."""
    words = np.full(
        len(hits), (operand.constant + place.bias * operand.is_relocated) % 2**64, np.uint64
    )
    for number, factor in operand.registers:
        words += hits.registers[number] * np.uint64(factor)
    if operand.in_memory:
        addresses = words.tolist()
        with open(f"/proc/{place.tid}/mem", "rb", buffering=0) as memory:  # noqa: PTH123
            read = {at: os.pread(memory.fileno(), operand.bits // 8, at) for at in set(addresses)}
        words = np.array([int.from_bytes(read[at], "little") for at in addresses], np.uint64)
    return words & np.uint64((1 << operand.bits) - 1)
