"""Sampling what is already running: a process with its descendants, a cgroup, or everything."""

import errno
import math
import os
import re
import resource
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from perfparse.abi import Record
from pmu.errors import PmuError
from pmu.machine import Machine
from pmu.mappings import process_mappings, threads_of
from pmu.perf_event import EVERY_PROCESS, explain_refusal
from pmu.rate import Rate
from pmu.sampler import NOT_STARTED, RingData, Sampler, open_sampler, records_in

if TYPE_CHECKING:
    import psutil

_MOST_PASSES = 20
_SPARE_DESCRIPTORS = 16
_SECONDS_BETWEEN_LOOKS = 0.05
_FORK_TID_OFFSET = 8


class ProcessTree:
    """A running process that we may sample. A thread's id stands for its process."""

    def __init__(self, pid: int) -> None:
        import psutil

        try:
            status = Path(f"/proc/{pid}/status").read_bytes()
            self.pid = int(re.findall(rb"^Tgid:\s*(\d+)", status, re.MULTILINE)[0])
            self._process = psutil.Process(self.pid)
            Path(f"/proc/{pid}/maps").open("rb").close()
        except PermissionError as error:
            raise PmuError(
                f"process {pid} belongs to another user, or forbids tracing",
                "attach as its user, or as root",
            ) from error
        except (OSError, psutil.Error) as error:
            raise PmuError(f"there is no process {pid}", "find its id with ps or pgrep") from error
        if not process_mappings(self.pid)[1]:
            raise PmuError(
                f"process {pid} has ended, or is a kernel thread", "give a running program"
            )

    def pids(self) -> list[int]:
        """Return the process and its present descendants, other than ourselves."""
        import psutil

        with suppress(psutil.Error):
            found = self._process.children(recursive=True)
            return [self.pid, *(each.pid for each in found if each.pid != os.getpid())]
        return []

    def is_running(self) -> bool:
        """Whether the process has a thread left."""
        return _is_running(self._process)


def running_roots(pids: Iterable[int]) -> tuple[int, ...]:
    """Return those of the processes that are running, and are not children of another of them."""
    parents = {}
    for pid in pids:
        import psutil  # only now, as most commands leave no process behind

        with suppress(psutil.Error):
            if _is_running(process := psutil.Process(pid)):
                parents[pid] = process.ppid()
    return tuple(pid for pid, parent in parents.items() if parent not in parents)


def _is_running(process: "psutil.Process") -> bool:
    """A process whose main thread has ended before the others looks like a zombie."""
    import psutil

    with suppress(psutil.Error):
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False


class Attachment:
    """A sampler that follows a process tree."""

    def __init__(self, tree: ProcessTree, sampler: Sampler, stop_fd: int) -> None:
        self.sampler = sampler
        self.refused: set[int] = set()
        """Descendants that we may not sample."""
        self._stop_fd = stop_fd
        self._early_rounds: list[list[RingData]] = []
        self.pids = self._open_all_tasks(tree)
        """The processes that were running."""
        self.existing = sampler.describe(self.pids)
        """Records for the names and mappings that the processes had."""

    def rounds(self, seconds: float = math.inf) -> Iterator[list[RingData]]:
        """Drain the rings until time is up, the process ends, or we are told to stop."""
        yield from self._early_rounds
        yield from self.sampler.rounds(self._stop_fd, seconds)

    def _open_all_tasks(self, tree: ProcessTree) -> list[int]:
        """Open events on each task that has none, until a fresh list shows no such task.

        A task that was started meanwhile has inherited events if its parent had them by then.
        Just then there is a FORK record for it, and opening more would count it twice.
        """
        pids: dict[int, None] = {}
        covered: set[int] = set()
        for passes_made in range(_MOST_PASSES):
            listed = {tid: pid for pid in tree.pids() for tid in threads_of(pid)}
            pids |= dict.fromkeys(listed.values())
            self._early_rounds.append(self.sampler.drain())
            covered.update(_forked_tasks(self._early_rounds[-1]))
            if not (new := [tid for tid in listed if tid not in covered]):
                break
            events_and_clock = sum(len(event.cpus) for event in self.sampler.source.events) + 1
            _require_descriptors(len(new), events_and_clock)
            for tid in new:
                pid = listed[tid]
                self._open_task(tid, pid, is_required=pid == tree.pid, is_newborn=passes_made > 0)
            covered.update(new)
        return list(pids)

    def _open_task(self, tid: int, pid: int, is_required: bool, is_newborn: bool) -> None:
        try:
            self.sampler.add_task(tid, may_have_inherited=is_newborn)
        except OSError as error:
            if isinstance(error, PermissionError) and not is_required:
                self.refused.add(pid)
            elif error.errno != errno.ESRCH:
                raise explain_refusal(error, self.sampler.events[0].name, Machine()) from error


@contextmanager
def attach(
    tree: ProcessTree, choice: str, rate: Rate, event: str | None = None
) -> Iterator[Attachment]:
    """Start sampling. In the main thread, Ctrl-C, SIGTERM and SIGHUP only end the rounds."""
    with ExitStack() as cleanup:
        stop_fd = cleanup.enter_context(_stop_descriptor(tree))
        # Events on ourselves, which never run, own the rings: so the rings are there before the
        # first task is opened, and outlast every task.
        sampler = cleanup.enter_context(
            open_sampler(0, NOT_STARTED, choice, rate, _machine_of(tree.pid), event=event)
        )
        sampler.retire_events()
        sampler.watch_short_tasks()
        yield Attachment(tree, sampler, stop_fd)


def _machine_of(pid: int) -> Machine:
    """This machine, with the CPUs that the process may use, which need not be ours."""
    cpus: set[int] = set()
    for tid in threads_of(pid):
        with suppress(OSError):
            cpus |= os.sched_getaffinity(tid)
    return Machine(allowed_cpus=frozenset(cpus)) if cpus else Machine()


def _forked_tasks(chunks: list[RingData]) -> list[int]:
    records = records_in(chunks)
    return list(records.body_column(records.rows_of(Record.FORK), _FORK_TID_OFFSET, "u4").tolist())


def _require_descriptors(tasks: int, for_each: int) -> None:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = tasks * for_each + len(list(Path("/proc/self/fd").iterdir())) + _SPARE_DESCRIPTORS
    if needed > limit:
        raise PmuError(
            f"{tasks:,} threads need {for_each} descriptors each, over the limit of {limit:,}",
            f"raise it with `ulimit -n {needed}`, or start the program under `autofdo-py run`",
        )


@contextmanager
def _stop_descriptor(tree: ProcessTree) -> Iterator[int]:
    """Give a descriptor that becomes readable at a signal, or when the process has ended."""
    leaving = threading.Event()

    def stop(*_: object) -> None:
        os.eventfd_write(fd, 1)

    def watch() -> None:
        while tree.is_running() and not leaving.wait(_SECONDS_BETWEEN_LOOKS):
            pass
        stop()

    with ExitStack() as cleanup:
        fd = os.eventfd(0)
        cleanup.callback(os.close, fd)
        if threading.current_thread() is threading.main_thread():
            # Scripts start background jobs with SIGINT ignored, and still expect it to end them.
            is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not is_nohup)):
                cleanup.callback(signal.signal, number, signal.signal(number, stop))
        watcher = threading.Thread(target=watch)
        watcher.start()
        cleanup.callback(watcher.join)
        cleanup.callback(leaving.set)
        yield fd


@contextmanager
def open_machine_sampler(
    choice: str,
    rate: Rate,
    machine: Machine,
    cgroup: Path | None = None,
    *,
    event: str | None = None,
) -> Iterator[Sampler]:
    """Sample all CPUs from now on, or only while they run the cgroup with this folder.

    Idle CPUs give no samples, as they idle in kernel mode. The attr's exclude_idle would add
    nothing to that, and Arm's drivers refuse it.
    """
    everywhere = replace(machine, allowed_cpus=frozenset(machine.online_cpus))
    with ExitStack() as cleanup:
        pid = EVERY_PROCESS
        if cgroup is not None:
            pid = _open_cgroup(cgroup)
            cleanup.callback(os.close, pid)
        sampler = cleanup.enter_context(
            open_sampler(
                pid, NOT_STARTED, choice, rate, everywhere, event=event, is_cgroup=bool(cgroup)
            )
        )
        sampler.enable()
        yield sampler


def running_processes(cgroup: Path | None = None) -> list[int]:
    """Return the ids of all processes, or of those in a cgroup and below it."""
    if cgroup is None:
        import psutil

        return list(psutil.pids())
    pids: set[int] = set()
    for folder, _, _ in os.walk(cgroup):
        with suppress(OSError):  # removed meanwhile
            pids.update(map(int, Path(folder, "cgroup.procs").read_text().split()))
    return sorted(pids)


def _open_cgroup(folder: Path) -> int:
    try:
        (folder / "cgroup.procs").stat()
        return os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise PmuError(
            f"cannot open the cgroup {folder}: {error.strerror}",
            "give its folder, such as /sys/fs/cgroup/system.slice/NAME.service",
        ) from error
