"""From the sums of sampled evidence to statistics and a verdict."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from autofdo_py.memprof.collect.accesses import AccessReader
from autofdo_py.memprof.collect.log import Records
from autofdo_py.memprof.collect.matching import Numbers
from autofdo_py.memprof.collect.registers import UNSEEN_SAMPLES
from autofdo_py.memprof.fields import LARGEST_VALUE, AccessSource, Statistics, Verdict

_COLD_ACCESSES_PER_BYTE_SECOND = 0.05  # LLVM's rule
_FILLING_ACCESSES_PER_BYTE = 0.25  # negligible over 200 s, but not in a short trial
_FEWEST_SAMPLES = 3


def judge(
    sums: Records,
    accesses: AccessReader,
    cold_seconds: float,
    is_complete: bool,
    unfinished_periods: int = 0,
) -> Numbers:
    """Cold needs an upper bound on the accesses to be low; not cold, only an estimate to be high.

    Unless the records are complete, their absence proves nothing. Each period that a task's end
    cut short may hide as many accesses as a sample stands for, and to any block.
    """
    allowed = _COLD_ACCESSES_PER_BYTE_SECOND * sums["byte_seconds"]
    filling = _FILLING_ACCESSES_PER_BYTE * sums["size"]
    weights = np.maximum(sums["weighted_byte_seconds"] / np.maximum(sums["byte_seconds"], 1e-9), 1)
    further_tasks = max(unfinished_periods - 1, 0)  # `_upper_bound` allows for the first
    unseen_samples = accesses.registers.untraced_samples(weights) + further_tasks
    at_most = unseen_samples * accesses.resolution + np.maximum(
        _upper_bound(sums["possible_accesses"], weights * accesses.resolution),
        _upper_bound(sums["nearby_accesses"], accesses.resolution),
    )
    samples = sums["access_samples"] + sums["pointer_samples"]
    is_brief = sums["lifetime"] < cold_seconds * sums["count"]
    is_busy = (samples >= _FEWEST_SAMPLES) & (sums["likely_accesses"] > allowed)
    is_idle = (at_most < allowed + filling) & (sums["pointer_samples"] == 0) & is_complete
    verdicts = [Verdict.COLD, Verdict.NOT_COLD]
    return np.select([is_idle & ~is_brief, is_brief | is_busy], verdicts, Verdict.UNKNOWN)


def _upper_bound(
    accesses: NDArray[np.float64], per_sample: NDArray[np.float64] | float
) -> NDArray[np.float64]:
    """The one-sided 95% limit of a Poisson count, near enough."""
    spread: NDArray[np.float64] = 2 * np.sqrt(accesses * per_sample)
    return accesses + spread + UNSEEN_SAMPLES * per_sample


def statistics(sums: Records, verdicts: Numbers, sources: AccessSource) -> Iterator[Statistics]:
    """Yield each row in the units of a memory profile."""
    columns = {
        "alloc_count": np.maximum(sums["count"], 1),
        "total_access_count": sums["likely_accesses"],
        "total_size": sums["size"],
        "min_size": sums["min_size"],
        "max_size": sums["max_size"],
        "total_lifetime": 1000 * sums["lifetime"],
        "min_lifetime": 1000 * sums["min_lifetime"],
        "max_lifetime": 1000 * sums["max_lifetime"],
        "verdict": verdicts,
        "sampled_blocks": sums["sampled_blocks"],
        "tracked_byte_ms": 1000 * sums["sampled_byte_seconds"],
        "access_samples": sums["access_samples"],
        "pointer_samples": sums["pointer_samples"],
        "access_sources": np.full(len(sums), sources.value),
    }
    largest = np.nextafter(float(LARGEST_VALUE), 0)
    table = np.column_stack([*columns.values()]).round().clip(max=largest).astype(np.uint64)
    return (dict(zip(columns, row, strict=True)) for row in table.tolist())
