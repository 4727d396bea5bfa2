"""An edge gets a count of 0 only if something on its way was measured so."""

import pytest

from autofdo_py.backends.gcda.edge_counts import fit_arcs
from autofdo_py.backends.gcda.format import ENTRY, EXIT, Arc, FunctionNotes
from autofdo_py.backends.gcda.graphs import Graph, Statement
from autofdo_py.backends.gcda.source_counts import SourceCounts
from tests.gcda.builds import block_counts


def fitted(ends, counts):
    """`counts` are of the blocks that have a statement, and block 2 is the first."""
    ends = [(ENTRY, 2), *ends]
    blocks = 1 + max(map(max, ends))
    graph = Graph(FunctionNotes(1, (0, 0), "f", "f.c", 1, blocks, [Arc(*e, 0) for e in ends]))
    measured = SourceCounts(entries=counts[2])
    for block, count in counts.items():
        graph.markers[block, 1].add(Statement(block, 0))
        measured.counts[block, 1][0], measured.traits[block, 1][0] = count, 1
    return dict(zip(ends, fit_arcs({graph: measured})[graph], strict=True))


DIAMOND = [(2, 3), (2, 4), (3, 5), (4, 5), (5, 6), (6, EXIT)]


def test_a_way_without_a_count_runs_although_the_other_accounts_for_all():
    flows = fitted(DIAMOND, {2: 10_000, 3: 10_500, 6: 10_000})
    assert flows[2, 4] == pytest.approx(100, rel=0.3)
    assert flows[2, 3] == pytest.approx(10_000, rel=0.03)


@pytest.mark.parametrize("counted", [4, 7])
def test_a_way_that_was_seen_not_to_run_stays_so(counted):
    ends = [(2, 3), (2, 4), (3, 5), (4, 7), (7, 5), (5, 6), (6, EXIT)]
    assert fitted(ends, {2: 10_000, 3: 10_500, counted: 0, 6: 10_000})[2, 4] == 0


def test_an_exit_without_a_count_leaves_a_long_loop_its_length_and_its_real_exit():
    ends = [(2, 3), (3, 4), (3, 6), (4, 3), (4, 5), (5, 7), (6, 7), (7, EXIT)]
    flows = fitted(ends, {2: 1000, 3: 1_000_000, 5: 1000})
    assert (flows[ENTRY, 2], flows[4, 5]) == pytest.approx((1000, 1000), rel=0.05)


@pytest.mark.parametrize("release", [12, 16])
@pytest.mark.parametrize("condition", ["same", "!same"])
def test_ways_that_the_profile_cannot_tell_apart_both_run(release, condition, tmp_path):
    """The jump always goes one way, but neither way has a statement that shows which it is."""
    source = tmp_path / "choose.c"
    source.write_text(
        "volatile int sink;\n"
        "__attribute__((noipa)) void choose(int same, int a, int b)\n{\n"
        f"  if ({condition} ? a == b : a != b)\n    sink++;\n}}\n"
        "int main(void)\n{\n  for (int n = 0; n < 90000; n++)\n    choose(1, n & 1, 1);\n}\n"
    )
    entries, *counts = block_counts(source, "choose", release)
    assert min(counts) > 0.005 * entries > 0
