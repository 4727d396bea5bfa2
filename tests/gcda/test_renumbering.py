"""GCC 11 dumps a function both before and after it is renumbered, and so judges our matching."""

from dataclasses import replace

import pytest

from autofdo_py.backends.gcda.format import FAKE, read_notes
from autofdo_py.backends.gcda.graphs import read_graphs
from autofdo_py.backends.gcda.wrapper import USE_COUNTS, report_flags
from tests.support.tools import FIXTURES, gcc, run


def reported(source, folder):
    flags = *USE_COUNTS, *report_flags(folder, with_earlier=True)
    run(gcc(11), "-O2", "-fopenmp", *flags, "-c", FIXTURES / source, cwd=folder, check=False)
    functions = read_notes((folder / "notes").read_bytes(), with_lines=True).functions
    return functions, (folder / "dump").read_text(), (folder / "earlier").read_text()


def forks(graph):
    """The chances of the ways out of each block that has a choice."""
    arcs = [arc[:2] for arc in graph.notes.arcs if not arc.flags & FAKE]
    sources = [source for source, _ in arcs]
    return {arc: graph.guesses.get(arc) for arc in arcs if sources.count(arc[0]) > 1}


@pytest.mark.parametrize("source", ["awkward.c", "awkward.cc", "scanner.c", "known.c"])
def test_statements_get_the_blocks_that_gcc_gives_them(source, tmp_path):
    functions, dump, earlier = reported(f"programs/{source}", tmp_path)
    true, ours = read_graphs(functions, dump), read_graphs(functions, dump, earlier)
    assert len(ours) == len(functions)
    assert list(map(forks, ours)) == list(map(forks, true))
    assert [graph.value_sites for graph in ours] == [graph.value_sites for graph in true]
    misplaced = [
        call.callee
        for graph, right in zip(ours, true, strict=True)
        for call, right_call in zip(graph.calls, right.calls, strict=True)
        if call != right_call
    ]
    # It follows, on the same line, an internal call that ends no block.
    assert misplaced == ["__cxa_begin_catch"] * (source == "awkward.cc")
    assert [graph.markers for graph in ours] == [graph.markers for graph in true]


def test_a_function_whose_graph_differs_is_left_out(tmp_path):
    functions, dump, earlier = reported("programs/known.c", tmp_path)
    (main,) = [each for each in functions if each.linkage_name == "main"]
    others = [each for each in functions if each is not main]
    for number, arc in enumerate(main.arcs):
        if not arc.flags & FAKE:
            arcs = [*main.arcs[:number], *main.arcs[number + 1 :]]
            graphs = read_graphs([replace(main, arcs=arcs), *others], dump, earlier)
            assert [graph.notes for graph in graphs] == others
