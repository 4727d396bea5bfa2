"""Opening a source's events, and draining their rings."""

import errno
import math
import os
import resource
import select
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from pmu import syscalls
from pmu.accesses import with_accesses
from pmu.attr import FORMAT_LOST, EventAttr, Flag
from pmu.errors import UnsupportedError
from pmu.machine import Machine
from pmu.named_events import sources_for_event, with_event
from pmu.rate import Rate
from pmu.ring import Rings, no_locked_memory, ordering_for, page_bytes
from pmu.snapshot import describe_processes
from pmu.sources import SOURCES, EventPlan, Source, source_names

FROM_EXEC = Flag.DISABLED | Flag.ENABLE_ON_EXEC | Flag.INHERIT
"""Start at the process's next exec, and follow its threads and children."""
NOT_STARTED = Flag.DISABLED
"""Wait for `Sampler.enable`."""

# (read_format, flags) to try in turn: lost counts came with Linux 6.0, build ids with 5.12.
_OPTIONAL_FEATURES = ((FORMAT_LOST, Flag.BUILD_ID), (0, Flag.BUILD_ID), (0, Flag(0)))

# A ring holds about a second of samples. The smallest is what an ordinary user may always lock.
_SMALLEST_WANTED_RING, _LARGEST_RING = 512 << 10, 16 << 20
_LONGEST_SLEEP_SECONDS = 1.0


@dataclass(frozen=True)
class Target:
    """What events are opened on: a task, every process, or the open folder of a cgroup."""

    pid: int
    start: Flag
    is_cgroup: bool = False

    @property
    def is_whole_cpus(self) -> bool:
        """Whether it takes the right to sample other users."""
        return self.is_cgroup or self.pid == syscalls.EVERY_PROCESS


@dataclass(frozen=True)
class OpenedEvent:
    """An attr as the kernel accepted it, and the ids that its records carry."""

    name: str
    attr: EventAttr
    ids: list[int]


@dataclass(frozen=True)
class Chunk:
    """What one CPU has written since the last round."""

    cpu: int
    records: bytes
    aux: bytes


@dataclass(frozen=True)
class _Descriptor:
    fd: int
    cpu: int
    uses_aux: bool
    counts_lost: bool


class Sampler:
    """The open events and mapped rings of one source; `cleanup` closes them."""

    def __init__(
        self, source: Source, target: Target, machine: Machine, cleanup: ExitStack
    ) -> None:
        self.source = source
        self._machine = machine
        self._cleanup = cleanup
        self._descriptors: list[_Descriptor] = []
        self._owners: dict[int, _Descriptor] = {}
        self.events = []
        for plan in source.events:
            attr = replace(plan.attr, flags=plan.attr.flags | target.start)
            try:
                attr = _with_supported_features(attr, target, plan.cpus[0])
                self.events.append(OpenedEvent(plan.name, attr, self._open(plan, attr, target)))
            except OSError as error:
                raise syscalls.explain_refusal(
                    error, plan.name, machine, target.is_whole_cpus
                ) from error
        # Inherited events need a ring for each CPU. The first event there owns it.
        self._owners = {each.cpu: each for each in reversed(self._descriptors)}
        self._rings = self._map_largest_rings()
        for each in self._descriptors:
            if each is not self._owners[each.cpu]:
                syscalls.share_ring(each.fd, self._owners[each.cpu].fd)

    def retire_events(self) -> None:
        """Never enable the events that are open by now; they only hold the rings for `add_task`."""
        self._descriptors.clear()

    def add_task(self, tid: int) -> None:
        """Sample a task from now on, and those it starts. Raises OSError if the kernel refuses."""
        target = Target(tid, Flag.INHERIT)
        for plan, event in zip(self.source.events, self.events, strict=True):
            attr = replace(event.attr, flags=event.attr.flags & ~Flag.DISABLED | target.start)
            event.ids.extend(self._open(plan, attr, target))

    def enable(self) -> None:
        """Start events that were opened as NOT_STARTED."""
        for each in self._descriptors:
            syscalls.enable(each.fd)

    def describe(self, pids: Iterable[int]) -> bytes:
        """Return records for the names and mappings that these processes have by now."""
        return describe_processes(pids, self.events[0].attr)

    def preamble(self) -> bytes:
        """Return the records that a decoder needs before the first round, but no ring holds."""
        with_aux = [cpu for cpu, owner in self._owners.items() if owner.uses_aux]
        return self._rings[min(with_aux)].time_conversion() if with_aux else b""

    def rounds(self, stop_fd: int, seconds: float = math.inf) -> Iterator[list[Chunk]]:
        """Drain all rings whenever one is half full, until `stop_fd` is readable or time is up."""
        deadline = time.monotonic() + seconds
        poller = select.poll()
        for fd in (stop_fd, *(owner.fd for owner in self._owners.values())):
            poller.register(fd, select.POLLIN)
        is_last = False
        while not is_last:
            left = min(max(deadline - time.monotonic(), 0), _LONGEST_SLEEP_SECONDS)
            ready = dict(poller.poll(1000 * left))
            is_last = stop_fd in ready or time.monotonic() >= deadline
            for fd, state in ready.items():
                if state & select.POLLHUP:  # its tasks are gone, and it would stay ready for ever
                    poller.unregister(fd)
            yield self.drain()

    def drain(self) -> list[Chunk]:
        """Empty every ring once."""
        chunks = []
        for cpu, rings in sorted(self._rings.items()):
            # AUX data first, so that the records that explain it are never a round later.
            aux = rings.read_aux()
            chunks.append(Chunk(cpu, rings.read_records(), aux))
        for each in self._descriptors:
            if each.uses_aux:
                syscalls.enable(each.fd)  # a full AUX ring disables its event
        return [chunk for chunk in chunks if chunk.records or chunk.aux]

    def lost(self) -> int:
        """Return the kernel's count of dropped records, or 0 before Linux 6.0.

        It includes the losses in LOST records, and those for which no such record found room.
        """
        return sum(syscalls.lost_records(each.fd) for each in self._descriptors if each.counts_lost)

    def _open(self, plan: EventPlan, attr: EventAttr, target: Target) -> list[int]:
        """Open an event on each of its CPUs, and return the ids."""
        counts_lost = bool(attr.read_format & FORMAT_LOST)
        opened = []
        with ExitStack() as undo:
            for cpu in plan.cpus:
                fd = syscalls.open_event(attr, target.pid, cpu, target.is_cgroup)
                undo.callback(os.close, fd)
                opened.append(_Descriptor(fd, cpu, plan.uses_aux, counts_lost))
                if cpu in self._owners:
                    syscalls.share_ring(fd, self._owners[cpu].fd)
            self._cleanup.push(undo.pop_all())
        self._descriptors += opened
        return [syscalls.event_id(each.fd) for each in opened]

    def _map_largest_rings(self) -> dict[int, Rings]:
        """Halve all rings together until they fit, so that the first CPUs starve no others."""
        wanted = min(max(self.source.bytes_per_second, _SMALLEST_WANTED_RING), _LARGEST_RING)
        ring_bytes = 1 << (wanted - 1).bit_length()
        while ring_bytes >= 2 * page_bytes():
            try:
                return self._map_rings(ring_bytes)
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.ENOMEM):
                    raise syscalls.explain_refusal(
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
            os.close(syscalls.open_event(candidate, target.pid, cpu, target.is_cgroup))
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
    """Lift the soft limit: each CPU takes up to four descriptors, and 1024 is usual."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
