"""Hardware breakpoints that record a thread's registers for a limited number of hits.

They need no PMU, send no signal and change no code. The kernel counts the hits and then disarms the
breakpoint, as it does when the descriptor is closed, so none outlives us.
"""

import ctypes
import errno
import math
import os
import select
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from perfparse.abi import Field
from pmu import perf_event
from pmu.machine import Machine
from pmu.perf_event import EventAttr, Flag
from pmu.ring import Rings, ordering_for, page_bytes

BREAKPOINTS = 4
"""What x86 has for each thread. AArch64 has 2 to 16, mostly 6."""

NEVER_HIT = "hardware breakpoints can be set here, but are never hit"

_LENGTH = {"x86_64": 8, "aarch64": 4}  # the only one that each takes for an instruction
_FLAGS = Flag.DISABLED | Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV
_FIELDS = Field.TIME | Field.READ | Field.REGS_USER
_HEADER, _TIME, _COUNT, _THREAD_TIME, _ABI, _FIRST_REGISTER = range(6)  # a record's words
_TEST_HITS = 32


class Hits:
    """The records of one burst, as columns."""

    def __init__(self, records: bytes, registers: list[int], width: int) -> None:
        words = np.frombuffer(records, np.uint64)
        rows = words[: len(words) // width * width].reshape(-1, width)
        # A record of another kind, such as one of throttling, ends what can be read as rows.
        is_sample = rows[:, _HEADER] >> np.uint64(48) == 8 * width
        rows = rows[np.logical_and.accumulate(is_sample)]
        columns = rows.T
        self._stack = rows[:, _FIRST_REGISTER + len(registers) + 1 : -1]  # between its two sizes
        self.time: NDArray[np.uint64] = columns[_TIME]
        """On the clock of all other records."""
        self.thread_time: NDArray[np.uint64] = columns[_THREAD_TIME]
        """The nanoseconds that the thread has run since the breakpoint was armed."""
        self.registers = dict(zip(registers, columns[_FIRST_REGISTER:], strict=False))
        """By perf's number, from before the instruction ran."""

    def __len__(self) -> int:
        return len(self.time)

    def stack_word(self, offset: int) -> NDArray[np.uint64]:
        """The word at this many bytes from the stack pointer."""
        return (
            self._stack.copy().view(np.uint8)[:, offset : offset + 8].copy().view(np.uint64)[:, 0]
        )


class Burst:
    """An armed breakpoint. Raises OSError if the kernel refuses, with ENOSPC if all are in use."""

    def __init__(
        self,
        tid: int,
        address: int,
        registers: list[int],
        hits: int,
        machine: Machine,
        stack_bytes: int = 0,
    ) -> None:
        self._registers = sorted(set(registers)) or [0]
        attr = EventAttr(
            perf_event.TYPE_BREAKPOINT,
            config=0,
            sample_period=1,
            sample_type=_FIELDS | Field.STACK_USER * bool(stack_bytes),
            flags=_FLAGS,
            read_format=perf_event.FORMAT_TIME_RUNNING,
            bp_type=perf_event.BREAKPOINT_EXECUTE,
            config1=address,
            config2=_LENGTH.get(machine.architecture, 0),
            sample_regs_user=sum(1 << number for number in self._registers),
            sample_stack_user=stack_bytes,
        )
        self._width = (
            _FIRST_REGISTER + len(self._registers) + (stack_bytes and stack_bytes // 8 + 2)
        )
        record_bytes = 8 * self._width
        size = max(record_bytes * (hits + 1), page_bytes())
        with ExitStack() as undo:
            # The kernel cannot limit the hits of an event that other threads inherit.
            fd = perf_event.open_event(attr, tid, cpu=-1)
            undo.callback(os.close, fd)
            ordering = ordering_for(machine.architecture)
            try:
                self._ring = Rings(fd, 1 << (size - 1).bit_length(), 0, ordering)
            except PermissionError as error:
                raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)) from error
            undo.callback(self._ring.close)
            perf_event.enable_for(fd, hits)
            self.close = undo.pop_all().close
        self._fd = fd
        self._records = b""
        self._full_bytes = record_bytes * hits

    def progress(self) -> float:
        """Return the share of the hits that have come."""
        self._records += self._ring.read_records()
        return len(self._records) / self._full_bytes

    def thread_time(self) -> float:
        """Return the nanoseconds that the thread has run since the arming; inf if it has ended."""
        poller = select.poll()
        poller.register(self._fd, 0)
        if poller.poll(0):
            return math.inf
        return perf_event.format_value(self._fd)

    def hits(self) -> Hits:
        """Return those so far."""
        return Hits(self._records + self._ring.read_records(), self._registers, self._width)


def explain_no_breakpoints(error_number: int) -> str:
    """The cause of a refusal."""
    if error_number == errno.ENOSPC:
        return "a debugger or another profiler holds the hardware breakpoints"
    if error_number == errno.ENOMEM:
        return "no more memory may be locked for them; raise `ulimit -l`"
    return f"the kernel gives no hardware breakpoints here ({os.strerror(error_number)})"


def hit_cost_ns(machine: Machine) -> int | None:
    """Try a breakpoint on this thread. None if it is never hit, as under some hypervisors."""
    function = ctypes.CDLL(None).getpid
    address = ctypes.cast(function, ctypes.c_void_p).value or 0
    burst = Burst(0, address, [], _TEST_HITS, machine)
    try:
        for _ in range(_TEST_HITS):
            function()
        times = burst.hits().time
    finally:
        burst.close()
    return int(np.median(np.diff(times))) if len(times) > 1 else None
