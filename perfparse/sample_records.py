"""SAMPLE records as NumPy columns."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfparse.abi import NO_TASK, RECORD_HEADER_SIZE, Branch, Field, Misc, ReadFormat, Record
from perfparse.chunks import Chunk, Indices, Words, require
from perfparse.errors import damaged
from perfparse.header import Attr, Header, bit_field_shift

_BATCH_ENTRIES = 96 << 10  # so that the columns of a batch stay in the CPU's cache
_ENTRY_WORDS = 3
_WRONG_PATH = 1  # PERF_BR_SPEC_WRONG_PATH


class BranchStacks(NamedTuple):
    """The stacks of some samples, end to end, each with its newest entry first."""

    samples: Indices
    """Which sample each stack belongs to. Empty stacks are left out."""
    depths: Indices
    sources: Words
    targets: Words
    flags: Words
    byte_order: str

    def mispredicted(self) -> Words:
        """1 for each entry that was mispredicted, else 0."""
        return self._flag(0, 1)

    def without_wrong_path(self) -> "BranchStacks":
        """Drop the branches that never retired, which AMD's LbrExtV2 can report."""
        spec_mask = np.uint64(3 << bit_field_shift(24, 2, self.byte_order))
        if not np.bitwise_or.reduce(self.flags) & spec_mask:
            return self
        kept = self._flag(24, 2) != _WRONG_PATH
        depths = np.add.reduceat(kept, np.cumsum(self.depths) - self.depths, dtype=np.intp)
        entries = self.sources[kept], self.targets[kept], self.flags[kept]
        return BranchStacks(self.samples[depths > 0], depths[depths > 0], *entries, self.byte_order)

    def _flag(self, first_bit: int, width: int) -> Words:
        shift = bit_field_shift(first_bit, width, self.byte_order)
        shifted = self.flags >> np.uint64(shift) if shift else self.flags
        return shifted & np.uint64((1 << width) - 1)


class Samples:
    """The samples of one event in one chunk. Columns are decoded when asked for."""

    def __init__(self, chunk: Chunk, rows: Indices, attr_index: int, attr: Attr) -> None:
        self.rows = rows
        self.attr_index = attr_index
        self.attr = attr
        self._chunk = chunk
        self._starts = chunk.starts[rows]
        self._ends = chunk.ends[rows]
        self._offsets = {
            field: RECORD_HEADER_SIZE + 8 * i for i, field in enumerate(attr.head_fields())
        }
        self._head_size = RECORD_HEADER_SIZE + 8 * len(self._offsets)
        self._require(self._starts + self._head_size)

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, kept: NDArray[np.bool_]) -> "Samples":
        """Some of the samples."""
        return Samples(self._chunk, self.rows[kept], self.attr_index, self.attr)

    def ips(self) -> Words:
        """The sampled addresses."""
        return self._column(Field.IP, 0)

    def pids(self) -> Words:
        """The processes, or NO_TASK if they were not recorded."""
        return self._column(Field.TID, NO_TASK, "u4")

    def times(self) -> Words:
        """The times, or 0 if they were not recorded."""
        return self._column(Field.TIME, 0)

    def data_addresses(self) -> Words:
        """What the sampled instructions touched, or 0 if that was not recorded."""
        return self._column(Field.ADDR, 0)

    def periods(self) -> Words:
        """How many events each sample stands for."""
        return self._column(Field.PERIOD, 1 if self.attr.freq else self.attr.sample_period)

    def in_guest(self) -> NDArray[np.bool_]:
        """Which samples were taken in a virtual machine, whose addresses are its own."""
        return self._chunk.misc(self.rows) & Misc.CPUMODE_MASK.value >= Misc.GUEST_KERNEL.value

    def branch_stacks(self) -> Iterator[BranchStacks]:
        """Yield the branch stacks, in batches."""
        if not self.attr.sample_type & Field.BRANCH_STACK:
            return
        hw_index_size = 8 * bool(self.attr.branch_sample_type & Branch.HW_INDEX)
        depths = self._count(self._after_raw, 8 * _ENTRY_WORDS)
        samples = np.argsort(depths, kind="stable")[np.count_nonzero(depths == 0) :]
        depths, positions = depths[samples], self._after_raw[samples] + 8 + hw_index_size
        require(positions + 8 * _ENTRY_WORDS * depths <= self._ends[samples])
        for batch in _runs(np.cumsum(depths) // _BATCH_ENTRIES):
            # Stacks of one depth are copied by one gather.
            groups = [
                self._chunk.read_rows(positions[batch][run], _ENTRY_WORDS * depths[batch][run][0])
                .reshape(-1, _ENTRY_WORDS)
                .T
                for run in _runs(depths[batch])
            ]
            columns = np.empty((_ENTRY_WORDS, depths[batch].sum()), np.uint64)
            sources, targets, flags = np.concatenate(groups, axis=1, out=columns)
            yield BranchStacks(
                samples[batch], depths[batch], sources, targets, flags, self._chunk.byte_order
            )

    def user_register(self, number: int) -> Words:
        """One user-mode register that the event records; 0 for samples without registers."""
        earlier = (self.attr.sample_regs_user & ((1 << number) - 1)).bit_count()
        return self._optional_word(self._after_raw, 8 + 8 * earlier)

    def user_stack_word(self, index: int) -> Words:
        """One word of the user stack dump, or 0. For events without branch stacks."""
        positions = self._after_raw
        if self.attr.sample_type & Field.REGS_USER:
            has_registers = self._word(positions) != 0
            positions = positions + 8 + has_registers * 8 * self.attr.sample_regs_user.bit_count()
        sizes = self._count(positions, 1)
        # The dump has a fixed size, and after it comes the number of bytes that were filled in.
        filled = self._optional_word(positions, 8 + sizes)
        end = 8 * (index + 1)
        return np.where(filled >= end, self._optional_word(positions, end), np.uint64(0))

    @cached_property
    def _after_raw(self) -> Indices:
        """Where READ, CALLCHAIN and RAW end."""
        positions = self._starts + self._head_size
        if self.attr.sample_type & Field.READ:
            layout = self.attr.read_format
            times = layout & (ReadFormat.TOTAL_TIME_ENABLED | ReadFormat.TOTAL_TIME_RUNNING)
            value_size = 8 + 8 * (layout & (ReadFormat.ID | ReadFormat.LOST)).bit_count()
            if layout & ReadFormat.GROUP:
                positions += 8 + value_size * self._count(positions, value_size)
            else:
                positions += value_size
            positions += 8 * times.bit_count()
        if self.attr.sample_type & Field.CALLCHAIN:
            positions += 8 + 8 * self._count(positions, 8)
        if self.attr.sample_type & Field.RAW:
            self._require(positions + 4)
            positions += self._chunk.read(positions, "u4").astype(np.intp) + 4
        return positions

    def _column(self, field: Field, default: int, code: str = "u8") -> Words:
        if field not in self._offsets:
            return np.full(len(self), default, np.uint64)
        values = self._chunk.read(self._starts + self._offsets[field], code)
        return values.astype(np.uint64, copy=False)

    def _require(self, ends: Indices) -> None:
        require(ends <= self._ends)

    def _word(self, positions: Indices) -> Words:
        self._require(positions + 8)
        return self._chunk.read(positions)

    def _optional_word(self, positions: Indices, distance: Indices | int) -> Words:
        """A word of a field that is only present if its first word, at `positions`, is not 0."""
        return self._word(positions + (self._word(positions) != 0) * distance)

    def _count(self, positions: Indices, item_size: int) -> Indices:
        """The counts at these positions, checked against the room that is left for the items."""
        counts = self._word(positions)
        room = (self._ends - positions - 8) // item_size
        require(counts <= room.view(np.uint64))
        return counts.view(np.intp)


def _runs(values: Indices) -> Iterator[slice]:
    """Yield the stretches of equal values."""
    if len(values):
        cuts = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
        yield from map(slice, [0, *cuts], [*cuts, len(values)])


def split_samples(chunk: Chunk, header: Header) -> list[Samples]:
    """Group a chunk's samples by event, leaving out those whose event cannot be told."""
    rows = chunk.rows_of(Record.SAMPLE)
    if not len(rows):
        return []
    if not header.attrs:
        raise damaged("it has samples of no event")
    real = [index for index, attr in enumerate(header.attrs) if not attr.is_dummy]
    only_index = real[0] if len(real) == 1 else None
    head = header.attrs[0].head_fields()
    id_field = next((field for field in (Field.IDENTIFIER, Field.ID) if field in head), None)
    if id_field is None or len(header.attrs) == 1:
        return [Samples(chunk, rows, only_index or 0, header.attrs[only_index or 0])]
    ids = chunk.body_column(rows, 8 * head.index(id_field))
    return [
        Samples(chunk, rows[group], index, header.attrs[index])
        for owner, group in header.group_by_attr(ids)
        if (index := only_index if owner is None else owner) is not None
    ]
