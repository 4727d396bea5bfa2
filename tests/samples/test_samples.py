"""What branch stacks, plain samples and SPE records add to the tables."""

import struct
from dataclasses import replace

import pytest

from autofdo_py.samples.counts import OUTSIDE, WEIGHT_SCALE, Event, SampleKind, Unit
from tests.samples.helpers import count, hits, only, rows
from tests.support import perfdata as pd

OUT = int(OUTSIDE)
APP, LIB, KERNEL = 0x40_0000, 0x7F00_0000_0000, 0xFFFF_FFFF_8100_0000


def mapped(*attrs, **options):
    writer = pd.Writer(*attrs, **options)
    writer.mmap(1, APP, 0x1000, "/app")
    writer.mmap(1, LIB, 0x1000, "/lib")
    return writer


def in_app(*entries):
    return [(APP + source, APP + target, *flags) for source, target, *flags in entries]


@pytest.mark.parametrize("order", "<>")
def test_ranges_and_branches(order):
    writer = mapped(pd.LBR, order=order)
    writer.sample(1, APP + 0x90, in_app((0x50, 0x80, True), (0x30, 0x40), (0x10, 0x30)), period=600)
    app = only(count(writer))
    assert rows(app.ranges, "weight") == dict.fromkeys(
        [(0x30, 0x30), (0x40, 0x50)], 300 * WEIGHT_SCALE
    )
    assert rows(app.branches, "mispredicted") == {(0x10, 0x30): 0, (0x30, 0x40): 0, (0x50, 0x80): 1}
    assert set(app.branches["weight"]) == {200 * WEIGHT_SCALE}
    assert rows(app.addresses, "weight") == {0x90: 600 * WEIGHT_SCALE}


def test_stacks_are_not_joined_and_short_ones_weigh_the_same_per_entry():
    writer = mapped(pd.LBR)
    writer.sample(1, APP, in_app((0x20, 0), (0x90, 0x10)))
    writer.sample(1, APP, [])
    writer.sample(1, APP, in_app(*[(0x40, 0x30)] * 5))
    weights = rows(only(count(writer)).ranges, "weight")
    assert weights == {(0x10, 0x20): 250 * WEIGHT_SCALE, (0x30, 0x40): 1000 * WEIGHT_SCALE}


def test_calls_between_modules():
    writer = mapped(pd.LBR)
    writer.sample(1, APP, [(LIB + 8, APP + 0x15), (APP + 0x10, LIB), (LIB + 0x20, LIB + 0x10)])
    counts = count(writer)
    assert rows(only(counts).branches) == {(0x10, OUT): 1, (OUT, 0x15): 1}
    assert rows(only(counts).ranges) == {}
    assert rows(only(counts, "/lib").ranges) == {(0, 8): 1}
    assert only(counts, "/lib").samples == 1


@pytest.mark.parametrize(
    ("middle", "ranges"),
    [
        ((0, 0), []),
        ((KERNEL, KERNEL + 8), []),
        ((0, APP + 0x40), [(0x40, 0x50)]),  # BRBE's half records
        ((APP + 0x30, 0), [(0x20, 0x30)]),
        ((APP + 0x18, APP + 0x58), []),  # both ranges would run backwards
        ((APP + 0x30, APP + 0x40, False, 1), [(0x20, 0x50)]),  # AMD's wrong path
        ((APP + 0x30, APP + 0x40, False, 2), [(0x20, 0x30), (0x40, 0x50)]),
    ],
)
@pytest.mark.parametrize("order", "<>")
def test_odd_entries(middle, ranges, order):
    writer = mapped(pd.LBR, order=order)
    writer.sample(1, APP, [(APP + 0x50, APP), middle, (APP + 0x10, APP + 0x20)])
    assert list(rows(only(count(writer)).ranges)) == ranges


def test_a_stack_of_wrong_paths_only():
    writer = mapped(pd.LBR)
    writer.sample(1, APP, in_app((0x50, 0, False, 1), (0x10, 0x20, False, 1)))
    assert rows(only(count(writer)).branches) == {}


@pytest.mark.parametrize("wanted", [pd.ANY_CALL, pd.CALL_STACK, pd.ANY | pd.CALL_STACK])
def test_filtered_stacks_give_branches_but_no_ranges(wanted):
    writer = mapped(replace(pd.LBR, branches=wanted))
    writer.sample(1, APP, in_app((0x50, 0x80), (0x30, 0x40)))
    (((_, event), app),) = count(writer).modules.items()
    assert (event.kind, len(app.ranges), len(app.branches)) == (SampleKind.IP, 0, 2)


def test_two_phases_weigh_the_same_in_frequency_mode():
    def weights(attr, slow_samples):
        writer = mapped(attr)
        for samples, source in ((12, 0x20), (slow_samples, 0x40)):
            for _ in range(samples):
                writer.sample(1, APP, in_app(*[(source, 0x10)] * 8), period=12_000 // samples)
        return rows(only(count(writer)).ranges, "weight")

    assert weights(replace(pd.LBR, freq=True), 3) == weights(pd.LBR, 12)


@pytest.mark.parametrize("code", [0x20C4, 0x80C4, 0xC0C4, 0xFBC4], ids=hex)
def test_intels_raw_codes_for_taken_branches_are_known(code):
    writer = mapped(pd.Attr(f"r{code:x}:u", 4, code))
    writer.sample(1, APP)
    assert [event.unit for _, event in count(writer).modules] == [Unit.TAKEN_BRANCHES]


def test_hybrid_events_add_and_unrelated_ones_do_not():
    def event(name, kind, config, extra=0):
        return pd.Attr(name, kind, config, fields=pd.BASIC | pd.IDENTIFIER | extra)

    writer = mapped(
        event("cpu_core/event=0xc4,umask=0x20/u", 4, 0x20C4),
        event("cpu_atom/event=0xc4,umask=0xc0/u", 10, 0xC0C4, pd.CPU),
        event("cpu_core/cycles/u", 0, 4 << 32, pd.CALLCHAIN),
        event("cpu_atom/cycles/u", 0, 10 << 32),
        event("cache-misses:u", 0, 3),
    )
    writer.mmap(1, APP, 0x1000, "/late", event=1, time=10**6)
    for index in range(5):
        writer.sample(1, APP + index, event=index)
    found = {
        (e.name, e.unit): list(rows(c.addresses)) for (_, e), c in count(writer).modules.items()
    }
    assert found == {
        ("event=0xc4,umask=0x20:u", Unit.TAKEN_BRANCHES): [0, 1],
        ("cycles:u", Unit.CYCLES): [2, 3],
        ("cache-misses:u", Unit.OTHER): [4],
    }


@pytest.mark.parametrize(
    ("architecture", "fields", "registers", "found"),
    [
        ("x86_64", pd.CALLCHAIN | pd.REGS_USER | pd.STACK_USER, 0xFF0FFF, {(0x10, 0x85): 1}),
        ("aarch64", pd.CALLCHAIN | pd.REGS_USER, 1 << 30, {(0x10, 0x85): 1}),
        ("aarch64", pd.REGS_USER | pd.STACK_USER, 2**33 - 1, {(0x10, 0x85): 1}),
        ("aarch64", pd.STACK_USER, 0, {}),
    ],
)
def test_callers(architecture, fields, registers, found):
    attr = replace(pd.TIMER, fields=pd.BASIC | fields, registers=registers)
    writer = mapped(attr, architecture=architecture)
    for word in (APP + 0x85, LIB, 12345, None):
        writer.sample(1, APP + 0x10, chain=[1, 2], user=word)
    assert rows(only(count(writer)).callers) == found


def spe_writer(config=1):
    """Processes 1 and 2 have different programs at one address."""
    writer = pd.Writer(replace(pd.SPE, config=config), architecture="aarch64")
    writer.start_spe(shift=1, mult=4, zero=10_000)
    writer.mmap(1, APP, 0x1000, "/app")
    writer.mmap(2, APP, 0x1000, "/other")
    return writer


def test_spe_tables():
    writer = spe_writer(config=1 | 1 << 32)
    records = [
        pd.spe_record(APP),
        pd.spe_record(APP + 4, target=APP + 0x40),
        pd.spe_record(APP + 4, target=APP + 8, taken=False),
        pd.spe_record(APP + 12, target=APP, retired=False),
    ]
    writer.aux(b"".join(records), cpu=-1, tid=1)
    (((_, event), app),) = count(writer).modules.items()
    assert event == Event("arm_spe", SampleKind.SPE, Unit.INSTRUCTIONS, branches_only=True)
    assert rows(app.addresses) == {0: 1, 4: 2}
    assert rows(app.addresses, "not_taken_weight") == {0: 0, 4: 4096 * WEIGHT_SCALE}
    assert rows(app.branches, "weight") == {(4, 0x40): 4096 * WEIGHT_SCALE}
    assert not len(app.ranges)


def test_spe_of_loads_only_does_not_count_instructions():
    writer = spe_writer(config=1 << 33)
    writer.aux(pd.spe_record(APP), tid=1)
    assert [event.unit for event in count(writer).samples] == [Unit.OTHER]


def test_spe_goes_by_context_then_switches_then_the_buffer():
    writer = spe_writer()
    writer.fork(2, 2, tid=22)
    writer.side_band(14, b"", 2, cpu=3, time=10_100)
    writer.side_band(15, struct.pack("<II", 1, 1), 2, misc=1 << 13, cpu=3, time=10_200)
    records = [
        pd.spe_record(APP, time=10),
        pd.spe_record(APP + 4, time=60),
        pd.spe_record(APP + 8, time=110),
        pd.spe_record(APP + 12, time=120, tid=22),
    ]
    writer.aux(b"".join(records), cpu=3, tid=1)
    writer.aux(pd.spe_record(APP + 16, time=60), cpu=4, tid=1)
    assert hits(count(writer)) == {"/app": {0: 1, 8: 1, 16: 1}, "/other": {4: 1, 12: 1}}


@pytest.mark.parametrize(("host_tid", "records"), [(90_002, 1), (1, 100)])
def test_spe_in_a_pid_namespace_goes_by_switches(host_tid, records):
    """The host's id for the thread is unknown in the namespace, or is another process's."""
    writer = spe_writer()
    writer.side_band(14, b"", 2, cpu=3, time=10_100)
    writer.aux(pd.spe_record(APP, time=60, tid=host_tid) * records, cpu=3, tid=-1)
    assert hits(count(writer)) == {"/other": {0: records}}


def test_late_spe_data_finds_the_mappings_of_its_own_time():
    writer = spe_writer()
    writer.mmap(1, APP, 0x1000, "/later", time=10_100)
    writer.exit(1, time=10_300)
    writer.round()
    writer.now = 20_000
    writer.aux(pd.spe_record(APP, time=40) + pd.spe_record(APP + 4, time=60), tid=1)
    assert hits(count(writer)) == {"/app": {0: 1}, "/later": {4: 1}}


def test_other_traces_are_reported():
    writer = mapped()
    writer.aux(bytes(range(64)))
    assert ["perf inject" in warning for warning in count(writer).warnings] == [True]
