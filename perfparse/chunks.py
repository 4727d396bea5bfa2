"""Runs of whole records, and finding where each begins without a Python loop."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfparse.abi import RECORD_HEADER_SIZE, Record
from perfparse.errors import PerfDataError, damaged

MAX_PAYLOAD_BYTES = 1 << 30
"""The limit on one piece of AUX data, which cannot exceed the buffer that perf was given."""

Bytes = NDArray[np.uint8]
Indices = NDArray[np.intp]
Words = NDArray[np.uint64]

_MAX_KNOWN_TYPE = int(max(Record))
# These records are followed by a payload that their size leaves out. Its length opens the body.
_PAYLOAD_LENGTH: dict[int, str] = {Record.AUXTRACE: "Q", Record.HEADER_TRACING_DATA: "I"}


@dataclass
class Chunk:
    """Consecutive records, few enough to stay in the CPU's cache."""

    data: Bytes
    starts: Indices
    byte_order: str
    rounds: int = 0
    """How many FINISHED_ROUND records are among them, or directly follow."""

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def types(self) -> NDArray[np.uint32]:
        """The type of each record."""
        return self.read(self.starts, "u4")

    @cached_property
    def ends(self) -> Indices:
        """Where each record ends, without any payload."""
        sizes: NDArray[np.uint16] = self.read(self.starts + 6, "u2")
        return self.starts + sizes

    def misc(self, rows: Indices) -> NDArray[np.uint16]:
        """The misc field of these records."""
        return self.read(self.starts[rows] + 4, "u2")

    def rows_of(self, *types: Record) -> Indices:
        """The indices of the records of these types, in order."""
        found = [self._rows_by_type[kind] for kind in types if kind in self._rows_by_type]
        return np.sort(np.concatenate(found), kind="stable") if found else self.starts[:0]

    @cached_property
    def _rows_by_type(self) -> dict[int, Indices]:
        present = np.bincount(np.minimum(self.types, _MAX_KNOWN_TYPE + 1)).nonzero()[0].tolist()
        return {kind: (self.types == kind).nonzero()[0] for kind in present}

    def records(self, rows: Indices) -> Iterator[bytes]:
        """The bytes of these records, headers included."""
        view = self.data.data
        for start, end in zip(self.starts[rows].tolist(), self.ends[rows].tolist(), strict=True):
            yield view[start:end].tobytes()

    def read(self, positions: Indices, code: str = "u8") -> NDArray[Any]:
        """The integer at each byte position, which the caller has checked."""
        return self.read_rows(positions, 1, code)[:, 0]

    def read_rows(self, positions: Indices, count: int, code: str = "u8") -> NDArray[Any]:
        """The `count` integers at each byte position, as the rows of a new array."""
        stored = np.dtype(self.byte_order + code)
        size = count * stored.itemsize
        # One overlapping element per byte lets a single gather copy whole rows, aligned or not.
        windows = np.ndarray(max(len(self.data) - size + 1, 0), f"V{size}", self.data, strides=1)
        return windows[positions].view(stored).astype(code, copy=False).reshape(-1, count)

    def body_column(self, rows: Indices, offset: int, code: str = "u8") -> Words:
        """The integer at one offset from the header of each of these records."""
        if not len(rows):
            return np.empty(0, np.uint64)
        positions = self.starts[rows] + (RECORD_HEADER_SIZE + offset)
        require(positions + np.dtype(code).itemsize <= self.ends[rows])
        return self.read(positions, code).astype(np.uint64, copy=False)

    def split(self, row: int) -> tuple[Chunk, Chunk]:
        """The records before this one, and the rest."""
        cut = int(self.starts[row]) if row < len(self) else len(self.data)
        return (
            Chunk(self.data[:cut], self.starts[:row], self.byte_order),
            Chunk(self.data[cut:], self.starts[row:] - cut, self.byte_order),
        )

    @staticmethod
    def join(chunks: Sequence[Chunk]) -> Chunk:
        """One or more chunks, one after the other."""
        bases = np.cumsum([0, *(len(chunk.data) for chunk in chunks[:-1])])
        return Chunk(
            np.concatenate([chunk.data for chunk in chunks]),
            np.concatenate([chunk.starts + at for chunk, at in zip(chunks, bases, strict=True)]),
            chunks[0].byte_order,
        )


def require(fits: NDArray[np.bool_]) -> None:
    """Refuse records that are too short for what they claim to hold."""
    if not fits.all():
        raise damaged("a record is shorter than its contents")


def whole_records(data: Bytes, byte_order: str) -> Chunk:
    """The records at the start of `data`, up to one that is incomplete."""
    guesses, guessed_ends = _guess_records(data, byte_order)
    # A guess that starts where a true record ends is itself true, so guesses are accepted in runs.
    run_lasts = np.append(np.flatnonzero(guessed_ends[:-1] != guesses[1:]), len(guesses) - 1)
    pieces = [guesses[:0]]
    position = 0
    while position < len(data):
        first = guesses.searchsorted(position)
        if first < len(guesses) and guesses[first] == position:
            last = run_lasts[run_lasts.searchsorted(first)]
            pieces.append(guesses[first : last + 1])
            position = int(guessed_ends[last])
        elif (end := position + _record_length(data[position:], byte_order)) <= len(data):
            pieces.append(np.array([position]))
            position = end
        else:
            break
    chunk = Chunk(data[:position], np.concatenate(pieces), byte_order)
    chunk.rounds = len(chunk.rows_of(Record.FINISHED_ROUND))
    return chunk


def _guess_records(data: Bytes, byte_order: str) -> tuple[Indices, Indices]:
    """The start and end of whatever looks like a common record: a low type, a size in words."""
    words = data[: len(data) & ~7].view("<u8")
    # The size is in the top two bytes, which are 0 in user addresses and in most other words.
    # Comparing with a sign also rules out kernel addresses, and only sizes from 32 KiB on.
    indices = np.flatnonzero((words.view("<i8") if byte_order == "<" else words) >= 1 << 48)
    must_be_clear = int.from_bytes(struct.pack(byte_order + "IHH", 0xFFFF_FF80, 0, 7), "little")
    indices = indices[words.take(indices) & np.uint64(must_be_clear) == 0]
    headers = words[indices]
    types = headers.view(byte_order + "u4")[::2]
    starts = indices * 8
    ends = starts + headers.view(byte_order + "u2")[3::4]
    for kind, code in _PAYLOAD_LENGTH.items():
        rows = np.flatnonzero((types == int(kind)) & (ends <= len(data)))
        has_length = ends[rows] - starts[rows] > RECORD_HEADER_SIZE
        lengths = words[indices[rows] + has_length].view(byte_order + code)
        lengths = lengths[:: 8 // lengths.itemsize].astype(np.uint64)
        ends[rows] += np.where(has_length, np.minimum(lengths, len(data)), len(data)).astype(
            np.intp
        )
    common = (ends <= len(data)) & (types != 0)
    return starts[common], ends[common]


def _record_length(data: Bytes, byte_order: str) -> int:
    """The length of the first record with its payload; more than `len(data)` if it is cut."""
    if len(data) < RECORD_HEADER_SIZE:
        return RECORD_HEADER_SIZE
    size: int
    kind, size = struct.unpack_from(byte_order + "I2xH", data.data)
    layout = f"{byte_order}8x{_PAYLOAD_LENGTH.get(kind, '')}"
    if not 0 < kind < 1 << 16 or size < struct.calcsize(layout):
        raise damaged(f"it has a record of type {kind} and size {size}")
    if kind not in _PAYLOAD_LENGTH or size > len(data):
        return size
    payload: int = struct.unpack_from(layout, data.data)[0]
    if payload > MAX_PAYLOAD_BYTES:
        raise PerfDataError(
            f"a record claims {payload} bytes of trace, over the limit of {MAX_PAYLOAD_BYTES}; "
            "the recording is damaged, or needs a smaller AUX buffer (perf record -m)"
        )
    return size + payload
