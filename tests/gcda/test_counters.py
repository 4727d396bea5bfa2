"""GCC derives most counts from the others, and refuses a file in which one comes out negative."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from autofdo_py.backends.gcda.counters import enter_unseen_loops, whole_counts
from autofdo_py.backends.gcda.format import ENTRY, EXIT, FAKE, Arc


@st.composite
def graphs(draw):
    """Any arcs beside a path through all blocks, with flows that need not be conserved."""
    blocks = draw(st.permutations(range(2, draw(st.integers(3, 9)))))
    path = [Arc(*ends, 0) for ends in zip([ENTRY, *blocks], [*blocks, EXIT], strict=True)]
    ends = st.sampled_from([ENTRY, *blocks]), st.sampled_from([EXIT, *blocks])
    arcs = path + draw(st.lists(st.builds(Arc, *ends, st.sampled_from([0, FAKE])), max_size=12))
    flow = st.just(0.0) | st.floats(0, 3) | st.floats(0, 1e9)
    return arcs, [draw(flow) for _ in arcs]


@given(graphs())
def test_counts_are_conserved_connected_and_never_negative(graph):
    arcs, flows = graph
    counts = whole_counts(arcs, flows, needed=[arcs[-1].source] * (arcs[-1].source != ENTRY))
    enter_unseen_loops(arcs, counts, rare=100)
    assert min(counts) >= 0
    taken = [(arc, count) for arc, count in zip(arcs, counts, strict=True) if count]
    entering, leaving, reached = Counter(), Counter(), {ENTRY}
    for arc, count in taken:
        entering[ENTRY if arc.target == EXIT else arc.target] += count
        leaving[arc.source] += count
        reached |= {each.target for each, _ in taken if each.source in reached}
    assert entering == leaving
    assert arcs[-1].source in reached
    assert reached == {*leaving, EXIT}


def test_conserved_whole_flows_are_kept():
    arcs = [Arc(*ends, 0) for ends in ((ENTRY, 2), (2, 3), (3, 2), (2, EXIT), (3, EXIT))]
    assert whole_counts(arcs, [5.0, 90.0, 90.0, 5.0, 0.0]) == [5, 90, 90, 5, 0]


def test_a_function_that_is_never_left_has_no_counts():
    assert whole_counts([Arc(ENTRY, 2, 0), Arc(2, 2, 0)], [1.0, 500.0]) is None
