"""Sampling the machine for one window of time, and keying the counts by build id."""

import glob
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

import pmu
from autofdo_py.binary.identity import identity_of
from autofdo_py.daemon.build_ids import BuildIdFinder
from autofdo_py.daemon.config import Config
from autofdo_py.daemon.stalls import StallGuard
from autofdo_py.daemon.store import Window
from autofdo_py.samples.counts import AddressCounts, Event, Module, RecordingCounts
from autofdo_py.samples.live import count_rounds

SAMPLES_PER_SECOND = 20_000
"""The default limit for all CPUs together, which bounds what a window adds to the store."""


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
