"""Spreading independent pieces of work over forked processes."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from autofdo_py.errors import AutofdoError

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_DEFAULT_JOBS = 8

_task: Callable[[int], Any]  # set in each worker, never in the parent


def default_jobs() -> int:
    """The CPUs this process may use, by affinity and cgroup quota, up to MAX_DEFAULT_JOBS."""
    return min(len(os.sched_getaffinity(0)), MAX_DEFAULT_JOBS, *_cgroup_quotas(Path("/")))


def _cgroup_quotas(root: Path) -> Iterator[int]:
    """Yield the CPU quota of this process's cgroup and of each ancestor that has one."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            relative = Path(group.lstrip("/"))
            for level in (relative, *relative.parents):
                folder = root / "sys/fs/cgroup" / controllers / level
                with suppress(OSError):
                    quota, period = " ".join((folder / n).read_text() for n in names).split()
                    if quota.isdigit():
                        yield math.ceil(int(quota) / int(period))


def map_in_workers(
    function: Callable[[Item], Result], items: Sequence[Item], jobs: int
) -> Iterator[Result]:
    """Like `map`, in up to `jobs` processes.

    Workers inherit the function and the items by forking, so only results are pickled.
    """
    if min(jobs, len(items)) <= 1:
        yield from map(function, items)
        return

    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        min(jobs, len(items)),
        multiprocessing.get_context("fork"),
        initializer=_adopt,
        initargs=(lambda index: function(items[index]),),
    )
    try:
        yield from pool.map(_perform, range(len(items)))
    except BrokenProcessPool as error:
        raise AutofdoError("a worker was killed, perhaps for memory; try --jobs 1") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _adopt(task: Callable[[int], Any]) -> None:
    global _task
    _task = task


def _perform(index: int) -> Any:
    return _task(index)
