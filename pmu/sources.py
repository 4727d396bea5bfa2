"""The sources of samples, best first, and the events that each needs on a given machine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pmu import attr
from pmu.attr import EventAttr, Flag, Sample
from pmu.errors import USE_AUTO, PmuError, UnsupportedError
from pmu.machine import Machine, Pmu
from pmu.rate import Pace, Rate

USER_ONLY = Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV | Flag.SAMPLE_ID_ALL
_MAPPINGS = Flag.MMAP | Flag.MMAP2 | Flag.COMM | Flag.COMM_EXEC | Flag.TASK
IDENTITY = Sample.IDENTIFIER | Sample.IP | Sample.TID | Sample.TIME

_ARM_CORE_PMUS, _APPLE_CORE_PMUS = "armv[89]*", "apple_*"
_ARM_CPU_CYCLES, _ARM_BR_RETIRED = 0x11, 0x21
_ARM_LINK_REGISTER = 1 << 30
_SPE_RETIRED = 1 << 1
_SPE_PERIOD_STEP = 256
SHORTEST_TIMER_NS = 10_000  # the kernel silently raises shorter periods, which falsifies weights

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

_STACK_PACE = Pace(per_cpu=4_000, budget=50_000, events_per_second=400_000_000)
_SPE_PACE = Pace(per_cpu=50_000, budget=1_000_000, events_per_second=600_000_000)
_TIMER_PACE = Pace(per_cpu=10_000, budget=640_000, events_per_second=1_000_000_000)
_CYCLES_PACE = replace(_TIMER_PACE, events_per_second=3_000_000_000)
_SAMPLE_BYTES, _BRANCH_BYTES = 64, 24


@dataclass(frozen=True)
class EventPlan:
    """One attr, to be opened on each of `cpus`."""

    name: str
    attr: EventAttr
    cpus: tuple[int, ...]
    uses_aux: bool = False
    for_accesses: bool = False
    """Its samples tell which data was touched, and are no part of the profile of code."""


@dataclass(frozen=True)
class Source:
    """One way of sampling, worked out for a machine."""

    name: str
    description: str
    events: tuple[EventPlan, ...]
    bytes_per_second: int
    """What a busy CPU is expected to write."""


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
    hertz = rate.interrupts_per_second(_STACK_PACE, machine)
    period = rate.period
    if shortest_fixed_period:
        period = rate.fixed_period(_STACK_PACE, hertz, shortest_fixed_period)
    events = []
    for pmu in pmus:
        base = _counter_attr(pmu.type, config_of(pmu), hertz, period)
        stacks = replace(
            base,
            sample_type=base.sample_type | Sample.BRANCH_STACK,
            branch_sample_type=attr.BRANCH_ANY | attr.BRANCH_USER,
        )
        events.append(EventPlan(f"{pmu.name}/branches/", stacks, pmu.cpus))
    depth = max(pmu.branch_depth for pmu in pmus)
    description = f"{title}, {depth} deep, {_how_often(hertz, period, 'branches')}"
    return Source(name, description, tuple(events), hertz * (_SAMPLE_BYTES + depth * _BRANCH_BYTES))


def _spe(machine: Machine, rate: Rate) -> Source:
    pmus = machine.pmus("arm_spe_*")
    _require(machine, pmus, "Arm SPE", "it needs the arm_spe_pmu module and kpti=off")
    hertz = rate.samples_per_second(_SPE_PACE, machine)
    shortest = max(_SPE_PERIOD_STEP, *(int(pmu.read("caps/min_interval") or 0) for pmu in pmus))
    # The driver rounds down unasked; the attr must hold the true period, which is the weight.
    period = rate.fixed_period(_SPE_PACE, hertz, shortest) // _SPE_PERIOD_STEP * _SPE_PERIOD_STEP
    sample_type = IDENTITY | Sample.CPU
    events = []
    for pmu in pmus:
        words = pmu.encode(ts_enable=1, jitter=1, branch_filter=1, event_filter=_SPE_RETIRED)
        spe = EventAttr(
            type=pmu.type, sample_period=period, sample_type=sample_type, flags=USER_ONLY, **words
        )
        events.append(EventPlan(f"{pmu.name}//", spe, pmu.cpus, uses_aux=True))
    # A full buffer disables the SPE event, so another one reports the mappings. Its context
    # switches tell whose records are whose, as only privileged users get context packets.
    flags = USER_ONLY | _MAPPINGS | Flag.CONTEXT_SWITCH
    tracking = EventAttr(attr.TYPE_SOFTWARE, attr.SW_DUMMY, 1, sample_type, flags)
    events.append(EventPlan("dummy", tracking, machine.online_cpus))
    description = f"Arm SPE branch records, {_how_often(hertz, period, 'operations')}"
    return Source("spe", description, tuple(events), hertz * _SAMPLE_BYTES)


def _cycles(machine: Machine, rate: Rate) -> Source:
    pmus = machine.core_pmus()
    _require(machine, pmus, "hardware counters", "most virtual machines hide them")
    hertz = rate.interrupts_per_second(_CYCLES_PACE, machine)
    events = []
    for pmu in pmus:
        if len(pmus) == 1:
            event = attr.TYPE_HARDWARE, attr.HW_CPU_CYCLES
        elif pmu.path.match(_ARM_CORE_PMUS):  # generic events could not name one until Linux 6.6
            event = pmu.type, _ARM_CPU_CYCLES
        else:
            event = attr.TYPE_HARDWARE, pmu.type << attr.PMU_TYPE_SHIFT | attr.HW_CPU_CYCLES
        cycles = _with_caller(_counter_attr(*event, hertz, rate.period), machine)
        if pmu.path.match(_APPLE_CORE_PMUS):
            # Linux 6.12 refuses any event that might count a guest (m1_pmu_set_event_filter).
            cycles = replace(cycles, flags=cycles.flags | Flag.EXCLUDE_GUEST)
        events.append(EventPlan(f"{pmu.name}/cycles/", cycles, pmu.cpus))
    description = f"cycle samples, {_how_often(hertz, rate.period, 'cycles')}"
    return Source("cycles", description, tuple(events), hertz * _SAMPLE_BYTES)


def _timer(machine: Machine, rate: Rate) -> Source:
    hertz = rate.interrupts_per_second(_TIMER_PACE, machine)
    period = rate.fixed_period(_TIMER_PACE, hertz, SHORTEST_TIMER_NS)
    clock = _counter_attr(attr.TYPE_SOFTWARE, attr.SW_CPU_CLOCK, hertz, period)
    event = EventPlan("cpu-clock", _with_caller(clock, machine), machine.online_cpus)
    description = f"timer samples, {_how_often(hertz, rate.period, 'ns')}"
    return Source("timer", description, (event,), hertz * _SAMPLE_BYTES)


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
    flags = USER_ONLY | _MAPPINGS
    if period:
        return EventAttr(pmu_type, config, period, IDENTITY, flags)
    return EventAttr(pmu_type, config, hertz, IDENTITY | Sample.PERIOD, flags | Flag.FREQ)


def _with_caller(base: EventAttr, machine: Machine) -> EventAttr:
    """Also record the word that is the return address at a function's entry and return."""
    if machine.architecture == "aarch64":
        sample_type = base.sample_type | Sample.REGS_USER
        return replace(base, sample_type=sample_type, sample_regs_user=_ARM_LINK_REGISTER)
    return replace(base, sample_type=base.sample_type | Sample.STACK_USER, sample_stack_user=8)


def _how_often(hertz: int, period: int | None, unit: str) -> str:
    return f"every {period:,} {unit}" if period else f"{hertz:,} Hz"
