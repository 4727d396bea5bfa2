"""The events chosen on modelled machines, with their attrs read back by a C compiler."""

import errno

import pytest

from pmu import FROM_EXEC, PmuError, Rate, UnsupportedError, open_sampler
from pmu.perf_event import FORMAT_LOST, TYPE_SOFTWARE, Flag
from tests.pmu.kernel import refuse
from tests.pmu.machines import model
from tests.support.tools import require_tool, run

ALL = [0, 1, 2, 3]
EVERY_EVENT = (
    ".size = PERF_ATTR_SIZE_VER5, .disabled = 1, .enable_on_exec = 1, .inherit = 1,"
    ".exclude_kernel = 1, .exclude_hv = 1, .sample_id_all = 1, .read_format = PERF_FORMAT_LOST,"
)
MAPS = ".mmap = 1, .mmap2 = 1, .build_id = 1, .comm = 1, .comm_exec = 1, .task = 1,"
FIELDS = ".sample_type = PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_IP | PERF_SAMPLE_TID|PERF_SAMPLE_TIME"
STACKS = (
    f"{MAPS} .branch_sample_type = PERF_SAMPLE_BRANCH_ANY | PERF_SAMPLE_BRANCH_USER,"
    f"{FIELDS} | PERF_SAMPLE_BRANCH_STACK"
)
STACKS_BY_FREQUENCY = f"{STACKS} | PERF_SAMPLE_PERIOD, .freq = 1, .sample_freq = 4000"
X86_CALLER = f"{MAPS} .sample_stack_user = 8, {FIELDS} | PERF_SAMPLE_STACK_USER"
ARM_CALLER = f"{MAPS} .sample_regs_user = 1 << 30, {FIELDS} | PERF_SAMPLE_REGS_USER"
AT_10_KHZ = "| PERF_SAMPLE_PERIOD, .freq = 1, .sample_freq = 10000"
CYCLES = ".type = PERF_TYPE_HARDWARE, .config = PERF_COUNT_HW_CPU_CYCLES"
TIMER = ".type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_CPU_CLOCK, .sample_period = 100003"
SPE = [
    (
        ALL,
        ".type = 9, .config = 1 | 1 << 16 | 1ull << 32, .config1 = 2, .sample_period = 46 * 256,"
        f"{FIELDS} | PERF_SAMPLE_CPU",
    ),
    (
        ALL,
        ".type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_DUMMY, .sample_period = 1,"
        f"{MAPS} .context_switch = 1, {FIELDS} | PERF_SAMPLE_CPU",
    ),
]


def stacks(cpus, pmu_type, config):
    return cpus, f".type = {pmu_type}, .config = {config}, {STACKS_BY_FREQUENCY}"


EXPECTED = [
    ("virtual", "auto", "timer", [(ALL, f"{TIMER}, {X86_CALLER}")]),
    ("arm virtual", "auto", "timer", [(ALL, f"{TIMER}, {ARM_CALLER}")]),
    ("virtual with counters", "auto", "cycles", [(ALL, f"{CYCLES}, {X86_CALLER} {AT_10_KHZ}")]),
    ("zen 2", "auto", "cycles", [(ALL, f"{CYCLES}, {X86_CALLER} {AT_10_KHZ}")]),
    ("skylake", "auto", "lbr", [stacks(ALL, 4, 0x20C4)]),
    ("tremont", "auto", "lbr", [stacks(ALL, 4, 0xC4)]),
    ("goldmont", "auto", "lbr", [stacks(ALL, 4, 0x80C4)]),
    ("alder lake n", "auto", "lbr", [stacks(ALL, 4, 0xC0C4)]),
    ("sierra forest", "auto", "lbr", [stacks(ALL, 4, 0xC0C4)]),
    ("clearwater forest", "auto", "lbr", [stacks(ALL, 4, 0xFBC4)]),
    *(
        (name, "auto", "lbr", [stacks([2, 3], 10, 0xC0C4), stacks([0, 1], 4, 0x20C4)])
        for name in ("alder lake", "lunar lake", "arrow lake s")
    ),
    ("panther lake", "auto", "lbr", [stacks([2, 3], 10, 0xFBC4), stacks([0, 1], 4, 0xFBC4)]),
    (
        "arrow lake",
        "auto",
        "lbr",
        [stacks([2], 10, 0xC0C4), stacks([0, 1], 4, 0x20C4), stacks([3], 11, 0xC0C4)],
    ),
    (
        "alder lake",
        "cycles",
        "cycles",
        [
            (cpus, f"{CYCLES} | {pmu_type}ull << PERF_PMU_TYPE_SHIFT, {X86_CALLER} {AT_10_KHZ}")
            for cpus, pmu_type in (([2, 3], 10), ([0, 1], 4))
        ],
    ),
    ("zen 3", "auto", "lbr", [(ALL, f".type = 4, .config = 0xc4, .sample_period=100003,{STACKS}")]),
    ("zen 4", "auto", "lbr", [stacks(ALL, 4, 0xC4)]),
    ("neoverse v3", "auto", "brbe", [stacks(ALL, 8, 0x21)]),
    ("neoverse v3", "spe", "spe", SPE),
    ("neoverse n1", "auto", "spe", SPE),
    (
        "apple m1",
        "auto",
        "cycles",
        [
            (cpus, f"{CYCLES} | {pmu_type}ull << 32, .exclude_guest = 1, {ARM_CALLER} {AT_10_KHZ}")
            for cpus, pmu_type in (([2, 3], 9), ([0, 1], 8))
        ],
    ),
    (
        "big.LITTLE",
        "auto",
        "cycles",
        [
            (cpus, f".type = {pmu_type}, .config = 0x11, {ARM_CALLER} {AT_10_KHZ}")
            for cpus, pmu_type in (([0, 1], 8), ([2, 3], 10))
        ],
    ),
]


PEBS = f".type = 4, .precise_ip = 2, .sample_period = 500003, {FIELDS} | PERF_SAMPLE_ADDR"
REGISTERS = (
    f"{TIMER.replace('100003', '250003')}, .sample_stack_user = 128,"
    f"{FIELDS} | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER"
)
X86_REGISTERS = ALL, f"{REGISTERS}, .sample_regs_user = 0xff00ff"
WITH_ACCESSES = {
    "skylake": [stacks(ALL, 4, 0x20C4), X86_REGISTERS],
    "skylake with PEBS": [
        stacks(ALL, 4, 0x20C4),
        *((ALL, f"{PEBS}, .config = {config}") for config in (0x81D0, 0x82D0)),
    ],
    "neoverse v3": [stacks(ALL, 8, 0x21), (ALL, f"{REGISTERS}, .sample_regs_user = 0xffffffff")],
    "neoverse n1": [(ALL, SPE[0][1].replace("1ull << 32", "7ull << 32")), SPE[1]],
}


def opened(machine, choice="auto", accesses=False, **rate):
    with open_sampler(1, FROM_EXEC, choice, Rate(**rate), machine, accesses=accesses) as sampler:
        return sampler


@pytest.fixture(scope="module")
def compiled_attrs(tmp_path_factory):
    """The bytes of each expected attr, as the kernel's own header lays them out."""
    plans = [*(events for *_, events in EXPECTED), *WITH_ACCESSES.values()]
    texts = sorted({text for events in plans for _, text in events})
    program = tmp_path_factory.mktemp("attrs") / "attrs"
    source = f"""
        #include <linux/perf_event.h>
        #include <stdio.h>
        struct perf_event_attr attrs[] = {{ {",".join(f"{{{EVERY_EVENT} {t}}}" for t in texts)} }};
        int main(void) {{
            for (int n = 0; n < {len(texts)}; n++, puts(""))
                for (int i = 0; i < PERF_ATTR_SIZE_VER5; i++)
                    printf("%02x", ((unsigned char *)&attrs[n])[i]);
        }}
    """
    run(require_tool("gcc"), "-xc", "-", "-o", program, input=source)
    return dict(zip(texts, run(program).stdout.split(), strict=True))


@pytest.mark.parametrize(("name", "choice", "source", "events"), EXPECTED)
def test_exact_attrs(tmp_path, kernel, compiled_attrs, name, choice, source, events):
    sampler = opened(model(tmp_path, name), choice)
    assert sampler.source.name == source
    assert [(bytes(each.attr).hex(), each.cpu) for each in kernel.events.values()] == [
        (compiled_attrs[text], cpu) for cpus, text in events for cpu in cpus
    ]


@pytest.mark.parametrize(("name", "events"), WITH_ACCESSES.items())
def test_exact_attrs_with_accesses(tmp_path, kernel, compiled_attrs, name, events):
    sampler = opened(model(tmp_path, name), accesses=True)
    attrs = [bytes(each.attr).hex() for each in sampler.events]
    assert attrs == [compiled_attrs[text] for _, text in events]


@pytest.mark.parametrize("event", [None, "cycles"])
def test_apples_counters_are_used_where_they_refuse_to_count_guests(tmp_path, kernel, event):
    def as_in_linux_6_12(attr):
        if attr.type != TYPE_SOFTWARE and not attr.flags >> 20 & 1:  # exclude_guest
            refuse(errno.EOPNOTSUPP)

    kernel.check = as_in_linux_6_12
    machine = model(tmp_path, "apple m1")
    with open_sampler(1, FROM_EXEC, "auto", Rate(), machine, event=event) as sampler:
        assert sampler.source.name == "cycles"


def test_registers_stand_in_for_pebs_that_is_refused(tmp_path, kernel):
    kernel.check = lambda attr: attr.flags & Flag.NO_SKID and refuse(errno.EOPNOTSUPP)
    sampler = opened(model(tmp_path, "skylake with PEBS"), accesses=True)
    assert [each.name for each in sampler.events] == ["cpu/branches/", "registers"]


@pytest.mark.parametrize(
    ("name", "choice", "words"),
    [
        ("virtual", "lbr", "no last branch records"),
        ("zen 2", "lbr", "no last branch records"),
        ("virtual", "cycles", "no hardware counters"),
        ("neoverse n1", "brbe", "Linux 6.17"),
        ("skylake", "spe", "kpti=off"),
        ("big.LITTLE", "spe", "taskset -c 2,3"),
        ("virtual", "pebs", "choose auto, lbr"),
    ],
)
def test_a_source_that_cannot_be_had_says_why(tmp_path, kernel, name, choice, words):
    with pytest.raises(PmuError, match=words):
        opened(model(tmp_path, name), choice)


def test_spe_on_some_cores_serves_a_program_confined_to_them(tmp_path, kernel):
    assert opened(model(tmp_path, "big.LITTLE", allowed=[2, 3])).source.name == "spe"
    has_aux = {cpu: bool(event.aux_bytes) for cpu, event in kernel.rings().items()}
    assert has_aux == {0: False, 1: False, 2: True, 3: True}


def test_offline_cpus_are_left_out(tmp_path, kernel):
    opened(model(tmp_path, "alder lake", online="0,1", allowed=[0]))
    assert [(each.attr.type, each.cpu) for each in kernel.events.values()] == [(4, 0), (4, 1)]


def test_auto_moves_on_when_the_kernel_refuses_what_sysfs_promised(tmp_path, kernel):
    kernel.check = lambda attr: attr.branch_sample_type and refuse(errno.EOPNOTSUPP)
    machine = model(tmp_path, "skylake")
    assert opened(machine).source.name == "cycles"
    with pytest.raises(UnsupportedError, match="refused the event cpu/branches/"):
        opened(machine, "lbr")


@pytest.mark.parametrize(
    ("code", "paranoid", "remedy"),
    [
        (errno.EACCES, 4, "perf_event_paranoid=2"),
        (errno.EPERM, 2, "--cap-add PERFMON"),
        (errno.ENOSYS, 2, "CONFIG_PERF_EVENTS"),
        (errno.EMFILE, 2, "ulimit -n"),
        (errno.EBUSY, 2, "other profiler"),
    ],
)
def test_refusals_name_a_remedy(tmp_path, kernel, code, paranoid, remedy):
    kernel.check = lambda attr: refuse(code)
    with pytest.raises(PmuError) as caught:
        opened(model(tmp_path, "skylake", paranoid=paranoid))
    assert remedy in caught.value.remedy


@pytest.mark.parametrize("knows_build_ids", [True, False])
def test_older_kernels_get_only_what_they_know(tmp_path, kernel, knows_build_ids):
    def check(attr):
        if attr.read_format & FORMAT_LOST or (attr.flags & Flag.BUILD_ID and not knows_build_ids):
            refuse(errno.EINVAL)

    kernel.check = check
    sampler = opened(model(tmp_path, "skylake"))
    assert sampler.source.name == "lbr"
    assert bool(sampler.events[0].attr.flags & Flag.BUILD_ID) == knows_build_ids


@pytest.mark.parametrize(
    ("name", "rate", "is_frequency", "value"),
    [
        ("skylake", {"frequency": 999}, True, 999),
        ("skylake", {"period": 400_009}, False, 400_009),
        ("zen 3", {"frequency": 1000}, False, 400_003),
        ("zen 3", {"period": 17}, False, 17),
        ("neoverse n1", {"period": 5000}, False, 4864),
        ("neoverse n1", {"frequency": 200_000}, False, 2816),
        ("virtual", {"frequency": 1000}, False, 1_000_003),
        ("virtual", {"period": 50_000}, False, 50_000),
    ],
)
def test_rate_overrides(tmp_path, kernel, name, rate, is_frequency, value):
    attr = opened(model(tmp_path, name), **rate).events[0].attr
    assert (bool(attr.flags & Flag.FREQ), attr.sample_period) == (is_frequency, value)


@pytest.mark.parametrize(
    ("name", "rate", "words"),
    [
        ("zen 3", {"period": 16}, "shorter than the 17"),
        ("neoverse n1", {"period": 1000}, "shorter than the 1024"),
        ("virtual", {"period": 9999}, "shorter than the 10000"),
        ("virtual", {"frequency": 100_001}, "perf_event_max_sample_rate"),
        ("virtual", {"frequency": 0}, "out of range"),
        ("virtual", {"period": 2**64}, "out of range"),
        ("virtual", {"frequency": 10, "period": 10}, "only one"),
    ],
)
def test_impossible_rates_are_refused(tmp_path, kernel, name, rate, words):
    with pytest.raises(PmuError, match=words):
        opened(model(tmp_path, name), **rate)


@pytest.mark.parametrize(
    ("name", "machine", "interrupt_cost_ns", "rate"),
    [
        ("virtual", {}, 1000, "10,000 Hz"),
        ("virtual", {}, 13_000, "2,650 Hz"),
        ("virtual", {"max_sample_rate": 2000}, 1000, "1,500 Hz"),
        ("virtual", {"online": "0-127", "allowed": range(128)}, 1000, "5,000 Hz"),
        ("skylake", {"online": "0-99", "allowed": range(100)}, 1000, "500 Hz"),
        ("skylake", {"online": "0-99", "allowed": range(2)}, 1000, "4,000 Hz"),
    ],
)
def test_default_rate_keeps_every_limit(tmp_path, kernel, name, machine, interrupt_cost_ns, rate):
    kernel.interrupt_cost_ns = interrupt_cost_ns
    assert opened(model(tmp_path, name, **machine)).source.description.endswith(f", {rate}")
