"""Expands compressed sections, within stated limits."""

import io
import sys
import zlib
from collections.abc import Iterator

from autofdo_py.binary.errors import FormatError

ZLIB, ZSTD = 1, 2

MAX_DECOMPRESSED_SIZE = 16 << 30
MAX_COMPRESSION_RATIO = 1100  # Just above the most that zlib can do.
_ANY_RATIO_UP_TO = 64 << 20  # zstd shrinks the abbreviations of many similar units to nothing.


def decompress(method: int, stored: memoryview, size: int) -> memoryview:
    """Return the `size` bytes that `stored` expands to."""
    if size > min(
        MAX_DECOMPRESSED_SIZE, max(_ANY_RATIO_UP_TO, MAX_COMPRESSION_RATIO * len(stored))
    ):
        raise FormatError(
            f"it claims to expand to {size} bytes, and the limit is "
            f"{MAX_DECOMPRESSED_SIZE >> 30} GiB or {MAX_COMPRESSION_RATIO} times its stored size"
        )
    if method not in (ZLIB, ZSTD):
        raise FormatError(f"its compression method {method} is unknown")
    # A bytearray grows in place, where one call would hold the section twice at its end.
    contents = bytearray()
    for piece in _zlib_pieces(stored) if method == ZLIB else _zstd_pieces(stored):
        contents += piece
        if len(contents) > size:
            break
    if len(contents) != size:
        raise FormatError("it does not expand to the size it states")
    return memoryview(contents)


def _zlib_pieces(stored: memoryview) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    step = 1 << 15
    try:
        for start in range(0, len(stored), step):
            if not stream.eof:
                yield stream.decompress(stored[start : start + step])
    except zlib.error as error:
        raise FormatError(str(error)) from error


def _zstd_pieces(stored: memoryview) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    try:
        # A file reader, because lld writes one frame for each shard of a section.
        with zstd.ZstdFile(io.BytesIO(stored)) as frames:
            while piece := frames.read(1 << 20):
                yield piece
    except (zstd.ZstdError, EOFError) as error:
        raise FormatError(str(error)) from error
