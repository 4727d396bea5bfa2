"""Reading the shim's log, whose layout is in shim/log.h. It is memory of a fixed size."""

import ctypes
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autofdo_py.memprof.collect.preload import ShimError

Records = NDArray[Any]
Numbers = NDArray[np.int64]

ALLOCATED, FREED, TRANSFERRED = range(3)
MAX_FRAMES = 60
EVENT = np.dtype(
    [
        ("check", "u8"),
        ("pid", "u4"),
        ("kind", "u4"),
        ("time", "i8"),
        ("address", "i8"),
        ("size", "i8"),
        ("stack", "u8"),
        ("weight", "f8"),  # how many allocations this one stands for
    ]
)
STACK = np.dtype(
    [("check", "u8"), ("pid", "u8"), ("time", "i8"), ("id", "u8"), ("frames", "u8", MAX_FRAMES)]
)
_HEAD, _TAIL, _STALLED_AT, _LOST = range(4)
_MFD_CLOEXEC = 1
_LOG = np.dtype(
    [
        ("event_ring", "u8", 4),
        ("stack_ring", "u8", 4),
        ("totals", "u8", 2),
        ("events", EVENT, 1 << 17),
        ("stacks", STACK, 1 << 13),
    ]
)
_SECONDS_BETWEEN_DRAINS = 0.01
_SECONDS_FOR_A_WRITER = 0.5


class _Ring:
    def __init__(self, control: NDArray[np.uint64], slots: Records) -> None:
        self._control = control
        self._dtype = slots.dtype
        self._slots = slots.view(np.uint64).reshape(len(slots), -1)
        self._drained: deque[Records] = deque()
        self._last_progress = time.monotonic()

    @property
    def lost(self) -> int:
        return int(self._control[_LOST])

    def drain(self, is_last: bool = False) -> None:
        """Move out the whole records. One that stays unfinished lost its writer, and is skipped."""
        head, tail = int(self._control[_HEAD]), int(self._control[_TAIL])
        now = time.monotonic()
        if head == tail:
            self._last_progress = now
            return
        numbers = np.arange(tail, min(head, tail + len(self._slots)))
        words = self._slots.take(numbers % len(self._slots), axis=0)
        is_whole = words[:, 0] - words[:, 1:].sum(axis=1) == (numbers + 1).astype(np.uint64)
        count = len(words) if is_last or is_whole.all() else int(is_whole.argmin())
        if not count and now - self._last_progress > _SECONDS_FOR_A_WRITER:
            count = int(is_whole.argmax()) or 1
        if count:
            self._drained.append(words[:count][is_whole[:count]].view(self._dtype)[:, 0])
            self._control[_TAIL] = tail + count
            self._last_progress = now

    def close(self) -> None:
        """Drain for the last time, and tell those who outlive the command not to wait for room."""
        self.drain(is_last=True)
        self._control[_STALLED_AT] = self._control[_TAIL] + len(self._slots)

    def take(self) -> Records:
        batches = [self._drained.popleft() for _ in range(len(self._drained))]
        return np.concatenate([np.empty(0, self._dtype), *batches])


def _memory_file() -> int:
    """Some builds of Python, such as conda's, lack `os.memfd_create`."""
    create = ctypes.CDLL(None, use_errno=True).memfd_create
    if (fd := create(b"autofdo-py-allocations", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(fd)


class AllocationLog:
    """A file in memory, which the command's processes open through /proc."""

    def __init__(self, cleanup: ExitStack) -> None:
        try:
            fd = _memory_file()
            cleanup.callback(os.close, fd)
            os.ftruncate(fd, _LOG.itemsize)
            (log,) = np.frombuffer(mmap.mmap(fd, _LOG.itemsize), _LOG)
        except OSError as error:
            raise ShimError(
                f"cannot make the log of allocations ({error.strerror}); it takes "
                f"{(_LOG.itemsize >> 20) + 1} MiB of memory, and `ulimit -f` must allow that size"
            ) from error
        self.variables = {"AUTOFDO_PY_ALLOCATION_LOG": f"{os.path.realpath('/proc/self')}/fd/{fd}"}
        self.events = _Ring(log["event_ring"], log["events"])
        self.stacks = _Ring(log["stack_ring"], log["stacks"])

    @property
    def lost(self) -> int:
        """The records for which there was no room."""
        return self.events.lost + self.stacks.lost

    @contextmanager
    def draining(self) -> Iterator[None]:
        """Keep the rings empty from a thread, so that the program never waits for the join."""
        done = threading.Event()

        def keep_draining() -> None:
            while not done.wait(_SECONDS_BETWEEN_DRAINS):
                self.events.drain()
                self.stacks.drain()

        thread = threading.Thread(target=keep_draining, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self.events.close()
            self.stacks.close()
