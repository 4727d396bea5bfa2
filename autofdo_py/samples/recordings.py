"""The entry to this package: any mix of recordings and counts files, read as one sum."""

import io
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path

from autofdo_py.samples.counts import RecordingCounts
from autofdo_py.samples.counts_file import MAGIC, CountsFileError, decode_counts
from autofdo_py.samples.perf_data import (
    Counting,
    RecordingError,
    count_fleet,
    errors_naming,
    name_of,
    sum_as_tree,
)
from autofdo_py.support.workers import Progress, default_jobs
from perfparse import Summary, summarize
from perfparse.reader import PathOrStream


def read_recordings(
    sources: Sequence[PathOrStream],
    *,
    pids: Collection[int] = (),
    comms: Collection[str] = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    keep_going: bool = False,
    progress: Progress | None = None,
) -> RecordingCounts:
    """Count perf.data files, directories or binary streams, for all the modules in them.

    A counts file may take the place of any of them.
    `scheduler` is the address of a Dask cluster to count on. With `keep_going`, an unreadable
    recording is only a warning, unless all are. `progress` is told the bytes read so far.
    """
    counting = Counting(tuple(pids), tuple(comms), keep_going, name_in_warnings=len(sources) > 1)
    is_counted = [_is_counts_file(source) for source in sources]
    counted = list(compress(sources, is_counted))
    recorded = [source for source, done in zip(sources, is_counted, strict=True) if not done]
    if counted and (pids or comms):
        raise RecordingError(
            f"{name_of(counted[0])} holds counts, which are not kept by process; "
            "leave out --pid and --comm"
        )
    if scheduler and recorded:
        from autofdo_py.samples.cluster import count_on_cluster

        total = count_on_cluster(recorded, counting, scheduler, progress)
    else:
        total = count_fleet(recorded, counting, jobs or default_jobs(), progress)
    if counted:
        total += sum_as_tree(_read_counts(source, counting) for source in counted)
    if total.unreadable == len(sources) > 0:
        raise RecordingError(f"no recording could be read; {total.warnings[0]}")
    return total


def _is_counts_file(source: PathOrStream) -> bool:
    """Look at the magic number, where that takes nothing away from a later reader."""
    with suppress(OSError):
        if not isinstance(source, str | os.PathLike):
            return isinstance(source, io.BufferedReader) and source.peek().startswith(MAGIC)
        if Path(source).is_file():
            with Path(source).open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def _read_counts(source: PathOrStream, counting: Counting) -> RecordingCounts:
    try:
        with errors_naming(source):
            data = (
                Path(source).read_bytes()
                if isinstance(source, str | os.PathLike)
                else source.read()
            )
        return decode_counts(data)
    except CountsFileError as error:
        return counting.skip(RecordingError(f"{name_of(source)}: {error}"))


def inspect_recording(source: PathOrStream) -> Summary | RecordingCounts:
    """Count a recording's records and list its events and build ids.

    A counts file has no records, so its counts are returned as they are.
    """
    if _is_counts_file(source):
        return read_recordings([source])
    with errors_naming(source):
        return summarize(source)
