"""Which windows are too old, when the clock that dates them may be wrong for a while.

The time since boot cannot be set, so a change in its distance from the clock shows that the clock
was stepped. The clock is believed once it has run for an hour without a step.
"""

import time
from collections import deque
from typing import NamedTuple

from autofdo_py.daemon.store import Deleted, Span, StoreWriter

STEADY_SECONDS = 3600
_STEP_SECONDS = 60
"""Smaller changes are taken for drift and its correction."""


class _Stored(NamedTuple):
    window_id: int
    ended: float
    uptime: float


class Retention:
    """Expires the windows of one store."""

    def __init__(self, store: StoreWriter) -> None:
        self._store = store
        self._steady_since = _uptime()
        self._boot_time = time.time() - self._steady_since
        self._in_doubt: deque[_Stored] = deque()
        """The windows stored since the clock was last believed, whose dates may be wrong."""

    def note_stored(self, window_id: int, ended: float) -> None:
        self._in_doubt.append(_Stored(window_id, ended, _uptime()))

    def expire(self, max_age: float) -> Deleted | None:
        """Delete the windows that are known to be older than this many seconds."""
        now, uptime = time.time(), _uptime()
        if abs(now - uptime - self._boot_time) > _STEP_SECONDS:
            self._steady_since = uptime
        self._boot_time = now - uptime

        last_id = 0
        while self._in_doubt and uptime - self._in_doubt[0].uptime > max_age:
            last_id = self._in_doubt.popleft().window_id
        if uptime - self._steady_since >= STEADY_SECONDS:
            self._correct_dates()
            kept = Span(now - max_age, now + _STEP_SECONDS)
            last_id = max(last_id, self._store.last_before(kept))
        return self._store.delete_through(last_id)

    def _correct_dates(self) -> None:
        """Windows dated by a clock that was behind would otherwise expire early."""
        ends = {
            each.window_id: self._boot_time + each.uptime
            for each in self._in_doubt
            if abs(self._boot_time + each.uptime - each.ended) > _STEP_SECONDS
        }
        self._in_doubt.clear()  # first, or a full disk would keep expiry from making room
        self._store.redate(ends)


def _uptime() -> float:
    """Unlike time.monotonic, this goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
