"""Reading values one after another from bytes whose length fields cannot be trusted."""

import os
import struct
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Bytes = TypeVar("_Bytes", bytes, memoryview)


def c_string(data: bytes) -> str:
    """The text before the first NUL."""
    return os.fsdecode(data.partition(b"\0")[0])


class ByteReader(Generic[_Bytes]):
    """A position in some bytes. Given a memoryview, it copies nothing.

    Each file format has its own error for a read past the end, so the caller supplies
    `cut_short`, which makes it from the position and the size of that read.
    """

    def __init__(
        self, data: _Bytes, cut_short: Callable[[int, int], Exception], byte_order: str = "<"
    ) -> None:
        self._data: _Bytes = data
        self._cut_short = cut_short
        self._byte_order = byte_order
        self.position = 0

    @property
    def remaining(self) -> int:
        """The number of bytes not yet read."""
        return len(self._data) - self.position

    def take(self, size: int) -> _Bytes:
        """The next `size` bytes."""
        start = self.position
        if not 0 <= size <= len(self._data) - start:
            raise self._cut_short(start, size)
        self.position = start + size
        return self._data[start : start + size]

    def read(self, layout: struct.Struct) -> tuple[Any, ...]:
        """The next values, in the layout's own byte order. This is the form for inner loops."""
        try:
            values = layout.unpack_from(self._data, self.position)
        except struct.error:
            raise self._cut_short(self.position, layout.size) from None
        self.position += layout.size
        return values

    def unpack(self, codes: str) -> tuple[Any, ...]:
        """The next values, given as format characters of `struct`."""
        return self.read(struct.Struct(self._byte_order + codes))

    def words(self, count: int) -> tuple[int, ...]:
        """The next `count` u64 values."""
        data = self.take(8 * count)
        return struct.unpack(f"{self._byte_order}{count}Q", data)

    def sized(self) -> _Bytes:
        """The next bytes, which are stored after their length as a u32."""
        return self.take(*self.unpack("I"))
