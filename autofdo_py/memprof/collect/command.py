"""Running a command for its memory profile and its address counts at once."""

import os
import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autofdo_py.memprof.collect.building import ShimError, build_shim
from autofdo_py.memprof.collect.collector import Collector
from autofdo_py.memprof.collect.contexts import ContextNamer
from autofdo_py.memprof.collect.eligibility import check_program
from autofdo_py.memprof.collect.log import Records
from autofdo_py.memprof.collect.operands import ARCHITECTURES
from autofdo_py.memprof.collect.verdicts import judge, statistics
from autofdo_py.memprof.llvm_rule import COLD_SECONDS
from autofdo_py.memprof.model import MemoryProfile, Stack
from autofdo_py.profile.producer import newest_gcc_release
from autofdo_py.samples.counts import RecordingCounts
from autofdo_py.samples.live import LiveRun, sample_command
from autofdo_py.support.paths import StrPath

_TOLERATED_LOSS = 0.02


@dataclass(frozen=True)
class MemoryRun:
    """One run of a command, with its allocations."""

    run: LiveRun
    memory: MemoryProfile
    """If it has no contexts, the last of the notes says why."""
    notes: list[str]
    """What the user should know of."""
    built_by: int | None
    """The newest GCC release that built one of the binaries."""


def collect_memory_profile(
    command: Sequence[str],
    *,
    binaries: Sequence[StrPath] = (),
    debug_dirs: Sequence[StrPath] = (),
    cold_seconds: float = COLD_SECONDS,
    **sampling: Any,
) -> MemoryRun:
    """Like `sample_command`, whose keywords it takes, but sample allocations and accesses too.

    Frames are kept if they lie in `binaries`; by default, in any that is not the system's.
    A context is cold only if its blocks live for `cold_seconds` on average.
    """
    if platform.machine() not in ARCHITECTURES:
        raise ShimError(f"allocations can be recorded only on {' and '.join(ARCHITECTURES)}")
    shim = build_shim()
    if command:
        check_program(command[0], shim)
    collector = Collector(shim)
    run = sample_command(command, **sampling, watcher=collector)
    lost = collector.finish()
    join, accesses = collector.join, collector.join.accesses

    namer = ContextNamer(binaries, debug_dirs, shim)
    numbers: dict[Stack, int] = {(): 0}
    stacks = namer.stacks(join.contexts, join.places.files)
    groups = np.array([numbers.setdefault(stack, len(numbers)) for stack in stacks])
    sums = join.evidence.regrouped(groups)
    kept = np.flatnonzero(sums["sampled_blocks"][1:]) + 1

    is_complete = not lost and run.counts.lost <= _TOLERATED_LOSS * run.counts.samples.total()
    # Blocks live on in a process that is left running, and it may yet use them.
    is_whole_run = is_complete and not run.left_running
    verdicts = judge(sums[kept], accesses, cold_seconds, is_whole_run, run.unfinished_periods)
    distinct = list(numbers)
    judged = statistics(sums[kept], verdicts, accesses.sources)
    contexts = dict(zip((distinct[number] for number in kept), judged, strict=True))
    used = {frame.guid for frame in set().union(*contexts)}
    memory = MemoryProfile(contexts, {guid: namer.names[guid] for guid in used})

    notes = namer.notes + _notes(sums, is_complete, lost + run.counts.lost, cold_seconds)
    producers = (each for program in namer.programs for each in program.code.comment_producers)
    run = replace(run, counts=_without(run.counts, os.path.realpath(shim)))
    return MemoryRun(run, memory, notes, newest_gcc_release(producers))


def _notes(sums: Records, is_complete: bool, lost: int, cold_seconds: float) -> list[str]:
    if not sums["sampled_blocks"].any():
        return [
            "no allocation was seen; the program must be linked dynamically, have no allocator "
            "of its own linked in, and be started with LD_PRELOAD left as it is"
        ]
    notes = []
    if not is_complete:
        notes.append(f"{lost:,} records were lost, so totals may be low and nothing is called cold")
    if not sums["sampled_blocks"][1:].any():
        return [*notes, "no allocation came from a program of your own that was built with -g"]
    if (share := sums["size"][0] / max(sums["size"].sum(), 1)) >= 0.01:
        notes.append(f"left out {share:.0%} of the bytes, allocated by no code of your own with -g")
    if (longest := np.nanmax(sums["max_lifetime"])) < cold_seconds:
        notes.append(
            f"nothing can be cold, as no block lived for {cold_seconds:g} s (the longest: "
            f"{longest:.1f} s); --cold-lifetime sets another threshold"
        )
    return notes


def _without(counts: RecordingCounts, path: str) -> RecordingCounts:
    """The counts as if the module at this path had not run."""
    left_out = {key: each for key, each in counts.modules.items() if key[0].path == path}
    samples = Counter(
        {e: int(each.addresses["samples"].sum()) for (_, e), each in left_out.items()}
    )
    modules = {key: each for key, each in counts.modules.items() if key not in left_out}
    return replace(counts, modules=modules, samples=counts.samples - samples)
