"""The memory that an event shares with the kernel: a control page, a data ring and an AUX ring.

`RecordClock` uses a ring of its own to read the clock that dates the records.
"""

import ctypes
import mmap
import os
import struct
import sys
import time
from contextlib import ExitStack
from functools import cache

from perfparse.abi import Field, Record
from pmu import perf_event
from pmu.errors import PmuError
from pmu.machine import Machine
from pmu.perf_event import EventAttr, Flag

# Offsets in struct perf_event_mmap_page.
_LOCK = 8
_DATA_HEAD, _DATA_TAIL = 1024, 1032
_AUX_HEAD, _AUX_TAIL, _AUX_OFFSET, _AUX_SIZE = 1056, 1064, 1072, 1080
_CLOCK = struct.Struct("=40x Q 2x H I 8x Q 8x QQ")  # capabilities, shift, mult, zero, cycles, mask
_CAP_TIME_ZERO, _CAP_TIME_SHORT = 1 << 4, 1 << 5

_TIME_CONV = struct.Struct("=IHH QQQQQ ?? 6x")

_LIBATOMIC = "libatomic.so.1"
_ACQUIRE, _RELEASE = 2, 3

_PR_SET_NAME, _PR_GET_NAME = 15, 16
_CLOCK_TRIES = 5


class PlainOrdering:
    """On x86 every aligned load acquires and every aligned store releases."""

    def load(self, word: ctypes.c_uint64) -> int:
        """Read a head; what the kernel wrote before it is visible afterwards."""
        return word.value

    def store(self, word: ctypes.c_uint64, value: int) -> None:
        """Write a tail, after all earlier reads. struct.pack_into would first zero the word."""
        word.value = value


class AtomicOrdering(PlainOrdering):
    """Other CPUs need barrier instructions, which Python can reach only through libatomic."""

    def __init__(self) -> None:
        try:
            library = ctypes.CDLL(_LIBATOMIC)
        except OSError as error:
            raise PmuError(
                f"reading samples on this CPU needs {_LIBATOMIC} ({error})",
                "install the package libatomic1 (Debian, Ubuntu) or libatomic (Fedora, RHEL)",
            ) from error
        self._load, self._store = library["__atomic_load_8"], library["__atomic_store_8"]
        self._load.restype, self._store.restype = ctypes.c_uint64, None

    def load(self, word: ctypes.c_uint64) -> int:
        return int(self._load(ctypes.byref(word), _ACQUIRE))

    def store(self, word: ctypes.c_uint64, value: int) -> None:
        self._store(ctypes.byref(word), ctypes.c_uint64(value), _RELEASE)


@cache
def page_bytes() -> int:
    """Return the page size: 4, 16 or 64 KiB on AArch64."""
    return os.sysconf("SC_PAGE_SIZE")


def ordering_for(architecture: str) -> PlainOrdering:
    """Return the way to read heads and write tails on this kind of CPU."""
    return PlainOrdering() if architecture == "x86_64" else AtomicOrdering()


def no_locked_memory() -> PmuError:
    """The error for when not even the smallest ring can be mapped."""
    return PmuError(
        "no more memory may be locked for sample buffers",
        "stop other profilers, or raise `ulimit -l` or kernel.perf_event_mlock_kb",
    )


class Rings:
    """The mapped rings of one descriptor. Sizes are powers of two; `aux_bytes` may be 0."""

    def __init__(self, fd: int, data_bytes: int, aux_bytes: int, ordering: PlainOrdering) -> None:
        self._ordering = ordering
        self._aux: mmap.mmap | None = None
        with ExitStack() as undo:
            # Both are mapped writable: given a read-only ring, the kernel overwrites unread data.
            self._map = undo.enter_context(mmap.mmap(fd, page_bytes() + data_bytes))
            if aux_bytes:
                self._word(_AUX_OFFSET).value = len(self._map)
                self._word(_AUX_SIZE).value = aux_bytes
                self._aux = undo.enter_context(mmap.mmap(fd, aux_bytes, offset=len(self._map)))
            self._unmap = undo.pop_all()

    def close(self) -> None:
        """Unmap the rings."""
        self._unmap.close()

    def read_records(self) -> bytes:
        """Remove and return all that the data ring holds, which is whole records."""
        return self._read(self._map, page_bytes(), _DATA_HEAD, _DATA_TAIL)

    def read_aux(self) -> bytes:
        """Remove and return all that the AUX ring holds."""
        return b"" if self._aux is None else self._read(self._aux, 0, _AUX_HEAD, _AUX_TAIL)

    def time_conversion(self) -> bytes:
        """Return the TIME_CONV record that turns counter ticks into the time of other records."""
        while True:  # a sequence lock
            sequence = self._ordering.load(self._word(_LOCK))
            capabilities, *clock = _CLOCK.unpack_from(self._map)
            if self._ordering.load(self._word(_LOCK)) == sequence:
                break
        flags = capabilities & _CAP_TIME_ZERO, capabilities & _CAP_TIME_SHORT
        return _TIME_CONV.pack(Record.TIME_CONV, 0, _TIME_CONV.size, *clock, *flags)

    def _word(self, offset: int) -> ctypes.c_uint64:
        # By address: a `from_buffer` word kept alive by a traceback would stop `close`.
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._map, offset))
        return ctypes.c_uint64.from_address(address)

    def _read(self, memory: mmap.mmap, base: int, head_offset: int, tail_offset: int) -> bytes:
        head = self._ordering.load(self._word(head_offset))
        tail = self._word(tail_offset).value
        start = base + tail % (len(memory) - base)
        end = start + head - tail
        # Copy before moving the tail: from then on the kernel may reuse these bytes.
        chunk = memory[start:end] + memory[base : base + max(0, end - len(memory))]
        self._ordering.store(self._word(tail_offset), head)
        return chunk


class RecordClock:
    """Relates CLOCK_MONOTONIC to the clock of perf's records, which a program cannot read.

    Giving this thread the name that it already has makes a COMM record, which holds the time.
    `use_clockid` would do for most records, but not for the timestamps of Arm SPE.
    """

    def __init__(self, machine: Machine, cleanup: ExitStack) -> None:
        flags = Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV | Flag.SAMPLE_ID_ALL | Flag.COMM
        event = EventAttr(perf_event.TYPE_SOFTWARE, perf_event.SW_DUMMY, 1, Field.TIME, flags)
        try:
            fd = perf_event.open_event(event, pid=0, cpu=-1)
        except OSError as error:
            raise perf_event.explain_refusal(error, "dummy", machine) from error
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
        for _ in range(_CLOCK_TRIES):
            before = time.monotonic_ns()
            self._prctl(_PR_SET_NAME, name)
            after = time.monotonic_ns()
            recorded = int.from_bytes(self._ring.read_records()[-8:], sys.byteorder)
            readings.append((after - before, (before + after) // 2, recorded))
        return min(readings)[1:]
