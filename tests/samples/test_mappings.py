"""Which file, and which offset in it, a sample is given to."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from autofdo_py.samples import address_spaces as spaces
from autofdo_py.samples import processes
from autofdo_py.samples.counts import Module
from autofdo_py.samples.perf_data import RecordingError
from perfparse import reader
from tests.samples.helpers import count, hits, only, rows
from tests.support import perfdata as pd


@pytest.fixture
def writer():
    """Process 1 runs /app."""
    writer = pd.Writer()
    writer.comm(1, "app")
    writer.mmap(1, 0x1000, 0x3000, "/app", 0x200)
    return writer


def test_fork_copies_and_exec_drops(writer):
    writer.fork(2, 1)
    writer.mmap(1, 0x1000, 0x3000, "/other")
    writer.sample(2, 0x1001)
    writer.sample(1, 0x1002)
    writer.comm(2, "renamed", is_exec=False)
    writer.sample(2, 0x1003)
    writer.comm(2, "new")
    writer.sample(2, 0x1004)
    counts = count(writer)
    assert hits(counts) == {"/app": {0x201: 1, 0x203: 1}, "/other": {2: 1}}
    assert counts.unmapped == 1


def test_threads_outlive_their_leader_and_a_reused_pid_starts_afresh(writer):
    writer.fork(1, 1, tid=9)
    writer.exit(1)
    writer.sample(1, 0x1000, tid=9)
    writer.exit(1, tid=9)
    writer.fork(1, 77)
    writer.sample(1, 0x1001)
    assert hits(count(writer)) == {"/app": {0x200: 1}}


def test_a_made_up_fork_inherits_nothing(writer):
    writer.fork(2, 1, made_up=True)
    writer.sample(2, 0x1000)
    assert count(writer).unmapped == 1


def test_a_mapping_splits_the_one_under_it(writer):
    writer.mmap(1, 0x2000, 0x800, "[vdso]")
    writer.mmap(1, 0x2800, 0x800, "/data", prot=3)
    for ip in (0x1FFF, 0x2000, 0x2800, 0x3000, 0x4000):
        writer.sample(1, ip)
    counts = count(writer)
    assert hits(counts) == {"/app": {0x11FF: 1, 0x2200: 1}}
    assert (counts.anonymous, counts.unmapped) == (1, 2)
    assert only(counts).mappings == {(0x200, 0x3000)}


def copied(counts):
    return {m.path: rows(each.addresses) for (m, _), each in counts.modules.items() if m.is_copy}


@pytest.mark.parametrize(
    "name",
    [
        "//anon",
        "/anon_hugepage (deleted)",
        "/memfd:text (deleted)",
        "/dev/hugepages/libhugetlbfs.tmp.x1 (deleted)",
    ],
)
@pytest.mark.parametrize("first_as_data", [False, True])
def test_anonymous_memory_over_code_is_counted_apart_as_its_copy(writer, name, first_as_data):
    if first_as_data:
        writer.mmap(1, 0x2000, 0x1000, name, prot=3)
    writer.mmap(1, 0x2000, 0x1000, name)
    writer.mmap(1, 0x8000, 0x1000, "//anon")
    for ip in (0x1001, 0x2002, 0x8003):
        writer.sample(1, ip)
    counts = count(writer)
    assert copied(counts) == {"/app": {0x1202: 1}}
    assert (len(counts.modules), counts.anonymous) == (2, 1)


def test_a_copy_made_before_the_recording_is_known_by_the_rest_of_the_code():
    writer = pd.Writer()
    writer.mmap(1, 0x1000, 0x1000, "/head", 0x1000)
    writer.mmap(1, 0x2000, 0x1000, "//anon")
    writer.mmap(2, 0x2000, 0x1000, "//anon")
    writer.mmap(2, 0x3000, 0x1000, "/tail", 0x5000)
    writer.mmap(3, 0x2000, 0x1000, "//anon")
    writer.mmap(3, 0x3000, 0x1000, "/whole")
    for pid in (1, 2, 3):
        writer.sample(pid, 0x2000)
    counts = count(writer)
    assert copied(counts) == {"/head": {0x2000: 1}, "/tail": {0x4000: 1}}
    assert counts.anonymous == 1


def test_a_sample_finds_its_mapping_by_time_across_rounds(writer, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_BYTES", 128)
    for _ in range(10):
        writer.sample(1, 0x1001, time=9000)
    writer.round()
    for _ in range(10):
        writer.sample(1, 0x1002, time=7000)
    writer.mmap(1, 0x1000, 0x1000, "/plugin", time=8000)
    writer.round()
    assert hits(count(writer)) == {"/app": {0x202: 10}, "/plugin": {1: 10}}


@pytest.mark.parametrize("change", [{"sample_id_all": False}, {"fields": pd.IP | pd.TID}])
def test_without_times_the_order_of_the_file_holds(change):
    writer = pd.Writer(replace(pd.TIMER, **change))
    for name in ("/first", "/second"):
        writer.mmap(1, 0x1000, 0x1000, name)
        writer.sample(1, 0x1000)
    assert hits(count(writer)) == {"/first": {0: 1}, "/second": {0: 1}}


def test_selection_by_pid_and_by_name(writer):
    writer.fork(2, 1)
    writer.sample(1, 0x1001)
    writer.sample(2, 0x1002)
    writer.comm(2, "a-very-long-nam", is_exec=False)
    writer.comm(2, "worker", is_exec=False, tid=3)
    writer.sample(2, 0x1003, tid=3)
    assert hits(count(writer, pids=[2])) == {"/app": {0x202: 1, 0x203: 1}}
    assert hits(count(writer, comms=["app"])) == {"/app": {0x201: 1, 0x202: 1}}
    assert count(writer, comms=["a-very-long-name-indeed"]).samples.total() == 1


def test_kernel_offsets_count_from_the_anchor_and_guests_are_left_out(writer):
    text = 0xFFFF_FFFF_9A00_0000
    writer.mmap(-1, 0, text + 0x10000, "[kernel.kallsyms]_stext", text, inode=(0, 0), time=0)
    writer.build_ids.append(("[kernel.kallsyms]", b"k" * 20))
    writer.sample(1, text + 0x40, misc=1)
    writer.sample(1, text + 0x50, misc=4)
    writer.sample(1, 0x9000)
    counts = count(writer)
    assert hits(counts) == {"[kernel.kallsyms]": {0x40: 1}}
    ((module, _),) = counts.modules
    assert (module.is_kernel, module.anchor_symbol, module.build_id) == (True, "_stext", b"k" * 20)
    assert counts.unmapped == 1


def modules_of(*mappings, build_ids=()):
    writer = pd.Writer()
    writer.build_ids += build_ids
    for pid, (name, identity) in enumerate(mappings, 1):
        writer.mmap(pid, 0x1000, 0x1000, name, **identity)
        writer.sample(pid, 0x1000)
    return {module: each.samples for (module, _), each in count(writer).modules.items()}


def test_two_files_of_one_name_stay_apart_and_the_listed_id_is_the_later_ones():
    both = ("/app", {"inode": (7, 1)}), ("/app", {"inode": (7, 2)})
    earlier = Module("/app", None, (8, 1, 7, 1))
    assert modules_of(*both) == {earlier: 1, Module("/app", None, (8, 1, 7, 2)): 1}
    assert modules_of(*both, build_ids=[("/app", b"id")]) == {earlier: 1, Module("/app", b"id"): 1}
    ambiguous = modules_of(*both, build_ids=[("/app", b"one"), ("/app", b"two")])
    assert [module.build_id for module in ambiguous] == [None, None]


def test_one_file_described_in_several_ways_is_one_module():
    from_proc, deleted = ("/app", {"inode": (7, 0)}), ("/app (deleted)", {"inode": (7, 3)})
    assert modules_of(from_proc, deleted) == {Module("/app", None, (8, 1, 7, 3)): 2}
    in_record = "/app", {"build_id": b"id"}
    assert modules_of(from_proc, in_record, build_ids=[("/app", b"id")]) == {
        Module("/app", b"id"): 2
    }


def test_a_deleted_file_does_not_get_the_id_of_its_successor():
    both = ("/app", {}), ("/app (deleted)", {})
    found = modules_of(*both, build_ids=[("/app", b"id")])
    assert found == {Module("/app", None, (8, 1, 7, 1)): 2}


def test_random_histories_agree_with_a_page_table(monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(spaces, "_MAX_RECENT", 8)
    monkeypatch.setattr(processes, "SPARE_HISTORY", 0)
    rng, writer = random.Random(1), pd.Writer()
    pages, expected = {1: {}}, Counter()
    for _ in range(6000):
        pid, page, action = rng.choice(list(pages)), rng.randrange(100), rng.random()
        if action < 0.02 and (child := rng.randrange(2, 9)) != pid:
            writer.fork(child, pid)
            pages[child] = dict(pages[pid])
        elif action < 0.03 and pid != 1:
            writer.exit(pid)
            del pages[pid]
        elif action < 0.3:
            name, size, first = f"/{rng.randrange(4)}", rng.randint(1, 9), rng.randrange(3)
            writer.mmap(
                pid, page << 12, size << 12, name, first << 12, prot=3 if name == "/0" else 5
            )
            pages[pid].update({page + i: (name, first + i << 12) for i in range(size)})
        else:
            writer.sample(pid, page << 12)
            expected[pages[pid].get(page, ("/0", 0))] += 1
    # Within a round, perf writes one CPU after the other.
    in_order, writer.records = writer.records, []
    for at in range(0, len(in_order), 300):
        writer.records += in_order[at + 1 : at + 300 : 2] + in_order[at : at + 300 : 2]
        writer.round()
    found = {(path, at): n for path, each in hits(count(writer)).items() for at, n in each.items()}
    assert found == {key: n for key, n in expected.items() if key[0] != "/0"}


@pytest.mark.parametrize("heap", ["//anon", "/memfd:jit (deleted)"])
def test_limit_on_mappings_spares_a_jit(writer, monkeypatch, heap):
    monkeypatch.setattr(spaces, "MAX_REGIONS", 200)
    for i in range(600):
        writer.mmap(1, 0x10000 + i * 0x2000, 0x1000, heap, i * 0x1000)
    writer.sample(1, 0x1000)
    assert hits(count(writer)) == {"/app": {0x200: 1}}
    for i in range(600):
        writer.mmap(1, 0x10000 + i * 0x2000, 0x1000, "/lib")
    with pytest.raises(RecordingError, match="over 200 executable mappings"):
        count(writer)
