"""How often to sample: each source's default, and the user's override of it."""

from dataclasses import dataclass

from pmu import calibration
from pmu.errors import PmuError
from pmu.machine import Machine

_LARGEST = 2**63 - 1

# The measured cost leaves out the copying and the cache misses; with them this is under 5%.
_INTERRUPT_NS_PER_SECOND = 35_000_000
_RATE_STEP = 250


@dataclass(frozen=True)
class Pace:
    """A source's default rate, in samples a second."""

    per_cpu: int
    """The most on a busy CPU, which bounds the program's slow-down."""
    budget: int
    """The most on all CPUs together, which bounds the reader's work."""
    events_per_second: int
    """Typical of a busy CPU; converts between frequencies and periods."""


@dataclass(frozen=True)
class Rate:
    """A frequency, a period, or neither for the default."""

    frequency: int | None = None
    """Samples a second on each busy CPU."""
    period: int | None = None
    """Events between samples."""
    budget: int | None = None
    """Samples a second on all CPUs together, in place of the source's own limit on the default."""

    def __post_init__(self) -> None:
        if self.frequency is not None and self.period is not None:
            raise PmuError("a frequency and a period were both given", "give only one")
        for name, value in vars(self).items():
            if value is not None and not 0 < value <= _LARGEST:
                raise PmuError(f"the {name} {value} is out of range", "give a positive number")

    def samples_per_second(self, pace: Pace, machine: Machine) -> int:
        """Return the rate on one busy CPU; an estimate if a period was given."""
        if self.period:
            return max(1, pace.events_per_second // self.period)
        share = (self.budget or pace.budget) // len(machine.allowed_cpus)
        return self.frequency or max(1, min(pace.per_cpu, share))

    def interrupts_per_second(self, pace: Pace, machine: Machine) -> int:
        """The same for a source that interrupts for each sample, which is dear and limited."""
        hertz = self.samples_per_second(pace, machine)
        limit = machine.setting("max_sample_rate") or _LARGEST
        if self.frequency is None and self.period is None:
            # The limit is enforced tick by tick, so a rate just under it is throttled too.
            return max(1, min(hertz, limit * 3 // 4, _affordable_frequency()))
        if self.frequency and hertz > limit:
            raise PmuError(
                f"{hertz} Hz is above kernel.perf_event_max_sample_rate, which is {limit}",
                "lower --frequency or raise that setting",
            )
        return hertz

    def fixed_period(self, pace: Pace, hertz: int, shortest: int) -> int:
        """Return the period for a source that has no frequency mode."""
        # A round period would keep step with programs that work to a clock or in round batches.
        period = self.period or (pace.events_per_second // hertz + 2) | 1
        if period >= shortest:
            return period
        if self.period or self.frequency:
            raise PmuError(
                f"a period of {period} is shorter than the {shortest} that this source allows",
                "raise --period or lower --frequency",
            )
        return shortest


def _affordable_frequency() -> int:
    hertz = _INTERRUPT_NS_PER_SECOND // max(calibration.interrupt_cost_ns(), 1)
    return max(hertz // _RATE_STEP, 1) * _RATE_STEP
