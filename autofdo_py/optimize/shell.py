"""The user's shell commands, run out of sight: their output is shown only if they fail."""

import os
import resource
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import psutil

from autofdo_py.samples.live import LiveRun, sample_command
from autofdo_py.support.errors import AutofdoError

SHOWN_LINES = 30
_SHOWN_BYTES = 16 << 10
_SECONDS_TO_CLEAN_UP = 10
_STOP_SIGNALS = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
)

Result = TypeVar("Result")


class CommandFailedError(AutofdoError):
    """A build or a run ended with a status other than 0."""

    def __init__(self, message: str, output: list[str]) -> None:
        super().__init__(message)
        self.output = output
        """The last lines that it printed."""


class Seconds(NamedTuple):
    """How long one run took."""

    elapsed: float
    cpu: float


@dataclass(frozen=True)
class ShellCommand:
    """A line for /bin/sh, and what to call it in a message.

    If it fails, or its caller is interrupted, nothing that it started stays behind: a linker left
    running, or make deleting its target, would undo our restoring the binary.
    """

    line: str
    role: str

    def run(self, variables: Mapping[str, str] | None = None) -> Seconds:
        """Run it to its end."""
        environment = {**os.environ, **(variables or {})}

        def timed(argv: list[str], log: IO[bytes]) -> Seconds:
            started, cpu_before = time.perf_counter(), _cpu_seconds_of_children()
            code = subprocess.call(argv, stdout=log, env=environment, start_new_session=True)
            took = Seconds(time.perf_counter() - started, _cpu_seconds_of_children() - cpu_before)
            self._check(code if code >= 0 else 128 - code, log)
            return took

        return self._supervise(timed)

    def sample(self, **sampling: Any) -> LiveRun:
        """Run it to its end and count its samples. It takes the keywords of `sample_command`."""

        def sampled(argv: list[str], log: IO[bytes]) -> LiveRun:
            ran = sample_command(["setsid", *argv], stdout=log, **sampling)
            self._check(ran.exit_status, log)
            return ran

        return self._supervise(sampled)

    def _supervise(self, launch: Callable[[list[str], IO[bytes]], Result]) -> Result:
        """`launch` runs the shell as the leader of a new session, by which we find its processes.

        It gets a thread of its own, because in the main thread `sample_command` would take our
        signals and pass them to the shell alone.
        """
        with (
            tempfile.TemporaryDirectory(prefix="autofdo-") as folder,
            tempfile.TemporaryFile() as log,
            ThreadPoolExecutor(1) as thread,
        ):
            leader, cancelled = Path(folder, "leader"), Path(folder, "cancelled")
            leader.touch()
            # Each side writes its file before it reads the other's. So however early we cancel,
            # either we learn the shell's pid or the shell does not begin.
            script = (
                "exec </dev/null 2>&1; "  # repeated runs cannot share one standard input
                f"echo $$ >{shlex.quote(str(leader))}; "
                f"if test -e {shlex.quote(str(cancelled))}; then exit; fi; {self.line}"
            )
            try:
                return thread.submit(launch, ["/bin/sh", "-c", script], log).result()
            except BaseException:
                cancelled.touch()
                if pid := leader.read_text():
                    _end_session(int(pid))
                raise

    def _check(self, status: int, log: IO[bytes]) -> None:
        if status:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _SHOWN_BYTES))
            output = os.fsdecode(log.read()).splitlines()[-SHOWN_LINES:]
            raise CommandFailedError(f"{self.role} exited with {status}: {self.line}", output)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Turn a signal that would end this process at once into an exception, so that it cleans up.

    Only the first signal counts, since another exception would cut the cleaning up short.
    """
    is_stopping = False

    def stop(number: int, _frame: object) -> None:
        nonlocal is_stopping
        if not is_stopping:
            is_stopping = True
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    undo.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _end_session(session: int) -> None:
    """Send each process one SIGTERM, and kill those that are left after some seconds."""
    running = _processes_of(session, set())
    _send(signal.SIGTERM, running)
    deadline = time.monotonic() + _SECONDS_TO_CLEAN_UP
    while running := _processes_of(session, running):
        if time.monotonic() >= deadline:
            _send(signal.SIGKILL, running)
        # One that belongs to another user, or hangs in the kernel, cannot be ended.
        if time.monotonic() >= deadline + _SECONDS_TO_CLEAN_UP:
            return
        time.sleep(0.02)


def _processes_of(session: int, known: set[psutil.Process]) -> set[psutil.Process]:
    """Those in the session or known before, with their descendants, which may have left it."""
    found: set[psutil.Process] = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            is_ours = os.getsid(pid) == session or process in known
            if is_ours and process not in found and process.status() != psutil.STATUS_ZOMBIE:
                found |= {process, *process.children(recursive=True)}
    return found


def _send(number: int, processes: set[psutil.Process]) -> None:
    for process in sorted(processes, key=lambda each: each.pid):  # as a rule, parents first
        with suppress(psutil.Error):
            process.send_signal(number)
