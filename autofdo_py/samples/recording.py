"""Counting a recording, in one process or in several."""

import operator
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce

from autofdo_py.samples.counter import StepCounter
from autofdo_py.samples.counts import RecordingCounts
from autofdo_py.samples.totals import RawCounts
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.workers import Progress, map_with_progress
from perfparse.errors import PerfDataError
from perfparse.ordering import Sequencer, Step
from perfparse.reader import PathOrStream, Recording, open_recording, recording_size

BYTES_PER_WORKER = 16 << 20
"""With less than this to count, starting a worker costs more than it saves."""


class RecordingError(AutofdoError):
    """A recording cannot be read. The message names it."""


def count_recording(
    source: PathOrStream,
    *,
    pids: Iterable[int] = (),
    comms: Iterable[str] = (),
    jobs: int = 1,
    progress: Progress | None = None,
) -> RecordingCounts:
    """Count the samples of all modules in one pass over a file, a directory or a stream.

    If `pids` or `comms` are given, a process counts while it has one of those ids or names.
    `progress` is called with the total number of bytes read. The result does not depend on `jobs`.
    """
    pids, comms = tuple(pids), tuple(comms)

    def count_share(worker: int, report: Progress) -> tuple[RawCounts, list[str]]:
        with open_recording(source) as recording:
            counter = StepCounter(recording.header, pids, comms)
            # Each worker follows all mappings for itself, which is a small part of the work.
            # So it needs no message from the others, and sees what they see.
            for number, step in enumerate(_steps(recording)):
                counter.process(step, count=number % workers == worker)
                if worker == 0:
                    report(recording.bytes_read)
            return counter.raw_counts(), recording.warnings

    with errors_naming(source):
        size = recording_size(source) if isinstance(source, str | os.PathLike) else 0
        workers = max(min(jobs, size // BYTES_PER_WORKER), 1)
        shares = list(
            map_with_progress(count_share, range(workers), workers, progress or (lambda _: None))
        )
        total: RawCounts = reduce(operator.add, (counts for counts, _ in shares))
        return total.finish(warnings=shares[0][1])


def name_of(source: PathOrStream) -> str:
    """What to call a recording in a message."""
    is_path = isinstance(source, str | os.PathLike)
    return str(source if is_path else getattr(source, "name", "the input"))


@contextmanager
def errors_naming(source: PathOrStream) -> Iterator[None]:
    """Turn a failure to read this recording into a RecordingError."""
    name = name_of(source)
    try:
        yield
    except PerfDataError as error:
        raise RecordingError(f"{name}: {error}") from error
    except OSError as error:
        raise RecordingError(f"cannot read {name}: {error.strerror or error}") from error


def _steps(recording: Recording) -> Iterator[Step]:
    sequencer = Sequencer(recording.header)
    for chunk in recording.chunks():
        yield from sequencer.push(chunk)
    yield from sequencer.finish()
