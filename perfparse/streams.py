"""Cutting a stream of records into chunks, and opening its compressed records."""

import sys
from collections.abc import Callable, Iterator

import numpy as np

from perfparse.abi import Record
from perfparse.chunks import Bytes, Chunk, whole_records
from perfparse.errors import PerfDataError, checked_reader, damaged

CHUNK_BYTES = 2 << 20
MAX_INFLATED_BYTES = 256 << 20
"""The limit on what one compressed record, of at most 64 KiB, may expand to."""

ReadInto = Callable[[memoryview], int]


class RecordStream:
    """The records of one file, as chunks."""

    def __init__(self, read_into: ReadInto, byte_order: str, chunk_bytes: int) -> None:
        self._read_into = read_into
        self._byte_order = byte_order
        self._chunk_bytes = chunk_bytes
        self._inflater: _Inflater | None = None
        self.cut_short = False
        """Whether the stream ended inside a record; known once it has been read."""

    def __iter__(self) -> Iterator[Chunk]:
        for chunk in self._stored_chunks():
            if self._inflater is None and len(chunk.rows_of(Record.COMPRESSED, Record.COMPRESSED2)):
                self._inflater = _Inflater(self._byte_order, self._chunk_bytes)
            yield from self._inflater.expand(chunk) if self._inflater else [chunk]
        if self._inflater and self._inflater.pending:
            self.cut_short = True

    def _stored_chunks(self) -> Iterator[Chunk]:
        rest: Bytes = np.empty(0, np.uint8)
        while True:
            # A long record doubles the buffer, so memory follows the bytes that really arrive.
            buffer = np.empty(max(self._chunk_bytes, 2 * len(rest)), np.uint8)
            buffer[: len(rest)] = rest
            filled = len(rest)
            while filled < len(buffer) and (count := self._read_into(buffer.data[filled:])):
                filled += count
            chunk = whole_records(buffer[:filled], self._byte_order)
            rest = buffer[len(chunk.data) : filled]
            if len(chunk):
                yield chunk
            if filled < len(buffer):
                break
        if len(rest):
            self.cut_short = True
            yield from self._cut_trace(rest)

    def _cut_trace(self, rest: Bytes) -> Iterator[Chunk]:
        """An AUXTRACE record whose payload is cut still holds whole SPE records."""
        last = Chunk(rest, np.zeros(1, np.intp), self._byte_order)
        if len(rest) >= 8 and last.types[0] == Record.AUXTRACE and last.ends[0] < len(rest):
            yield last


class _Inflater:
    """All compressed records of a file are one zstd stream, and inner records straddle them."""

    def __init__(self, byte_order: str, chunk_bytes: int) -> None:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        self._zstd = zstd
        self._decompressor = zstd.ZstdDecompressor()
        self._byte_order = byte_order
        self._chunk_bytes = chunk_bytes
        self._pieces: list[bytes] = []
        self._rounds = 0
        self.pending = 0
        """Bytes that have been decompressed and not yet handed on."""

    def expand(self, stored: Chunk) -> Iterator[Chunk]:
        """Yield the plain records, then the compressed ones, with the rounds that they end."""
        stored.rounds = 0
        yield stored
        rows = stored.rows_of(Record.COMPRESSED, Record.COMPRESSED2, Record.FINISHED_ROUND)
        for record in stored.records(rows):
            reader = checked_reader(record, self._byte_order, "a compressed record")
            (kind,) = reader.unpack("I4x")
            if kind == Record.FINISHED_ROUND:
                self._rounds += 1
                continue
            size = reader.unpack("Q")[0] if kind == Record.COMPRESSED2 else reader.remaining
            for piece in self._inflate(reader.take(size)):
                self._pieces.append(piece)
                self.pending += len(piece)
                if self.pending >= self._chunk_bytes:
                    yield self._drain()
        yield self._drain()

    def _inflate(self, compressed: bytes) -> Iterator[bytes]:
        total = 0
        while compressed or not self._decompressor.needs_input:
            try:
                piece = self._decompressor.decompress(compressed, self._chunk_bytes)
            except self._zstd.ZstdError as error:
                raise damaged(f"its compressed data is invalid ({error})") from error
            compressed = b""
            if self._decompressor.eof:
                compressed = self._decompressor.unused_data
                self._decompressor = self._zstd.ZstdDecompressor()
            if (total := total + len(piece)) > MAX_INFLATED_BYTES:
                raise PerfDataError(
                    f"one compressed record expands past the limit of {MAX_INFLATED_BYTES} bytes; "
                    "record without -z"
                )
            yield piece

    def _drain(self) -> Chunk:
        data = b"".join(self._pieces)
        chunk = whole_records(np.frombuffer(data, np.uint8), self._byte_order)
        self._pieces = [data[len(chunk.data) :]]
        self.pending = len(self._pieces[0])
        if self.pending > 0xFFFF:
            raise damaged("it has trace data inside compressed records")
        chunk.rounds += self._rounds
        self._rounds = 0
        return chunk
