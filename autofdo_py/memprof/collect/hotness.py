"""Totalling the blocks and accesses of each allocation context, and judging whether it is cold."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autofdo_py.memprof.collect.address_candidates import Role
from autofdo_py.memprof.collect.allocation_log import Numbers, Records
from autofdo_py.memprof.collect.data_accesses import UNSEEN_SAMPLES, AccessReader
from autofdo_py.memprof.mem_info import LARGEST_VALUE, AccessSource, Doubt, Statistics, Verdict

NEVER = 2**63 - 1
BLOCK = np.dtype(
    [
        *((name, "i8") for name in ("address", "size", "alloc_time", "free_time", "context")),
        ("weight", "f8"),
    ]
)

# Lifetimes are in seconds. A sampled block is weighted by how many allocations it stands for.
_COLUMNS = {
    "count": np.add,
    "size": np.add,
    "lifetime": np.add,
    "live_count": np.add,
    "live_size": np.add,
    "min_size": np.fmin,
    "max_size": np.fmax,
    "min_lifetime": np.fmin,
    "max_lifetime": np.fmax,
    "byte_seconds": np.add,
    "weighted_byte_seconds": np.add,  # weighted twice, for the mean weight
    "sampled_blocks": np.add,  # unweighted, as are the next three
    "sampled_byte_seconds": np.add,
    "access_samples": np.add,
    "pointer_samples": np.add,
    "likely_accesses": np.add,
    "possible_accesses": np.add,
    "nearby_accesses": np.add,  # to unsampled memory around the blocks, unweighted
}
_EMPTY = np.array(
    tuple(0 if combine is np.add else np.nan for combine in _COLUMNS.values()),
    [(name, "f8") for name in _COLUMNS],
)


class ContextTotals:
    """A row of sums for each context."""

    def __init__(self) -> None:
        self.rows: Records = _EMPTY.repeat(0)

    def add_blocks(self, blocks: Records, end: int) -> None:
        """Count blocks that have been freed, or that were still live at their process's `end`."""
        size, weight = blocks["size"].astype(float), blocks["weight"]
        lifetime = np.maximum(blocks["free_time"].clip(max=end) - blocks["alloc_time"], 0) / 1e9
        is_live = blocks["free_time"] == NEVER
        self._add(
            blocks["context"],
            count=weight,
            size=size * weight,
            lifetime=lifetime * weight,
            live_count=weight * is_live,
            live_size=size * weight * is_live,
            min_size=size,
            max_size=size,
            min_lifetime=lifetime,
            max_lifetime=lifetime,
            byte_seconds=size * lifetime * weight,
            weighted_byte_seconds=size * lifetime * weight**2,
            sampled_blocks=np.ones_like(size),
            sampled_byte_seconds=size * lifetime,
        )

    def add_accesses(self, blocks: Records, accesses: Records) -> None:
        """Count accesses, each beside the block that holds it."""
        blocks, accesses = _once_for_each_context(blocks, accesses)
        is_sure = accesses["role"] != Role.CANDIDATE
        self._add(
            blocks["context"],
            access_samples=accesses["role"] == Role.ACCESSED,
            pointer_samples=accesses["role"] == Role.POINTER_CHASE,
            likely_accesses=accesses["likely"] * blocks["weight"] * is_sure,
            possible_accesses=accesses["at_most"] * blocks["weight"],
        )

    def add_nearby(self, blocks: Records, accesses: Records) -> None:
        """Count accesses that may have been to unsampled blocks of the same contexts as these."""
        blocks, accesses = _once_for_each_context(blocks, accesses)
        self._add(blocks["context"], nearby_accesses=accesses["at_most"])

    def regrouped(self, groups: Numbers) -> Records:
        """The sums with each context put into the group of this number."""
        whole = ContextTotals()
        rows = self.rows[: len(groups)]
        whole._add(groups[: len(rows)], **{name: rows[name] for name in _COLUMNS})
        return whole.rows

    def _add(self, contexts: Numbers, **columns: ArrayLike) -> None:
        if (missing := contexts.max(initial=-1) + 1 - len(self.rows)) > 0:
            self.rows = np.append(self.rows, _EMPTY.repeat(max(missing, len(self.rows) // 2)))
        contexts = np.ascontiguousarray(contexts)
        for name, values in columns.items():
            _COLUMNS[name].at(self.rows[name], contexts, np.asarray(values, float))


def _once_for_each_context(blocks: Records, accesses: Records) -> tuple[Records, Records]:
    """Of the addresses that one sample has in one context, keep that of the strongest role."""
    order = np.lexsort((accesses["role"], blocks["context"], accesses["sample"]))
    samples, contexts = accesses["sample"][order], blocks["context"][order]
    firsts = order[(np.diff(samples, prepend=-1) != 0) | (np.diff(contexts, prepend=-1) != 0)]
    return blocks.take(firsts), accesses.take(firsts)


_COLD_ACCESSES_PER_BYTE_SECOND = 0.05  # LLVM's rule
_FILLING_ACCESSES_PER_BYTE = 0.25  # to initialize a block; this matters only in a short run
_FEWEST_SAMPLES = 3


def judge(
    sums: Records,
    reader: AccessReader,
    cold_seconds: float,
    gap: Doubt | None,
    unfinished_periods: int = 0,
) -> dict[str, NDArray[Any]]:
    """Call a context cold if an upper bound on its accesses is low; not cold if they look high.

    With a `gap` in the records, their absence proves nothing. Each period that a task's end
    cut short may hide as many accesses as a sample stands for, and to any block.
    Returns the fields of the verdict, and of the doubt if that is unknown.
    """
    allowed = _COLD_ACCESSES_PER_BYTE_SECOND * sums["byte_seconds"]
    filling = _FILLING_ACCESSES_PER_BYTE * sums["size"]
    weights = np.maximum(sums["weighted_byte_seconds"] / np.maximum(sums["byte_seconds"], 1e-9), 1)
    further_tasks = max(unfinished_periods - 1, 0)  # `_upper_bound` allows for the first
    unseen_samples = reader.registers.untraced_samples(weights) + further_tasks
    at_most = unseen_samples * reader.accesses_per_sample + np.maximum(
        _upper_bound(sums["possible_accesses"], weights * reader.accesses_per_sample),
        _upper_bound(sums["nearby_accesses"], reader.accesses_per_sample),
    )
    samples = sums["access_samples"] + sums["pointer_samples"]
    is_short_lived = sums["lifetime"] < cold_seconds * sums["count"]
    is_busy = (samples >= _FEWEST_SAMPLES) & (sums["likely_accesses"] > allowed)
    is_idle = (at_most < allowed + filling) & (sums["pointer_samples"] == 0)
    is_cold = is_idle & ~is_short_lived & (gap is None)
    is_not_cold = is_short_lived | is_busy
    # The upper bound if no sample at all had been near the context.
    at_best = UNSEEN_SAMPLES * weights * reader.accesses_per_sample
    with_tasks = at_best + further_tasks * reader.accesses_per_sample
    doubts = {
        gap or 0: is_idle,
        Doubt.FEW_SAMPLES: samples > 0,
        Doubt.TOO_SMALL: at_best >= allowed + filling,
        Doubt.SHORT_TASKS: with_tasks >= allowed + filling,
    }
    doubt = np.select([*doubts.values()], [*doubts], Doubt.NEAR_SAMPLES) * ~(is_cold | is_not_cold)
    seconds = (at_best - filling) / (_COLD_ACCESSES_PER_BYTE_SECOND * np.maximum(sums["size"], 1))
    verdict = np.select([is_cold, is_not_cold], [Verdict.COLD, Verdict.NOT_COLD], Verdict.UNKNOWN)
    needed = np.where(doubt == Doubt.TOO_SMALL, np.ceil(1000 * seconds), 0)
    return {"verdict": verdict, "doubt": doubt, "needed_lifetime": needed}


def _upper_bound(
    accesses: NDArray[np.float64], per_sample: NDArray[np.float64] | float
) -> NDArray[np.float64]:
    """The one-sided 95% limit of a Poisson count, near enough."""
    spread: NDArray[np.float64] = 2 * np.sqrt(accesses * per_sample)
    return accesses + spread + UNSEEN_SAMPLES * per_sample


def statistics(
    sums: Records, judged: dict[str, NDArray[Any]], sources: AccessSource
) -> Iterator[Statistics]:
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
        **judged,
        "live_count": sums["live_count"],
        "live_size": sums["live_size"],
        "sampled_blocks": sums["sampled_blocks"],
        "tracked_byte_ms": 1000 * sums["sampled_byte_seconds"],
        "access_samples": sums["access_samples"],
        "pointer_samples": sums["pointer_samples"],
        "access_sources": np.full(len(sums), sources.value),
    }
    largest = np.nextafter(float(LARGEST_VALUE), 0)
    table = np.column_stack([*columns.values()]).round().clip(max=largest).astype(np.uint64)
    return (dict(zip(columns, row, strict=True)) for row in table.tolist())
