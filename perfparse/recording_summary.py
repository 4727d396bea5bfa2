"""What a recording holds, counted without interpreting any address."""

import os
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from perfparse.abi import Misc, Record
from perfparse.chunks import Chunk, Words
from perfparse.header import Header
from perfparse.reader import PathOrStream, open_recording
from perfparse.sample_records import split_samples
from perfparse.sideband import Losses, Mmap, TaskDecoder, losses
from perfparse.spe import aux_data, spe_batches


@dataclass(frozen=True)
class EventSummary:
    """One event as it was recorded; a hybrid CPU has one for each type of core."""

    name: str
    samples: int
    """For Arm SPE, its records."""
    period: int | None
    frequency: int | None


@dataclass
class Summary:
    """Counts of records. The sums are of raw addresses, modulo 2^64, to compare with perf's."""

    samples: int = 0
    branch_entries: int = 0
    mmap: int = 0
    mmap2: int = 0
    spe_records: int = 0
    spe_branch_records: int = 0
    spe_taken_branches: int = 0
    ip_sum: int = 0
    branch_from_sum: int = 0
    branch_to_sum: int = 0
    lost: int = 0
    throttled: int = 0
    events: list[EventSummary] = field(default_factory=list)
    build_ids: dict[str, list[str]] = field(default_factory=dict)
    """In hexadecimal, by path. More than one means that different files had that path."""
    architecture: str | None = None
    warnings: list[str] = field(default_factory=list)


def summarize(source: PathOrStream) -> Summary:
    """Read a whole recording and count its records."""
    summary = Summary()
    samples_by_attr: Counter[int | None] = Counter()
    missing = Losses()
    with open_recording(source) as recording:
        header = recording.header
        for chunk in recording.chunks():
            _add_samples(summary, samples_by_attr, chunk, header)
            _add_mappings(summary, chunk, header)
            if header.spe_attr_index() is not None:
                _add_spe(summary, chunk)
            missing = missing.plus(losses(chunk))
    samples_by_attr[header.spe_attr_index()] += summary.spe_records
    for index, attr in enumerate(header.attrs):
        rates = (None, attr.sample_period) if attr.freq else (attr.sample_period, None)
        summary.events.append(EventSummary(attr.name, samples_by_attr[index], *rates))
    summary.lost, summary.throttled = missing.lost, missing.throttles
    summary.build_ids = {
        path: sorted(each.hex() for each in ids) for path, ids in sorted(header.build_ids.items())
    }
    summary.architecture = header.architecture
    summary.warnings = recording.warnings
    return summary


def _wrapping_sum(total: int, values: Words) -> int:
    return (total + int(values.sum())) % 2**64


def _add_samples(
    summary: Summary, samples_by_attr: Counter[int | None], chunk: Chunk, header: Header
) -> None:
    summary.samples += len(chunk.rows_of(Record.SAMPLE))
    for samples in split_samples(chunk, header):
        samples_by_attr[samples.attr_index] += len(samples)
        summary.ip_sum = _wrapping_sum(summary.ip_sum, samples.ips())
        for stacks in samples.branch_stacks():
            summary.branch_entries += len(stacks.sources)
            summary.branch_from_sum = _wrapping_sum(summary.branch_from_sum, stacks.sources)
            summary.branch_to_sum = _wrapping_sum(summary.branch_to_sum, stacks.targets)


def _add_mappings(summary: Summary, chunk: Chunk, header: Header) -> None:
    summary.mmap += len(chunk.rows_of(Record.MMAP))
    rows = chunk.rows_of(Record.MMAP2)
    summary.mmap2 += len(rows)
    with_build_id = rows[chunk.misc(rows) & Misc.MMAP_BUILD_ID.value != 0]
    for mmap in map(TaskDecoder(header.byte_order).decode, chunk.records(with_build_id)):
        if isinstance(mmap, Mmap) and mmap.build_id:
            header.build_ids.setdefault(os.fsdecode(mmap.name), set()).add(mmap.build_id)


def _add_spe(summary: Summary, chunk: Chunk) -> None:
    for records, rows, _ in spe_batches(aux_data(chunk).payloads):
        taken = records.is_branch & records.retired & ~records.not_taken
        summary.spe_records += len(rows)
        summary.spe_branch_records += int(np.count_nonzero(records.is_branch[rows]))
        summary.spe_taken_branches += int(np.count_nonzero(taken[rows]))
