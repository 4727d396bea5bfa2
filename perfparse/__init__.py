"""Reads Linux perf recordings as NumPy columns, in bounded memory.

`reader` gives chunks of records, `ordering` holds each chunk back until the mappings before it
are known, and `sample_records` decodes the columns that are asked for.
"""

from typing import TYPE_CHECKING, Any

from perfparse.errors import PerfDataError

if TYPE_CHECKING:
    from perfparse.recording_summary import Summary, summarize

__all__ = ["PerfDataError", "Summary", "summarize"]


def __getattr__(name: str) -> Any:
    """Load the parser on first use, since readers of profiles need only `byte_reader`."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from perfparse import recording_summary

    return getattr(recording_summary, name)
