"""What LLVM's raw and indexed memory profiles share, for reading and for writing."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from autofdo_py.memprof.fields import FIELDS_BY_TAG, HISTOGRAM_TAG, Statistics
from autofdo_py.memprof.llvm_rule import llvm_verdict
from autofdo_py.memprof.model import MemoryProfileError

RAW_MAGIC = b"\x81rforpm\xff"
INDEXED_MAGIC = b"\xfflprofi\x81"
HAS_MEMPROF = 1 << 62
"""In the version word of an indexed profile."""
FRAME = struct.Struct("<QII?")

FIELD_CODES = dict(enumerate("IQQQQIIIIQIIIIIIIIQQIIQIIIQ", 1))
"""The `struct` code of each field of a MemInfoBlock, by tag."""


class BlockLayout:
    """A MemInfoBlock with the fields of a schema."""

    def __init__(self, tags: Sequence[int]) -> None:
        if unknown := [tag for tag in tags if tag not in FIELD_CODES]:
            raise MemoryProfileError(
                f"it is damaged, or has a field ({unknown[0]}) that is newer than LLVM 22; "
                "merge the raw profile without --memprof-full-schema"
            )
        # The histogram's field is a pointer into the process that wrote it.
        self.names = [FIELDS_BY_TAG[tag].name for tag in tags if tag != HISTOGRAM_TAG]
        codes = ("8x" if tag == HISTOGRAM_TAG else FIELD_CODES[tag] for tag in tags)
        self.struct = struct.Struct("<" + "".join(codes))

    def read(self, data: bytes, position: int) -> Statistics:
        """The block's statistics, with LLVM's verdict on them."""
        statistics = dict(zip(self.names, self.struct.unpack_from(data, position), strict=True))
        statistics["verdict"] = llvm_verdict(statistics)
        return statistics


def words(data: bytes | memoryview, position: int, count: int, code: str = "Q") -> tuple[int, ...]:
    return struct.unpack_from(f"<{count}{code}", data, position)


@contextmanager
def reading(remedy: str) -> Iterator[None]:
    """Report a failure to parse. Bounds are left to `struct`, which checks them anyway."""
    try:
        yield
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise MemoryProfileError(f"it is cut short or damaged; {remedy}") from error
