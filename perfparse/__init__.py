"""Reads Linux perf recordings as NumPy columns, in bounded memory.

`open_recording` gives chunks of records, `Sequencer` holds each chunk back until the mappings
before it are known, and `Samples` decodes the columns that are asked for.
"""

from perfparse.errors import PerfDataError
from perfparse.ordering import Sequencer
from perfparse.reader import Recording, open_recording
from perfparse.samples import Samples
from perfparse.summary import EventSummary, Summary, summarize

__all__ = [
    "EventSummary",
    "PerfDataError",
    "Recording",
    "Samples",
    "Sequencer",
    "Summary",
    "open_recording",
    "summarize",
]
