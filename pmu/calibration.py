"""Measuring what one sample costs the sampled program.

Most of it is the interrupt, which is many times dearer under some hypervisors than on bare metal,
so no fixed rate is both cheap everywhere and as informative as it could be.
"""

import os
import time
from functools import cache

from pmu import attr, syscalls
from pmu.attr import EventAttr, Flag, Sample

_PERIOD_NS = 100_000
_CLOCK_READINGS = 20_000
_SHORTEST_PAUSE_NS = 500


@cache
def interrupt_cost_ns() -> int:
    """Spin for a few milliseconds under a timer, and return how long it typically stops us.

    Returns 0 if the timer cannot be opened; opening the real events will then say why.
    """
    flags = Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV
    timer = EventAttr(attr.TYPE_SOFTWARE, attr.SW_CPU_CLOCK, _PERIOD_NS, Sample.IP, flags)
    try:
        fd = syscalls.open_event(timer, pid=0, cpu=-1)
    except OSError:
        return 0
    try:
        cpu_start = time.thread_time_ns()
        pauses = _pauses_while_spinning()
        interrupts = (time.thread_time_ns() - cpu_start) // _PERIOD_NS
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
