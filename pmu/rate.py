"""How often to sample: each source's default, what the machine affords, and the user's choice."""

import os
import time
from dataclasses import dataclass
from functools import cache

from perfparse.abi import Field
from pmu import perf_event
from pmu.errors import PmuError
from pmu.machine import Machine
from pmu.perf_event import EventAttr, Flag

_LARGEST = 2**63 - 1

DEFAULT_OVERHEAD, MOST_OVERHEAD = 0.05, 0.9
# The share of the overhead that measured costs may take. They leave out copying and cache misses.
_INTERRUPTS_ALONE, _WITH_PROBES = 0.7, 0.85
_RATE_STEP = 50

# For measuring that cost.
_PROBE_PERIOD_NS = 100_000
_CLOCK_READINGS = 20_000
_SHORTEST_PAUSE_NS = 500


@dataclass(frozen=True)
class DefaultRate:
    """A source's default rate, in samples a second."""

    per_cpu: int
    """The most on a busy CPU, which bounds the program's slow-down."""
    budget: int
    """The most on all CPUs together, which bounds the reader's work."""
    events_per_second: int
    """Typical of a busy CPU; converts between frequencies and periods."""
    probe_share: float = 0.45
    """Of the overhead."""


@dataclass(frozen=True)
class Rate:
    """A frequency, a period, or neither for the default."""

    frequency: int | None = None
    """Samples a second on each busy CPU."""
    period: int | None = None
    """Events between samples."""
    budget: int | None = None
    """Samples a second on all CPUs together, in place of the source's own limit on the default."""
    overhead: float = DEFAULT_OVERHEAD
    """The slow-down that the default rate and the probes may cause together."""
    probes: bool = False

    def __post_init__(self) -> None:
        if self.frequency is not None and self.period is not None:
            raise PmuError("a frequency and a period were both given", "give only one")
        if not 0 < self.overhead <= MOST_OVERHEAD:
            raise PmuError(
                f"an overhead of {self.overhead:.1%} is out of range",
                f"give one above 0 and up to {MOST_OVERHEAD:.0%}",
            )
        for name in ("frequency", "period", "budget"):
            if (value := getattr(self, name)) is not None and not 0 < value <= _LARGEST:
                raise PmuError(f"the {name} {value} is out of range", "give a positive number")

    def samples_per_second(self, default: DefaultRate, machine: Machine) -> int:
        """Return the rate on one busy CPU; an estimate if a period was given."""
        if self.period:
            return max(1, default.events_per_second // self.period)
        share = (self.budget or default.budget) // len(machine.allowed_cpus)
        return self.frequency or max(1, min(default.per_cpu, share))

    def interrupts_per_second(self, default: DefaultRate, machine: Machine) -> int:
        """The same for a source that interrupts for each sample, which is dear and limited."""
        hertz = self.samples_per_second(default, machine)
        limit = machine.setting("max_sample_rate") or _LARGEST
        if self.frequency is None and self.period is None:
            # The limit is enforced tick by tick, so a rate just under it is throttled too.
            share = _WITH_PROBES - default.probe_share if self.probes else _INTERRUPTS_ALONE
            return max(1, min(hertz, limit * 3 // 4, _affordable_frequency(share * self.overhead)))
        if self.frequency and hertz > limit:
            raise PmuError(
                f"{hertz} Hz is above kernel.perf_event_max_sample_rate, which is {limit}",
                "lower --frequency or raise that setting",
            )
        return hertz

    def probe_overhead(self, default: DefaultRate) -> float:
        """The share of a program's time that probes may take."""
        return self.probes * default.probe_share * self.overhead

    def fixed_period(self, default: DefaultRate, hertz: int, shortest: int) -> int:
        """Return the period for a source that has no frequency mode."""
        # A round period would keep step with programs that work to a clock or in round batches.
        period = self.period or (default.events_per_second // hertz + 2) | 1
        if period >= shortest:
            return period
        if self.period or self.frequency:
            raise PmuError(
                f"a period of {period} is shorter than the {shortest} that this source allows",
                "raise --period or lower --frequency",
            )
        return shortest


def _affordable_frequency(overhead: float) -> int:
    hertz = round(1e9 * overhead) // max(interrupt_cost_ns(), 1)
    return max(hertz // _RATE_STEP, 1) * _RATE_STEP


@cache
def interrupt_cost_ns() -> int:
    """Spin for a few milliseconds under a timer, and return how long it typically stops us.

    That is most of what a sample costs. It is many times dearer under some hypervisors than on bare
    metal, so no fixed rate is both cheap everywhere and as informative as it could be.
    Returns 0 if the timer cannot be opened; opening the real events will then say why.
    """
    flags = Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV
    timer = EventAttr(
        perf_event.TYPE_SOFTWARE, perf_event.SW_CPU_CLOCK, _PROBE_PERIOD_NS, Field.IP, flags
    )
    try:
        fd = perf_event.open_event(timer, pid=0, cpu=-1)
    except OSError:
        return 0
    try:
        cpu_start = time.thread_time_ns()
        pauses = _pauses_while_spinning()
        interrupts = (time.thread_time_ns() - cpu_start) // _PROBE_PERIOD_NS
    finally:
        os.close(fd)
    # The longest pauses are the interrupts, and the odd preemption, which the median ignores.
    longest = sorted(pauses, reverse=True)[:interrupts]
    return longest[len(longest) // 2] if longest else 0


def _pauses_while_spinning() -> list[int]:
    pauses = []
    earlier = time.perf_counter_ns()
    for _ in range(_CLOCK_READINGS):
        later = time.perf_counter_ns()
        if later - earlier > _SHORTEST_PAUSE_NS:
            pauses.append(later - earlier)
        earlier = later
    return pauses
