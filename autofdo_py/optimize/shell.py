"""The user's shell commands, run out of sight: their output is shown only if they fail."""

import os
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, NamedTuple

from autofdo_py.errors import AutofdoError
from autofdo_py.live import LiveRun, sample_command

SHOWN_LINES = 30
_SHOWN_BYTES = 16 << 10
_SECONDS_TO_CLEAN_UP = 3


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
    """A line for /bin/sh, and what to call it in a message."""

    line: str
    role: str

    def run(self, variables: Mapping[str, str] | None = None) -> Seconds:
        """Run it to its end. If this is interrupted, nothing that it started stays behind."""
        environment = {**os.environ, **(variables or {})}
        with tempfile.TemporaryFile() as log:
            started, cpu_before = time.perf_counter(), _cpu_seconds_of_children()
            child = subprocess.Popen(
                self._argv(), stdout=log, env=environment, start_new_session=True
            )
            try:
                code = child.wait()
            except BaseException:
                _end_group(child)
                raise
            took = Seconds(time.perf_counter() - started, _cpu_seconds_of_children() - cpu_before)
            self._check(code if code >= 0 else 128 - code, log)
        return took

    def sample(self, source: str, frequency: int | None) -> LiveRun:
        """Run it to its end and count its samples."""
        # While sampling, Ctrl-C goes to the command alone, and a program may exit 0 on it.
        interrupted = 128 + signal.SIGINT
        argv = self._argv(f"trap 'exit {interrupted}' INT; ")
        with tempfile.TemporaryFile() as log:
            ran = sample_command(argv, source=source, frequency=frequency, stdout=log)
            if ran.exit_status == interrupted:
                raise KeyboardInterrupt
            self._check(ran.exit_status, log)
        return ran

    def _argv(self, preamble: str = "") -> list[str]:
        # Repeated runs cannot share one standard input.
        return ["/bin/sh", "-c", f"exec </dev/null 2>&1; {preamble}{self.line}"]

    def _check(self, status: int, log: IO[bytes]) -> None:
        if status:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _SHOWN_BYTES))
            output = os.fsdecode(log.read()).splitlines()[-SHOWN_LINES:]
            raise CommandFailedError(f"{self.role} exited with {status}: {self.line}", output)


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _end_group(leader: "subprocess.Popen[bytes]") -> None:
    """A linker left running, or make deleting its target, would undo our restoring the binary."""
    deadline = time.monotonic() + _SECONDS_TO_CLEAN_UP
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(0.02)
            leader.poll()
            os.killpg(leader.pid, 0)
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
