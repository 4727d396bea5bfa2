"""Counting recordings on a Dask cluster."""

import functools
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autofdo_py.samples.counts import RecordingCounts
from autofdo_py.samples.perf_data import FAN_IN, Counting, size_of
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.workers import Progress
from perfparse.reader import PathOrStream

CONNECT_SECONDS = 10


class ClusterError(AutofdoError):
    """The cluster cannot be reached, or cannot do the work."""


def count_on_cluster(
    sources: Sequence[PathOrStream], counting: Counting, address: str, progress: Progress | None
) -> RecordingCounts:
    """Run one task for each recording, which the workers must find at the same absolute path."""
    paths = [_absolute(source) for source in sources]
    with _connect(address) as client:
        try:
            return _count_all(client, paths, counting, progress)
        except AutofdoError:
            raise
        except Exception as error:  # whatever another machine raised, or Dask on losing it
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise ClusterError(
                f"the cluster at {address} failed ({cause}); its "
                "scheduler and workers must stay up, and need this version of autofdo-py"
            ) from error


def _absolute(source: PathOrStream) -> str:
    if not isinstance(source, str | os.PathLike):
        raise ClusterError("a cluster cannot read a stream; give the path of each recording")
    return str(Path(source).absolute())


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise ClusterError("a scheduler needs Dask: pip install 'autofdo-py[cluster]'") from error
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError) as error:
        raise ClusterError(f"cannot reach a Dask scheduler at {address}: {error}") from error


def _count_all(
    client: Any, paths: list[str], counting: Counting, progress: Progress | None
) -> RecordingCounts:
    from distributed import KilledWorker, as_completed

    # Impure, since a file may have changed since another job counted it.
    level = client.map(
        functools.partial(_count, counting, _version()), paths, key="count", pure=False
    )
    path_of = {future.key: path for future, path in zip(level, paths, strict=True)}
    # Only `finished` keeps the leaves, so the cluster frees each once it has been added.
    finished = as_completed(level, loop=client.loop)  # type: ignore[no-untyped-call]
    while len(level) > 1:
        groups = [level[at : at + FAN_IN] for at in range(0, len(level), FAN_IN)]
        level = client.map(RecordingCounts.sum, groups, priority=1, pure=False)
        del groups
    done = 0
    try:
        for future in finished:
            if future.status == "error":
                future.result()
            if progress:
                progress(done := done + size_of(path_of[future.key]))
        total: RecordingCounts = level[0].result()
    except KilledWorker as error:
        raise ClusterError(
            f"workers died again and again on {path_of.get(error.task, 'the sums')}; "
            "give them more memory"
        ) from error
    return total


def _count(counting: Counting, client_version: str, path: str) -> RecordingCounts:
    if _version() != client_version:
        raise ClusterError(f"a worker has autofdo-py {_version()}; install {client_version} there")
    return counting.count(path)


@functools.cache
def _version() -> str:
    return version("autofdo-py")
