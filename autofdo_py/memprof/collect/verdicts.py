"""From the sums of sampled evidence to statistics and a verdict."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autofdo_py.memprof.collect.accesses import UNSEEN_SAMPLES
from autofdo_py.memprof.collect.log import Records
from autofdo_py.memprof.fields import LARGEST_VALUE, AccessSource, Statistics, Verdict

_COLD_ACCESSES_PER_BYTE_SECOND = 0.05  # LLVM's rule
_FILLING_ACCESSES_PER_BYTE = 0.25  # negligible over 200 s, but not in a short trial
_FEWEST_SAMPLES = 3


class Sight(NamedTuple):
    """How well a run's accesses could be seen."""

    sources: AccessSource
    resolution: float
    """The most accesses that one sample stands for."""
    untraced_accesses: float
    """The most that may have gone to any one context unseen."""
    is_complete: bool
    """False if so many records were lost that their absence proves nothing."""


def judge(sums: Records, sight: Sight, cold_seconds: float) -> NDArray[np.int64]:
    """Cold needs an upper bound on the accesses to be low; not cold, only an estimate be high."""
    allowed = _COLD_ACCESSES_PER_BYTE_SECOND * sums["byte_seconds"]
    filling = _FILLING_ACCESSES_PER_BYTE * sums["size"]
    weight = sums["weighted_byte_seconds"] / np.maximum(sums["byte_seconds"], 1e-9)
    at_most = np.maximum(
        _upper_bound(sums["possible_accesses"], np.maximum(weight, 1) * sight.resolution),
        _upper_bound(sums["nearby_accesses"], sight.resolution),
    )
    samples = sums["access_samples"] + sums["pointer_samples"]
    is_brief = sums["lifetime"] < cold_seconds * sums["count"]
    is_busy = (samples >= _FEWEST_SAMPLES) & (sums["likely_accesses"] > allowed)
    is_idle = (at_most + sight.untraced_accesses < allowed + filling) & sight.is_complete
    is_cold = is_idle & ~is_brief & (sums["pointer_samples"] == 0)
    verdicts = [Verdict.COLD, Verdict.NOT_COLD]
    return np.select([is_cold, is_brief | is_busy], verdicts, Verdict.UNKNOWN)


def _upper_bound(
    accesses: NDArray[np.float64], per_sample: NDArray[np.float64] | float
) -> NDArray[np.float64]:
    """The one-sided 95% limit of a Poisson count, near enough."""
    spread: NDArray[np.float64] = 2 * np.sqrt(accesses * per_sample)
    return accesses + spread + UNSEEN_SAMPLES * per_sample


def statistics(sums: Records, sight: Sight, cold_seconds: float) -> Iterator[Statistics]:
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
        "verdict": judge(sums, sight, cold_seconds),
        "sampled_blocks": sums["sampled_blocks"],
        "tracked_byte_ms": 1000 * sums["sampled_byte_seconds"],
        "access_samples": sums["access_samples"],
        "pointer_samples": sums["pointer_samples"],
        "access_sources": np.full(len(sums), sight.sources.value),
    }
    largest = np.nextafter(float(LARGEST_VALUE), 0)
    table = np.column_stack([*columns.values()]).round().clip(max=largest).astype(np.uint64)
    return (dict(zip(columns, row, strict=True)) for row in table.tolist())
