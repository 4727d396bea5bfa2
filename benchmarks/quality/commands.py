"""Running the outside programs that the benchmark depends on."""

import resource
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class BenchmarkError(Exception):
    """The benchmark cannot go on; the message says why."""


class CommandError(BenchmarkError):
    """An outside program ran and failed."""


@contextmanager
def exiting_on_error() -> Iterator[None]:
    """For a command line: end with the error's message, and no traceback."""
    try:
        yield
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


def run(*command: object, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Run a command and return its standard output."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise BenchmarkError(f"cannot run {words[0]}: {error.strerror}") from error
    if done.returncode:
        raise CommandError(f"{shlex.join(words)} gave {done.returncode}:\n{done.stderr[-4000:]}")
    return done.stdout


def run_timed(*command: object) -> tuple[str, float]:
    """Run a command and return its standard output and its CPU seconds."""
    start = children_cpu_seconds()
    return run(*command), children_cpu_seconds() - start


def children_cpu_seconds() -> float:
    """The CPU time of all the commands that have ended so far, and of their descendants."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
