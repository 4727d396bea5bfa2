"""Ring memory: sizes, wrapping, ordering, and recordings replayed through it."""

import itertools
import os
import random
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from autofdo_py import Converter, write_profiles
from autofdo_py.aggregate.recording import count_recording
from autofdo_py.live import count_rounds
from perfparse.auxtrace import aux_data
from perfparse.reader import open_recording
from pmu import FROM_EXEC, SOURCES, PmuError, Rate, open_sampler, ring
from pmu.attr import Flag
from tests.perfparse.spe_records import TAKEN
from tests.pmu.kernel import DATA_HEAD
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
