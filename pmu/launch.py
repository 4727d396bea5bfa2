"""Starting a command so that events can be opened on it first, and seeing it to its end."""

import ctypes
import errno
import os
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from pmu.errors import ExecError, PmuError
from pmu.signal_relay import SignalRelay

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
