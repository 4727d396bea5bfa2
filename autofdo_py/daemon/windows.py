"""Sampling the machine for one window of time, and keying the counts by build id."""

import functools
import glob
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import TypeVar

import pmu
from autofdo_py.binary.identity import identity_of, read_identity
from autofdo_py.daemon.config import Config
from autofdo_py.daemon.store import Window
from autofdo_py.samples.counts import AddressCounts, Event, Module, RecordingCounts
from autofdo_py.samples.live import count_rounds
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import open_regular

Item = TypeVar("Item", bound=Hashable)
Result = TypeVar("Result")

_MAX_NEW_STALLS = 3

SAMPLES_PER_SECOND = 20_000
"""The default limit for all CPUs together, which bounds what a window adds to the store."""

_REMEMBERED_FILES = 4096
_PROCESSES_PER_FILE = 4

_Inode = tuple[int, ...]
"""Device major and minor, and inode number."""


class StallGuard:
    """Gives up on a process or a file that does not answer, as on a dead network file system.

    A stalled system call cannot be cancelled, so it is left behind in a thread of its own.
    """

    def __init__(self, seconds: float = 3) -> None:
        self._seconds = seconds
        self._stalled: dict[Hashable, threading.Thread] = {}

    def run(self, work: Callable[[Iterable[Item]], Result], items: Iterable[Item]) -> Result:
        """Return `work(items)`, leaving out each item that it stalls on, or is still stalled on."""
        self._stalled = {item: each for item, each in self._stalled.items() if each.is_alive()}
        items = list(items)
        for _ in range(_MAX_NEW_STALLS):
            pending = [item for item in reversed(items) if item not in self._stalled]
            taken: list[Item] = []
            outcome: Future[Result] = Future()
            arguments = work, _hand_out(pending, taken), outcome
            thread = threading.Thread(target=_settle, args=arguments, daemon=True)
            thread.start()
            seen = 0
            while not wait([outcome], self._seconds).done and (len(taken) > seen or not taken):
                seen = len(taken)
            if outcome.done():
                return outcome.result()
            pending.clear()
            self._stalled[taken[-1]] = thread
        raise AutofdoError("several mapped files do not answer; check the network file systems")


def _hand_out(pending: list[Item], taken: list[Item]) -> Iterator[Item]:
    while pending:
        taken.append(pending.pop())
        yield taken[-1]


def _settle(
    work: Callable[[Iterable[Item]], Result], items: Iterable[Item], outcome: Future[Result]
) -> None:
    try:
        outcome.set_result(work(items))
    except Exception as error:
        outcome.set_exception(error)


class WantedBinaries:
    """The named binaries as they are now: links may point elsewhere after each deployment."""

    def __init__(self, names: Sequence[str], guard: StallGuard) -> None:
        self._patterns = [str(Path(name).absolute()) if "/" in name else name for name in names]
        files = guard.run(_resolve, names)
        self._paths = files.keys()
        self._builds = {*files.values()} - {None}

    def includes(self, module: Module) -> bool:
        if not self._patterns or module.path in self._paths or module.build_id in self._builds:
            return True
        names = module.path, PurePath(module.path).name
        return any(fnmatchcase(name, pattern) for name in names for pattern in self._patterns)


def _resolve(names: Iterable[str]) -> dict[str, bytes | None]:
    """The real path and the build id of each file that the names stand for."""
    paths = (path for name in names for path in (name, *glob.glob(name)))  # noqa: PTH207
    return {os.path.realpath(path): identity_of(path, may_hash=False) for path in paths}


def open_sampler(config: Config) -> AbstractContextManager[pmu.Sampler]:
    """Start sampling. Each window does so anew, which follows CPUs and cgroups that come and go."""
    overhead = pmu.DEFAULT_OVERHEAD
    if config.overhead:  # half is for reading and storing, and rare windows are no harsher
        overhead = min(config.overhead / 2 / config.duty, 5 * config.overhead, 0.5)
    rate = pmu.Rate(config.frequency, config.period, SAMPLES_PER_SECOND, overhead, config.probes)
    return pmu.open_machine_sampler(
        config.pmu, rate, pmu.Machine(), config.cgroup, event=config.event
    )


class WindowSampler:
    """Keeps nothing from one window to the next but file ids, and what has stalled."""

    def __init__(self) -> None:
        self._guard = StallGuard()
        self._build_ids = BuildIdFinder(self._guard)

    def sample(self, config: Config, stop_fd: int) -> tuple[Window, int]:
        """Return a window, cut short if `stop_fd` is readable, and the samples that have no id."""
        wanted = WantedBinaries(config.binaries, self._guard)
        started, deadline = time.time(), time.monotonic() + config.window
        with open_sampler(config) as sampler:
            existing = self._guard.run(sampler.describe, pmu.running_processes(config.cgroup))
            rounds = sampler.rounds(stop_fd, deadline - time.monotonic())
            counts = count_rounds(sampler, rounds, existing, is_wanted=wanted.includes)
        ended = time.time()
        wanted = WantedBinaries(config.binaries, self._guard)  # links may have changed meanwhile
        keyed, unidentified = self._key_by_build(counts, wanted, started)
        return Window(started, ended, keyed), unidentified

    def _key_by_build(
        self, counts: RecordingCounts, wanted: WantedBinaries, started: float
    ) -> tuple[RecordingCounts, int]:
        parts = {key: each for key, each in counts.modules.items() if wanted.includes(key[0])}
        found = self._build_ids.identify({m for m, _ in parts if not m.build_id}, started)
        keyed: dict[tuple[Module, Event], AddressCounts] = {}
        unidentified = 0
        for (module, event), each in parts.items():
            if identity := module.build_id or found.get(module):
                key = Module(module.path, identity, is_copy=module.is_copy), event
                keyed[key] = keyed[key] + each if key in keyed else each
            else:
                unidentified += each.samples
        return replace(counts, modules=keyed, unmapped=counts.unmapped + unidentified), unidentified


class BuildIdFinder:
    """Finds the build ids of sampled files that the mapping records name only by inode.

    It remembers what it has read, so that a file is hashed once for as long as it is unchanged.
    """

    def __init__(self, guard: StallGuard) -> None:
        self._guard = guard
        self._known: dict[tuple[int, ...], bytes | None] = {}

    def identify(self, modules: Collection[Module], since: float) -> dict[Module, bytes]:
        """Return the ids of those files that can be found, and have not changed since then."""
        if len(self._known) > _REMEMBERED_FILES:
            self._known.clear()
        found = self._guard.run(functools.partial(self._at_own_paths, since=since), modules)
        if missing := [module for module in modules if module not in found]:
            users = self._guard.run(_users_of_files, pmu.running_processes())
            found |= self._guard.run(
                functools.partial(self._through_processes, users=users, since=since), missing
            )
        return {module: identity for module, identity in found.items() if identity}

    def _at_own_paths(self, modules: Iterable[Module], since: float) -> dict[Module, bytes | None]:
        found = {}
        for module in modules:
            with suppress(OSError):
                found[module] = self._read_path(module.path, module, since)
        return found

    def _through_processes(
        self,
        modules: Iterable[Module],
        users: dict[_Inode, list[tuple[int, pmu.Mapping]]],
        since: float,
    ) -> dict[Module, bytes | None]:
        """Reaches files that are deleted or in a container, for as long as a process maps them."""
        found = {}
        for module in modules:
            with suppress(OSError):
                opened = (pmu.open_mapped_file(*user) for user in users.get(_inode(module), ()))
                if file := next(filter(None, opened), None):
                    with file:
                        found[module] = self._read(file.fileno(), since)
        return found

    def _read_path(self, path: str, module: Module, since: float) -> bytes | None:
        # Checked before opening too, so that no file that was not sampled is ever opened.
        _require_inode(os.stat(path), module)  # noqa: PTH116
        with open_regular(path) as fd:
            _require_inode(os.fstat(fd), module)
            return self._read(fd, since)

    def _read(self, fd: int, since: float) -> bytes | None:
        status = os.fstat(fd)
        # Inode numbers are reused, so some of the samples may be of what was here before.
        if status.st_ctime >= since and status.st_nlink:
            return None
        key = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        if key not in self._known:
            self._known[key] = read_identity(fd)
        return self._known[key]


def _inode(module: Module) -> _Inode:
    return (module.inode or ())[:3]


def _require_inode(status: os.stat_result, module: Module) -> None:
    if (os.major(status.st_dev), os.minor(status.st_dev), status.st_ino) != _inode(module):
        raise FileNotFoundError(module.path)


def _users_of_files(pids: Iterable[int]) -> dict[_Inode, list[tuple[int, pmu.Mapping]]]:
    users: dict[_Inode, list[tuple[int, pmu.Mapping]]] = defaultdict(list)
    for pid, mapping in _mappings(pids):
        if len(some := users[mapping.major, mapping.minor, mapping.inode]) < _PROCESSES_PER_FILE:
            some.append((pid, mapping))
    return users


def _mappings(pids: Iterable[int]) -> Iterator[tuple[int, pmu.Mapping]]:
    return ((pid, mapping) for pid in pids for mapping in pmu.executable_mappings(pid))
