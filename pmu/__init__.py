"""Sampling live processes through perf_event_open, without the perf program."""

from pmu.attach import Attachment, ProcessTree, attach, open_machine_sampler, running_processes
from pmu.errors import USE_AUTO, ExecError, PmuError, UnsupportedError
from pmu.launch import Command, Exit
from pmu.machine import Machine
from pmu.mappings import (
    Mapping,
    executable_mappings,
    mapped_build_id,
    open_mapped_file,
    process_mappings,
)
from pmu.rate import Rate
from pmu.ring import RecordClock
from pmu.sample_sources import SOURCES, Source
from pmu.sampler import FROM_EXEC, NOT_STARTED, OpenedEvent, RingData, Sampler, open_sampler

__all__ = [
    "FROM_EXEC",
    "NOT_STARTED",
    "SOURCES",
    "USE_AUTO",
    "Attachment",
    "Command",
    "ExecError",
    "Exit",
    "Machine",
    "Mapping",
    "OpenedEvent",
    "PmuError",
    "ProcessTree",
    "Rate",
    "RecordClock",
    "RingData",
    "Sampler",
    "Source",
    "UnsupportedError",
    "attach",
    "executable_mappings",
    "mapped_build_id",
    "open_machine_sampler",
    "open_mapped_file",
    "open_sampler",
    "process_mappings",
    "running_processes",
]
