"""Reading the parts of a file by offset, even when it arrives through a pipe."""

import fcntl
import io
from contextlib import suppress
from typing import BinaryIO, cast

from perfparse.errors import PerfDataError, damaged

MAX_SECTION_BYTES = 256 << 20
"""The limit on the tables before and after the data."""
_PIPE_BYTES = 1 << 20


class Source:
    """A binary stream, with offsets counted from where it stood at first."""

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
