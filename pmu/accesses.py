"""Adding events to a source that tell which data a program touches."""

from collections.abc import Iterator
from dataclasses import replace

from pmu import attr
from pmu.attr import EventAttr, Flag, Sample
from pmu.machine import Machine
from pmu.rate import Pace, Rate
from pmu.sources import IDENTITY, SHORTEST_TIMER_NS, USER_ONLY, EventPlan, Source

USER_REGISTERS = {"x86_64": 0xFF_00FF, "aarch64": 0xFFFF_FFFF}
"""The general registers and the stack pointer, as a mask of perf's numbers."""
STACK_WORDS = 16
"""Enough of the stack for the return address and saved registers of a small function."""

# Retired loads and stores. PEBS gives their addresses on the cores that list `mem-stores`.
_INTEL_EVENTS = {"loads": 0x81D0, "stores": 0x82D0}
_INTEL_WITHOUT_ADDRESSES = ("nehalem", "westmere", "sandybridge", "ivybridge")
_PEBS_PACE = Pace(per_cpu=2_000, budget=50_000, events_per_second=1_000_000_000)
_REGISTER_PACE = Pace(per_cpu=4_000, budget=32_000, events_per_second=1_000_000_000)
_SPE_OPERATIONS_PER_BRANCH = 4
# With room to spare, as the reader of accesses works in bursts.
_SAMPLE_BYTES = 1024


def with_accesses(source: Source, machine: Machine) -> Iterator[Source]:
    """Yield the ways to sample accesses as well, best first."""
    if source.name == "spe":
        yield _with_spe_addresses(source, machine)
        return
    if pebs := _pebs_events(machine):
        yield _extended(source, pebs, 2 * _PEBS_PACE.per_cpu)
    hertz = Rate().interrupts_per_second(_REGISTER_PACE, machine)
    timer = EventAttr(
        attr.TYPE_SOFTWARE,
        attr.SW_CPU_CLOCK,
        Rate().fixed_period(_REGISTER_PACE, hertz, SHORTEST_TIMER_NS),
        IDENTITY | Sample.REGS_USER | Sample.STACK_USER,
        USER_ONLY,
        sample_regs_user=USER_REGISTERS.get(machine.architecture, 0),
        sample_stack_user=8 * STACK_WORDS,
    )
    plan = EventPlan("registers", timer, machine.online_cpus, for_accesses=True)
    yield _extended(source, [plan], hertz)


def _with_spe_addresses(source: Source, machine: Machine) -> Source:
    """A CPU runs one SPE event at a time, so the one for branches takes loads and stores too."""
    pmus = {f"{pmu.name}//": pmu for pmu in machine.pmus("arm_spe_*")}

    def widened(plan: EventPlan) -> EventPlan:
        filters = pmus[plan.name].encode(load_filter=1, store_filter=1)["config"]
        return replace(plan, attr=replace(plan.attr, config=plan.attr.config | filters))

    events = tuple(widened(plan) if plan.uses_aux else plan for plan in source.events)
    bytes_per_second = source.bytes_per_second * _SPE_OPERATIONS_PER_BRANCH
    return replace(source, events=events, bytes_per_second=bytes_per_second)


def _pebs_events(machine: Machine) -> list[EventPlan]:
    """None unless every core has them: accesses on the others would go unseen."""
    pmus = machine.core_pmus()
    if not all(
        int(pmu.read("caps/max_precise") or 0) >= 2
        and pmu.read("events/mem-stores")
        and pmu.read("caps/pmu_name") not in _INTEL_WITHOUT_ADDRESSES
        for pmu in pmus
    ):
        return []
    period = Rate().fixed_period(_PEBS_PACE, Rate().samples_per_second(_PEBS_PACE, machine), 1)
    flags = USER_ONLY | Flag.NO_SKID
    return [
        EventPlan(
            f"{pmu.name}/{name}/",
            EventAttr(pmu.type, config, period, IDENTITY | Sample.ADDR, flags),
            pmu.cpus,
            for_accesses=True,
        )
        for pmu in pmus
        for name, config in _INTEL_EVENTS.items()
    ]


def _extended(source: Source, events: list[EventPlan], hertz: int) -> Source:
    bytes_per_second = source.bytes_per_second + hertz * _SAMPLE_BYTES
    return replace(source, events=(*source.events, *events), bytes_per_second=bytes_per_second)
