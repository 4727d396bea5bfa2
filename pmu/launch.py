"""Starting a command with events already open on it, passing signals on, and seeing it end."""

import ctypes
import errno
import math
import os
import signal
import struct
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from pmu.errors import ExecError, PmuError

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127
_STOP_REQUESTS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
# Signals that report our own faults, belong to job control, or cannot be caught.
_NOT_FORWARDED = {
    *(signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGSYS, signal.SIGTRAP),
    *(signal.SIGCHLD, signal.SIGCONT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU),
    *(signal.SIGKILL, signal.SIGSTOP),
}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")

_REQUEST = struct.Struct("=id")  # a signal's number, and when it came
_RELAY_NAME = b"signal-relay"
_ARG_START_FIELD = 45  # in /proc/PID/stat, counted from the field after the name

# systemd and pkill signal processes one by one, so the relay's copy can come after ours.
_SAME_SIGNAL_SECONDS = 0.1


@dataclass(frozen=True)
class Exit:
    """How a command ended."""

    status: int
    """As a shell gives it: 128 plus the number of a fatal signal."""
    cpu_seconds: float
    """User and system time, with that of the children it waited for."""


class Command:
    """A forked child that waits for `start` before it runs the command.

    Leaving the `with` block waits for a started command and dismisses one that was not.
    """

    def __init__(
        self,
        argv: Sequence[str],
        stdout_fd: int | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """`variables` are added to the command's environment."""
        if not argv or any("\0" in word for word in argv):
            raise PmuError(f"{list(argv)} is not a command", "name a program and its arguments")
        self._argv = argv
        self._relay: SignalRelay | None = None
        self._exit: Exit | None = None
        self._watcher: threading.Thread | None = None
        self._cleanup = ExitStack()
        gate_out, gate_in = os.pipe()
        errno_out, errno_in = os.pipe()
        self._gate = self._cleanup.enter_context(os.fdopen(gate_in, "wb", buffering=0))
        self._exec_errno = self._cleanup.enter_context(os.fdopen(errno_out, "rb"))
        try:
            self.pid = os.fork()
            if self.pid == 0:
                _exec_when_released(argv, stdout_fd, variables or {}, gate_in, gate_out, errno_in)
        except OSError as error:
            self._cleanup.close()
            raise _cannot_fork(error) from error
        finally:
            os.close(gate_out)
            os.close(errno_in)
        # Where SIGCHLD is ignored, the kernel discards exit statuses.
        if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN and _may_handle_signals():
            self._handle(signal.SIGCHLD, signal.SIG_DFL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup:
            self.wait()

    def start(self) -> int:
        """Run the command. Returns a descriptor that becomes readable when it has ended.

        From now to the end of the `with` block, signals that would end this process go to the
        command instead, unless it has been sent them too.
        """
        if _may_handle_signals():
            try:
                self._relay = SignalRelay(self.pid, self._argv)
            except OSError as error:
                raise _cannot_fork(error) from error
            for number in _forwarded_signals():
                self._handle(number, self._relay.forward)
        with suppress(BrokenPipeError):  # killed while waiting; `wait` will tell
            self._gate.write(b"\1")
        if report := self._exec_errno.read():
            raise _exec_error(self._argv[0], int(report))
        # Not the events' hang-up, which a background grandchild would put off for ever.
        ended_out, ended_in = os.pipe()
        self._cleanup.callback(os.close, ended_out)
        self._watcher = threading.Thread(target=self._close_at_exit, args=(ended_in,), daemon=True)
        self._watcher.start()
        return ended_out

    def wait(self) -> Exit:
        """Wait for the command, but not for what it has left running."""
        if self._exit is None:
            self._gate.close()
            if self._watcher:
                self._watcher.join()
            if self._relay:
                self._relay.close()
            _, wait_status, usage = os.wait4(self.pid, 0)
            code = os.waitstatus_to_exitcode(wait_status)
            self._exit = Exit(code if code >= 0 else 128 - code, usage.ru_utime + usage.ru_stime)
        return self._exit

    def _close_at_exit(self, fd: int) -> None:
        # The child is left unreaped, so its pid cannot pass to a stranger before a signal is sent.
        try:
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        finally:
            os.close(fd)

    def _handle(self, number: int, handler: Callable[[int, object], None] | int) -> None:
        self._cleanup.callback(signal.signal, number, signal.signal(number, handler))


def _may_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forwarded_signals() -> list[int]:
    """A handler of the caller's, as for an alarm, stays in place unless it is for stopping."""
    handlers = {n: signal.getsignal(n) for n in signal.valid_signals() - _NOT_FORWARDED}
    return [
        number
        for number, handler in handlers.items()
        if handler == signal.SIG_DFL or (callable(handler) and number in _STOP_REQUESTS)
    ]


def _cannot_fork(error: OSError) -> PmuError:
    return PmuError(
        f"cannot start a process ({error.strerror})", "free memory or raise `ulimit -u`"
    )


def _exec_when_released(
    argv: Sequence[str],
    stdout_fd: int | None,
    variables: Mapping[str, str],
    gate_in: int,
    gate_out: int,
    errno_in: int,
) -> NoReturn:
    """The child's part. All of our own descriptors close on exec, which tells of its success."""
    try:
        os.close(gate_in)
        for number in _STOP_REQUESTS:
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        for number in _IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_DFL)
        _undo_locale_coercion()
        os.environ.update(variables)
        if stdout_fd is not None:
            os.dup2(stdout_fd, 1)
        words = (ctypes.c_char_p * (len(argv) + 1))(*map(os.fsencode, argv))
        # Unlike os.execvp, the C library's runs a script that has no #! line, as shells do.
        execvp = ctypes.CDLL(None, use_errno=True).execvp
        if os.read(gate_out, 1):
            execvp(words[0], words)
            os.write(errno_in, b"%d" % ctypes.get_errno())
    except OSError as error:
        os.write(errno_in, b"%d" % (error.errno or errno.EINVAL))
    finally:
        os._exit(_NOT_EXECUTABLE)


def _undo_locale_coercion() -> None:
    """Started in the C locale, Python sets LC_CTYPE (PEP 538), which changes how programs work."""
    if os.environ.get("LC_CTYPE") not in _COERCED_LOCALES:
        return
    with suppress(OSError):
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        original = dict(entry.partition(b"=")[::2] for entry in entries)
        if b"LC_CTYPE" in original:
            os.putenv("LC_CTYPE", original[b"LC_CTYPE"])
        else:
            os.unsetenv("LC_CTYPE")


def _exec_error(name: str, code: int) -> ExecError:
    cause = f"cannot run {name}: {os.strerror(code)}"
    if code == errno.ENOENT:
        remedy = "check PATH and any #! line; write ./NAME for a program in this directory"
        return ExecError(cause, remedy, _NOT_FOUND)
    return ExecError(cause, "check that it is a program that you may execute", _NOT_EXECUTABLE)


class SignalRelay:
    """The child that decides which signals go on to the process `pid`, which runs `argv`.

    A signal does not say whether it was sent to one process or to many, as by a terminal,
    `timeout`, `kill -- -PGID` or systemd, and to many programs a second one means "stop without
    cleaning up". So a second child waits in our process group with all signals blocked: a signal
    that is pending there has reached the command too. Giving the command a process group of its own
    would instead cut it off from the terminal, and from a SIGKILL or SIGSTOP to the job.
    """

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
    Path("/proc/self/comm").write_bytes(_RELAY_NAME)
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields[_ARG_START_FIELD : _ARG_START_FIELD + 2])
    title = b" ".join([_RELAY_NAME, *map(os.fsencode, argv)])
    ctypes.memmove(start, title[: end - start - 1].ljust(end - start, b"\0"), end - start)
