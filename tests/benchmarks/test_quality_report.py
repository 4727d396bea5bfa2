"""The arithmetic behind the quality benchmark's tables."""

import argparse
import json
import math
import statistics

import pytest

from autofdo_py.optimize.runs import Ratio
from benchmarks.quality.programs import EXPAT, LUA, MUJS, SQLITE, TCC, selected, selection
from benchmarks.quality.report import (
    OverlapRow,
    Table,
    build_time_markdown,
    overlap_markdown,
    ratio_of_times,
)


def times(*seconds):
    return [[value] * 3 for value in seconds]


@pytest.mark.parametrize(
    ("freedom", "tabulated"), [(2, 4.303), (4, 2.776), (9, 2.262), (30, 2.042)]
)
def test_student_t_matches_the_tables(freedom, tabulated):
    logs = (1.0, -1.0, *[0.0] * (freedom - 1))
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    assert math.log1p(Ratio(logs).interval[1]) / error == pytest.approx(tabulated, abs=5e-4)


def test_pairing_cancels_drift():
    ratio = ratio_of_times(times(1.1, 2.2, 4.4), times(1, 2, 4))
    assert ratio.interval == pytest.approx((0.1, 0.1))


def test_interval_is_students_on_logarithms():
    # The mean is 0.1 and its standard error 0.00707.
    low, high = Ratio((0.08, 0.09, 0.10, 0.11, 0.12)).interval
    assert (low, high) == pytest.approx((0.0837, 0.1271), abs=1e-4)


def test_a_crash_gains_nothing_and_held_out_programs_stand_apart():
    slow, fast = times(1.21, 1.21, 1.21), times(1, 1, 1)
    values = {
        SQLITE: {"o2": slow, "instrumented": fast},
        MUJS: {"o2": slow, "instrumented": fast, "afdo-lbr": fast},
        TCC: {"o2": slow, "instrumented": fast, "afdo-lbr": fast},
    }
    table = Table("Speed-up", ["o2", "instrumented", "afdo-lbr"], values, ratio_of_times, 1)
    rows = {row["name"]: row for row in json.loads(json.dumps(table.as_json()))["rows"]}
    assert rows["sqlite"]["crashed_gcc"] == ["afdo-lbr"]
    assert rows["mean, tuned"]["change"]["afdo-lbr"] == pytest.approx(0.10)
    assert rows["mean, tuned"]["share_of_instrumented"]["afdo-lbr"] == pytest.approx(10 / 21)
    assert rows["mean, held out"]["change"]["afdo-lbr"] == pytest.approx(0.21)
    assert table.markdown().count("0 (crashed)") == 1


def test_each_set_has_its_own_mean():
    overlaps = {TCC: 0.1, EXPAT: 0.4, SQLITE: 0, LUA: 0.9}
    rows = {each: OverlapRow(each.name, [value], []) for each, value in overlaps.items()}
    lines = overlap_markdown("Overlap", ["program", "overlap"], rows).splitlines()[4:]
    assert [" ".join(line.replace("|", "").split()) for line in lines] == [
        "sqlite 0.000",
        "mean, tuned 0.000",
        "expat 0.400",
        "lua 0.900",
        "mean, validation 0.600",
        "tcc 0.100",
        "mean, held out 0.100",
        "mean, all 0.000",
    ]


def test_build_times_are_compared_with_plain_profile_use():
    seconds = {
        SQLITE: {"o2": None, "instrumented": 40.0, "gcda-lbr": 50.0},
        MUJS: {"o2": 3.0, "instrumented": None},
    }
    lines = build_time_markdown(["o2", "instrumented", "gcda-lbr"], seconds).splitlines()[4:]
    assert [" ".join(line.split()) for line in lines] == [
        "| sqlite | unknown | 40.0 s (1.00) | 50.0 s (1.25) |",
        "| mujs | 3.0 s | unknown | unknown |",
    ]


def test_programs_are_selected_by_name_or_by_set():
    def names(*words):
        return [program.name for program in selected(list(map(selection, words)))]

    assert names() == names("tuned", "held-out")
    assert names("lua", "validation") == ["lua", "expat", "libyaml", "tinyxml2", "bzip2"]
    with pytest.raises(argparse.ArgumentTypeError, match=r"luajit is not one of .*validation"):
        selection("luajit")
