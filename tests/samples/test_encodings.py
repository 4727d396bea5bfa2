"""One recording gives the same counts however it is stored, divided or delivered."""

import io
import random
import tracemalloc
from dataclasses import replace

import pytest

from autofdo_py.samples import address_tables as tables
from autofdo_py.samples import perf_data, processes
from autofdo_py.samples.live_counter import LiveCounter, LiveEvent
from autofdo_py.samples.perf_data import RecordingError, count_recording
from perfparse import ordering, reader
from tests.samples.helpers import count, hits
from tests.support import perfdata as pd


class Pipe(io.RawIOBase):
    """A stream that cannot seek, and gives little at a time."""

    def __init__(self, data):
        self._stream = io.BytesIO(data)

    def readinto(self, buffer):
        return self._stream.readinto(memoryview(buffer)[:999])


def busy_machine(attr=pd.LBR, order="<", programs=30):
    """Short processes, each with its own load address, periods and depths."""
    rng, writer = random.Random(7), pd.Writer(attr, order=order)
    writer.build_ids.append(("/app0", b"build id"))
    if attr is pd.SPE:
        writer.start_spe()
    for pid in range(2, 2 + programs):
        base = rng.randrange(1 << 30) << 12
        writer.fork(pid, 1)
        writer.comm(pid, "app")
        writer.mmap(pid, base, 0x1000, f"/app{pid % 3}", inode=(pid % 3 + 1, 1))
        for _ in range(600 // programs + 1):
            ends = [base + 8 * rng.randrange(12) for _ in range(2 * rng.randint(1, 9))]
            if attr is pd.SPE:
                writer.aux(pd.spe_record(ends[0], target=ends[1], time=writer.now) * 9, tid=pid)
            else:
                stack = list(zip(ends[::2], ends[1::2], strict=True))
                writer.sample(pid, ends[0], stack, period=rng.randrange(1, 5000))
        writer.exit(pid)
        writer.round()
    return writer


@pytest.fixture(scope="module")
def plain():
    counts = count(busy_machine())
    assert (len(counts.modules), counts.samples.total(), counts.unmapped) == (3, 630, 0)
    return counts


@pytest.fixture
def small_pieces(monkeypatch):
    """Make a small recording cross every boundary that a large one does."""
    monkeypatch.setattr(reader, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(reader, "_MIN_LANE_BYTES", 512)
    monkeypatch.setattr(ordering, "MAX_HELD_BYTES_WITHOUT_ROUNDS", 20_000)
    monkeypatch.setattr(processes, "SPARE_HISTORY", 20)
    monkeypatch.setattr(tables, "_MAX_UNTRANSLATED_KEYS", 300)
    monkeypatch.setattr(perf_data, "BYTES_PER_WORKER", 1)


ENCODINGS = {
    "file": lambda image: image.file(),
    "pipe": lambda image: image.pipe(),
    "zstd": lambda image: image.compressed().file(),
    "zstd2 in a pipe": lambda image: image.compressed(kind=83).pipe(),
    "no rounds": lambda image: image.without_rounds().file(),
    "newer perf": lambda image: image.from_the_future().file(),
    "newer perf in a pipe": lambda image: image.from_the_future().pipe(),
}


@pytest.mark.parametrize("stream", [io.BytesIO, Pipe])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings(plain, small_pieces, encoding, order, stream):
    assert count_recording(stream(ENCODINGS[encoding](busy_machine(order=order).image()))) == plain


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("jobs", [1, 2])
def test_directory(plain, small_pieces, tmp_path, jobs, compress):
    folder = busy_machine().image().directory(tmp_path / "threads", files=5, run=7)
    for path in folder.glob("data.[0-4]") if compress else ():
        path.write_bytes(b"".join(pd.Image([], [path.read_bytes()]).compressed().records))
    assert count_recording(folder, jobs=jobs) == plain


@pytest.mark.parametrize("attr", [pd.LBR, pd.TIMER, pd.SPE])
def test_workers_change_nothing(small_pieces, tmp_path, attr):
    writer = busy_machine(attr)
    writer.side_band(2, pd.pack("<", "QQ", 100, 7), 1)
    path = tmp_path / "perf.data"
    path.write_bytes(writer.image().file())
    reports = []
    alone = count_recording(path)
    assert (len(alone.modules), alone.lost, alone.unmapped) == (3, 7, 0)
    assert count_recording(path, jobs=3, progress=reports.append) == alone
    assert reports[-1] == sum(map(len, writer.records))


def test_errors_name_the_recording_even_from_a_worker(small_pieces, tmp_path):
    writer = busy_machine()
    writer.records.insert(300, bytes(8))
    path = tmp_path / "bad.data"
    with pytest.raises(RecordingError, match=r"cannot read .*bad\.data: No such file"):
        count_recording(path)
    path.write_bytes(writer.image().file())
    with pytest.raises(RecordingError, match=r"bad\.data: the recording is damaged"):
        count_recording(path, jobs=2)


@pytest.mark.parametrize("encoding", ["pipe", "no rounds"])
def test_memory_does_not_follow_the_number_of_processes(small_pieces, monkeypatch, encoding):
    monkeypatch.setattr(reader, "CHUNK_BYTES", 32768)

    def peak(programs):
        stream = io.BytesIO(ENCODINGS[encoding](busy_machine(pd.TIMER, programs=programs).image()))
        tracemalloc.start()
        try:
            assert count_recording(stream).samples.total() == programs
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(6000) < 1.2 * peak(1000)


def live_counter(writer):
    return LiveCounter(
        [LiveEvent(writer.raw_attr(attr), [100], attr.name) for attr in writer.attrs]
    )


def test_live_counts_equal_those_of_the_file():
    writer = busy_machine()
    writer.build_ids.clear()
    counter = live_counter(writer)
    for record in writer.records:
        if writer.image().kind(record) == pd.ROUND:
            counter.end_round()
        else:
            counter.feed(record)
    assert hits(counter.finish()) == hits(count(writer))


def test_live_spe_with_a_wrapped_buffer_and_a_build_id():
    writer = pd.Writer(replace(pd.SPE, type=12))
    writer.add(79, pd.pack("<", "QQQ", 0, 1, 0))
    writer.mmap(5, 0x1000, 0x1000, "/app", build_id=b"id", time=0)
    writer.side_band(14, b"", 5, cpu=1, time=50)
    counter = live_counter(writer)
    counter.feed(b"".join(writer.records))
    payload = pd.spe_record(0x1010, time=60)
    counter.feed_aux(payload[:5], index=1, cpu=1)
    counter.feed_aux(payload[5:], index=1, cpu=1)
    counts = counter.finish()
    assert hits(counts) == {"/app": {0x10: 1}}
    assert [module.build_id for module, _ in counts.modules] == [b"id"]
