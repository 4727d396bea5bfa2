"""Spreading independent pieces of work over forked processes, and tuning our own processes."""

import gc
import math
import mmap
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from autofdo_py.support.errors import AutofdoError, is_out_of_memory

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[int], None]
"""Is told how much has been done so far."""

MAX_DEFAULT_JOBS = 8

_TICK_SECONDS = 0.1
_TASKS_AHEAD = 2  # so that a worker has its next task when it sends a result
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_KEPT_BYTES = 32 << 20
_OBJECTS_PER_COLLECTION = 200_000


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
    function: Callable[[Item], Result],
    items: Sequence[Item],
    jobs: int,
    tick: Callable[[], None] = lambda: None,
) -> Iterator[Result]:
    """Like `map`, in up to `jobs` processes. While they work, `tick` is called now and then.

    Workers inherit the function and the items by forking, so only results are pickled. Unlike the
    standard pools, this needs no thread, and can stop its workers in the middle of a task.
    """
    if min(jobs, len(items)) <= 1:
        return map(function, items)

    def wait_a_while() -> float:
        tick()
        return _TICK_SECONDS

    return _map_in_processes(function, items, jobs, wait_a_while)


def call_in_worker(function: Callable[[], Result], meanwhile: Callable[[], bool]) -> Result:
    """Call a function in another process, and until it is done take steps of other work here.

    `meanwhile` takes one step, and returns False if there was none left.
    """
    (result,) = _map_in_processes(
        lambda _: function(), [None], 1, lambda: 0 if meanwhile() else _TICK_SECONDS
    )
    return result


def _map_in_processes(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    jobs: int,
    tick: Callable[[], float],
) -> Iterator[Result]:
    """`tick` is called between waits for results, and returns how long the next may last."""
    from multiprocessing.connection import wait

    unsent = iter(range(len(items)))
    seconds = 0.0
    outcomes: dict[int, tuple[Result, Exception | None]] = {}

    def send_task(connection: Any) -> None:
        if (index := next(unsent, None)) is not None:
            connection.send(index)

    # Each worker would copy the free pages that it inherits and uses, and we would keep ours.
    _tell_malloc("malloc_trim", 0)
    with ExitStack() as cleanup:
        connections: list[Any] = [
            _start_worker(lambda index: function(items[index]), cleanup)
            for _ in range(min(jobs, len(items)))
        ]
        try:
            for connection in connections * _TASKS_AHEAD:
                send_task(connection)
            for wanted in range(len(items)):
                while wanted not in outcomes:
                    ready: list[Any] = wait(connections, seconds)
                    for connection in ready:
                        outcomes.update(connection.recv())
                        send_task(connection)
                    seconds = tick()
                result, error = outcomes.pop(wanted)
                if error:
                    break
                yield result
        except (EOFError, OSError) as lost:
            raise AutofdoError("a worker was killed, perhaps for memory; try --jobs 1") from lost
    if error:
        raise error


def map_with_progress(
    function: Callable[[Item, Progress], Result],
    items: Sequence[Item],
    jobs: int,
    progress: Progress,
) -> Iterator[Result]:
    """Like `map_in_workers`. Each call reports its own progress, and `progress` gets the sum."""
    done = memoryview(mmap.mmap(-1, 8 * (len(items) + 1))).cast("q")
    caller = os.getpid()

    def report(index: int, amount: int) -> None:
        done[index] = amount
        if os.getpid() == caller:
            progress(sum(done))

    return map_in_workers(
        lambda index: function(items[index], partial(report, index)),
        range(len(items)),
        jobs,
        lambda: progress(sum(done)),
    )


def _start_worker(task: Callable[[int], object], cleanup: ExitStack) -> "Connection":
    import multiprocessing

    ours, theirs = multiprocessing.Pipe()
    cleanup.enter_context(ours)
    worker = multiprocessing.get_context("fork").Process(target=_serve, args=(task, ours, theirs))
    with theirs:
        try:
            worker.start()
        except OSError as error:
            raise AutofdoError(f"cannot start a worker: {error.strerror}; try --jobs 1") from error
    cleanup.callback(worker.join)
    cleanup.callback(worker.kill)
    return ours


def _serve(task: Callable[[int], object], parents: "Connection", connection: "Connection") -> None:
    import ctypes
    import traceback

    parents.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and stops its workers
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    forgo_blas_threads()
    tune_process()
    gc.freeze()  # a collection would write to all the objects that are shared with the parent
    with suppress(EOFError, ConnectionError):
        while True:
            index = connection.recv()
            try:
                connection.send({index: (task(index), None)})
                continue
            except Exception as error:
                failure: Exception = error
                if is_out_of_memory(error):
                    failure = MemoryError()
                else:
                    error.add_note(traceback.format_exc())
            # Sent only now, since a traceback keeps all the task's memory until its handler ends.
            connection.send({index: (None, failure)})


def tune_process() -> None:
    """Suit the allocators to large temporary arrays and to large trees without cycles.

    This and `forgo_blas_threads` are for the command line and workers, never a caller's process.
    """
    gc.set_threshold(_OBJECTS_PER_COLLECTION, 50)
    # Otherwise glibc hands each large array back to the kernel, which must clear it again.
    _tell_malloc("mallopt", _M_MMAP_THRESHOLD, _KEPT_BYTES // 4)
    _tell_malloc("mallopt", _M_TRIM_THRESHOLD, _KEPT_BYTES)


def _tell_malloc(function: str, *arguments: int) -> None:
    """Call a function that only glibc's allocator has."""
    import ctypes

    if found := getattr(ctypes.CDLL(None), function, None):
        found(*arguments)


def forgo_blas_threads() -> None:
    """Keep NumPy and SciPy, whenever they are imported, from starting threads that only spin.

    The user's commands must not notice. They get `os.environ`, which this bypasses, or are forked.
    """
    if _BLAS_THREADS not in os.environ:
        os.putenv(_BLAS_THREADS, "1")
        os.register_at_fork(after_in_child=lambda: os.unsetenv(_BLAS_THREADS))
