"""Sampling on an event that the user names, in place of a source's own."""

import re
from dataclasses import replace

from pmu import attr
from pmu.errors import PmuError
from pmu.machine import Machine, Pmu
from pmu.sources import EventPlan, Source

_CLOCKS = {"cpu-clock": attr.SW_CPU_CLOCK, "task-clock": attr.SW_TASK_CLOCK}
_COUNTER_SOURCES = ("lbr", "brbe", "cycles")
# perf's generic names, and what sysfs calls those events on x86, on Arm and on Apple's CPUs.
_SYSFS_NAMES = {
    "cycles": ("cpu-cycles", "cpu_cycles", "cycles"),
    "instructions": ("instructions", "inst_retired"),
    "branches": ("branch-instructions", "br_retired"),
}
_RAW = re.compile(r"r([0-9a-fA-F]{1,16})")
_TERM = re.compile(r"(\w+)(?:=(0x[0-9a-fA-F]+|0|[1-9][0-9]*))?")


def sources_for_event(names: list[str], event: str, machine: Machine) -> list[str]:
    """Return those of the named sources that can sample on the event; there must be one."""
    able = ("timer",) if event in _CLOCKS else _COUNTER_SOURCES
    if event not in _CLOCKS and not machine.core_pmus():
        raise PmuError(
            f"cannot sample on {event!r}: this machine offers no hardware counters",
            f"leave out --event, or give {' or '.join(_CLOCKS)}",
        )
    if not (kept := [name for name in names if name in able]):
        raise PmuError(
            f"--pmu {names[0]} cannot sample on {event!r}", f"choose auto, {', '.join(able)}"
        )
    return kept


def with_event(source: Source, event: str, machine: Machine) -> Source:
    """Return a source that records the same things, when another event triggers it."""
    pmus = {pmu.name: pmu for pmu in machine.core_pmus()}

    def changed(plan: EventPlan) -> EventPlan:
        if event in _CLOCKS:
            return replace(plan, name=event, attr=replace(plan.attr, config=_CLOCKS[event]))
        pmu = pmus[plan.name.partition("/")[0]]
        words = _config_words(pmu, event)
        counter = replace(plan.attr, type=pmu.type, **words)  # type: ignore[arg-type]
        return replace(plan, name=f"{pmu.name}/{event}/", attr=counter)

    description = f"{source.description}, triggered by {event}"
    return replace(source, events=tuple(map(changed, source.events)), description=description)


def _config_words(pmu: Pmu, event: str) -> dict[str, int]:
    if raw := _RAW.fullmatch(event):
        return {"config": int(raw[1], 16)}
    listed = {path.name for path in pmu.path.glob("events/*")}
    name = min(listed.intersection(_SYSFS_NAMES.get(event, [event])), default=None)
    text = pmu.read(f"events/{name}") if name else event
    terms = [_TERM.fullmatch(term) for term in text.split(",")]
    if "=" not in text or not all(terms):
        raise PmuError(
            f"{pmu.name} has no event {event!r}",
            f"give {', '.join(_SYSFS_NAMES)}, a name in {pmu.path}/events, "
            "or a code such as r20c4 or event=0xc4,umask=0x20",
        )
    return pmu.encode(**{term[1]: int(term[2] or "1", 0) for term in terms if term})
