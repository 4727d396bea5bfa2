"""The comparison of shown line counts with gcov's."""

from pathlib import Path

import pytest

from benchmarks.quality.lines import Comparison, SourceLine

TREE = Path("/tree")


def lines(*counts):
    return {SourceLine(TREE / "a.c", n): c for n, c in enumerate(counts, 1) if c is not None}


def test_overlap_ignores_scale_and_system_headers():
    header = {SourceLine(Path("/usr/include/stdio.h"), 1): 500}
    comparison = Comparison.within(TREE, lines(1, 3) | header, lines(100, 300))
    assert comparison.overlap(comparison.all_lines) == pytest.approx(1)


def test_a_line_without_a_count_loses_only_among_all_lines():
    comparison = Comparison(exact=lines(20, 20, 60, None), shown=lines(40, 40, None, 20))
    assert comparison.overlap(comparison.all_lines) == pytest.approx(0.4)
    assert comparison.overlap(comparison.shown) == pytest.approx(0.8)
    assert [line.number for line in comparison.worst(1)] == [3]


def test_only_a_hot_line_with_a_zero_is_wrongly_cold():
    comparison = Comparison(exact=lines(9000, 981, 10, 9), shown=lines(5, None, 0, 0))
    assert [line.number for line in comparison.hot_shown_as_cold()] == [3]


def test_lines_that_are_right_are_not_blamed_for_missing_ones():
    comparison = Comparison(exact=lines(100, 100, 30, 30, 30), shown=lines(700, 700))
    assert [line.number for line in comparison.worst(3)] == [3, 4, 5]
