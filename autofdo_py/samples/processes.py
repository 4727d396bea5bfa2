"""The recent history of every process, so that a sample can find its address space by time."""

import os
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from autofdo_py.samples.address_spaces import EMPTY_SPACE, AddressSpace, last_at_or_before
from autofdo_py.samples.mapped_files import FileTable
from perfparse.abi import NO_TASK
from perfparse.chunks import Indices, Words
from perfparse.sideband import Comm, Exit, Fork, Mmap, Switches, TaskRecord
from perfparse.spe import AuxData, SpeBatch, TimeConversion

SPARE_HISTORY = 1 << 15
"""Changes that are remembered after samples no longer need them, for SPE data, which is late."""

_COMM_BYTES = 15

_State = tuple[int, AddressSpace, bytes]
"""From a time on, a process has an address space and a name."""

_UNKNOWN: _State = (0, EMPTY_SPACE, b"")
_since = itemgetter(0)

SWITCHES_PER_CPU = 1 << 15
"""How many context switches a CPU's SPE data may lag behind."""

_FEW_RECORDS = 16
_NOW = np.uint64(2**64 - 1)
_NO_SWITCHES = np.array([[0], [NO_TASK]], np.uint64)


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


class SpeAttribution:
    """Finds the process and the time of SPE records, which need not state either.

    To that end it remembers which process ran on each CPU.
    """

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._timelines: dict[int, Words] = {}  # a row of times and a row of pids

    def add_switches(self, switches: Switches) -> None:
        """Take the next context switches. Those of one CPU come in time order."""
        for cpu in np.unique(switches.cpus).tolist():
            if cpu != NO_TASK:
                rows = np.flatnonzero(switches.cpus == cpu)
                earlier = self._timelines.get(cpu, _NO_SWITCHES)[:, 1:][:, -SWITCHES_PER_CPU:]
                new = [switches.times[rows], switches.pids[rows]]
                self._timelines[cpu] = np.concatenate([_NO_SWITCHES, earlier, new], axis=1)

    def pids_and_times(
        self, batch: SpeBatch, aux: AuxData, clock: TimeConversion | None
    ) -> tuple[Words, Words]:
        """Trust the record's own thread first, then the CPU's at that time, then the buffer's."""
        ticks = batch.records.timestamp[batch.rows]
        times = np.where(ticks != 0, clock.times(ticks), _NOW) if clock else ticks | _NOW
        # A kernel that does not put the thread into CONTEXTIDR leaves it at 0.
        own_tids = batch.records.tid[batch.rows]
        tids = np.where(own_tids > 0, own_tids.astype(np.uint64), aux.tids[batch.pieces])
        pids = self._processes.pids_of_threads(tids)
        if self._timelines:
            cpus, cpu_of_piece = np.unique(aux.cpus, return_inverse=True)
            timelines = [self._timelines.get(cpu, _NO_SWITCHES) for cpu in cpus.tolist()]
            sizes = np.array([timeline.shape[1] for timeline in timelines])
            since, running = np.concatenate(timelines, axis=1)
            on_cpu = running[last_at_or_before(since, sizes, cpu_of_piece[batch.pieces], times)]
            is_timed = (times != _NOW) & (on_cpu != NO_TASK)
            by_switch = is_timed & (own_tids <= 0)
            if len(rows := np.flatnonzero(is_timed & (own_tids > 0))):
                by_switch[rows] = self._are_host_ids(pids[rows], on_cpu[rows], times[rows])
            pids = np.where(by_switch, on_cpu, pids)
        return pids, times

    def _are_host_ids(self, pids: Words, on_cpu: Words, times: Words) -> NDArray[np.bool_]:
        """Which records name their process as the host does, and not as all other records do.

        CONTEXTIDR holds the id from outside any PID namespace (`contextidr_thread_switch`). Such an
        id is mostly unknown here; if it is another process's by chance, it keeps contradicting the
        context switches.
        """
        differs: NDArray[np.bool_] = pids != on_cpu
        if len(pids) > _FEW_RECORDS and differs.mean() > 0.5:
            return differs
        spaces, indices = self._processes.spaces_at(pids, times)
        return np.array([space is EMPTY_SPACE for space in spaces])[indices]
