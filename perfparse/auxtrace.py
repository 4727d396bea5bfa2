"""AUX data, in which Arm SPE arrives, and the clock of its timestamps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from perfparse.abi import Record
from perfparse.byte_reader import ByteReader
from perfparse.chunks import Chunk, Indices, Words
from perfparse.errors import damaged
from perfparse.spe import SpeRecords, decode_spe

ARM_SPE = 4
"""The kind of trace in AUXTRACE_INFO."""

_BATCH_BYTES = 2 << 20
# Payloads can be tiny, so they are decoded together with this record after each. Its padding
# completes any packet that was cut, and its impossible PC replaces that of an unfinished record.
_SEPARATOR_PC = 0x00FF_FFFF_FFFF_FFFD
_SEPARATOR = bytes(9) + b"\xb0" + _SEPARATOR_PC.to_bytes(8, "little") + b"\x01"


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
        records = decode_spe(joined[position : position + _BATCH_BYTES])
        position += records.consumed or _BATCH_BYTES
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
