"""Measuring what inherited events miss in threads and processes that end soon.

Linux gives each new task a copy of an event with a whole period still to run (`inherit_event`), and
drops the unfinished period when the task ends. So a task that is shorter than a period gets no
sample, and no record reports the loss. Events on whole CPUs count on from task to task.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property

from pmu import perf_event
from pmu.perf_event import SW_TASK_CLOCK, TYPE_SOFTWARE, EventAttr, Flag

# Events on whole CPUs interrupt other programs too, so they are kept for when they are needed.
_FEW_TASKS = 16
_NEGLIGIBLE_SHARE = 0.005


class ShortTasks:
    """Compares the samples of one event with the CPU time of the tasks that it follows."""

    def __init__(
        self, attr: EventAttr, count_events: Callable[[], int], cleanup: ExitStack
    ) -> None:
        self._attr = attr
        self._count_events = count_events
        self._cleanup = cleanup
        self._clocks: list[int] = []
        self.unfinished_periods = 0
        """One for each task that ended under inherited events."""

    def add_clock(self, tid: int, start: Flag) -> None:
        """Measure the CPU time of a task and of those that it starts."""
        # The clock runs in kernel mode all the same; an ordinary user must ask to exclude it.
        flags = start | Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV
        clock = EventAttr(TYPE_SOFTWARE, SW_TASK_CLOCK, 0, 0, flags)
        self._clocks.append(perf_event.open_event(clock, tid, cpu=-1))
        self._cleanup.callback(os.close, self._clocks[-1])

    def need_whole_cpus(self) -> bool:
        """Whether inherited events have missed enough to give them up."""
        return (
            self.unfinished_periods > _FEW_TASKS
            and self.unfinished_periods * self._period_ns > _NEGLIGIBLE_SHARE * self.cpu_ns()
        )

    def cpu_ns(self) -> int:
        """Return the tasks' CPU time so far, in user and kernel mode."""
        return sum(map(perf_event.event_count, self._clocks))

    def missed_ns(self, samples: int) -> int:
        """Return the CPU time that these samples leave unexplained, if ended tasks can explain it.

        Time in the kernel has no samples either. It cannot be subtracted: Linux tells it from user
        time only by the timer tick, which short tasks hardly ever see.
        """
        unexplained = max(self.cpu_ns() - samples * self._period_ns, 0)
        return round(min(unexplained, self.unfinished_periods * self._period_ns))

    @cached_property
    def _period_ns(self) -> float:
        period = self._attr.sample_period
        if self._attr.flags & Flag.FREQ:
            return 1e9 / period
        # A clock counts nanoseconds. SPE has no count, and takes about one for an operation.
        events = 0 if self._attr.type == TYPE_SOFTWARE else self._count_events()
        return period * self.cpu_ns() / events if events else period
