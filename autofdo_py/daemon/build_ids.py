"""Finding the build ids of sampled files that the mapping records name only by inode."""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

import pmu
from autofdo_py.binary.identity import read_identity
from autofdo_py.daemon.stalls import StallGuard
from autofdo_py.samples.counts import Module
from autofdo_py.support.paths import open_regular

_REMEMBERED_FILES = 4096
_PROCESSES_PER_FILE = 4

_Inode = tuple[int, ...]
"""Device major and minor, and inode number."""


class BuildIdFinder:
    """Remembers what it has read, so that a file is hashed once for as long as it is unchanged."""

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
