"""Reading single values from bytes whose lengths cannot be trusted."""

import os
import struct
from typing import Any

from perfparse.errors import damaged


def c_string(data: bytes) -> str:
    """The text before the first NUL."""
    return os.fsdecode(data.partition(b"\0")[0])


class Cursor:
    """A position in one record or section. Reading past its end is an error that names it."""

    def __init__(self, data: bytes, byte_order: str, what: str) -> None:
        self._data = data
        self._byte_order = byte_order
        self._what = what
        self._position = 0

    @property
    def remaining(self) -> int:
        """The number of bytes not yet read."""
        return len(self._data) - self._position

    def take(self, size: int) -> bytes:
        """The next `size` bytes."""
        if not 0 <= size <= self.remaining:
            raise damaged(f"{self._what} is shorter than its contents")
        self._position += size
        return self._data[self._position - size : self._position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        """The next values, in the notation of `struct`."""
        layout = self._byte_order + layout
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def words(self, count: int) -> tuple[int, ...]:
        """The next `count` u64 values."""
        data = self.take(8 * count)
        return struct.unpack(f"{self._byte_order}{count}Q", data)

    def string(self) -> str:
        """The next string, stored after its padded length."""
        return c_string(self.take(*self.unpack("I")))
