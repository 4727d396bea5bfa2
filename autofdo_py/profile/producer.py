"""Which compiler built a unit, and how it fills in discriminators."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_PRODUCER = re.compile(r"GNU (?!AS )\S+ (\d+)\.\d")
_COMMENT = re.compile(r"GCC: \(.*\) (\d+)\.\d")


def gcc_release(producer: str) -> int | None:
    """The major release in a DW_AT_producer, if it is GCC's."""
    found = _PRODUCER.match(producer)
    return int(found[1]) if found else None


def newest_gcc_release(comments: Iterable[str]) -> int | None:
    """The highest release in .comment, which also names the one that built the start-up files."""
    return max((int(m[1]) for m in map(_COMMENT.match, comments) if m), default=None)


def unpack_discriminators(packed: Integers, release: int | None) -> tuple[Integers, Integers]:
    """Return the source block, and how many of its executions one instruction stands for."""
    if release is not None and release >= 16:
        return packed & 0xFF, np.maximum(packed >> 8 & 0x7F, 1)
    return packed & 0xFFFF, np.ones_like(packed)
