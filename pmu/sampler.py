"""Opening a source's events, and draining their rings."""

import errno
import math
import os
import resource
import select
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from perfparse.abi import NATIVE_BYTE_ORDER, Record
from perfparse.chunks import Chunk, whole_records
from pmu import perf_event
from pmu.errors import UnsupportedError
from pmu.machine import Machine
from pmu.mappings import describe_processes
from pmu.perf_event import FORMAT_LOST, TYPE_SOFTWARE, EventAttr, Flag
from pmu.rate import Rate
from pmu.ring import Rings, no_locked_memory, ordering_for, page_bytes
from pmu.sample_sources import (
    SOURCES,
    EventPlan,
    Source,
    source_names,
    sources_for_event,
    with_accesses,
    with_event,
)
from pmu.short_tasks import ShortTasks

FROM_EXEC = Flag.DISABLED | Flag.ENABLE_ON_EXEC | Flag.INHERIT
"""Start at the process's next exec, and follow its threads and children."""
NOT_STARTED = Flag.DISABLED
"""Wait for `Sampler.enable`."""

# (read_format, flags) to try in turn: lost counts came with Linux 6.0, build ids with 5.12.
_OPTIONAL_FEATURES = ((FORMAT_LOST, Flag.BUILD_ID), (0, Flag.BUILD_ID), (0, Flag(0)))

# A ring holds about a second of samples. The smallest is what an ordinary user may always lock.
_SMALLEST_WANTED_RING, _LARGEST_RING = 512 << 10, 16 << 20
_LONGEST_SLEEP_SECONDS = 1.0
_SECONDS_BETWEEN_LOOKS_FOR_SHORT_TASKS = 0.03

# A timer on a whole CPU runs in wall-clock time. With a nearly round period, it stays in step with
# the scheduler's tick and with programs that wake by a clock, and misses them time after time.
_TIMER_DETUNING = 0.003


@dataclass(frozen=True)
class Target:
    """What events are opened on: a task, every process, or the open folder of a cgroup."""

    pid: int
    start: Flag
    is_cgroup: bool = False

    @property
    def is_whole_cpus(self) -> bool:
        """Whether it takes the right to sample other users."""
        return self.is_cgroup or self.pid == perf_event.EVERY_PROCESS


@dataclass(frozen=True)
class OpenedEvent:
    """An attr as the kernel accepted it, and the ids that its records carry."""

    name: str
    attr: EventAttr
    ids: list[int]


@dataclass(frozen=True)
class RingData:
    """What one CPU has written since the last round."""

    cpu: int
    records: bytes
    aux: bytes


def records_in(chunks: Iterable[RingData]) -> Chunk:
    """Return the records of these rings, one ring after the other."""
    data = np.frombuffer(b"".join(chunk.records for chunk in chunks), np.uint8)
    return whole_records(data, NATIVE_BYTE_ORDER)


class Interlude(Protocol):
    """Work that is done more often than rounds end, and needs the newest records."""

    due: float
    """When to call next, on the monotonic clock."""

    def __call__(self, drain: Callable[[], list[RingData]]) -> list[RingData]:
        """Return what was drained, for the round."""


@dataclass(frozen=True)
class _Descriptor:
    fd: int
    cpu: int
    uses_aux: bool
    is_counted: bool
    counts_lost: bool


class Sampler:
    """The open events and mapped rings of one source; `cleanup` closes them."""

    def __init__(
        self, source: Source, target: Target, machine: Machine, cleanup: ExitStack
    ) -> None:
        self.source = source
        self._machine = machine
        self._cleanup = cleanup
        self._target = target
        self._descriptors: list[_Descriptor] = []
        self._standby: list[_Descriptor] = []
        self._replaced: list[_Descriptor] = []
        self._lost_earlier = 0
        self._owners: dict[int, _Descriptor] = {}
        self.short_tasks: ShortTasks | None = None
        """Set by `watch_short_tasks`."""
        self.interlude: Interlude | None = None
        self.is_widened = False
        """Whether events on whole CPUs have taken over, so that other tasks' records come too."""
        self.events = []
        for plan in source.events:
            attr = replace(plan.attr, flags=plan.attr.flags | target.start)
            try:
                event = OpenedEvent(
                    plan.name, _with_supported_features(attr, target, plan.cpus[0]), []
                )
                self._descriptors += self._open(plan, event, target)
                self.events.append(event)
            except OSError as error:
                raise perf_event.explain_refusal(
                    error, plan.name, machine, target.is_whole_cpus
                ) from error
        # Inherited events need a ring for each CPU. The first event there owns it.
        self._owners = {each.cpu: each for each in reversed(self._descriptors)}
        self._rings = self._map_largest_rings()
        for each in self._descriptors:
            if each is not self._owners[each.cpu]:
                perf_event.share_ring(each.fd, self._owners[each.cpu].fd)

    def retire_events(self) -> None:
        """Never enable the events that are open by now; they only hold the rings for `add_task`."""
        self._descriptors.clear()

    def watch_short_tasks(self) -> ShortTasks:
        """Measure what is missed in tasks that end soon, and be ready to sample whole CPUs.

        Call it before any task runs. The reader must then know which processes are wanted.
        """
        self.short_tasks = ShortTasks(self.events[0].attr, self._count_events, self._cleanup)
        if self._target.start & Flag.INHERIT:
            try:
                self.short_tasks.add_clock(self._target.pid, self._target.start)
            except OSError as error:
                raise perf_event.explain_refusal(error, "task-clock", self._machine) from error
        # It takes CAP_PERFMON or a perf_event_paranoid of 0. SPE cannot have both kinds of event
        # at once (`exclusive_event_init`), but its period lasts only some microseconds.
        everything = Target(perf_event.EVERY_PROCESS, NOT_STARTED)
        with suppress(OSError):
            self._standby = [
                descriptor
                for plan, event in zip(self.source.events, self.events, strict=True)
                for descriptor in self._open(plan, event, everything)
            ]
        return self.short_tasks

    def add_task(self, tid: int, may_have_inherited: bool = False) -> None:
        """Sample a task from now on, and those it starts. Raises OSError if the kernel refuses."""
        target = Target(tid, Flag.INHERIT)
        if not self.is_widened:
            for plan, event in zip(self.source.events, self.events, strict=True):
                self._descriptors += self._open(plan, event, target, may_have_inherited)
        if self.short_tasks:
            self.short_tasks.add_clock(tid, target.start)

    def enable(self) -> None:
        """Start events that were opened as NOT_STARTED."""
        for each in self._descriptors:
            perf_event.enable(each.fd)

    def describe(self, pids: Iterable[int]) -> bytes:
        """Return records for the names and mappings that these processes have by now."""
        return describe_processes(pids, self.events[0].attr)

    def preamble(self) -> bytes:
        """Return the records that a decoder needs before the first round, but no ring holds."""
        with_aux = [cpu for cpu, owner in self._owners.items() if owner.uses_aux]
        return self._rings[min(with_aux)].time_conversion() if with_aux else b""

    def rounds(
        self, stop_fd: int, seconds: float = math.inf, linger_seconds: float = 0
    ) -> Iterator[list[RingData]]:
        """Drain all rings whenever one is half full, until `stop_fd` is readable or time is up.

        After `stop_fd`, tasks that are still alive get `linger_seconds` more. Then sampling stops.
        """
        deadline = time.monotonic() + seconds
        poller = select.poll()
        for fd in (stop_fd, *(owner.fd for owner in self._owners.values())):
            poller.register(fd, select.POLLIN)
        is_stopping = are_tasks_gone = False
        while True:
            until = min(deadline, time.monotonic() + _LONGEST_SLEEP_SECONDS)
            ready, chunks = self._wait(poller, until)
            for fd, state in ready.items():
                # Either would stay ready for ever.
                if fd == stop_fd:
                    poller.unregister(fd)
                    is_stopping = True
                    deadline = min(deadline, time.monotonic() + linger_seconds)
                elif state & select.POLLHUP:
                    poller.unregister(fd)
                    are_tasks_gone = True
            if (is_stopping and are_tasks_gone) or time.monotonic() >= deadline:
                break
            yield chunks + self.drain()
        # Hardware hands over the samples that it has buffered when its event stops.
        for each in self._descriptors:
            perf_event.disable(each.fd)
        self._standby = []
        yield chunks + self.drain(is_last=True)

    def drain(self, is_last: bool = False) -> list[RingData]:
        """Empty every ring once."""
        aux_writers = defaultdict(list)
        for each in self._descriptors:
            if each.uses_aux and not is_last:
                aux_writers[each.cpu].append(each.fd)
        chunks = []
        for cpu, rings in sorted(self._rings.items()):
            # Until its ring is half full, which can take minutes, SPE data becomes visible only
            # when the event stops (`arm_spe_pmu_stop`). A full ring stops the event as well.
            for fd in aux_writers[cpu]:
                perf_event.disable(fd)
            # AUX data first, so that the records that explain it are never a round later.
            aux = rings.read_aux()
            for fd in aux_writers[cpu]:
                perf_event.enable(fd)
            chunks.append(RingData(cpu, rings.read_records(), aux))
        self._widen_for_short_tasks(chunks)
        return [chunk for chunk in chunks if chunk.records or chunk.aux]

    def lost(self) -> int:
        """Return the kernel's count of dropped records, or 0 before Linux 6.0.

        It includes the losses in LOST records, and those for which no such record found room.
        """
        counting = (each.fd for each in self._descriptors if each.counts_lost)
        return self._lost_earlier + sum(map(perf_event.format_value, counting))

    def _wait(self, poller: select.poll, until: float) -> tuple[dict[int, int], list[RingData]]:
        """Return the descriptors that became ready, and what was drained while waiting for them."""
        chunks: list[RingData] = []
        while True:
            left = max(until - time.monotonic(), 0)
            sleep = min(left, _SECONDS_BETWEEN_LOOKS_FOR_SHORT_TASKS) if self._standby else left
            if self.interlude:
                sleep = min(sleep, max(self.interlude.due - time.monotonic(), 0))
            if (ready := dict(poller.poll(1000 * sleep))) or sleep == left:
                return ready, chunks
            chunks += self.interlude(self.drain) if self.interlude else self.drain()

    def _widen_for_short_tasks(self, chunks: list[RingData]) -> None:
        """Go over from inherited events to those on whole CPUs, if that is needed and allowed."""
        # A task that was being forked during the first disabling has inherited a running event.
        while self._replaced:
            perf_event.disable(self._replaced.pop().fd)
        if self.is_widened or not self.short_tasks:
            return
        exits = len(records_in(chunks).rows_of(Record.EXIT))
        self.short_tasks.unfinished_periods += exits
        if exits and self._standby and self.short_tasks.need_whole_cpus():
            self._lost_earlier = self.lost()
            self._replaced, self._descriptors, self._standby = self._descriptors, self._standby, []
            self.is_widened = True
            self.enable()  # first, so that no mapping goes unreported
            for each in self._replaced:
                perf_event.disable(each.fd)

    def _count_events(self) -> int:
        of_code = (each.fd for each in self._descriptors if each.is_counted)
        return sum(map(perf_event.event_count, of_code))

    def _open(
        self, plan: EventPlan, event: OpenedEvent, target: Target, may_have_inherited: bool = False
    ) -> list[_Descriptor]:
        """Open an event on each of its CPUs, and add the new ids to it."""
        attr = replace(event.attr, flags=event.attr.flags & ~FROM_EXEC | target.start)
        if target.is_whole_cpus and attr.type == TYPE_SOFTWARE:
            attr = replace(attr, sample_period=round(attr.sample_period * (1 + _TIMER_DETUNING)))
        counts_lost = bool(attr.read_format & FORMAT_LOST)
        opened = []
        with ExitStack() as undo:
            for cpu in plan.cpus:
                try:
                    fd = perf_event.open_event(attr, target.pid, cpu, target.is_cgroup)
                except OSError as error:
                    # A task can have one SPE event for each CPU (`exclusive_event_installable`).
                    if error.errno == errno.EBUSY and may_have_inherited:
                        continue
                    raise
                undo.callback(os.close, fd)
                opened.append(_Descriptor(fd, cpu, plan.uses_aux, plan.is_counted, counts_lost))
                if cpu in self._owners:
                    perf_event.share_ring(fd, self._owners[cpu].fd)
            self._cleanup.push(undo.pop_all())
        event.ids.extend(perf_event.event_id(each.fd) for each in opened)
        return opened

    def _map_largest_rings(self) -> dict[int, Rings]:
        """Halve all rings together until they fit, so that the first CPUs starve no others."""
        wanted = min(max(self.source.bytes_per_second, _SMALLEST_WANTED_RING), _LARGEST_RING)
        ring_bytes = 1 << (wanted - 1).bit_length()
        while ring_bytes >= 2 * page_bytes():
            try:
                return self._map_rings(ring_bytes)
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOMEM):
                    raise perf_event.explain_refusal(
                        error, self.events[0].name, self._machine
                    ) from error
            ring_bytes //= 2
        raise no_locked_memory()

    def _map_rings(self, ring_bytes: int) -> dict[int, Rings]:
        ordering = ordering_for(self._machine.architecture)
        # Beside an AUX ring, a data ring holds only mappings and context switches.
        has_aux = any(plan.uses_aux for plan in self.source.events)
        data_bytes = max(ring_bytes // 4, page_bytes()) if has_aux else ring_bytes
        rings = {}
        with ExitStack() as undo:
            for cpu, owner in self._owners.items():
                aux_bytes = ring_bytes if owner.uses_aux else 0
                rings[cpu] = Rings(owner.fd, data_bytes, aux_bytes, ordering)
                undo.callback(rings[cpu].close)
            self._cleanup.push(undo.pop_all())
        return rings


def _with_supported_features(attr: EventAttr, target: Target, cpu: int) -> EventAttr:
    """Add the optional features that this kernel knows; distributions backport, so probe."""
    for read_format, flags in _OPTIONAL_FEATURES:
        if not attr.flags & Flag.MMAP2:
            flags &= ~Flag.BUILD_ID
        candidate = replace(attr, read_format=read_format, flags=attr.flags | flags)
        try:
            os.close(perf_event.open_event(candidate, target.pid, cpu, target.is_cgroup))
            break
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
    return candidate


@contextmanager
def open_sampler(
    pid: int,
    start: Flag,
    choice: str,
    rate: Rate,
    machine: Machine,
    *,
    event: str | None = None,
    is_cgroup: bool = False,
    accesses: bool = False,
) -> Iterator[Sampler]:
    """Sample a process with the source named `choice`, or for `auto` the best that opens.

    `accesses` adds the best way that opens to sample the data that it touches.
    """
    names, target = source_names(choice), Target(pid, start, is_cgroup)
    if event is not None:
        event = event.removesuffix(":u")  # all samples are of user mode
        names = sources_for_event(names, event, machine)
    with _all_descriptors_allowed():
        for name in names:
            with ExitStack() as cleanup:
                try:
                    source = SOURCES[name](machine, rate)
                    if event is not None:
                        source = with_event(source, event, machine)
                    variants = [*with_accesses(source, machine)] if accesses else [source]
                    sampler = _first_that_opens(variants, target, machine, cleanup)
                except UnsupportedError:
                    if name == names[-1]:
                        raise
                    continue
                yield sampler
                return


def _first_that_opens(
    sources: list[Source], target: Target, machine: Machine, cleanup: ExitStack
) -> Sampler:
    for source in sources[:-1]:
        with suppress(UnsupportedError), ExitStack() as undo:
            sampler = Sampler(source, target, machine, undo)
            cleanup.push(undo.pop_all())
            return sampler
    return Sampler(sources[-1], target, machine, cleanup)


@contextmanager
def _all_descriptors_allowed() -> Iterator[None]:
    """Lift the soft limit: each CPU takes several descriptors, and 1024 is usual."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
