"""The recent history of every process, so that a sample can find its address space by time."""

import os
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from operator import itemgetter

import numpy as np

from autofdo_py.samples.address_spaces import EMPTY_SPACE, AddressSpace
from autofdo_py.samples.modules import FileTable
from autofdo_py.samples.search import last_at_or_before
from perfparse.abi import NO_TASK
from perfparse.chunks import Indices, Words
from perfparse.sideband import Comm, Exit, Fork, Mmap, TaskRecord

SPARE_HISTORY = 1 << 15
"""Changes that are remembered after samples no longer need them, for SPE data, which is late."""

_COMM_BYTES = 15

_State = tuple[int, AddressSpace, bytes]
"""From a time on, a process has an address space and a name."""

_UNKNOWN: _State = (0, EMPTY_SPACE, b"")
_since = itemgetter(0)


class _Process:
    """The states of one pid, of which the first also stands for all earlier times."""

    __slots__ = ("states", "threads")

    def __init__(self, pid: int) -> None:
        self.states = [_UNKNOWN]
        self.threads = {pid}


class Processes:
    """Follows mapping and task records, which must arrive in time order."""

    def __init__(self, pids: Iterable[int], comms: Iterable[str]) -> None:
        self.file_table = FileTable()
        self.kernel = EMPTY_SPACE
        self._wanted_pids = frozenset(pids)
        self._wanted_names = frozenset(os.fsencode(comm)[:_COMM_BYTES] for comm in comms)
        self._processes: dict[int, _Process] = {}
        self._pid_of_thread: dict[int, int] = {}
        self._changes: deque[tuple[int, int, int]] = deque()  # time, pid, tid that ended or -1

    def apply(self, changes: Iterable[tuple[int, TaskRecord]]) -> None:
        """Take in records, each with its time."""
        for time, record in changes:
            if isinstance(record, Mmap):
                self._map(time, record)
            elif isinstance(record, Comm):
                self._rename(time, record)
            elif isinstance(record, Fork):
                self._fork(time, record)
            else:
                self._exit(time, record)

    def forget_before(self, time: int) -> None:
        """Drop the states that had ended by then, and the processes that had exited."""
        while len(self._changes) > SPARE_HISTORY and self._changes[0][0] <= time:
            _, pid, ended_tid = self._changes.popleft()
            process = self._processes[pid]
            del process.states[0]
            if self._pid_of_thread.get(ended_tid) == pid and ended_tid not in process.threads:
                del self._pid_of_thread[ended_tid]
            if not process.threads and len(process.states) == 1:
                del self._processes[pid]

    def pids_of_threads(self, tids: Words) -> Words:
        """The process of each thread."""
        distinct, inverse = _distinct(tids)
        return np.array([self._pid_of_thread.get(t, t) for t in distinct], np.uint64)[inverse]

    def spaces_at(self, pids: Words, times: Words) -> tuple[list[AddressSpace | None], Indices]:
        """Return address spaces and each sample's index among them. None is not selected."""
        distinct, inverse = _distinct(pids)
        earliest, latest = int(times.min()), int(times.max())
        spaces: list[AddressSpace | None] = []
        since: list[int] = []
        sizes = []
        for pid in distinct:
            states = self._states(pid)
            first = bisect_right(states, earliest, lo=1, key=_since) - 1
            states = states[first : bisect_right(states, latest, lo=1, key=_since)]
            since += [0, *map(_since, states[1:])]
            sizes.append(len(states))
            spaces += [space if self._is_selected(pid, name) else None for _, space, name in states]
        return spaces, last_at_or_before(
            np.array(since, np.uint64), np.array(sizes), inverse, times
        )

    def _is_selected(self, pid: int, name: bytes) -> bool:
        if not self._wanted_pids and not self._wanted_names:
            return True
        return pid in self._wanted_pids or name in self._wanted_names

    def _states(self, pid: int) -> list[_State]:
        return self._processes[pid].states if pid in self._processes else [_UNKNOWN]

    def _process(self, pid: int) -> _Process:
        return self._processes.get(pid) or self._processes.setdefault(pid, _Process(pid))

    def _change(
        self, time: int, pid: int, space: AddressSpace, name: bytes, ended_tid: int = -1
    ) -> None:
        states = self._processes[pid].states
        # Made-up records have time 0, whenever they arrive.
        states.append((max(time, states[-1][0]), space, name))
        self._changes.append((time, pid, ended_tid))

    def _map(self, time: int, mmap: Mmap) -> None:
        _, space, name = self._states(mmap.pid)[-1]
        for region in self.file_table.regions(mmap, space):
            if mmap.pid == NO_TASK:
                self.kernel = self.kernel.with_region(region)
            else:
                self._process(mmap.pid)
                space = space.with_region(region)
                self._change(time, mmap.pid, space, name)

    def _rename(self, time: int, comm: Comm) -> None:
        _, space, _ = self._add_thread(comm.pid, comm.tid).states[-1]
        if comm.is_exec or comm.tid == comm.pid:
            self._change(time, comm.pid, EMPTY_SPACE if comm.is_exec else space, comm.name)

    def _fork(self, time: int, fork: Fork) -> None:
        process = self._add_thread(fork.pid, fork.tid)
        if fork.pid != fork.parent_pid and fork.pid == fork.tid:
            process.threads = {fork.tid}
            _, space, name = self._states(fork.parent_pid)[-1]
            self._change(time, fork.pid, space if fork.inherits_mappings else EMPTY_SPACE, name)

    def _exit(self, time: int, ended: Exit) -> None:
        # The mappings stay: the last samples of a task come after its EXIT.
        if process := self._processes.get(ended.pid):
            process.threads.discard(ended.tid)
            _, space, name = process.states[-1]
            self._change(time, ended.pid, space, name, ended.tid)

    def _add_thread(self, pid: int, tid: int) -> _Process:
        process = self._process(pid)
        process.threads.add(tid)
        if tid == pid:
            self._pid_of_thread.pop(tid, None)
        else:
            self._pid_of_thread[tid] = pid
        return process


def _distinct(values: Words) -> tuple[list[int], Indices]:
    """Like np.unique with its inverse, but only the first of each run of equal values is sorted."""
    firsts = np.flatnonzero(np.concatenate([[len(values) > 0], values[1:] != values[:-1]]))
    distinct, inverse = np.unique(values[firsts], return_inverse=True)
    return distinct.tolist(), inverse.repeat(np.diff(firsts, append=len(values)))
