"""Finding the process and the time of SPE records, which need not state either."""

import numpy as np
from numpy.typing import NDArray

from autofdo_py.samples.address_spaces import EMPTY_SPACE
from autofdo_py.samples.processes import Processes
from autofdo_py.samples.search import last_at_or_before
from perfparse.abi import NO_TASK
from perfparse.auxtrace import AuxData, SpeBatch, TimeConversion
from perfparse.chunks import Words
from perfparse.sideband import Switches

SWITCHES_PER_CPU = 1 << 15
"""How many context switches a CPU's SPE data may lag behind."""

_FEW_RECORDS = 16
_NOW = np.uint64(2**64 - 1)
_UNKNOWN = np.array([[0], [NO_TASK]], np.uint64)


class SpeAttribution:
    """Remembers which process ran on each CPU."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._timelines: dict[int, Words] = {}  # a row of times and a row of pids

    def add_switches(self, switches: Switches) -> None:
        """Take the next context switches. Those of one CPU come in time order."""
        for cpu in np.unique(switches.cpus).tolist():
            if cpu != NO_TASK:
                rows = np.flatnonzero(switches.cpus == cpu)
                earlier = self._timelines.get(cpu, _UNKNOWN)[:, 1:][:, -SWITCHES_PER_CPU:]
                new = [switches.times[rows], switches.pids[rows]]
                self._timelines[cpu] = np.concatenate([_UNKNOWN, earlier, new], axis=1)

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
            timelines = [self._timelines.get(cpu, _UNKNOWN) for cpu in cpus.tolist()]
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
