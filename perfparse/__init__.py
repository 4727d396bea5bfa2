"""Reads Linux perf recordings as NumPy columns, in bounded memory.

`reader` gives chunks of records, `ordering` holds each chunk back until the mappings before it
are known, and `samples` decodes the columns that are asked for.
"""

from perfparse.errors import PerfDataError
from perfparse.summary import Summary, summarize

__all__ = ["PerfDataError", "Summary", "summarize"]
