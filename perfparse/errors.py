"""The one error that bad input raises."""

from perfparse.byte_reader import ByteReader


class PerfDataError(Exception):
    """The input is not a perf recording, or is damaged. The message says how."""


def damaged(defect: str) -> PerfDataError:
    """The error for a recording that contradicts itself."""
    return PerfDataError(f"the recording is damaged: {defect}; record or copy it again")


def checked_reader(data: bytes, byte_order: str, what: str) -> ByteReader[bytes]:
    """A reader of one record or section. Reading past its end is an error that names it."""
    return ByteReader(data, lambda *_: damaged(f"{what} is shorter than its contents"), byte_order)
