"""From the bytes of a file or a pipe to chunks of whole records, decompressed if need be."""

import fcntl
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO, cast

import numpy as np

from perfparse.abi import Record
from perfparse.chunks import Bytes, Chunk, whole_records
from perfparse.errors import PerfDataError, checked_reader, damaged

MAX_SECTION_BYTES = 256 << 20
"""The limit on the tables before and after the data."""
_PIPE_BYTES = 1 << 20

CHUNK_BYTES = 2 << 20
MAX_INFLATED_BYTES = 256 << 20
"""The limit on what one compressed record, of at most 64 KiB, may expand to."""

ReadInto = Callable[[memoryview], int]


class InputFile:
    """Reads a file by offset, even through a pipe. Offsets count from where the stream stood."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = cast(io.BufferedIOBase, stream)
        self._origin = stream.tell() if stream.seekable() else None
        self._size = stream.seek(0, io.SEEK_END) - self._origin if self._origin is not None else 0
        # A pipe cannot go back, so what was read of it since `_kept_from` stays here.
        self._kept = bytearray()
        self._kept_from = 0
        self._position = 0
        self._end: int | None = None
        self.bytes_streamed = 0
        with suppress(OSError):  # lets the writer of a pipe run ahead while a chunk is counted
            fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def section(self, offset: int, size: int) -> bytes:
        """The bytes at an offset; fewer than `size` if the file ends first."""
        if self._origin is not None:
            size = self._limited(max(min(size, self._size - offset), 0))
            self._stream.seek(self._origin + min(offset, self._size))
            return self._stream.read(size)
        if offset < self._kept_from and size:
            raise PerfDataError("this recording cannot be read from a pipe; give its path instead")
        start = offset - self._kept_from
        wanted = self._limited(start + size)
        while (missing := wanted - len(self._kept)) > 0:
            if not (piece := self._stream.read(min(missing, 1 << 20))):
                break
            self._kept += piece
        return bytes(self._kept[start : start + size])

    def start_stream(self, offset: int, size: int | None) -> None:
        """Make `read_into` give `size` bytes from an offset, or all that there are."""
        self.section(offset, 0)
        if self._origin is None:
            if offset < self._kept_from:
                raise damaged("its data overlaps its header")
            del self._kept[: offset - self._kept_from]
            self._kept_from = offset
        self._position = offset
        self._end = None if size is None else offset + size

    def read_into(self, buffer: memoryview) -> int:
        """Fill some of the buffer; 0 means the end."""
        if self._end is not None:
            buffer = buffer[: self._end - self._position]
        if self._kept:
            count = min(len(buffer), len(self._kept))
            buffer[:count] = self._kept[:count]
            del self._kept[:count]
        else:
            count = self._stream.readinto(buffer)
        self._position += count
        self._kept_from = self._position
        self.bytes_streamed += count
        return count

    @property
    def ended_early(self) -> bool:
        """Whether the stream gave fewer bytes than were announced."""
        return self._end is not None and self._position < self._end

    @staticmethod
    def _limited(size: int) -> int:
        if size > MAX_SECTION_BYTES:
            raise damaged(f"its tables take {size} bytes, over the limit of {MAX_SECTION_BYTES}")
        return size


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
