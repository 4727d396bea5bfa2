"""Passing our signals on to a command, except those that it has been sent as well.

A signal does not say whether it was sent to one process or to many, as by a terminal, `timeout`,
`kill -- -PGID` or systemd, and to many programs a second one means "stop without cleaning up".
So a second child waits in our process group with all signals blocked: a signal that is pending
there has reached the command too. Giving the command a process group of its own would instead
cut it off from the terminal, and from a SIGKILL or SIGSTOP to the job.
"""

import ctypes
import math
import os
import signal
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_REQUEST = struct.Struct("=id")  # a signal's number, and when it came
_NAME = b"signal-relay"
_ARG_START_FIELD = 45  # in /proc/PID/stat, counted from the field after the name

# systemd and pkill signal processes one by one, so the relay's copy can come after ours.
_SAME_SIGNAL_SECONDS = 0.1


class SignalRelay:
    """The child that decides which signals go on to the process `pid`, which runs `argv`."""

    def __init__(self, pid: int, argv: Sequence[str]) -> None:
        self._command_pid = pid
        requests_out, requests_in = os.pipe()
        self._requests = os.fdopen(requests_in, "wb", buffering=0)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._pid = os.fork()
            if self._pid == 0:
                _serve(requests_out, pid, argv)
        except OSError:
            self._requests.close()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(requests_out)

    def forward(self, number: int, _frame: object = None) -> None:
        """A signal handler. It does nothing after `close`."""
        if self._requests.closed:
            return
        try:
            self._requests.write(_REQUEST.pack(number, time.monotonic()))
        except BrokenPipeError:  # someone has killed the relay
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self._command_pid, number)

    def close(self) -> None:
        """End the relay. Call it before the command is reaped and its pid is free for reuse."""
        self._requests.close()
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def _serve(requests_fd: int, pid: int, argv: Sequence[str]) -> NoReturn:
    try:
        os.dup2(requests_fd, 0)
        os.closerange(1, os.sysconf("SC_OPEN_MAX"))
        with suppress(OSError):
            _rename(argv)
        last_seen: dict[int, float] = {}
        while request := os.read(0, _REQUEST.size):
            number, arrived = _REQUEST.unpack(request)
            patience = max(arrived + _SAME_SIGNAL_SECONDS - time.monotonic(), 0)
            while signal.sigtimedwait([number], patience):
                last_seen[number], patience = time.monotonic(), 0
            was_shared = arrived < last_seen.get(number, -math.inf) + _SAME_SIGNAL_SECONDS
            with suppress(ProcessLookupError, PermissionError):
                if not was_shared or os.getpgid(pid) != os.getpgrp():
                    os.kill(pid, number)
    finally:
        os._exit(0)


def _rename(argv: Sequence[str]) -> None:
    """Take the command's words, so that `pkill -f` picks the relay when it picks the command."""
    Path("/proc/self/comm").write_bytes(_NAME)
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields[_ARG_START_FIELD : _ARG_START_FIELD + 2])
    title = b" ".join([_NAME, *map(os.fsencode, argv)])
    ctypes.memmove(start, title[: end - start - 1].ljust(end - start, b"\0"), end - start)
