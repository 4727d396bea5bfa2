"""Counting perf.data recordings on this machine, with the work divided among processes."""

import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce

from autofdo_py.samples.aggregation import RawCounts, StepCounter
from autofdo_py.samples.counts import RecordingCounts
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.workers import Progress, map_with_progress
from perfparse.errors import PerfDataError
from perfparse.ordering import Sequencer, Step
from perfparse.reader import PathOrStream, Recording, open_recording, recording_size

BYTES_PER_WORKER = 16 << 20
"""With less than this to count, starting a worker costs more than it saves."""

FAN_IN = 8
"""How many counts are added at a time, at each level of the tree."""

_OPENING_BYTES = 2 << 20  # opening a recording takes as long as counting this much of it
_BATCHES_PER_WORKER = 8
_MAX_BATCH_BYTES = 1 << 30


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


@dataclass(frozen=True)
class Counting:
    """What is done to each recording, here or on a cluster."""

    pids: tuple[int, ...]
    comms: tuple[str, ...]
    keep_going: bool
    name_in_warnings: bool

    def count(
        self, source: PathOrStream, jobs: int = 1, progress: Progress | None = None
    ) -> RecordingCounts:
        """Count one recording. One that is skipped adds none of its samples."""
        try:
            counts = count_recording(
                source, pids=self.pids, comms=self.comms, jobs=jobs, progress=progress
            )
        except RecordingError as error:
            return self.skip(error)
        prefix = f"{name_of(source)}: " * self.name_in_warnings
        return replace(counts, warnings=[prefix + warning for warning in counts.warnings])

    def skip(self, error: RecordingError) -> RecordingCounts:
        """What an unreadable recording counts as, if it may be skipped."""
        if not self.keep_going:
            raise error
        return RecordingCounts(unreadable=1, warnings=[f"skipped a recording: {error}"])


def size_of(source: PathOrStream) -> int:
    """The bytes in a recording; 0 for a stream, and for one that will turn out unreadable."""
    with suppress(OSError):
        if isinstance(source, str | os.PathLike):
            return recording_size(source)
    return 0


def count_fleet(
    sources: Sequence[PathOrStream], counting: Counting, jobs: int, progress: Progress | None
) -> RecordingCounts:
    """Give each worker whole recordings, except streams and those worth dividing among all."""
    sized = [(source, size_of(source)) for source in sources]
    work = sum(size + _OPENING_BYTES for _, size in sized)
    workers = max(min(jobs, work // BYTES_PER_WORKER), 1)
    batch_bytes = min(work // (workers * _BATCHES_PER_WORKER), _MAX_BATCH_BYTES)

    def count_batches(batches: list[_Batch], report: Progress) -> Iterator[RecordingCounts]:
        jobs_each = jobs if len(batches) == 1 else 1
        return map_with_progress(
            lambda batch, report: sum_as_tree(_count_in_turn(batch, counting, jobs_each, report)),
            batches,
            workers,
            report,
        )

    def stays_here(recording: tuple[PathOrStream, int]) -> bool:
        source, size = recording
        return not isinstance(source, str | os.PathLike) or 2 * size * workers > work

    def parts() -> Iterator[RecordingCounts]:
        done = 0
        for alone, group in itertools.groupby(sized, stays_here):
            members = list(group)
            batches = [members] if alone else _batches(members, batch_bytes)
            yield from count_batches(batches, _after(done, progress))
            done += sum(size for _, size in members)

    return sum_as_tree(parts())


def sum_as_tree(parts: Iterable[RecordingCounts]) -> RecordingCounts:
    """Add counts in order as they come, so that few are held and each row is sorted few times."""
    levels: list[list[RecordingCounts]] = []
    for part in parts:
        for level in levels:
            level.append(part)
            if len(level) < FAN_IN:
                break
            part = RecordingCounts.sum(level)
            level.clear()
        else:
            levels.append([part])
    return RecordingCounts.sum([part for level in reversed(levels) for part in level])


_Batch = list[tuple[PathOrStream, int]]


def _batches(sized: _Batch, batch_bytes: int) -> list[_Batch]:
    batches: list[_Batch] = []
    room = 0
    for source, size in sized:
        if room <= 0:
            batches.append([])
            room = batch_bytes
        batches[-1].append((source, size))
        room -= size + _OPENING_BYTES
    return batches


def _count_in_turn(
    batch: _Batch, counting: Counting, jobs: int, progress: Progress
) -> Iterator[RecordingCounts]:
    done = 0
    for source, size in batch:
        yield counting.count(source, jobs, _after(done, progress))
        done += size


def _after(earlier: int, progress: Progress | None) -> Progress:
    return lambda done: progress(earlier + done) if progress else None
