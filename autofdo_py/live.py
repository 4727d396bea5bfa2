"""Sampling a command or a process straight into address counts, with no recording in between."""

import math
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any, Protocol

import pmu
from autofdo_py.aggregate.counts import RecordingCounts
from autofdo_py.aggregate.live import LiveCounter, LiveEvent
from autofdo_py.errors import AutofdoError
from perfparse.header import Header
from perfparse.ordering import Step

# Unlike SIGINT, SIGTERM and SIGPIPE, these do not ask a program to stop.
_CRASHES = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGKILL", "SIGSEGV", "SIGSYS", "SIGTRAP")


class SamplingError(AutofdoError):
    """Sampling could not be set up as asked."""


class CommandError(AutofdoError):
    """The command could not be started."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status
        """As a shell would give: 127 if it was not found, otherwise 126."""


@dataclass(frozen=True)
class LiveRun:
    """One sampled run of a command."""

    counts: RecordingCounts
    exit_status: int
    """128 plus the signal's number if one ended it."""
    source: pmu.Source
    """What was sampled: see its `name` and `description`."""
    cpu_seconds: float
    """User and system time of the command and of the children that it waited for."""

    @property
    def crash(self) -> str | None:
        """The signal of a crash or a kill, as told directly or by a shell in between."""
        return {128 + signal.Signals[name]: name for name in _CRASHES}.get(self.exit_status)


class AccessWatcher(Protocol):
    """Takes samples of a command's accesses to data, beside the counting of its code."""

    def prepare(self, cleanup: ExitStack) -> Mapping[str, str]:
        """Return variables for the command's environment."""

    def follow(self, rounds: Iterable[list[pmu.Chunk]]) -> Iterator[list[pmu.Chunk]]:
        """Pass the rounds on."""

    def observe(self, header: Header, step: Step) -> None:
        """Take the next records."""


def sample_command(
    command: Sequence[str],
    *,
    source: str = "auto",
    event: str | None = None,
    frequency: int | None = None,
    period: int | None = None,
    stdout: int | IO[Any] | None = None,
    watcher: AccessWatcher | None = None,
) -> LiveRun:
    """Run a command to its end, and count the samples of all its threads and children.

    `source` is `auto` or a key of `pmu.SOURCES`. `stdout`, a file or a descriptor, replaces the
    command's standard output. Called from the main thread, it leaves Ctrl-C and SIGTERM to the
    command, and still returns the samples.
    """
    stdout_fd = stdout if stdout is None or isinstance(stdout, int) else stdout.fileno()
    with translating_errors(), ExitStack() as cleanup:
        rate, machine = pmu.Rate(frequency, period), pmu.Machine()
        variables = watcher.prepare(cleanup) if watcher else {}
        with (
            pmu.Command(command, stdout_fd, variables) as child,
            pmu.open_sampler(
                child.pid, pmu.FROM_EXEC, source, rate, machine, event=event, accesses=bool(watcher)
            ) as sampler,
        ):
            counts = count_rounds(sampler, sampler.rounds(child.start()), watcher=watcher)
            ended = child.wait()
    return LiveRun(counts, ended.status, sampler.source, ended.cpu_seconds)


def sample_process(
    pid: int,
    seconds: float = math.inf,
    *,
    source: str = "auto",
    event: str | None = None,
    frequency: int | None = None,
    period: int | None = None,
    on_start: Callable[[pmu.Source], None] = lambda _: None,
) -> RecordingCounts:
    """Count the samples of a running process and its descendants, for a time or until it ends.

    Called from the main thread, it also ends at Ctrl-C or SIGTERM, and still returns the samples.
    """
    with (
        translating_errors(),
        pmu.attach(pmu.ProcessTree(pid), source, pmu.Rate(frequency, period), event) as attached,
    ):
        on_start(attached.sampler.source)
        counts = count_rounds(attached.sampler, attached.rounds(seconds), attached.existing)
    if refused := ", ".join(map(str, sorted(attached.refused))):
        counts.warnings.append(f"left out child processes that only root may sample: {refused}")
    return counts


def process_tree(pid: int) -> list[int]:
    """Return the ids of a process that may be sampled, and of its descendants."""
    with translating_errors():
        return pmu.ProcessTree(pid).pids()


def count_rounds(
    sampler: pmu.Sampler,
    rounds: Iterable[list[pmu.Chunk]],
    existing: bytes = b"",
    watcher: AccessWatcher | None = None,
) -> RecordingCounts:
    """Count all that a sampler's rings deliver. `existing` is from `Sampler.describe`."""
    events = [
        LiveEvent(bytes(each.attr), each.ids, each.name, is_counted=not plan.for_accesses)
        for each, plan in zip(sampler.events, sampler.source.events, strict=True)
    ]
    counter = LiveCounter(events, observe=watcher.observe if watcher else None)
    counter.feed(sampler.preamble() + existing)
    for chunks in watcher.follow(rounds) if watcher else rounds:
        for chunk in chunks:
            counter.feed(chunk.records)
            if chunk.aux:
                counter.feed_aux(chunk.aux, index=chunk.cpu, cpu=chunk.cpu)
        counter.end_round()
    counts = counter.finish()
    return replace(counts, lost=max(counts.lost, sampler.lost()))


@contextmanager
def translating_errors() -> Iterator[None]:
    """Turn the errors of `pmu`, which knows nothing of this package, into ours."""
    try:
        yield
    except pmu.ExecError as error:
        raise CommandError(str(error), error.exit_status) from error
    except pmu.PmuError as error:
        raise SamplingError(str(error)) from error
