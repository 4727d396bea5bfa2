"""Sampling a command or a process straight into address counts, with no recording in between."""

import math
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any, Protocol

import pmu
from autofdo_py.samples.counts import Module, RecordingCounts
from autofdo_py.samples.live_counter import Descendants, LiveCounter, LiveEvent
from autofdo_py.support.errors import AutofdoError
from perfparse.header import Header
from perfparse.ordering import Step

# Unlike SIGINT, SIGTERM and SIGPIPE, these do not ask a program to stop.
_CRASHES = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGKILL", "SIGSEGV", "SIGSYS", "SIGTRAP")
_STOP_REQUESTS = (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGQUIT, signal.SIGTERM)

# A daemon forks a second time just after the command has ended, and only then has its final id.
_LINGER_SECONDS = 0.2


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
    left_running: tuple[int, ...] = ()
    """The processes that went on after the command's end, without their own descendants."""
    unfinished_periods: int = 0
    """Tasks whose last period, or only one, could not end in a sample."""
    program: str = "the command"
    """The command's first word."""

    @property
    def has_failed(self) -> bool:
        """Whether the command neither succeeded nor died of a request to stop."""
        return self.exit_status not in (0, *(128 + number for number in _STOP_REQUESTS))

    @property
    def crash(self) -> str | None:
        """The signal of a crash or a kill, as told directly or by a shell in between."""
        return {128 + signal.Signals[name]: name for name in _CRASHES}.get(self.exit_status)

    @property
    def failure(self) -> str | None:
        """How the command failed, for the user to read."""
        how = f"died of {self.crash}" if self.crash else f"failed with status {self.exit_status}"
        return f"{self.program} {how}" if self.has_failed else None


class AccessWatcher(Protocol):
    """Takes samples of a command's accesses to data, beside the counting of its code."""

    def prepare(self, cleanup: ExitStack) -> Mapping[str, str]:
        """Return variables for the command's environment."""

    def follow(self, rounds: Iterable[list[pmu.RingData]]) -> Iterator[list[pmu.RingData]]:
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
    overhead: float = pmu.DEFAULT_OVERHEAD,
    probes: bool = True,
    stdout: int | IO[Any] | None = None,
    watcher: AccessWatcher | None = None,
) -> LiveRun:
    """Run a command to its end, and count the samples of all its threads and children.

    `source` is `auto` or a key of `pmu.SOURCES`. `overhead` is the slow-down that samples and
    breakpoint `probes` may cause. `stdout`, a file or a descriptor, replaces the command's standard
    output. Called from the main thread, it leaves Ctrl-C and other signals to the command, and
    still returns the samples.
    """
    stdout_fd = stdout if stdout is None or isinstance(stdout, int) else stdout.fileno()
    with translating_errors(), ExitStack() as cleanup:
        rate, machine = pmu.Rate(frequency, period, overhead=overhead, probes=probes), pmu.Machine()
        variables = watcher.prepare(cleanup) if watcher else {}
        with (
            pmu.Command(command, stdout_fd, variables) as child,
            pmu.open_sampler(
                child.pid, pmu.FROM_EXEC, source, rate, machine, event=event, accesses=bool(watcher)
            ) as sampler,
        ):
            short_tasks, descendants = sampler.watch_short_tasks(), Descendants([child.pid])
            rounds = _rounds_from_start(child, sampler)
            counts = count_rounds(sampler, rounds, watcher=watcher, descendants=descendants)
            ended = child.wait()
    left_running = pmu.running_roots(descendants.living())
    return LiveRun(
        replace(counts, left_running=len(left_running)),
        ended.status,
        sampler.source,
        ended.cpu_seconds,
        left_running,
        short_tasks.unfinished_periods,
        command[0],
    )


def _rounds_from_start(child: pmu.Command, sampler: pmu.Sampler) -> Iterator[list[pmu.RingData]]:
    """The command starts only when the first round is asked for, so its reader is ready by then."""
    yield from sampler.rounds(child.start(), linger_seconds=_LINGER_SECONDS)


def describe_left_running(pids: Sequence[int]) -> str:
    """Tell the user of processes that have outlived the sampling, such as a daemon."""
    others = f" (as well as {len(pids) - 1:,} more)" if pids[1:] else ""
    return (
        f"process {pids[0]} goes on in the background{others}, and the rest of its work is not "
        f"sampled; `autofdo-py attach {pids[0]}` samples it, or keep the program in the foreground"
    )


def sample_process(
    pid: int,
    seconds: float = math.inf,
    *,
    source: str = "auto",
    event: str | None = None,
    frequency: int | None = None,
    period: int | None = None,
    overhead: float = pmu.DEFAULT_OVERHEAD,
    probes: bool = True,
    on_start: Callable[[pmu.Source], None] = lambda _: None,
) -> RecordingCounts:
    """Count the samples of a running process and its descendants, for a time or until it ends.

    Called from the main thread, it also ends at Ctrl-C or SIGTERM, and still returns the samples.
    """
    with translating_errors():
        tree = pmu.ProcessTree(pid)
        with pmu.attach(
            tree, source, pmu.Rate(frequency, period, overhead=overhead, probes=probes), event
        ) as attached:
            on_start(attached.sampler.source)
            rounds, family = attached.rounds(seconds), Descendants(attached.pids)
            counts = count_rounds(attached.sampler, rounds, attached.existing, descendants=family)
    if not tree.is_running():
        left_running = pmu.running_roots(family.living())
        counts = replace(counts, left_running=len(left_running))
        if left_running:
            counts.warnings.append(describe_left_running(left_running))
    if refused := ", ".join(map(str, sorted(attached.refused))):
        counts.warnings.append(f"left out child processes that only root may sample: {refused}")
    return counts


def process_tree(pid: int) -> list[int]:
    """Return the ids of a process that may be sampled, and of its descendants."""
    with translating_errors():
        return pmu.ProcessTree(pid).pids()


def count_rounds(
    sampler: pmu.Sampler,
    rounds: Iterable[list[pmu.RingData]],
    existing: bytes = b"",
    watcher: AccessWatcher | None = None,
    descendants: Descendants | None = None,
    is_wanted: Callable[[Module], bool] = lambda _: True,
) -> RecordingCounts:
    """Count what a sampler's rings deliver. `existing` is from `Sampler.describe`.

    `descendants` are the processes to keep to, should the sampler widen to whole CPUs. Probes, if
    the source leaves time for them, keep to the files that are wanted.
    """
    events = [
        LiveEvent(bytes(each.attr), each.ids, each.name, is_counted=plan.is_counted)
        for each, plan in zip(sampler.events, sampler.source.events, strict=True)
    ]
    observe = watcher.observe if watcher else None
    counter = LiveCounter(events, observe=observe, descendants=descendants)
    counter.feed(sampler.preamble() + existing)
    prober = None
    with ExitStack() as cleanup:
        if sampler.source.probe_overhead:
            from autofdo_py.samples.probes.prober import Prober  # which loads capstone

            def is_ours(pid: int) -> bool:
                return not (descendants and sampler.is_widened) or descendants.includes(pid)

            sampler.interlude = prober = Prober(
                sampler.source, cleanup, is_ours, is_wanted, not descendants
            )
        for chunks in watcher.follow(rounds) if watcher else rounds:
            if descendants:
                descendants.are_among_others = sampler.is_widened
            for chunk in chunks:
                counter.feed(chunk.records)
                if chunk.aux:
                    counter.feed_aux(chunk.aux, index=chunk.cpu, cpu=chunk.cpu)
            counter.end_round()
    counts = counter.finish()
    counts = prober.added_to(counts) if prober else counts
    if tasks := sampler.short_tasks:
        missed_ns = tasks.missed_ns(
            counts.samples.total() + (prober.discarded_samples if prober else 0)
        )
        counts = replace(counts, cpu_ns=tasks.cpu_ns(), missed_ns=missed_ns)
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
