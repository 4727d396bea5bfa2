"""The sources of samples (LBR, BRBE, SPE, cycles, a timer), and the events that each needs.

A new kind of PMU is one more function in `SOURCES`. A source can then be varied: `with_event`
triggers it by an event that the user names, and `with_accesses` adds samples of data addresses.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from perfparse.abi import Field
from pmu import perf_event
from pmu.errors import USE_AUTO, PmuError, UnsupportedError
from pmu.machine import Machine, Pmu
from pmu.perf_event import EventAttr, Flag
from pmu.rate import DefaultRate, Rate

_USER_ONLY = Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV | Flag.SAMPLE_ID_ALL
_MAPPINGS = Flag.MMAP | Flag.MMAP2 | Flag.COMM | Flag.COMM_EXEC | Flag.TASK
_BASIC_FIELDS = Field.IDENTIFIER | Field.IP | Field.TID | Field.TIME

_ARM_CORE_PMUS, _APPLE_CORE_PMUS = "armv[89]*", "apple_*"
_ARM_CPU_CYCLES, _ARM_BR_RETIRED = 0x11, 0x21
_ARM_LINK_REGISTER = 1 << 30
_SPE_RETIRED = 1 << 1
_SPE_PERIOD_STEP = 256
_SHORTEST_TIMER_NS = 10_000  # the kernel silently raises shorter periods, which falsifies weights

# Event c4 with no unit mask is taken branches on AMD and, architecturally, all branches on Intel.
# Intel's mask for taken ones varies, so it is used only on models (caps/pmu_name) known to have it.
_X86_BRANCHES = 0xC4
_INTEL_TAKEN_BRANCHES = {
    **dict.fromkeys(("sandybridge", "ivybridge", "haswell", "broadwell", "skylake"), 0x20C4),
    **dict.fromkeys(("icelake", "sapphire_rapids", "granite_rapids"), 0x20C4),
    **dict.fromkeys(("silvermont", "goldmont", "goldmont_plus"), 0x80C4),
    **dict.fromkeys(("gracemont", "crestmont"), 0xC0C4),
    **dict.fromkeys(("darkmont", "pantherlake_hybrid"), 0xFBC4),
}
# On these, each kind of core has a code of its own.
_INTEL_HYBRIDS = {
    f"{model}_hybrid"
    for model in ("alderlake", "meteorlake", "lunarlake", "arrowlake", "arrowlake_h")
}
_INTEL_TAKEN_BRANCHES_BY_CORE = {"cpu_core": 0x20C4, "cpu_atom": 0xC0C4, "cpu_lowpower": 0xC0C4}

_STACK_RATE = DefaultRate(
    per_cpu=4_000, budget=50_000, events_per_second=400_000_000, probe_share=0.15
)
_SPE_RATE = DefaultRate(
    per_cpu=50_000, budget=1_000_000, events_per_second=600_000_000, probe_share=0.15
)
_TIMER_RATE = DefaultRate(per_cpu=10_000, budget=640_000, events_per_second=1_000_000_000)
_CYCLES_RATE = replace(_TIMER_RATE, events_per_second=3_000_000_000)
_SCOUT_HERTZ = 1000
_SAMPLE_BYTES, _BRANCH_BYTES = 64, 24

_CLOCKS = {"cpu-clock": perf_event.SW_CPU_CLOCK, "task-clock": perf_event.SW_TASK_CLOCK}
_COUNTER_SOURCES = ("lbr", "brbe", "cycles")
# perf's generic names, and what sysfs calls those events on x86, on Arm and on Apple's CPUs.
_SYSFS_NAMES = {
    "cycles": ("cpu-cycles", "cpu_cycles", "cycles"),
    "instructions": ("instructions", "inst_retired"),
    "branches": ("branch-instructions", "br_retired"),
}
_RAW_EVENT = re.compile(r"r([0-9a-fA-F]{1,16})")
_EVENT_TERM = re.compile(r"(\w+)(?:=(0x[0-9a-fA-F]+|0|[1-9][0-9]*))?")

USER_REGISTERS = {"x86_64": 0xFF_00FF, "aarch64": 0xFFFF_FFFF}
"""The general registers and the stack pointer, as a mask of perf's numbers."""
STACK_WORDS = 16
"""Enough of the stack for the return address and saved registers of a small function."""

# Retired loads and stores. PEBS gives their addresses on the cores that list `mem-stores`.
_PEBS_EVENTS = {"loads": 0x81D0, "stores": 0x82D0}
_INTEL_WITHOUT_ADDRESSES = ("nehalem", "westmere", "sandybridge", "ivybridge")
_PEBS_RATE = DefaultRate(per_cpu=2_000, budget=50_000, events_per_second=1_000_000_000)
_REGISTER_RATE = DefaultRate(per_cpu=4_000, budget=32_000, events_per_second=1_000_000_000)
_SPE_OPERATIONS_PER_BRANCH = 4
# With room to spare, as the reader of accesses works in bursts.
_ACCESS_SAMPLE_BYTES = 1024


@dataclass(frozen=True)
class EventPlan:
    """One attr, to be opened on each of `cpus`."""

    name: str
    attr: EventAttr
    cpus: tuple[int, ...]
    uses_aux: bool = False
    is_counted: bool = True
    """Otherwise its samples tell which data was touched, or where to probe."""


@dataclass(frozen=True)
class Source:
    """One way of sampling, worked out for a machine."""

    name: str
    description: str
    events: tuple[EventPlan, ...]
    bytes_per_second: int
    """What a busy CPU is expected to write."""
    hertz: int = 1
    """About how many sample records that is."""
    probe_overhead: float = 0
    """The share of a program's time that is left for breakpoint probes."""

    @property
    def shows_branches(self) -> bool:
        """Whether the samples give directions and targets, so that probes need not."""
        return self.name in ("lbr", "brbe", "spe")


def _x86_branch_stacks(machine: Machine, rate: Rate) -> Source:
    pmus = [pmu for pmu in machine.pmus("cpu*") if pmu.branch_depth]
    _require(machine, pmus, "last branch records", "most virtual machines hide them")
    # AMD's BRS has no frequency mode, and needs a period longer than its stack.
    is_brs = bool(pmus[0].read("events/branch-brs"))
    shortest = pmus[0].branch_depth + 1 if is_brs else None
    title = "AMD branch sampling" if is_brs else "last branch records"
    return _branch_stacks("lbr", title, pmus, _x86_branch_event, machine, rate, shortest)


def _x86_branch_event(pmu: Pmu) -> int:
    if (model := pmu.read("caps/pmu_name")) in _INTEL_HYBRIDS:
        return _INTEL_TAKEN_BRANCHES_BY_CORE[pmu.name]
    return _INTEL_TAKEN_BRANCHES.get(model, _X86_BRANCHES)


def _brbe(machine: Machine, rate: Rate) -> Source:
    pmus = [pmu for pmu in machine.pmus(_ARM_CORE_PMUS) if pmu.branch_depth]
    title = "Arm branch records"
    _require(machine, pmus, title, "they need FEAT_BRBE, Linux 6.17 and no hypervisor")
    return _branch_stacks("brbe", title, pmus, lambda _: _ARM_BR_RETIRED, machine, rate, None)


def _branch_stacks(
    name: str,
    title: str,
    pmus: Sequence[Pmu],
    config_of: Callable[[Pmu], int],
    machine: Machine,
    rate: Rate,
    shortest_fixed_period: int | None,
) -> Source:
    """Sample branch stacks; at a fixed period if a shortest one is given."""
    hertz = rate.interrupts_per_second(_STACK_RATE, machine)
    period = rate.period
    if shortest_fixed_period:
        period = rate.fixed_period(_STACK_RATE, hertz, shortest_fixed_period)
    events = []
    for pmu in pmus:
        base = _counter_attr(pmu.type, config_of(pmu), hertz, period)
        stacks = replace(
            base,
            sample_type=base.sample_type | Field.BRANCH_STACK,
            branch_sample_type=perf_event.BRANCH_ANY | perf_event.BRANCH_USER,
        )
        events.append(EventPlan(f"{pmu.name}/branches/", stacks, pmu.cpus))
    depth = max(pmu.branch_depth for pmu in pmus)
    description = f"{title}, {depth} deep, {_how_often(hertz, period, 'branches')}"
    size = _SAMPLE_BYTES + depth * _BRANCH_BYTES
    return Source(
        name, description, tuple(events), hertz * size, hertz, rate.probe_overhead(_STACK_RATE)
    )


def _spe(machine: Machine, rate: Rate) -> Source:
    pmus = machine.pmus("arm_spe_*")
    _require(machine, pmus, "Arm SPE", "it needs the arm_spe_pmu module and kpti=off")
    hertz = rate.samples_per_second(_SPE_RATE, machine)
    shortest = max(_SPE_PERIOD_STEP, *(int(pmu.read("caps/min_interval") or 0) for pmu in pmus))
    # The driver rounds down unasked; the attr must hold the true period, which is the weight.
    period = rate.fixed_period(_SPE_RATE, hertz, shortest) // _SPE_PERIOD_STEP * _SPE_PERIOD_STEP
    sample_type = _BASIC_FIELDS | Field.CPU
    events = []
    for pmu in pmus:
        words = pmu.encode(ts_enable=1, jitter=1, branch_filter=1, event_filter=_SPE_RETIRED)
        spe = EventAttr(
            type=pmu.type, sample_period=period, sample_type=sample_type, flags=_USER_ONLY, **words
        )
        events.append(EventPlan(f"{pmu.name}//", spe, pmu.cpus, uses_aux=True))
    # A full buffer disables the SPE event, so another one reports the mappings. Its context
    # switches tell whose records are whose, as only privileged users get context packets.
    flags = _USER_ONLY | _MAPPINGS | Flag.CONTEXT_SWITCH
    tracking = EventAttr(perf_event.TYPE_SOFTWARE, perf_event.SW_DUMMY, 1, sample_type, flags)
    events.append(EventPlan("dummy", tracking, machine.online_cpus))
    if rate.probes:  # which need to know at once where threads are, without decoding packets
        clock = perf_event.TYPE_SOFTWARE, perf_event.SW_CPU_CLOCK, 10**9 // _SCOUT_HERTZ + 1
        scout = EventAttr(*clock, sample_type, _USER_ONLY)
        events.append(EventPlan("scout", scout, machine.online_cpus, is_counted=False))
    description = f"Arm SPE branch records, {_how_often(hertz, period, 'operations')}"
    probing = _SCOUT_HERTZ, rate.probe_overhead(_SPE_RATE)
    return Source("spe", description, tuple(events), hertz * _SAMPLE_BYTES, *probing)


def _cycles(machine: Machine, rate: Rate) -> Source:
    pmus = machine.core_pmus()
    _require(machine, pmus, "hardware counters", "most virtual machines hide them")
    hertz = rate.interrupts_per_second(_CYCLES_RATE, machine)
    events = []
    for pmu in pmus:
        if len(pmus) == 1:
            event = perf_event.TYPE_HARDWARE, perf_event.HW_CPU_CYCLES
        elif pmu.path.match(_ARM_CORE_PMUS):  # generic events could not name one until Linux 6.6
            event = pmu.type, _ARM_CPU_CYCLES
        else:
            event = (
                perf_event.TYPE_HARDWARE,
                pmu.type << perf_event.PMU_TYPE_SHIFT | perf_event.HW_CPU_CYCLES,
            )
        cycles = _with_caller(_counter_attr(*event, hertz, rate.period), machine)
        if pmu.path.match(_APPLE_CORE_PMUS):
            # Linux 6.12 refuses any event that might count a guest (m1_pmu_set_event_filter).
            cycles = replace(cycles, flags=cycles.flags | Flag.EXCLUDE_GUEST)
        events.append(EventPlan(f"{pmu.name}/cycles/", cycles, pmu.cpus))
    description = f"cycle samples, {_how_often(hertz, rate.period, 'cycles')}"
    probing = hertz, rate.probe_overhead(_CYCLES_RATE)
    return Source("cycles", description, tuple(events), hertz * _SAMPLE_BYTES, *probing)


def _timer(machine: Machine, rate: Rate) -> Source:
    hertz = rate.interrupts_per_second(_TIMER_RATE, machine)
    period = rate.fixed_period(_TIMER_RATE, hertz, _SHORTEST_TIMER_NS)
    clock = _counter_attr(perf_event.TYPE_SOFTWARE, perf_event.SW_CPU_CLOCK, hertz, period)
    event = EventPlan("cpu-clock", _with_caller(clock, machine), machine.online_cpus)
    description = f"timer samples, {_how_often(hertz, rate.period, 'ns')}"
    probing = hertz, rate.probe_overhead(_TIMER_RATE)
    return Source("timer", description, (event,), hertz * _SAMPLE_BYTES, *probing)


SOURCES: dict[str, Callable[[Machine, Rate], Source]] = {
    "lbr": _x86_branch_stacks,
    "brbe": _brbe,
    "spe": _spe,
    "cycles": _cycles,
    "timer": _timer,
}
"""In order of preference. Each raises UnsupportedError if sysfs shows that it cannot work."""


def source_names(choice: str) -> list[str]:
    """Return the sources to try, in order, for `auto` or the name of one."""
    if choice != "auto" and choice not in SOURCES:
        raise PmuError(f"there is no source {choice!r}", f"choose auto, {', '.join(SOURCES)}")
    return [name for name in SOURCES if choice in ("auto", name)]


def _require(machine: Machine, pmus: Sequence[Pmu], feature: str, hint: str) -> None:
    """Refuse unless the PMUs serve every allowed CPU: time on the others would be missed."""
    served = sorted(cpu for pmu in pmus for cpu in pmu.cpus)
    if not served:
        raise UnsupportedError(f"this machine offers no {feature} ({hint})", USE_AUTO)
    if not machine.allowed_cpus.issubset(served):
        raise UnsupportedError(
            f"only some of this machine's CPUs offer {feature}",
            f"run under `taskset -c {','.join(map(str, served))}`, or use --pmu auto",
        )


def _counter_attr(pmu_type: int, config: int, hertz: int, period: int | None) -> EventAttr:
    flags = _USER_ONLY | _MAPPINGS
    if period:
        return EventAttr(pmu_type, config, period, _BASIC_FIELDS, flags)
    return EventAttr(pmu_type, config, hertz, _BASIC_FIELDS | Field.PERIOD, flags | Flag.FREQ)


def _with_caller(base: EventAttr, machine: Machine) -> EventAttr:
    """Also record the word that is the return address at a function's entry and return."""
    if machine.architecture == "aarch64":
        sample_type = base.sample_type | Field.REGS_USER
        return replace(base, sample_type=sample_type, sample_regs_user=_ARM_LINK_REGISTER)
    return replace(base, sample_type=base.sample_type | Field.STACK_USER, sample_stack_user=8)


def _how_often(hertz: int, period: int | None, unit: str) -> str:
    return f"every {period:,} {unit}" if period else f"{hertz:,} Hz"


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
    if raw := _RAW_EVENT.fullmatch(event):
        return {"config": int(raw[1], 16)}
    listed = {path.name for path in pmu.path.glob("events/*")}
    name = min(listed.intersection(_SYSFS_NAMES.get(event, [event])), default=None)
    text = pmu.read(f"events/{name}") if name else event
    terms = [_EVENT_TERM.fullmatch(term) for term in text.split(",")]
    if "=" not in text or not all(terms):
        raise PmuError(
            f"{pmu.name} has no event {event!r}",
            f"give {', '.join(_SYSFS_NAMES)}, a name in {pmu.path}/events, "
            "or a code such as r20c4 or event=0xc4,umask=0x20",
        )
    return pmu.encode(**{term[1]: int(term[2] or "1", 0) for term in terms if term})


def with_accesses(source: Source, machine: Machine) -> Iterator[Source]:
    """Yield the ways to sample as well which data the program touches, best first."""
    if source.name == "spe":
        yield _with_spe_addresses(source, machine)
        return
    if pebs := _pebs_events(machine):
        yield _extended(source, pebs, 2 * _PEBS_RATE.per_cpu)
    hertz = Rate().interrupts_per_second(_REGISTER_RATE, machine)
    timer = EventAttr(
        perf_event.TYPE_SOFTWARE,
        perf_event.SW_CPU_CLOCK,
        Rate().fixed_period(_REGISTER_RATE, hertz, _SHORTEST_TIMER_NS),
        _BASIC_FIELDS | Field.REGS_USER | Field.STACK_USER,
        _USER_ONLY,
        sample_regs_user=USER_REGISTERS.get(machine.architecture, 0),
        sample_stack_user=8 * STACK_WORDS,
    )
    plan = EventPlan("registers", timer, machine.online_cpus, is_counted=False)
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
    period = Rate().fixed_period(_PEBS_RATE, Rate().samples_per_second(_PEBS_RATE, machine), 1)
    flags = _USER_ONLY | Flag.NO_SKID
    return [
        EventPlan(
            f"{pmu.name}/{name}/",
            EventAttr(pmu.type, config, period, _BASIC_FIELDS | Field.ADDR, flags),
            pmu.cpus,
            is_counted=False,
        )
        for pmu in pmus
        for name, config in _PEBS_EVENTS.items()
    ]


def _extended(source: Source, events: list[EventPlan], hertz: int) -> Source:
    bytes_per_second = source.bytes_per_second + hertz * _ACCESS_SAMPLE_BYTES
    return replace(source, events=(*source.events, *events), bytes_per_second=bytes_per_second)
