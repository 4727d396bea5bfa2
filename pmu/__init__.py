"""Sampling live processes through perf_event_open, without the perf program."""

from pmu.errors import ExecError, PmuError, UnsupportedError
from pmu.launch import Command, Exit
from pmu.machine import Machine
from pmu.mappings import Mapping, executable_mappings, open_mapped_file
from pmu.rate import Rate
from pmu.sampler import FROM_EXEC, Chunk, OpenedEvent, Sampler, open_sampler
from pmu.sources import SOURCES, Source
from pmu.whole_machine import open_machine_sampler, running_processes

__all__ = [
    "FROM_EXEC",
    "SOURCES",
    "Chunk",
    "Command",
    "ExecError",
    "Exit",
    "Machine",
    "Mapping",
    "OpenedEvent",
    "PmuError",
    "Rate",
    "Sampler",
    "Source",
    "UnsupportedError",
    "executable_mappings",
    "open_machine_sampler",
    "open_mapped_file",
    "open_sampler",
    "running_processes",
]
