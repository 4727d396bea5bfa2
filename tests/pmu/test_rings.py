"""Ring memory: sizes, wrapping, ordering, and recordings replayed through it."""

import errno
import itertools
import os
import random
import struct
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from autofdo_py import Converter, write_profiles
from autofdo_py.samples.live import count_rounds
from autofdo_py.samples.perf_data import count_recording
from perfparse.reader import open_recording
from perfparse.spe import aux_data
from pmu import (
    FROM_EXEC,
    SOURCES,
    PmuError,
    Rate,
    attach,
    open_machine_sampler,
    open_sampler,
    perf_event,
    ring,
)
from pmu.perf_event import TYPE_SOFTWARE, Flag
from tests.perfparse.spe_records import TAKEN
from tests.pmu.kernel import DATA_HEAD, refuse
from tests.pmu.machines import model
from tests.pmu.programs import sorting_program
from tests.support.tools import corpus, pmusim

RECORD_MMAP2, RECORD_SWITCH, FIRST_SYNTHETIC_RECORD = 10, 14, 64


def sampling(machine):
    return open_sampler(1, FROM_EXEC, "auto", Rate(), machine)


@pytest.mark.parametrize("page_bytes", [4096, 65536])
def test_both_rings_wrap_without_loss(tmp_path, kernel, page_bytes):
    kernel.page_bytes, kernel.lock_limit = page_bytes, 4 * 4 * page_bytes
    generator = random.Random(1)
    with sampling(model(tmp_path, "neoverse n1")) as sampler:
        event = kernel.rings()[2]
        assert (event.data_bytes, event.aux_bytes) == (page_bytes, 2 * page_bytes)
        for size in [8, page_bytes, *(generator.randrange(1, page_bytes) for _ in range(20))]:
            records, aux = generator.randbytes(size), generator.randbytes(2 * size)
            assert event.write_records(records) and event.write_aux(aux)
            assert [(c.cpu, c.records, c.aux) for c in sampler.drain()] == [(2, records, aux)]
        assert sampler.drain() == []


def test_rings_shrink_evenly_to_the_lock_limit(tmp_path, kernel):
    machine = model(tmp_path, "skylake")
    with sampling(machine):
        assert [event.data_bytes for event in kernel.rings().values()] == [4 << 20] * 4
    kernel.lock_limit = 4 * (516 << 10)
    with sampling(machine):
        assert [event.data_bytes for event in kernel.rings().values()] == [512 << 10] * 4


def test_no_lockable_memory_is_a_named_error_and_leaks_nothing(tmp_path, kernel):
    kernel.lock_limit = 20 << 10
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    with pytest.raises(PmuError, match="ulimit -l"), sampling(model(tmp_path, "neoverse n1")):
        pass
    assert kernel.locked_bytes() == 0
    assert len(list(Path("/proc/self/fd").iterdir())) == descriptors


def test_spe_is_enabled_again_after_its_ring_filled(tmp_path, kernel):
    with sampling(model(tmp_path, "neoverse n1")) as sampler:
        event = kernel.rings()[0]
        assert event.write_aux(bytes(event.aux_bytes))
        sampler.drain()
        assert event.enables == 1
        trackers = [each for each in kernel.events.values() if each.output]
        assert [each.output for each in trackers] == list(kernel.rings().values())


def test_spe_data_below_the_watermark_arrives_in_its_round_and_at_the_end(tmp_path, kernel):
    stop_fd = os.eventfd(0)
    with open_machine_sampler("spe", Rate(), model(tmp_path, "neoverse n1")) as sampler:
        event, rounds = kernel.rings()[1], sampler.rounds(stop_fd)
        event.unpublished_aux = TAKEN
        assert [chunk.aux for chunk in next(rounds)] == [TAKEN]
        assert event.is_running
        event.unpublished_aux = 2 * TAKEN
        os.eventfd_write(stop_fd, 1)
        assert [chunk.aux for chunks in rounds for chunk in chunks] == [2 * TAKEN]
        assert not any(each.is_running for each in kernel.events.values())
    os.close(stop_fd)


def attach_to_busy_task(tmp_path, kernel, monkeypatch, listings, busy_cpus):
    """Attach with SPE where task 8 has it on some CPUs already. Return those that it is given."""
    open_event, machine = perf_event.open_event, model(tmp_path, "neoverse n1")

    def open_exclusively(attr, pid, cpu, is_cgroup=False):
        if attr.type != TYPE_SOFTWARE and (pid == -1 or (pid == 8 and cpu in busy_cpus)):
            refuse(errno.EBUSY)
        return open_event(attr, pid, cpu, is_cgroup)

    threads = itertools.chain(listings, itertools.repeat(listings[-1]))
    module = sys.modules[attach.__module__]
    monkeypatch.setattr(perf_event, "open_event", open_exclusively)
    monkeypatch.setattr(module, "_machine_of", lambda pid: machine)
    monkeypatch.setattr(module, "threads_of", lambda pid: next(threads))
    tree = SimpleNamespace(pid=os.getpid(), pids=lambda: [os.getpid()], is_running=lambda: True)
    with attach(tree, "spe", Rate()):
        events = kernel.events.values()
        return [each.cpu for each in events if each.pid == 8 and each.attr.type != TYPE_SOFTWARE]


@pytest.mark.parametrize(("inherited", "added"), [({0, 1, 2, 3}, []), ({0, 1}, [2, 3])])
def test_a_task_born_while_attaching_gets_the_spe_events_that_it_lacks(
    tmp_path, kernel, monkeypatch, inherited, added
):
    assert attach_to_busy_task(tmp_path, kernel, monkeypatch, [[7], [7, 8]], inherited) == added


def test_an_older_task_with_spe_events_has_another_profiler(tmp_path, kernel, monkeypatch):
    with pytest.raises(PmuError, match="other profiler"):
        attach_to_busy_task(tmp_path, kernel, monkeypatch, [[7, 8]], {0, 1, 2, 3})


def test_spe_clock_comes_from_the_control_page(tmp_path, kernel):
    with sampling(model(tmp_path, "neoverse n1")) as sampler:
        fd = kernel.rings()[0].fd
        os.pwrite(fd, struct.pack("QHHIQQ", 0b110000, 48, 22, 12345, 1, 777), 40)
        os.pwrite(fd, struct.pack("QQ", 999, 2**56 - 1), 80)
        fields = struct.unpack("IHH5QBB6x", sampler.preamble())
    assert fields == (79, 0, 56, 22, 12345, 777, 999, 2**56 - 1, 1, 1)


def test_spe_records_without_context_go_to_the_task_switched_in(tmp_path, kernel):
    def record(kind, pid, time, body=b""):
        body += struct.pack("IIQQQ", pid, pid, time, 0, 2)
        return struct.pack("IHH", kind, 2, 8 + len(body)) + body

    def mapping(pid, path):
        body = struct.pack("IIQQQ24xII8s", pid, pid, 0xFFFD6CFE0000, 0x10000, 0, 5, 2, path)
        return record(RECORD_MMAP2, pid, 1, body)

    now = 500 + 40 * int.from_bytes(TAKEN[-8:], "little")
    with sampling(model(tmp_path, "neoverse n1")) as sampler:
        event = kernel.rings()[0]
        os.pwrite(event.fd, struct.pack("QHHIQQ", 0b10000, 0, 2, 160, 0, 500), 40)
        event.write_records(mapping(10, b"/early") + mapping(11, b"/right") + mapping(12, b"/late"))
        for pid, time in ((10, now - 20), (11, now - 10), (12, now + 10)):
            event.write_records(record(RECORD_SWITCH, pid, time))
        event.write_aux(TAKEN)
        counts = count_rounds(sampler, [sampler.drain()])
    branches = {m.path: each.branches.keys.tolist() for (m, _), each in counts.modules.items()}
    assert branches == {"/right": [[0x7A28, 0x7A10]]}


def test_only_aarch64_needs_libatomic(tmp_path, kernel, monkeypatch):
    monkeypatch.setattr(ring, "_LIBATOMIC", "libatomic-absent.so.1")
    with sampling(model(tmp_path / "x86", "virtual")) as sampler:
        assert sampler.drain() == []
    with pytest.raises(PmuError, match="libatomic1"), sampling(model(tmp_path, "arm virtual")):
        pass


def with_layout_of(recorded, plan_source):
    """Keep the planned events, but let them describe the fields that the recording has."""

    def plan(machine, rate):
        source = plan_source(machine, rate)
        events = []
        for event, attr in zip(source.events, recorded, strict=True):
            flags = event.attr.flags & ~(Flag.FREQ | Flag.SAMPLE_ID_ALL)
            flags |= Flag.FREQ * attr.freq | Flag.SAMPLE_ID_ALL * attr.sample_id_all
            layout = {"sample_type": attr.sample_type, "sample_period": attr.sample_period}
            events.append(replace(event, attr=replace(event.attr, flags=flags, **layout)))
        return replace(source, events=tuple(events))

    return plan


def replay(recording, kernel, sampler):
    """Deal the records out among the CPUs, and yield a round whenever a ring is full."""
    rings = kernel.rings()
    for event in rings.values():  # start just short of the end, so that a small recording wraps too
        os.pwrite(event.fd, struct.pack("QQ", *[event.data_bytes - 8] * 2), DATA_HEAD)
    turns = itertools.cycle(rings.values())
    for chunk in recording.chunks():
        rows = np.flatnonzero(chunk.types < FIRST_SYNTHETIC_RECORD)
        writes = [(next(turns).write_records, bytes(record)) for record in chunk.records(rows)]
        aux = aux_data(chunk)
        for payload, cpu in zip(map(np.asarray, aux.payloads), aux.cpus.tolist(), strict=True):
            pieces = np.split(payload, range(47 * 64, len(payload), 47 * 64))
            writes += [(rings[cpu].write_aux, piece.tobytes()) for piece in pieces]
        for write, data in writes:
            if not write(data):
                yield sampler.drain()
                assert write(data)
    yield sampler.drain()


def tables_by_path(counts):
    return {
        (module.path, event.kind): (each.samples, each.ranges, each.branches, each.addresses)
        for (module, event), each in counts.modules.items()
    }


@pytest.mark.parametrize(
    ("name", "source"),
    [("skylake", "lbr"), ("zen 4", "lbr"), ("neoverse v3", "brbe"), ("neoverse n1", "spe")],
)
def test_recorded_bytes_give_the_same_profile_through_rings(
    tmp_path, kernel, monkeypatch, name, source
):
    if source == "lbr":
        path = corpus("test.lbr" if name == "skylake" else "perf.data.branch_stack_spec")
    else:
        options = ["--pmu", source, "--period", "211"]
        if source == "spe":
            options.append("--branch-filter")
        program = sorting_program(tmp_path)
        path = pmusim(tmp_path / "perf.data", program, options=options, aarch64=True)
    kernel.lock_limit = 4 * (24 << 10)
    with open_recording(path) as recording:
        plan = with_layout_of(recording.header.attrs, SOURCES[source])
        monkeypatch.setitem(SOURCES, source, plan)
        with sampling(model(tmp_path, name)) as sampler:
            first = kernel.rings()[0]
            # The simulated clock ticks in nanoseconds: capabilities, shift 0, mult 1.
            os.pwrite(first.fd, struct.pack("QHHI", 0b10000, 0, 0, 1), 40)
            live = count_rounds(sampler, replay(recording, kernel, sampler))
    offline = count_recording(path)
    assert live.samples.total() == offline.samples.total() > 0
    assert tables_by_path(live) == tables_by_path(offline)
    if name != "zen 4":  # the corpus lacks its binaries
        converter = Converter([corpus("test.binary") if source == "lbr" else program])
        for label, counts in (("live", live), ("offline", offline)):
            write_profiles(converter.convert(counts), tmp_path / label, extensions=False)
        assert (tmp_path / "live").read_bytes() == (tmp_path / "offline").read_bytes()
