"""A program that was built with edge counts gives a profile as good as a plain build does."""

import sys

import numpy as np
import pytest

from autofdo_py import build_flags
from autofdo_py.backends.gcda.format import read_notes
from benchmarks.quality.arc_counts import all_arcs, read_counters
from tests.gcda.builds import profile_of, quietly
from tests.support.tools import FIXTURES, gcc, run

DEMO = FIXTURES / "demo"
LIMITS_OF_O2 = (
    "--param=max-inline-insns-auto=15",
    "--param=max-inline-insns-single=70",
    "--param=inline-heuristics-hint-percent=200",
    "--param=inline-min-speedup=30",
)
INLINED_AWAY = pytest.mark.xfail(
    strict=True,
    reason="with more inlining, GCC removes repeated calls of `peek`, which then leave no count",
)


def edge_shares(folder, counts_folder):
    """Each edge's share of all executions, in the graphs of the instrumented build."""
    counters = {}
    for path in counts_folder.glob("*.gcda"):
        counters |= read_counters(path.read_bytes())
    counts = np.concatenate(
        [
            all_arcs(each.arcs, counters[each.checksums])
            if each.checksums in counters
            else np.zeros(len(each.arcs))
            for path in sorted(folder.glob("*.gcno"))
            for each in read_notes(path.read_bytes()).functions
        ]
    )
    return counts / counts.sum()


@pytest.mark.parametrize(
    ("release", "limits"),
    [(10, ()), (16, LIMITS_OF_O2), pytest.param(16, (), marks=INLINED_AWAY)],
)
def test_the_second_profile_has_edges_as_true_as_the_first(release, limits, tmp_path):
    log = tmp_path / "log.json"
    log.write_text(run(sys.executable, DEMO / "logs.py", "requests", 1000).stdout)
    workload = tmp_path / "app", log, "path", "seconds"
    cc = gcc(release), "-O2", "-g", *limits, *sorted(DEMO.glob("*.c")), "-o", "app"
    run(*cc, "-fprofile-generate", "-ftest-coverage", cwd=tmp_path)
    run(*workload)
    true = edge_shares(tmp_path, tmp_path)

    run(*cc, cwd=tmp_path)
    overlaps = []
    for kept in (tmp_path / "first", tmp_path / "second"):
        flags = build_flags(profile_of(*workload), release, keep_gcda=kept).words
        quietly(*cc, *flags, cwd=tmp_path)
        overlaps.append(np.minimum(true, edge_shares(tmp_path, kept)).sum())
    assert overlaps[1] >= max(0.9, overlaps[0] - 0.03)
