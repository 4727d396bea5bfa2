"""Moving the breakpoints among the sites, a burst of hits at a time.

Bursts start from the newest samples. Those name threads that are running and the code that they are
in, so each phase of a program is probed in proportion to its time, and in its middle. A breakpoint
that waited for a phase to come would see the start of it every time.
"""

import errno
import heapq
import math
import os
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import pmu
from autofdo_py.samples.counts import Module, RecordingCounts
from autofdo_py.samples.probes.budget import Budget
from autofdo_py.samples.probes.drained import Drained
from autofdo_py.samples.probes.files import Place, ProbedFiles
from autofdo_py.samples.probes.sites import Operand, SiteKind
from autofdo_py.samples.probes.tally import Tally
from perfparse.chunks import Words

NEWEST_SAMPLES = 6
MOST_ARMINGS = 6  # in one call
BURST_NS = 2_500_000
"""Of a thread's own time, within which a burst must start."""
SHORTEST_WAIT_NS = 200_000
LONGEST_WAIT_SECONDS = 0.12
EXEC_NS = 400_000
"""No exec is as quick as this."""
MOST_REFUSALS, MOST_SILENT_BURSTS = 20, 200

_VALUE_SITES = SiteKind.BLOCK_OPERATION, SiteKind.DIVISION


class _Probe(NamedTuple):
    tally: Tally
    place: Place
    burst: pmu.Burst


class Prober:
    """The interlude of a sampler. `cleanup` closes the files that it opens.

    It keeps to the processes and the files that the two functions accept. `is_whole_machine` makes
    our own work count towards the budget even while CPUs are idle, and leaves out the files that
    might keep us waiting.
    """

    def __init__(
        self,
        source: pmu.Source,
        cleanup: ExitStack,
        is_wanted_process: Callable[[int], bool],
        is_wanted_file: Callable[[Module], bool],
        is_whole_machine: bool,
    ) -> None:
        self._source = source
        self._machine = machine = pmu.Machine()
        self._is_wanted_process = is_wanted_process
        self._files = ProbedFiles(
            machine.architecture, is_wanted_file, not is_whole_machine, cleanup
        )
        self._budget = Budget(source.probe_overhead, len(machine.allowed_cpus), is_whole_machine)
        self._chance = random.Random()
        self._refusals: Counter[int] = Counter()
        self._bursts = self._bursts_hit = 0
        self._failure = ""
        self.due = time.monotonic() + self._budget.rest_seconds() / 4
        self.discarded_samples = 0

    def __call__(self, drain: Callable[[], list[pmu.RingData]]) -> list[pmu.RingData]:
        """Probe as far as the budget allows, and return what was drained meanwhile."""
        started = time.thread_time_ns()
        chunks = drain()
        try:
            self._spend(chunks, drain)
        except Exception as error:  # a fault of ours here must not cost the samples
            self._failure = repr(error)
        self._budget.pay_for_own_work(time.thread_time_ns() - started)
        self.due = (
            math.inf if self._has_stopped() else time.monotonic() + self._budget.rest_seconds()
        )
        return chunks

    def _spend(self, chunks: list[pmu.RingData], drain: Callable[[], list[pmu.RingData]]) -> None:
        places = [] if self._has_stopped() else self._take(Drained(chunks))
        for _ in range(MOST_ARMINGS):
            if self._budget.credit_ns <= 0 or not (chosen := self._choose(places)):
                break
            hit_times = self._probe(chosen)
            newer = Drained(drain())
            self.discarded_samples += newer.discard_near(hit_times)
            chunks += newer.chunks()
            places = self._take(newer) or places

    def added_to(self, counts: RecordingCounts) -> RecordingCounts:
        """The counts of the samples, with what the probes found, or with why they found nothing."""
        modules = dict(counts.modules)
        for file in self._files:
            own = [key for key in modules if file.is_of(key[0]) and not key[0].is_copy]
            if key := max(own, key=lambda key: modules[key].samples, default=None):
                modules[key] += file.counts()
        cause = self._failure
        if self._refusals.total() > 4 * self._bursts:
            ((number, _),) = self._refusals.most_common(1)
            cause = pmu.explain_no_breakpoints(number)
        elif (
            self._bursts >= MOST_SILENT_BURSTS
            and not self._bursts_hit
            and not self._source.shows_branches
        ):
            cause = pmu.NEVER_HIT
        warnings = counts.warnings + [f"went on without probes: {cause}"] * bool(cause)
        return replace(counts, modules=modules, warnings=warnings)

    def _has_stopped(self) -> bool:
        """As on a machine without breakpoints. A debugger may give back those that it holds."""
        lasting = self._refusals.total() - self._refusals[errno.ENOSPC]
        return bool(self._failure) or (not self._bursts and lasting >= MOST_REFUSALS)

    def _take(self, drained: Drained) -> list[Place]:
        """Earn by the samples, and return where the newest were."""
        newest = drained.newest(NEWEST_SAMPLES)
        wanted = [each for each in newest if self._is_wanted_process(each.pid)]
        places = [self._files.place(each.pid, each.tid, each.address) for each in wanted]
        probed = sum(self._files.is_wanted_process(each.pid) for each in wanted)
        self._budget.earn(drained.samples / self._source.hertz, probed / max(len(newest), 1))
        return [place for place in places if place]

    def _choose(self, places: list[Place]) -> list[tuple[Tally, Place]]:
        """Of the sites that lie ahead of the samples, those that are best worth a burst."""
        ahead: dict[Tally, Place] = {}
        values_only = self._source.shows_branches
        for place in places:
            ahead |= dict.fromkeys(place.file.walk(place.address, self._chance, values_only), place)
        if values_only:
            ahead = {
                tally: place for tally, place in ahead.items() if tally.site.kind in _VALUE_SITES
            }
        return heapq.nlargest(pmu.BREAKPOINTS, ahead.items(), key=lambda item: item[0].worth())

    def _probe(self, chosen: list[tuple[Tally, Place]]) -> dict[int, Words]:
        """Take a burst at each site, and return when each thread was hit."""
        with ExitStack() as armed:
            probes, stall_ns = [], 0.0
            for tally, place in chosen:
                site = tally.site
                limit = round(tally.wanted_hits * self._chance.uniform(0.8, 1.2))
                registers = [number for each in site.operands for number, _ in each.registers]
                address = place.bias + site.address - site.lead
                try:
                    burst = pmu.Burst(
                        place.tid, address, registers, limit, self._machine, site.stack_bytes
                    )
                except OSError as error:
                    self._refusals[error.errno or 0] += error.errno != errno.ESRCH
                    continue
                armed.callback(burst.close)
                probes.append(_Probe(tally, place, burst))
                stall_ns += limit * self._budget.hit_ns
            were_mapped = {each.place for each in probes if each.place.is_still_mapped()}
            _wait_for_hits(probes, stall_ns)
            results = [(each, each.burst.hits()) for each in probes]
        self._bursts += len(probes)
        by_thread = defaultdict(list)
        for probe, hits in results:
            by_thread[probe.place.tid].append(hits.time)
            self._bursts_hit += bool(len(hits))
            is_prompt = len(hits) and hits.thread_time[0] < BURST_NS + stall_ns
            if is_prompt and probe.place in were_mapped and _ran_known_code(probe, hits):
                self._record(probe, hits)
            else:
                probe.tally.misses += 1
        hit_times = {tid: np.sort(np.concatenate(each)) for tid, each in by_thread.items()}
        for tid, times in hit_times.items():
            self._budget.pay_for_bursts(len(by_thread[tid]), times)
        return hit_times

    def _record(self, probe: _Probe, hits: pmu.Hits) -> None:
        tally, place, _ = probe
        try:
            operands = [_evaluate(each, hits, place) for each in tally.site.operands]
        except (OSError, OverflowError) as error:  # we may not read its memory, or that is gone
            tally.misses += 10 if isinstance(error, PermissionError) else 1
            return
        if tally.site.kind is SiteKind.TARGET:
            # A pointer in memory may have been overwritten since the hit.
            targets = operands[0][self._files.is_code(place, operands[0])]
            is_here = (targets >= place.mapping.start) & (targets < place.mapping.end)
            operands = [(targets - np.uint64(place.bias % 2**64)) * is_here]
        tally.add(operands)


def _wait_for_hits(probes: list[_Probe], stall_ns: float) -> None:
    """A thread may have to wait for a CPU or a request first, so its own time is what counts."""
    pause, waited = (SHORTEST_WAIT_NS + stall_ns) / 1e9, 0.0
    while probes and waited < LONGEST_WAIT_SECONDS:
        time.sleep(pause)
        waited, pause = waited + pause, min(3 * pause, LONGEST_WAIT_SECONDS / 4)
        probes = [each for each in probes if each.burst.progress() < 1]
        if waited > BURST_NS / 2e9:  # asking interrupts a thread
            bursts = {each.place.tid: each.burst for each in probes}
            late = {tid for tid, each in bursts.items() if each.thread_time() > BURST_NS / 2}
            probes = [each for each in probes if each.place.tid not in late]


def _ran_known_code(probe: _Probe, hits: pmu.Hits) -> bool:
    """Whether the hits were in the file that we decoded, and not in what an exec put there.

    A short-lived process has often gone by now, so hits that came too soon for an exec count too.
    Values do not, since those of another program might be secrets.
    """
    is_too_soon = hits.thread_time[-1] < EXEC_NS and probe.tally.site.kind not in _VALUE_SITES
    return is_too_soon or probe.place.is_still_mapped()


def _evaluate(operand: Operand, hits: pmu.Hits, place: Place) -> Words:
    """Memory but the stack is read a moment later, which does for tables and their sizes."""
    if operand.on_stack:
        return hits.stack_word(operand.constant) & np.uint64((1 << operand.bits) - 1)
    constant = operand.constant + place.bias * operand.is_relocated
    words = np.full(len(hits), constant % 2**64, np.uint64)
    for number, factor in operand.registers:
        words += hits.registers[number] * np.uint64(factor)
    if operand.in_memory:
        addresses = words.tolist()
        with open(f"/proc/{place.tid}/mem", "rb", buffering=0) as memory:  # noqa: PTH123
            read = {at: os.pread(memory.fileno(), operand.bits // 8, at) for at in set(addresses)}
        words = np.array([int.from_bytes(read[at], "little") for at in addresses], np.uint64)
    return words & np.uint64((1 << operand.bits) - 1)
