"""Sampling live processes through perf_event_open, without the perf program."""

from pmu.attach import (
    Attachment,
    ProcessTree,
    attach,
    open_machine_sampler,
    running_processes,
    running_roots,
)
from pmu.breakpoints import BREAKPOINTS, NEVER_HIT, Burst, Hits, explain_no_breakpoints, hit_cost_ns
from pmu.errors import USE_AUTO, ExecError, PmuError, UnsupportedError
from pmu.launch import Command, Exit
from pmu.machine import Machine
from pmu.mappings import (
    Mapping,
    executable_mappings,
    is_mapped,
    mapped_build_id,
    may_stall,
    open_mapped_file,
    process_mappings,
)
from pmu.rate import DEFAULT_OVERHEAD, Rate
from pmu.ring import RecordClock
from pmu.sample_sources import SOURCES, Source
from pmu.sampler import (
    FROM_EXEC,
    NOT_STARTED,
    OpenedEvent,
    RingData,
    Sampler,
    open_sampler,
    records_in,
)

__all__ = [
    "BREAKPOINTS",
    "DEFAULT_OVERHEAD",
    "FROM_EXEC",
    "NEVER_HIT",
    "NOT_STARTED",
    "SOURCES",
    "USE_AUTO",
    "Attachment",
    "Burst",
    "Command",
    "ExecError",
    "Exit",
    "Hits",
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
    "explain_no_breakpoints",
    "hit_cost_ns",
    "is_mapped",
    "mapped_build_id",
    "may_stall",
    "open_machine_sampler",
    "open_mapped_file",
    "open_sampler",
    "process_mappings",
    "records_in",
    "running_processes",
    "running_roots",
]
