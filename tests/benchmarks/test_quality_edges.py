"""The comparison of fitted edge counts with those of an instrumented run."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.quality import edges
from benchmarks.quality.arc_counts import function_counts
from benchmarks.quality.compiler import find_compiler
from tests.support.tools import gcc, require_tool

DRIVER = """#include "driver.h"
__attribute__((noipa)) void mix(int i) { digest_number(i); }
__attribute__((noipa)) void choose(int i) {
    if (i % 4 == 0)
        mix(i);
    digest_number(1);
}
static void work(const char *text, size_t size) {
    for (int i = 0; i < 200000; i++)
        choose(i);
}
"""


def counts_by_name(bench, program, tmp_path, release):
    require_tool("qemu-x86_64")
    (tmp_path / "tiny.c").write_text(DRIVER)
    compiler = find_compiler(gcc(release))
    profile = edges.sampled_profile(bench, program, compiler, "lbr")
    functions = function_counts(bench, program, compiler, profile)
    return {each.graph.notes.linkage_name: each for each in functions}


@pytest.mark.parametrize("release", [11, 16])
def test_true_counts_are_exact_and_fitted_ones_close(bench, program, tmp_path, release):
    functions = counts_by_name(bench, program, tmp_path, release)
    (branch,) = edges.branches(functions["choose"])
    assert (branch.place, branch.true.tolist()) == ("4:8", [100_000, 300_000])
    assert branch.expected == pytest.approx([0.25, 0.75], abs=0.03)
    assert edges.score("tiny", list(functions.values())).overlap > 0.95


def test_each_kind_of_error_is_scored_and_ranked(bench, program, tmp_path):
    functions = counts_by_name(bench, program, tmp_path, 12)
    choose, mix = (replace(functions[n], fitted=functions[n].true * 3) for n in ("choose", "mix"))
    exact = edges.score("", [mix, choose])
    assert (exact.overlap, exact.misdirected, exact.hot_zeros) == pytest.approx((1, 0, 0))

    never_calls = replace(choose, fitted=np.where(choose.true > 100_000, 1_200_000.0, 0))
    wrong = edges.score("", [mix, never_calls])
    assert wrong.misdirected == pytest.approx(0.25)
    assert wrong.hot_zeros == (choose.true == 100_000).sum() > 0
    _, function, branch = edges.ranking([mix, never_calls], 1, 1)
    assert "25.00%  choose (driver.c:3)" in function
    assert branch.endswith("4:8: 100.00% of branches, 25% taken for 0%")

    unknown = edges.score("", [replace(mix, fitted=0 * mix.true), choose])
    share = mix.true.sum() / (mix.true.sum() + choose.true.sum())
    assert (unknown.uncounted, unknown.overlap) == pytest.approx((share, 1 - share))
    assert unknown.hot_zeros == 0
