import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfparse.reader import open_recording
from perfparse.spe import aux_data, decode_spe
from tests.perfparse.spe_records import NOT_TAKEN, TAKEN
from tests.pmu.programs import sorting_program
from tests.support.tools import pmusim, require_tool, run

END = b"\x01"
FLAGS = ("is_branch", "retired", "not_taken", "mispredicted")
BLANK = dict.fromkeys(("pc", "target", "timestamp", *FLAGS), 0) | {"tid": -1}


def packet(header, value):
    return bytes([header]) + value.to_bytes(1 << (header >> 4 & 3), "little")


def rows(payload):
    records = decode_spe(payload)
    columns = [getattr(records, name).tolist() for name in BLANK]
    return [dict(zip(BLANK, row, strict=True)) for row in zip(*columns, strict=True)]


def test_real_records():
    branch = BLANK | {"is_branch": True, "retired": True}
    assert rows(NOT_TAKEN + TAKEN) == [
        branch
        | {"pc": 0xFFFD6CFD8C2C, "target": 0xFFFD6CFD8C30, "timestamp": 0x073F78D80336}
        | {"not_taken": True, "mispredicted": True},
        branch | {"pc": 0xFFFD6CFE7A28, "target": 0xFFFD6CFE7A10, "timestamp": 0x073F78D851F3},
    ]


def test_packets_in_any_order_and_size():
    packets = [packet(0x72, 2), packet(0xB4, 8), packet(0x4A, 2), packet(0x64, 77), packet(0xB0, 4)]
    expected = {"pc": 4, "tid": 77}
    expected = BLANK | expected | {"is_branch": True, "retired": True}
    assert rows(b"".join([*packets, END, *packets[::-1], END])) == [expected, expected]


def test_extended_headers():
    index_0, index_8 = b"\x20" + packet(0xB0, 4), b"\x21" + packet(0xB0, 0x7101)
    counter = b"\x22" + packet(0x98, 0x0171)
    assert rows(index_0 + index_8 + counter + END) == [BLANK | {"pc": 4}]


@pytest.mark.parametrize(("level", "top_byte"), [(0, 0), (1, 0xFF), (2, 0xFF)])
def test_top_byte_follows_the_exception_level(level, top_byte):
    (row,) = rows(packet(0xB0, 1 << 63 | level << 61 | 0xFF8000_1000) + END)
    assert row["pc"] == top_byte << 56 | 0xFF8000_1000


def test_a_failed_condition_is_not_a_branch():
    (row,) = rows(packet(0x48, 1) + packet(0x42, 0x42) + END)
    assert row == BLANK | {"retired": True}


@pytest.mark.parametrize("padding", [1, 31, 33, 767, 5000, (512 << 10) - 60, 1_200_000])
def test_padding_of_any_length(padding):
    payload = TAKEN + bytes(padding) + NOT_TAKEN + bytes(padding)
    assert rows(payload) == rows(TAKEN + NOT_TAKEN)
    assert decode_spe(payload).consumed == len(payload)


def test_an_unfinished_record_is_left_for_the_next_call():
    for cut in range(len(NOT_TAKEN)):
        records = decode_spe(TAKEN + NOT_TAKEN[:cut])
        assert (len(records), records.consumed) == (1, len(TAKEN))


@pytest.mark.parametrize("lead", range(9))
def test_a_stream_in_which_wrong_guesses_never_recover(lead):
    records = decode_spe(bytes(lead) + b"\x71" * 9 * 70_000)
    assert len(records) == 70_000
    assert set(records.timestamp.tolist()) == {0x7171717171717171}


def test_bytes_that_never_end_a_record_do_not_pile_up():
    payload = packet(0x48, 0) * 900_000
    records = decode_spe(payload)
    assert len(records) == 0
    assert len(payload) - records.consumed <= 512 << 10


def record_ends(payload):
    """The timestamp and end offset of each record, found one packet at a time."""
    at, extended = 0, False
    while at < len(payload):
        header, start = payload[at], at + 1
        at = start + (1 << (header >> 4 & 3) if header >= 0x40 else 0)
        if header == 1 or (header == 0x71 and not extended and at <= len(payload)):
            yield int.from_bytes(payload[start:at], "little"), at
        extended = 0x20 < header < 0x40


PIECES = st.binary(max_size=30) | st.sampled_from([TAKEN, NOT_TAKEN, bytes(40), b"\x71", b"\x21"])


@settings(max_examples=300)
@given(st.lists(st.tuples(PIECES, st.integers(1, 200)), max_size=20))
def test_arbitrary_bytes_split_as_a_serial_walk_does(pieces):
    payload = b"".join(piece * repeats for piece, repeats in pieces)
    expected = list(record_ends(payload))
    records = decode_spe(payload)
    assert records.timestamp.tolist() == [timestamp for timestamp, _ in expected]
    unfinished = payload[expected[-1][1] if expected else 0 :].lstrip(b"\0")
    assert records.consumed == len(payload) - len(unfinished)


def rows_in_perf_dump(text):
    row = dict(BLANK)
    for kind, rest in re.findall(r"^\.  [0-9a-f]{8}: [0-9a-f ]+ ([A-Z]+)(.*)$", text, re.MULTILINE):
        words = rest.split()
        if name := {"PC": "pc", "TGT": "target", "CONTEXT": "tid", "TS": "timestamp"}.get(kind):
            row[name] = int(words[0], 0)
        if kind == "B":
            row |= {"is_branch": True}
        if kind == "EV":
            row |= {"retired": "RETIRED" in words, "not_taken": "NOT-TAKEN" in words}
            row |= {"mispredicted": "MISPRED" in words}
        if kind in ("TS", "END"):
            yield row
            row = dict(BLANK)


def test_agrees_with_perf_record_for_record(tmp_path):
    perf, path = require_tool("perf"), tmp_path / "perf.data"
    options = ["--pmu", "spe", "--period", "307"]
    pmusim(path, sorting_program(tmp_path), options=options, aarch64=True)
    with open_recording(path) as recording:
        pieces = [each for chunk in recording.chunks() for each in aux_data(chunk).payloads]
    ours = rows(b"".join(pieces))
    assert len(ours) > 10_000
    assert ours == list(rows_in_perf_dump(run(perf, "report", "-D", "-i", path).stdout))
