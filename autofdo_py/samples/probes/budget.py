"""Keeping the cost of probes to a share of the program's time, by measuring it."""

import random
import time
from collections import deque

import numpy as np

from perfparse.chunks import Words

SPENT_AT_ONCE_NS = 2_000_000
"""Waking up costs as much as a burst, so we rest until this much credit is saved."""
MOST_SAVED_NS = 2 * SPENT_AT_ONCE_NS
"""A rest can overrun. Credit beyond this lapses, so that no stall of the program is long."""
SHORTEST_REST_SECONDS, LONGEST_REST_SECONDS = 0.001, 0.15
FIRST_HIT_NS = 10_000  # until it has been measured
ARMING_HITS = 8
"""A thread is interrupted to arm a breakpoint and to take it away, for as long as by these hits."""
LEAST_CROWDING = 0.1
"""The share of our own work that is charged to the program although a CPU is free for it."""
SMOOTHING_SECONDS = 0.1


class Budget:
    """The program's time earns credit. Hits spend it, as does our own work if CPUs are short."""

    def __init__(self, overhead: float, cpus: int, is_always_crowded: bool) -> None:
        self._overhead, self._cpus = overhead, cpus
        self._least_crowding = 1 if is_always_crowded else LEAST_CROWDING
        self._busy_cpus = 0.0
        self._earned_until = time.monotonic()
        self._gaps: deque[int] = deque(maxlen=64)
        self.credit_ns = 0.0

    @property
    def hit_ns(self) -> float:
        """What a hit costs: the time between two in the denser bursts."""
        return sorted(self._gaps)[len(self._gaps) // 4] if self._gaps else FIRST_HIT_NS

    def earn(self, cpu_seconds: float, probed_share: float) -> None:
        """Take the CPU time since the last call, and the share of it that may be probed.

        Many threads earn no more than one, since all may wait at a barrier for the probed one.
        """
        now = time.monotonic()
        seconds, self._earned_until = now - self._earned_until, now
        earned_ns = 1e9 * self._overhead * min(cpu_seconds * probed_share, seconds)
        self.credit_ns = min(self.credit_ns + earned_ns, MOST_SAVED_NS)
        self._busy_cpus += (cpu_seconds - self._busy_cpus * seconds) / max(
            seconds, SMOOTHING_SECONDS
        )

    def pay_for_bursts(self, bursts: int, hit_times: Words) -> None:
        """Take those of one thread, with its hits in order."""
        if len(hit_times) > ARMING_HITS:
            self._gaps.append(sorted(np.diff(hit_times).tolist())[len(hit_times) // 2 - 1])
        self.credit_ns -= (ARMING_HITS * bursts + len(hit_times)) * self.hit_ns

    def pay_for_own_work(self, nanoseconds: int) -> None:
        """An idle program earns nothing, and must not run up a debt by our looking at it."""
        crowding = min(max(self._busy_cpus + 1 - self._cpus, self._least_crowding), 1)
        floor = min(self.credit_ns, -10 * SPENT_AT_ONCE_NS)
        self.credit_ns = max(self.credit_ns - nanoseconds * crowding / self._cpus, floor)

    def rest_seconds(self) -> float:
        """It varies, or rounds could keep step with a program that works by the clock."""
        seconds = (SPENT_AT_ONCE_NS - self.credit_ns) / 1e9 / self._overhead
        seconds = min(max(seconds, SHORTEST_REST_SECONDS), LONGEST_REST_SECONDS)
        return seconds * random.uniform(0.5, 1)
