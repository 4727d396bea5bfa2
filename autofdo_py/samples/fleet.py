"""Counting many recordings as one."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from autofdo_py.samples.counts import RecordingCounts
from autofdo_py.samples.recording import (
    BYTES_PER_WORKER,
    RecordingError,
    count_recording,
    name_of,
)
from autofdo_py.support.workers import Progress, map_with_progress
from perfparse.reader import PathOrStream, recording_size

FAN_IN = 8
"""How many counts are added at a time, at each level of the tree."""

_OPENING_BYTES = 2 << 20  # opening a recording takes as long as counting this much of it
_BATCHES_PER_WORKER = 8
_MAX_BATCH_BYTES = 1 << 30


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
