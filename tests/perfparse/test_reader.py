"""Containers: what is read from them, and what is said about those that cannot be read."""

import io
import struct
import sys
from dataclasses import replace

import numpy as np
import pytest

from perfparse import PerfDataError, streams, summarize
from perfparse.chunks import whole_records
from perfparse.spe import TimeConversion
from tests.support import perfdata as pd
from tests.support.tools import require_tool, run


def read(data):
    return summarize(io.BytesIO(data))


def ten_samples(attr=pd.LBR, order="<"):
    writer = pd.Writer(attr, order=order)
    writer.comm(5, "app")
    writer.mmap(5, 0x1000, 0x1000, "/app")
    for i in range(10):
        writer.sample(5, 0x1000 + i, [(0x1100, 0x1200, True)] * i, chain=[1] * (i % 3), user=i)
    writer.build_ids.append(("/app", b"\xab" * 16))
    return writer


def test_summary():
    writer = ten_samples()
    writer.mmap(5, 0x8000, 0x1000, "/lib", build_id=b"\x01\x02")
    writer.side_band(2, struct.pack("<QQ", 100, 7), 5)
    writer.side_band(13, struct.pack("<Q", 7), 5)
    writer.side_band(5, bytes(24), 5)
    summary = read(writer.image().file())
    assert (summary.samples, summary.mmap, summary.mmap2) == (10, 0, 2)
    assert (summary.lost, summary.throttled, summary.architecture) == (7, 1, "x86_64")
    assert summary.build_ids == {"/app": ["ab" * 16], "/lib": ["0102"]}
    assert [(e.name, e.samples, e.period) for e in summary.events] == [(pd.LBR.name, 10, 1000)]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"branches": pd.ANY | pd.HW_INDEX},
        {"fields": pd.ADDR | pd.ID | pd.STREAM_ID | pd.CPU | pd.IDENTIFIER},
        {"fields": pd.CALLCHAIN | pd.RAW | pd.REGS_USER | pd.STACK_USER, "registers": 0xFF},
        {"fields": pd.READ, "read_format": 0b10111},
        {"fields": pd.READ | pd.CALLCHAIN, "read_format": 0b11101},
    ],
)
def test_branch_stack_is_found_in_every_layout(changes, order):
    attr = replace(pd.LBR, **{**changes, "fields": pd.LBR.fields | changes.get("fields", 0)})
    summary = read(ten_samples(attr, order).image().file())
    assert summary.ip_sum == 10 * 0x1000 + 45
    assert summary.branch_entries == 45
    assert (summary.branch_from_sum, summary.branch_to_sum) == (45 * 0x1100, 45 * 0x1200)


@pytest.mark.parametrize("order", "<>")
def test_perf_reads_the_test_writers_files_as_we_do(order, tmp_path):
    path = tmp_path / "perf.data"
    path.write_bytes(ten_samples(order=order).image().file())
    lines = run(require_tool("perf"), "script", "-i", path, "-F", "ip,brstack,dso").stdout
    assert lines.count("0x1100(/app)/0x1200(/app)/") == summarize(path).branch_entries == 45


def test_features_of_a_32_bit_big_endian_writer():
    assert read(ten_samples(order=">").image().file(long_bits=32)).architecture == "x86_64"


def test_spe_records_are_counted_and_a_cut_one_spoils_no_other():
    writer = pd.Writer(pd.SPE)
    writer.start_spe()
    taken, not_taken = (pd.spe_record(0x1000, target=0x1004, taken=t) for t in (True, False))
    writer.aux(taken + not_taken + taken[:16])
    writer.aux(pd.spe_record(0x1000) + taken)
    summary = read(writer.image().file())
    assert (summary.spe_records, summary.spe_branch_records, summary.spe_taken_branches) == (
        4,
        3,
        2,
    )
    cut = read(writer.image().pipe()[:-12])
    assert cut.spe_records == 3
    assert "cut short" in cut.warnings[0]


def test_time_conversion_does_not_overflow():
    ticks = [1, 2**55 + 12345]
    clock = TimeConversion(shift=21, mult=41943040, zero=77)
    times = clock.times(np.array(ticks, np.uint64))
    assert times.tolist() == [77 + (tick * 41943040 >> 21) for tick in ticks]
    short = TimeConversion(shift=0, mult=1, zero=0, cycles=0x1F0, mask=0xFF)
    assert short.times(np.array([0x05], np.uint64)).tolist() == [0x205]


def test_bodies_that_look_like_headers_do_not_mislead_the_walk():
    decoy = pd.record("<", 9, bytes(8))
    records = [pd.record("<", 9, decoy * (i % 4) + bytes(i % 5 == 0)) for i in range(1, 40)]
    records.insert(20, pd.record("<", 9, decoy * 4000))
    chunk = whole_records(np.frombuffer(b"".join(records) + decoy[:9], np.uint8), "<")
    assert list(chunk.records(np.arange(len(chunk)))) == records


def test_cut_anywhere_in_the_data_gives_the_whole_records():
    image = ten_samples().image()
    data = image.file()
    start = data.index(image.records[2])
    ends = start + np.cumsum([len(each) for each in image.records[2:]])
    for cut in range(start, len(data), 13):
        summary = read(data[:cut])
        assert summary.samples == np.count_nonzero(ends <= cut)
        assert summary.warnings == ["the recording is cut short; its whole records were used"]


def test_unfinished_file():
    summary = read(ten_samples().image().file(finished=False)[:-5])
    assert summary.samples == 9
    assert ["did not finish" in warning for warning in summary.warnings] == [True]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"\x7fELF" + bytes(200), "ELF file.*swapped"),
        (b"PERFFILE" + bytes(200), "newer perf"),
        (b"\x1f\x8b" + bytes(200), "gzip"),
        (b"some text\n", "not a perf recording"),
        (b"PERFILE2" + struct.pack("<Q", 104) + bytes(20), "damaged: its header"),
    ],
)
def test_other_files_are_named(data, message):
    with pytest.raises(PerfDataError, match=message):
        read(data)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (bytes(64), "type 0 and size 0"),
        (pd.record("<", 9, bytes(8)), "shorter than its contents"),
        (pd.record("<", 9, bytes(32) + struct.pack("<Q", 2**61)), "shorter than its contents"),
        (pd.record("<", 71, struct.pack("<Q32x", 2**50)), "over the limit"),
        (pd.record("<", 81, b"not zstd"), "compressed data is invalid"),
    ],
)
def test_damaged_records(bad, message):
    writer = ten_samples()
    writer.records.insert(5, bad)
    with pytest.raises(PerfDataError, match=message):
        read(writer.image().file())


def test_limit_on_decompression(monkeypatch):
    writer = ten_samples()
    writer.records += writer.records[-1:] * 1000
    monkeypatch.setattr(streams, "MAX_INFLATED_BYTES", 100_000)
    with pytest.raises(PerfDataError, match="expands past the limit"):
        read(writer.image().compressed().file())


def test_directories(tmp_path):
    with pytest.raises(PerfDataError, match="not one that perf record wrote"):
        summarize(tmp_path)
    folder = ten_samples().image().directory(tmp_path / "threads", run=2)
    assert summarize(folder).samples == summarize(folder / "data").samples == 10
    with pytest.raises(PerfDataError, match="give its directory"):
        read((folder / "data").read_bytes())


def test_nothing_else_of_ours_is_imported():
    packages = "*{name.split('.')[0] for name in sys.modules}"
    code = f"import sys; from perfparse import summarize; print({packages})"
    assert not {"autofdo_py", "pmu"} & set(run(sys.executable, "-c", code).stdout.split())
