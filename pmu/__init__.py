"""Sampling live processes through perf_event_open, without the perf program."""

from pmu.errors import ExecError, PmuError, UnsupportedError
from pmu.launch import Command, Exit
from pmu.machine import Machine
from pmu.rate import Rate
from pmu.sampler import FROM_EXEC, Chunk, OpenedEvent, Sampler, open_sampler
from pmu.sources import SOURCES, Source

__all__ = [
    "FROM_EXEC",
    "SOURCES",
    "Chunk",
    "Command",
    "ExecError",
    "Exit",
    "Machine",
    "OpenedEvent",
    "PmuError",
    "Rate",
    "Sampler",
    "Source",
    "UnsupportedError",
    "open_sampler",
]
