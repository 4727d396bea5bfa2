"""Running a whole process, and measuring it together with its workers."""

import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.quality.commands import CommandError

_POLL_SECONDS = 0.005

Gauge = Callable[[psutil.Process], int]


@dataclass(frozen=True)
class Command:
    """A program with its arguments, and the files that are piped into it one after another."""

    words: Sequence[object]
    piped: Sequence[Path] = ()


@dataclass(frozen=True)
class Usage:
    """What one run took."""

    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int
    """The highest sum of the sizes of all its processes; 0 if not watched."""


def measure(command: Command, folder: Path, gauge: Gauge | None) -> Usage:
    """Run a command in a folder, and watch its memory if there is a gauge."""
    words = [str(word) for word in command.words]
    with ExitStack() as resources:
        log = resources.enter_context(tempfile.TemporaryFile())
        stdin = subprocess.DEVNULL
        if command.piped:
            feeder = subprocess.Popen(["cat", *command.piped], stdout=subprocess.PIPE)
            stdin = resources.enter_context(feeder).stdout
        start = time.perf_counter()
        child = subprocess.Popen(
            words, cwd=folder, stdin=stdin, stdout=subprocess.DEVNULL, stderr=log
        )
        peak = _peak_until_exit(child.pid, gauge) if gauge else 0
        _, status, used = os.wait4(child.pid, 0)
        wall = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            said = os.fsdecode(log.read()[-400:])
            raise CommandError(f"{shlex.join(words)} gave {child.returncode}:\n{said}")
    return Usage(wall, used.ru_utime + used.ru_stime, peak)


def proportional_size(process: psutil.Process) -> int:
    """Counts once what forked workers share. Asking for it slows the process."""
    return process.memory_full_info().pss


def resident_size(process: psutil.Process) -> int:
    """Nearly the same for a lone process, which does not notice being asked."""
    return process.memory_info().rss


def _peak_until_exit(pid: int, gauge: Gauge) -> int:
    root = psutil.Process(pid)
    peak, start = 0, time.perf_counter()
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(map(gauge, [root, *root.children(recursive=True)])))
        time.sleep(max(_POLL_SECONDS, (time.perf_counter() - start) / 200))
    return peak
