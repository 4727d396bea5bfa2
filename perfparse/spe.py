"""Arm Statistical Profiling Extension: from the bytes of an AUX stream to columns of records.

A packet's length is known only from its header, so finding packets is a serial walk. To give
NumPy wide arrays, the stream is cut into lanes that are all walked at once: see `_packet_offsets`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from perfparse.abi import Record
from perfparse.byte_reader import ByteReader
from perfparse.chunks import Chunk, Indices, Words
from perfparse.errors import damaged

_Bytes = NDArray[np.uint8]
_Offsets = NDArray[np.signedinteger]

_PADDING, _END, _TIMESTAMP = 0x00, 0x01, 0x71
_PC, _TARGET, _DATA_ADDRESS = 0xB0, 0xB1, 0xB2
_BRANCH_OPERATION = 0x4A
_CONTEXT, _CONTEXT_MASK = 0x64, 0xFE  # CONTEXTIDR of EL1 or EL2
_EVENTS, _EVENTS_MASK = 0x42, 0xCF  # four sizes; all the bits used here are in the first byte
_EXTENDED, _FIRST_WITH_PAYLOAD = 0x20, 0x40
_UNKNOWN = 0xFF

# The first byte of an extended header is stepped over as a packet of its own.
_PACKET_BYTES = bytes(
    1 if header < _FIRST_WITH_PAYLOAD else 1 + (1 << (header >> 4 & 3)) for header in range(256)
)
_LONGEST_PACKET = max(_PACKET_BYTES)

_BLOCK_BYTES = 512 << 10  # keeps the work in the cache; also the limit on a record's length
_LANE_BYTES = 768
_SETTLING_BYTES = 32
_STEPS_PER_CHECK = 4

ARM_SPE = 4
"""The kind of trace in AUXTRACE_INFO."""

_AUX_BATCH_BYTES = 2 << 20
# Payloads can be tiny, so they are decoded together with this record after each. Its padding
# completes any packet that was cut, and its impossible PC replaces that of an unfinished record.
_SEPARATOR_PC = 0x00FF_FFFF_FFFF_FFFD
_SEPARATOR = bytes(9) + b"\xb0" + _SEPARATOR_PC.to_bytes(8, "little") + b"\x01"


@dataclass(frozen=True)
class SpeRecords:
    """One row per record. An address or timestamp that the record lacks is 0."""

    pc: NDArray[np.uint64]
    target: NDArray[np.uint64]
    """Hardware may give one for a branch that was not taken, too."""
    data_address: NDArray[np.uint64]
    """What a load or store touched, with any tag in the top byte."""
    is_branch: NDArray[np.bool_]
    retired: NDArray[np.bool_]
    not_taken: NDArray[np.bool_]
    mispredicted: NDArray[np.bool_]
    timestamp: NDArray[np.uint64]
    """In counter ticks, not nanoseconds."""
    tid: NDArray[np.int32]
    """From the context packet, or -1."""
    consumed: int
    """Bytes of whole records and the padding after them; the rest begins an unfinished record."""

    def __len__(self) -> int:
        return len(self.pc)


def decode_spe(payload: bytes | bytearray | memoryview | _Bytes) -> SpeRecords:
    """Decode the whole records in `payload`, which starts at a record or at padding.

    Any bytes decode: unknown packets are skipped, as is 512 KiB in which no record ends.
    """
    stream = np.frombuffer(payload, np.uint8)
    blocks = []
    consumed = 0
    while True:
        block = stream[consumed : consumed + _BLOCK_BYTES]
        blocks.append(_decode_block(block.tobytes()))
        if consumed + len(block) == len(stream):
            consumed += blocks[-1].consumed
            break
        consumed += blocks[-1].consumed or len(block)
    columns = {
        field.name: np.concatenate([getattr(block, field.name) for block in blocks])
        for field in fields(SpeRecords)
        if field.name != "consumed"
    }
    return SpeRecords(**columns, consumed=consumed)


def _decode_block(block: bytes) -> SpeRecords:
    padded = block + bytes(_LONGEST_PACKET)
    word_at = np.ndarray(len(block) + 1, "<u8", padded, strides=(1,))
    offsets = _packet_offsets(block)
    headers = np.frombuffer(block, np.uint8).take(offsets)

    # An extended header with index bits set makes the next packet one that is not used here.
    extended = (headers[:-1] > _EXTENDED) & (headers[:-1] < _FIRST_WITH_PAYLOAD)
    headers[1:][extended & (headers[1:] >= _FIRST_WITH_PAYLOAD)] = _UNKNOWN

    closes = (headers == _END) | (headers == _TIMESTAMP)
    if len(offsets) and offsets[-1] + _PACKET_BYTES[headers[-1]] > len(block):
        closes[-1] = False
    closers = np.flatnonzero(closes)
    whole = int(closers[-1]) + 1 if len(closers) else 0
    unfinished = offsets[whole:][headers[whole:] != _PADDING]
    headers = headers[:whole]
    record_of_packet = np.repeat(np.arange(len(closers)), np.diff(closers, prepend=-1))

    def column(wanted: NDArray[np.bool_], absent: int = 0, skip: int = 1) -> NDArray[np.uint64]:
        """Each record's eight bytes from `skip` bytes into its wanted packet."""
        packets = np.flatnonzero(wanted)
        values = np.full(len(closers), absent, np.uint64)
        values[record_of_packet.take(packets)] = word_at[skip:][offsets.take(packets)]
        return values

    is_branch = column(headers == _BRANCH_OPERATION, skip=0) != 0
    events = column(headers & _EVENTS_MASK == _EVENTS).astype(np.uint8)
    return SpeRecords(
        pc=_runtime_addr(column(headers == _PC)),
        target=_runtime_addr(column(headers == _TARGET)),
        data_address=column(headers == _DATA_ADDRESS),
        is_branch=is_branch,
        retired=events & 1 << 1 != 0,
        not_taken=is_branch & (events & 1 << 6 != 0),
        mispredicted=events & 1 << 7 != 0,
        timestamp=column(headers == _TIMESTAMP),
        tid=column(headers & _CONTEXT_MASK == _CONTEXT, absent=0xFFFFFFFF).astype(np.int32),
        consumed=int(unfinished[0]) if len(unfinished) else len(block),
    )


def _runtime_addr(payload: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Replace the flags in the top byte: by 00 at EL0, by ff in a kernel (EL1 or EL2)."""
    top_byte = np.uint64(0xFF << 56)
    in_kernel = payload & np.uint64(3 << 61) != 0
    return np.where(in_kernel, payload | top_byte, payload & ~top_byte)


def _packet_offsets(block: bytes) -> _Offsets:
    """Return where the packets start, leaving out most padding.

    One of the first nine bytes of a lane must start a packet, so all nine are tried. Wrong
    guesses soon fall into step with the right one, which leaves one or two `heads` a short way
    into each lane. The walk from any head arrives at a head of the next lane, and the true path is
    the chain of those walks from offset 0. Guesses that never merge cost time, not correctness.
    """
    if not block:
        return np.empty(0, np.intp)
    steps = _step_lengths(block)
    lanes = np.arange(_LANE_BYTES, len(block), _LANE_BYTES)
    guesses = (lanes[:, None] + np.arange(_LONGEST_PACKET)).ravel()
    _, _, settled = _walk(steps, guesses, lanes.repeat(_LONGEST_PACKET) + _SETTLING_BYTES)
    is_head = np.zeros(len(block) + _LANE_BYTES, np.bool_)
    is_head[0] = is_head[settled] = True
    heads = np.flatnonzero(is_head[: len(block)])

    next_lanes = (heads // _LANE_BYTES + 1) * _LANE_BYTES
    trails, inside, exits = _walk(
        steps, heads, np.minimum(next_lanes + _SETTLING_BYTES, len(block))
    )
    successors = np.searchsorted(heads, exits).tolist()
    on_path = np.zeros(len(heads), np.bool_)
    head = 0
    while head < len(successors):
        on_path[head] = True
        head = successors[head]
    offsets: _Offsets = trails.T[(inside & on_path).T].astype(np.intp)
    return offsets


def _step_lengths(block: bytes) -> _Bytes:
    """Return, for every byte, how far to move on if a packet starts there."""
    padding = np.frombuffer(block, np.uint8) == _PADDING
    # A step over padding stops at a lane's start, or it could jump all the guesses there.
    padding[::_LANE_BYTES] = False
    run = padding.astype(np.uint8)
    for reach in (1, 2, 4, 8, 16):
        run[:-reach] += (run[:-reach] == reach).view(np.uint8) * run[reach:]
    steps: _Bytes = np.maximum(run, np.frombuffer(block.translate(_PACKET_BYTES), np.uint8))
    return steps


def _walk(
    steps: _Bytes, starts: _Offsets, limits: _Offsets
) -> tuple[_Offsets, NDArray[np.bool_], _Offsets]:
    """Advance cursors in lock-step until each has reached its limit.

    Returns the offsets visited (a row per step), which of them lie before the cursor's limit,
    and each cursor's first offset that does not.
    """
    rows = [starts]
    while (rows[-1] < limits).any():
        for _ in range(_STEPS_PER_CHECK):
            rows.append(rows[-1] + steps.take(rows[-1], mode="clip"))
    trails = np.array(rows, np.int32)
    inside = trails < limits.astype(np.int32)
    return trails, inside, trails[inside.sum(axis=0, dtype=np.int16), np.arange(len(starts))]


class AuxData(NamedTuple):
    """Pieces of AUX buffers. A buffer is that of a CPU or of a thread."""

    payloads: Sequence[memoryview]
    cpus: Words
    tids: Words


def aux_data(chunk: Chunk) -> AuxData:
    """The payloads of a chunk's AUXTRACE records."""
    rows = chunk.rows_of(Record.AUXTRACE)
    extents = zip(chunk.ends[rows].tolist(), chunk.body_column(rows, 0).tolist(), strict=True)
    view = chunk.data.data
    payloads = [view[start : start + size] for start, size in extents]
    return AuxData(payloads, chunk.body_column(rows, 32, "u4"), chunk.body_column(rows, 28, "u4"))


class SpeBatch(NamedTuple):
    """Decoded SPE data. Only the `rows` of `records` are real."""

    records: SpeRecords
    rows: Indices
    pieces: Indices
    """For each of the rows, the index of the piece of AUX data that it came from."""


def spe_batches(pieces: Sequence[memoryview]) -> Iterator[SpeBatch]:
    """Decode pieces of SPE data, each of which starts at a record."""
    joined = memoryview(_SEPARATOR.join([*pieces, b""]))
    position = first_piece = 0
    while position < len(joined):
        records = decode_spe(joined[position : position + _AUX_BATCH_BYTES])
        position += records.consumed or _AUX_BATCH_BYTES
        is_separator = records.pc == _SEPARATOR_PC
        rows = np.flatnonzero(~is_separator)
        indices = first_piece + rows - np.arange(len(rows))
        yield SpeBatch(records, rows, np.minimum(indices, len(pieces) - 1))
        first_piece += len(records) - len(rows)


@dataclass(frozen=True)
class TimeConversion:
    """TIME_CONV: from ticks of the hardware counter to the time in other records."""

    shift: int
    mult: int
    zero: int
    cycles: int = 0
    mask: int = 2**64 - 1

    @classmethod
    def parse(cls, body: ByteReader[bytes]) -> Self:
        """Read either the short or the long form of the record."""
        shift, mult, zero = body.unpack("QQQ")
        if shift >= 64:
            raise damaged(f"its clock has a shift of {shift} bits")
        if body.remaining >= 18:
            cycles, mask, counter_is_short = body.unpack("QQxB")
            if counter_is_short:
                return cls(shift, mult, zero, cycles, mask)
        return cls(shift, mult, zero)

    def times(self, ticks: Words) -> Words:
        """Convert as perf_event_mmap_page prescribes, in two halves so as not to overflow."""
        ticks = ((ticks - np.uint64(self.cycles)) & np.uint64(self.mask)) + np.uint64(self.cycles)
        whole, fraction = ticks >> self.shift, ticks & ((1 << self.shift) - 1)
        return self.zero + whole * self.mult + (fraction * self.mult >> self.shift)
