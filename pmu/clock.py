"""Relating CLOCK_MONOTONIC to the clock of perf's records, which a program cannot read.

`use_clockid` would do it for most records, but not for the timestamps of Arm SPE.
"""

import ctypes
import os
import sys
import time
from contextlib import ExitStack

from pmu import attr, syscalls
from pmu.attr import EventAttr, Flag, Sample
from pmu.machine import Machine
from pmu.ring import Rings, no_locked_memory, ordering_for, page_bytes

_PR_SET_NAME, _PR_GET_NAME = 15, 16
_TRIES = 5


class RecordClock:
    """Reads the clock by giving this thread the name that it has, which makes a record."""

    def __init__(self, machine: Machine, cleanup: ExitStack) -> None:
        flags = Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV | Flag.SAMPLE_ID_ALL | Flag.COMM
        event = EventAttr(attr.TYPE_SOFTWARE, attr.SW_DUMMY, 1, Sample.TIME, flags)
        try:
            fd = syscalls.open_event(event, pid=0, cpu=-1)
        except OSError as error:
            raise syscalls.explain_refusal(error, "dummy", machine) from error
        cleanup.callback(os.close, fd)
        try:
            self._ring = Rings(fd, page_bytes(), 0, ordering_for(machine.architecture))
        except OSError as error:
            raise no_locked_memory() from error
        cleanup.callback(self._ring.close)
        self._prctl = ctypes.CDLL(None).prctl

    def read(self) -> tuple[int, int]:
        """Return the same moment on CLOCK_MONOTONIC and in records, to about a microsecond."""
        name = ctypes.create_string_buffer(16)
        self._prctl(_PR_GET_NAME, name)
        readings = []
        for _ in range(_TRIES):
            before = time.monotonic_ns()
            self._prctl(_PR_SET_NAME, name)
            after = time.monotonic_ns()
            recorded = int.from_bytes(self._ring.read_records()[-8:], sys.byteorder)
            readings.append((after - before, (before + after) // 2, recorded))
        return min(readings)[1:]
