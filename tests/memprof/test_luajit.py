import io
import re
import tracemalloc
from collections import Counter

import pytest

from autofdo_py import read_memory_profile
from autofdo_py.memprof.formats import luajit
from autofdo_py.memprof.memory_profile import MemoryProfileError
from autofdo_py.memprof.views import memory_rows
from tests.memprof.luajit_streams import C_FUNCTION, INTERNAL, LINE, TRACE, Stream
from tests.support.tools import corpus

CHUNK = 0x7F00_0000_1000
COLUMNS = {
    "ALLOCATIONS": ("alloc_count", "total_size", None),
    "REALLOCATIONS": ("realloc_count", "realloc_new_size", "realloc_old_size"),
    "DEALLOCATIONS": ("free_count", None, "free_size"),
}


def rows_of(data):
    rows = memory_rows(luajit.read_luajit(io.BytesIO(data), b""))
    return {row.site: {n: v for n, v in row.statistics.items() if v} for row in rows}


def corpus_rows(name):
    return memory_rows(read_memory_profile([corpus(f"{name}.bin", "luajit")]).memory)


def common_name(site, version):
    """What our name for a site and that of LuaJIT's own parser have in common."""
    if site.startswith("TRACE"):
        # Its version 3 adds up the uses of a number, and its version 2 names each by its code.
        return site[:9] if version == "3" else re.sub(r" 0x\w+| \(use.*", "", site)
    return re.sub(r'^\[string "local t = {}\.\.\."]', "function_alias_1", site.split(":0x")[0])


@pytest.mark.parametrize("name", ["cfunc.v3", "interp.v3", "traces.v1", "traces.v2", "traces.v3"])
def test_real_streams_agree_with_luajits_own_parser(name):
    rows, report = corpus_rows(name), corpus(f"{name}.expected.txt", "luajit").read_text()
    version = name[-1]
    for heading, fields in COLUMNS.items():
        part = re.split(r"\n\n+(?=[A-Z ]+:?\n)", report.split(heading + "\n", 1)[1])[0]
        expected, ours = Counter(), Counter()
        for site, *numbers in re.findall(r"(?m)^(\S.*): (\d+) events\t\+(\d+)\D+(\d+)", part):
            for column, number in enumerate(numbers):
                expected[common_name(site, version), column] += int(number)
        for row in rows:
            for column, field in enumerate(fields):
                ours[common_name(row.site, version), column] += row.statistics.get(field, 0)
        assert +ours == +expected
        assert expected


@pytest.mark.parametrize("name", ["cfunc.v3", "interp.v3", "traces.v1", "traces.v2"])
def test_what_each_site_still_holds_agrees_too(name):
    held = [
        (
            each["total_size"] + each["resized_size"] - each["released_size"],
            each["alloc_count"] + each["resized_count"],
            each["released_count"],
        )
        for each in (row.statistics for row in corpus_rows(name))
    ]
    report = corpus(f"{name}.expected.txt", "luajit").read_text()
    expected = re.findall(r"holds (\d+)\D+(\d+) allocs, (\d+) frees", report)
    assert {each for each in held if each[0] > 0} == {tuple(map(int, each)) for each in expected}


def test_real_traces_are_split_where_their_numbers_were_reused():
    traces = {row.site: row.count for row in corpus_rows("traces.v3") if row.kind == "trace"}
    assert traces == {
        "TRACE [1] started at @traces.lua:6": 399,
        "TRACE [1] started at @traces.lua:12 (use 2 of its number)": 1097,
        "TRACE [2] started at @traces.lua:9": 697,
        "TRACE [2] started at @traces.lua:15 (use 2 of its number)": 298,
    }


def busy_stream():
    stream = Stream(3).trace(1, CHUNK, 4).prototype(CHUNK, "@a.lua").c_function(0x400, "low")
    stream.start().alloc((TRACE, 1), 0x10, 5).alloc((LINE, CHUNK, 300), 0x20, 1000)
    stream.realloc((C_FUNCTION, 0x520), 0x20, 1000, 0x30, 2000).free((INTERNAL,), 0x999, 8)
    stream.c_function(0x500, "high").prototype(CHUNK, "return\n{}").trace(1, CHUNK, 2)
    stream.alloc((TRACE, 1), 0x40, 7).alloc((LINE, CHUNK, 300), 0x50, 9)
    return stream.free((C_FUNCTION, 0x520), 0x30, 2000).end()


@pytest.mark.parametrize("chunk_size", [1, 1 << 20])
def test_events_are_placed_by_the_symbols_before_them(monkeypatch, chunk_size):
    monkeypatch.setattr(luajit, "_CHUNK", chunk_size)
    released = {"released_count": 1, "released_size": 2000}
    resized = {**released, "released_size": 1000, "resized_count": 1, "resized_size": 2000}
    grown = {"realloc_count": 1, "realloc_old_size": 1000, "realloc_new_size": 2000}
    again = 'TRACE [1] started at [string "return..."]:2 (use 2 of its number)'
    assert rows_of(busy_stream()) == {
        "TRACE [1] started at @a.lua:4": {"lua_site": TRACE, "alloc_count": 1, "total_size": 5},
        again: {"lua_site": TRACE, "alloc_count": 1, "total_size": 7},
        "@a.lua:300": {"lua_site": LINE, "alloc_count": 1, "total_size": 1000, **resized},
        '[string "return..."]:300': {"lua_site": LINE, "alloc_count": 1, "total_size": 9},
        "low": {"lua_site": C_FUNCTION, **grown, **released},
        "high": {"lua_site": C_FUNCTION, "free_count": 1, "free_size": 2000},
        "INTERNAL": {"lua_site": INTERNAL, "free_count": 1, "free_size": 8},
    }


def test_version_2_tells_traces_apart_by_their_code():
    stream = Stream(2).prototype(CHUNK, "@a.lua").trace(1, 0xC0DE, CHUNK, 4).start()
    stream.alloc((TRACE, 1, 0xBEEF), 0x10, 9).alloc((TRACE, 1, 0xC0DE), 0x20, 5)
    assert list(rows_of(stream.end())) == [
        "TRACE [1] (use 2 of its number)",
        "TRACE [1] started at @a.lua:4",
    ]


def test_version_1_has_only_addresses_for_some_places():
    stream = Stream(1).start().alloc((LINE, 0xAB, 2), 0x10, 9).alloc((C_FUNCTION, 0xCD), 0x20, 5)
    assert list(rows_of(stream.end())) == ["=LFUNC 0xab:2", "CFUNC 0xcd"]


def test_memory_does_not_follow_the_length_of_the_stream(monkeypatch):
    monkeypatch.setattr(luajit, "_CHUNK", 4096)
    stream = Stream(3).start()
    for index in range(8000):
        stream.c_function(0x400, "f" * 100)
        stream.alloc((C_FUNCTION, 0x400), CHUNK + index, 8).free((INTERNAL,), CHUNK + index, 8)
    data = stream.end()
    tracemalloc.start()
    rows = rows_of(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows["f" * 100]["alloc_count"] == 8000
    assert peak < len(data) / 4


def test_a_stream_cut_anywhere_is_refused():
    data = busy_stream()
    for size in range(len(data)):
        with pytest.raises(MemoryProfileError, match=r"cut short.*misc.memprof.stop"):
            rows_of(data[:size])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Stream(4).start().end(), "version 4"),
        (Stream(2).start(3).end(), "symbols of version 2 and events of 3"),
        (Stream(1).start().alloc((TRACE, 1), 1, 1).end(), "byte 16: an event is of an unknown"),
        (Stream(3).start().end() + b"x", "more follows its end"),
        (Stream(3).start().end()[:-1] + b"\x05" + b"\xff" * 99, "a number does not end"),
    ],
)
def test_bad_streams_are_named(data, message):
    with pytest.raises(MemoryProfileError, match=message):
        rows_of(data)
