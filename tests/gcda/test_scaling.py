"""Generated code has huge functions, so the work on one must grow linearly with its size."""

import pytest

from autofdo_py.backends.gcda.counters import enter_unseen_loops, whole_counts
from autofdo_py.backends.gcda.edge_counts import fit_arcs
from autofdo_py.backends.gcda.format import ENTRY, EXIT, Arc, FunctionNotes
from autofdo_py.backends.gcda.graphs import Graph, Statement
from autofdo_py.backends.gcda.source_counts import SourceCounts
from tests.support.work import lines_run


def switch_in_a_loop(size):
    """Block 2 dispatches. Every case is on its own line, and also uses the macro of line 1."""
    cases = range(3, 3 + size)
    ends = [(ENTRY, 2), (2, EXIT), *((2, case) for case in cases), *((case, 2) for case in cases)]
    arcs = [Arc(*each, 0) for each in ends]
    graph = Graph(FunctionNotes(1, (0, 0), "lex", "lex.c", 1, 3 + size, arcs))
    measured = SourceCounts(entries=1)
    graph.branches[2, 1].add(Statement(2, 0))
    measured.counts[1, 1][0] = measured.traits[1, 1][0] = 1000 * size
    for case in cases:
        graph.markers[case, 1].add(Statement(case, 0))
        graph.markers[1, 1].add(Statement(case, 0))
        graph.marked[case] += [(1, 1), (case, 1)]
        measured.table_jumps[2, 1].append(((case, 1), 1000))

    def fit():
        flows = fit_arcs({graph: measured})[graph]
        assert flows[2:] == pytest.approx(1000, rel=0.05)

    return fit


def loops_that_nothing_enters(size):
    """Each hangs off one long path, and has a block that must run."""
    arcs, flows = [Arc(ENTRY, 2, 0)], [5.0]
    for at in range(2, 2 + 3 * size, 3):
        ends = (at, at + 3), (at, at + 1), (at + 1, at + 1), (at + 1, at + 3), (at, at + 2)
        arcs += [Arc(*each, 0) for each in (*ends, (at + 2, at + 3))]
        flows += [5.0, 0.0, 90.0, 0.0, 0.0, 0.0]
    arcs.append(Arc(2 + 3 * size, EXIT, 0))

    def count():
        assert all(whole_counts(arcs, [*flows, 5.0], needed=range(4, 2 + 3 * size, 3)))

    return count


def rare_blocks_beside_unseen_code(size):
    """All blocks of the path that ran lead into one long path that did not."""
    ran, unseen = range(2, 2 + 5 * size), range(2 + 5 * size, 2 + 10 * size)
    path = [Arc(*ends, 0) for ends in zip([ENTRY, *ran], [*ran, EXIT], strict=True)]
    others = [*((at, unseen[0]) for at in ran), *zip(unseen, [*unseen[1:], EXIT], strict=True)]
    arcs = path + [Arc(*ends, 0) for ends in others]
    return lambda: enter_unseen_loops(arcs, [1] * len(path) + [0] * len(others), rare=10)


@pytest.mark.parametrize(
    "shape", [switch_in_a_loop, loops_that_nothing_enters, rare_blocks_beside_unseen_code]
)
def test_work_grows_linearly(shape):
    assert lines_run(shape(300)) < 3.6 * lines_run(shape(100))
