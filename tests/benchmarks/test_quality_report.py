"""The arithmetic behind the quality benchmark's tables."""

import json

import pytest

from autofdo_py.ratios import Ratio, student_t_975
from benchmarks.quality.programs import CMARK, MUJS, SQLITE
from benchmarks.quality.report import Table


def times(*seconds):
    return [[value] * 3 for value in seconds]


@pytest.mark.parametrize(
    ("freedom", "tabulated"), [(2, 4.303), (4, 2.776), (9, 2.262), (30, 2.042)]
)
def test_student_t_matches_the_tables(freedom, tabulated):
    assert student_t_975(freedom) == pytest.approx(tabulated, rel=0.01)


def test_pairing_cancels_drift():
    ratio = Ratio.of_times(times(1.1, 2.2, 4.4), times(1, 2, 4))
    assert ratio.interval == pytest.approx((0.1, 0.1))


def test_interval_is_students_on_logarithms():
    # The mean is 0.1 and its standard error 0.00707.
    low, high = Ratio((0.08, 0.09, 0.10, 0.11, 0.12)).interval
    assert (low, high) == pytest.approx((0.0837, 0.1271), abs=1e-4)


def test_a_crash_gains_nothing_and_held_out_programs_stand_apart():
    slow, fast = times(1.21, 1.21, 1.21), times(1, 1, 1)
    values = {
        SQLITE: {"o2": slow, "instrumented": fast},
        MUJS: {"o2": slow, "instrumented": fast, "ours-lbr": fast},
        CMARK: {"o2": slow, "instrumented": fast, "ours-lbr": fast},
    }
    table = Table("Speed-up", ["o2", "instrumented", "ours-lbr"], values, Ratio.of_times, 1)
    rows = {row["name"]: row for row in json.loads(json.dumps(table.as_json()))["rows"]}
    assert rows["sqlite"]["crashed_gcc"] == ["ours-lbr"]
    assert rows["mean, tuned"]["change"]["ours-lbr"] == pytest.approx(0.10)
    assert rows["mean, tuned"]["share_of_instrumented"]["ours-lbr"] == pytest.approx(10 / 21)
    assert rows["mean, held out"]["change"]["ours-lbr"] == pytest.approx(0.21)
    assert table.markdown().count("0 (GCC crashed)") == 1
