"""Paths, which may come from a user or from inside another file."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

StrPath = str | os.PathLike[str]


def base_name(path: str) -> str:
    """Several times as fast as `PurePath.name`, for the paths of a large program's functions."""
    return path.rpartition("/")[2]


@contextmanager
def open_regular(path: StrPath) -> Iterator[int]:
    """Open a file for reading. Anything else raises OSError without having been opened."""
    handle = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(f"{path} is not a regular file")
        # Without O_NONBLOCK, a lease on the file would hold this up.
        fd = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)
    try:
        yield fd
    finally:
        os.close(fd)
