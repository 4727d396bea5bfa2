"""The join and the log, on made-up records. PEBS and SPE have run on nothing else."""

import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autofdo_py.memprof.collect import allocation_log, collector
from autofdo_py.memprof.collect.allocation_log import ALLOCATED, EVENT, FREED, STACK, AllocationLog
from autofdo_py.memprof.collect.collector import Join
from autofdo_py.memprof.collect.heaps import points_in_boxes
from autofdo_py.memprof.collect.hotness import judge, statistics
from autofdo_py.memprof.collect.preload import build_shim
from autofdo_py.memprof.mem_info import AccessSource, Doubt, Verdict
from autofdo_py.samples.live_counter import LiveCounter, LiveEvent
from tests.memprof.collecting import ALLOCATIONS
from tests.support import perfdata as pd
from tests.support.tools import require_tool, run

PID, CHILD, CODE, BLOCK, SIZE, SECOND = 7, 8, 0x400000, 0x7000_0000, 1 << 20, 10**9
PEBS = pd.Attr("cpu/loads/", 4, 0x81D0, 100_000, fields=pd.IP | pd.TID | pd.TIME | pd.ADDR)
SPE = pd.Attr(pd.SPE.name, pd.SPE_TYPE, 1 | 7 << 32, 100_000, fields=pd.SPE.fields)


class Story:
    """Tells a join what a program did. Times are in seconds, and sites are numbered from 1."""

    def __init__(self, attr):
        self.attr, self.writer = attr, pd.Writer(attr)
        self.join = Join(Path("/shim"), "aarch64")
        event = LiveEvent(self.writer.raw_attr(attr), [100], attr.name, is_counted=attr is SPE)
        self.counter = LiveCounter([event], observe=self.join.observe)
        self.writer.add(79, pd.pack("<", "QQQ", 0, 1, 0))
        self.writer.comm(PID, "app")
        self.writer.mmap(PID, CODE, 4096, "/app")

    def log(self, kind, time, address, site=0, size=SIZE, weight=1):
        event = 0, PID, kind, time * SECOND, address, size, site, weight
        stack = np.zeros(int(site > 0), STACK)
        stack["pid"], stack["time"], stack["id"] = PID, time * SECOND, site
        stack["frames"][:, 0] = CODE + site
        self.join.add_log(np.array([event], EVENT), stack)

    def access(self, time, address, samples=1, pid=PID):
        for _ in range(samples):
            if self.attr is SPE:
                load = b"\xb2" + pd.pack("<", "Q", address | 5 << 56)  # with a tag
                record = load + pd.spe_record(CODE, time=time * SECOND, tid=pid)
                self.counter.feed_aux(record, index=0, cpu=0)
            else:
                self.writer.add(9, pd.pack("<", "QIIQQ", CODE, pid, pid, time * SECOND, address), 2)

    def catch_up(self, time):
        self.counter.feed(b"".join(self.writer.records))
        self.writer.records.clear()
        for _ in range(3):
            self.counter.end_round()
        self.join.advance(time * SECOND)

    def sites(self, time, gap=None, periods=0):
        self.catch_up(time)
        self.join.finish(time * SECOND)
        sums, reader = self.join.totals.rows[1 : len(self.join.contexts)], self.join.access_reader
        return list(statistics(sums, judge(sums, reader, 200, gap, periods), reader.sources))


@pytest.mark.parametrize(("attr", "source"), [(PEBS, AccessSource.PEBS), (SPE, AccessSource.SPE)])
def test_data_addresses_go_to_the_block_of_their_process_and_time(attr, source):
    story = Story(attr)
    story.log(ALLOCATED, 1, BLOCK, site=1)
    story.access(2, BLOCK + SIZE - 1)
    story.access(2, BLOCK + SIZE, samples=500)
    story.access(2, BLOCK, samples=500, pid=99)
    story.catch_up(100)
    story.log(FREED, 301, BLOCK)
    story.access(302, BLOCK, samples=500)
    story.log(ALLOCATED, 303, BLOCK, site=2)
    story.access(304, BLOCK, samples=500)
    names = "verdict", "access_samples", "total_access_count", "total_lifetime", "access_sources"
    assert [[each[name] for name in names] for each in story.sites(603)] == [
        [Verdict.COLD, 1, 100_000, 300_000, source],
        [Verdict.NOT_COLD, 500, 50_000_000, 300_000, source],
    ]


def test_loads_and_stores_from_spe_stay_out_of_the_profile_of_code():
    story = Story(SPE)
    story.access(2, BLOCK, samples=5)
    branch = pd.spe_record(CODE, target=CODE + 8, time=2 * SECOND, tid=PID)
    story.counter.feed_aux(branch, index=0, cpu=0)
    story.catch_up(3)
    assert story.counter.finish().samples.total() == 1


def test_a_child_keeps_the_blocks_that_its_parent_frees_until_it_execs():
    story = Story(PEBS)
    story.log(ALLOCATED, 1, BLOCK, site=1)
    story.writer.fork(CHILD, PID, time=2 * SECOND)
    story.log(FREED, 3, BLOCK)
    story.catch_up(4)
    story.access(5, BLOCK, samples=3, pid=CHILD)
    story.writer.comm(CHILD, "other", time=6 * SECOND)
    story.access(7, BLOCK, samples=10, pid=CHILD)
    assert [each["access_samples"] for each in story.sites(8)] == [3]


@pytest.mark.parametrize(
    ("size", "weight", "gap", "doubt"),
    [
        (SIZE, 1, None, 0),
        (SIZE, 1, Doubt.RECORDS_LOST, Doubt.RECORDS_LOST),
        (4096, 1, Doubt.LEFT_RUNNING, Doubt.TOO_SMALL),
        (4096, 1, None, Doubt.TOO_SMALL),
        (4096, 256, None, Doubt.TOO_SMALL),
    ],
)
def test_no_samples_prove_little_of_few_tracked_bytes(size, weight, gap, doubt):
    story = Story(PEBS)
    story.log(ALLOCATED, 1, BLOCK, site=1, size=size, weight=weight)
    [site] = story.sites(301, gap)
    assert (site["doubt"], site["total_size"]) == (doubt, size * weight)
    assert site["verdict"] == (Verdict.UNKNOWN if doubt else Verdict.COLD)


@pytest.mark.parametrize("weight", [1, 256])
def test_the_lifetime_that_is_asked_for_settles_the_verdict(weight):
    def site(seconds):
        story = Story(PEBS)
        story.log(ALLOCATED, 1, BLOCK, site=1, size=4096, weight=weight)
        return story.sites(1 + seconds)[0]

    needed = site(300)["needed_lifetime"] // 1000
    assert [site(needed + more)["verdict"] for more in (-1, 1)] == [Verdict.UNKNOWN, Verdict.COLD]


@pytest.mark.parametrize(
    ("offset", "samples", "periods", "doubt"),
    [
        (0, 2, 0, Doubt.FEW_SAMPLES),
        (1 << 16, 50, 0, Doubt.NEAR_SAMPLES),
        (0, 0, 50, Doubt.SHORT_TASKS),
    ],
)
def test_an_unknown_verdict_has_its_reason(offset, samples, periods, doubt):
    story = Story(PEBS)
    story.log(ALLOCATED, 1, BLOCK, site=1, size=1 << 15, weight=2)
    story.access(2, BLOCK + offset, samples)
    [site] = story.sites(301, periods=periods)
    assert (site["verdict"], site["doubt"]) == (Verdict.UNKNOWN, doubt)


def test_blocks_that_were_never_freed_are_live_at_exit():
    story = Story(PEBS)
    story.log(ALLOCATED, 1, BLOCK, site=1, size=100, weight=3)
    story.log(ALLOCATED, 1, BLOCK + SIZE, site=1, size=50)
    story.log(FREED, 9, BLOCK + SIZE)
    [site] = story.sites(9)
    assert (site["total_size"], site["live_size"], site["live_count"]) == (350, 300, 3)


@pytest.mark.parametrize("attr", [PEBS, SPE], ids=["PEBS", "SPE"])
@pytest.mark.parametrize("ending", ["free", "exec"])
def test_samples_that_the_cpu_held_back_reach_a_block_that_is_gone(attr, ending):
    story = Story(attr)
    story.log(ALLOCATED, 1, BLOCK, site=1)
    story.log(ALLOCATED, 1, BLOCK + SIZE, site=2)
    if ending == "free":
        story.log(FREED, 301, BLOCK)
    else:
        story.writer.comm(PID, "other", time=301 * SECOND)
        story.writer.mmap(PID, CODE, 4096, "/app", time=301 * SECOND + 1)
    story.log(ALLOCATED, 302, BLOCK, site=3)
    for time in range(303, 400, 10):
        story.catch_up(time)
    story.access(300, BLOCK, samples=500)
    assert [(each["verdict"], each["access_samples"]) for each in story.sites(600)] == [
        (Verdict.NOT_COLD, 500),
        (Verdict.COLD, 0),
        (Verdict.COLD, 0),
    ]


@pytest.mark.parametrize(("samples", "verdict"), [(1, Verdict.COLD), (500, Verdict.UNKNOWN)])
def test_samples_that_come_too_late_may_have_been_for_any_block(samples, verdict, monkeypatch):
    monkeypatch.setattr(collector, "_FREED_BLOCKS_KEPT", 1)
    story = Story(SPE)
    story.log(ALLOCATED, 1, BLOCK, site=1)
    story.log(FREED, 301, BLOCK)
    story.log(ALLOCATED, 302, BLOCK, site=2)
    story.log(FREED, 303, BLOCK)
    story.catch_up(304)
    story.access(300, BLOCK, samples)
    first, _ = story.sites(305)
    assert (first["verdict"], first["access_samples"]) == (verdict, 0)


def test_spe_records_without_a_time_make_nothing_cold():
    story = Story(SPE)
    story.log(ALLOCATED, 1, BLOCK, site=1)
    story.access(0, BLOCK, samples=500)
    assert [each["verdict"] for each in story.sites(301)] == [Verdict.UNKNOWN]


def test_what_the_join_holds_does_not_grow_with_the_run(monkeypatch):
    monkeypatch.setattr(collector, "_FREED_BLOCKS_KEPT", 2)
    story, sizes = Story(PEBS), []
    for time in range(1, 300):
        story.log(ALLOCATED, time, BLOCK + time * SIZE, site=1)
        story.log(FREED, time, BLOCK + (time - 1) * SIZE)
        story.writer.fork(1000 + time, PID, time=time * SECOND)
        story.writer.exit(1000 + time, time=time * SECOND + 1)
        story.access(time, BLOCK + time * SIZE)
        story.catch_up(time)
        sizes.append(sum(1 + len(heap.blocks) for _, heap in story.join._heaps._all()))
    assert max(sizes) <= 4
    assert [(each["alloc_count"], each["access_samples"]) for each in story.sites(300)] == [
        (299, 299)
    ]


def rows_of(width):
    rows = st.lists(st.tuples(*[st.integers(0, 12)] * width))
    return rows.map(lambda each: np.array(each, np.int64).reshape(-1, width))


@given(rows_of(2), rows_of(4))
def test_matching_agrees_with_trying_every_pair(points, boxes):
    found = points_in_boxes(*points.T, tuple(boxes.T[:2]), tuple(boxes.T[2:]))
    assert sorted(zip(*found, strict=True)) == [
        (box, point)
        for box, (start, end, born, died) in enumerate(boxes)
        for point, (address, time) in enumerate(points)
        if start <= address < end and born <= time < died
    ]


def test_a_record_whose_writer_died_holds_up_no_others(monkeypatch):
    monkeypatch.setattr(allocation_log, "_SECONDS_FOR_A_WRITER", -1)
    with ExitStack() as cleanup:
        ring = AllocationLog(cleanup).events
        for index in (0, 2):
            ring._slots[index, [0, 3]] = index + 1 + BLOCK, BLOCK
        ring._control[0] = 3
        ring.drain()
        assert len(ring.take()) == 1
        ring.drain()
        ring.drain()
        assert ring.take()["address"].tolist() == [BLOCK]


def test_the_shim_works_on_aarch64(tmp_path, monkeypatch):
    compiler, program = require_tool("aarch64-linux-gnu-gcc"), tmp_path / "ledger"
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run(compiler, "-O2", "-pthread", ALLOCATIONS / "ledger.c", "-o", program)
    emulator = require_tool("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"
    with ExitStack() as cleanup:
        allocations = AllocationLog(cleanup)
        preload = "-E", f"LD_PRELOAD={build_shim()}"
        done = run(*emulator, *preload, program, 500, env=os.environ | allocations.variables)
        allocations.events.drain()
    events = allocations.events.take()
    events = events[events["kind"] == ALLOCATED]
    stacks = np.unique(events["stack"])
    totals = [(events["size"] * events["weight"])[events["stack"] == each].sum() for each in stacks]
    for _, _, size in map(str.split, done.stdout.splitlines()):
        assert not int(size) or pytest.approx(int(size), rel=0.05) in totals
