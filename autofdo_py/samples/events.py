"""From perf's attrs to logical events."""

import re
from collections.abc import Sequence

from autofdo_py.samples.counts import Event, SampleKind, Unit
from perfparse.header import Attr, Header

_TYPE_RAW, _FIRST_DYNAMIC_TYPE = 4, 6
_SPE_BRANCH_FILTER, _SPE_MEMORY_FILTERS, _SPE_RETIRED = 1 << 32, 3 << 33, 1 << 1

# Machines with several types of core have one PMU for each.
_ON_CORE_PMU = re.compile(r"(cpu_(?:core|atom|lowpower)|armv\d_\w+|apple_\w+_pmu)/(.*)/(\w*)")

_UNITS_BY_NAME = {
    Unit.TAKEN_BRANCHES: r"branches|branch-instructions|branch-brs|ex_ret_brn(_tkn)?"
    r"|br_inst_retired[.:](near_taken|all_branches|taken)|br_inst_exec[.:]taken"
    r"|br_retired|pc_write_retired",
    Unit.INSTRUCTIONS: r"instructions|inst_retired(\.(any|any_p|prec_dist))?|ex_ret_instr",
    Unit.CYCLES: r"(cpu[-_]|ref-)?cycles|cpu_clk_unhalted\.\w+",
    Unit.NANOSECONDS: r"cpu-clock|task-clock",
}
# Event and unit mask of Intel's and AMD's PMUs, then the common event numbers of Arm's.
_UNITS_BY_CODE = {
    Unit.TAKEN_BRANCHES: (0xC4, 0x04C4, 0x20C4, 0x80C4, 0xC0C4, 0xFBC4, 0x4088, 0xC2, 0x0C, 0x21),
    Unit.INSTRUCTIONS: (0x00C0, 0x01C0, 0x08),
    Unit.CYCLES: (0x003C, 0x0076, 0x11),
}


def logical_events(header: Header, stack_depths: Sequence[int]) -> list[Event]:
    """The event of each attr, given the deepest branch stack that it had."""
    events: list[Event] = []
    by_core_pmu: dict[Event, set[str]] = {}
    for attr, depth in zip(header.attrs, stack_depths, strict=True):
        if header.is_spe(attr):
            events.append(spe_event(attr))
            continue
        has_ranges = attr.has_branch_history and depth > 1
        kind = SampleKind.BRANCH_STACK if has_ranges else SampleKind.IP
        if match := _ON_CORE_PMU.fullmatch(attr.name):
            pmu, terms, modifiers = match.groups()
            name = f"{terms}:{modifiers}" if modifiers else terms
            event = _twin(Event(name, kind, _unit(attr, name)), pmu, by_core_pmu)
            by_core_pmu.setdefault(event, set()).add(pmu)
        else:
            event = Event(attr.name, kind, _unit(attr, attr.name))
        events.append(event)
    return events


def _twin(event: Event, pmu: str, by_core_pmu: dict[Event, set[str]]) -> Event:
    """The same thing counted on another type of core, where its code may differ, or the event."""
    if event in by_core_pmu or event.unit is Unit.OTHER:
        return event
    twins = (
        other
        for other, pmus in by_core_pmu.items()
        if (other.kind, other.unit) == (event.kind, event.unit) and pmu not in pmus
    )
    return next(twins, event)


def _unit(attr: Attr, name: str) -> Unit:
    bare_name = attr.generic_name or name.lower().removeprefix("cpu/")
    for unit, pattern in _UNITS_BY_NAME.items():
        if re.match(rf"({pattern})($|[:/,])", bare_name):
            return unit
    on_core_pmu = attr.type >= _FIRST_DYNAMIC_TYPE and _ON_CORE_PMU.fullmatch(attr.name)
    if attr.type == _TYPE_RAW or on_core_pmu:
        for unit, codes in _UNITS_BY_CODE.items():
            if attr.config in codes:
                return unit
    return Unit.OTHER


def spe_event(attr: Attr) -> Event:
    """What an SPE attr samples, by its filters."""
    branches_only = bool(attr.config & _SPE_BRANCH_FILTER)
    # A filter on loads, stores, events or latency leaves samples that no longer follow execution.
    biased = (
        (attr.config & _SPE_MEMORY_FILTERS and not branches_only)
        or attr.config1 & ~_SPE_RETIRED
        or attr.config2
    )
    unit = Unit.OTHER if biased else Unit.INSTRUCTIONS
    return Event("arm_spe", SampleKind.SPE, unit, branches_only)
