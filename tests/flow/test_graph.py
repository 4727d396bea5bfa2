"""The control-flow graph against the branches that a program really took under QEMU."""

import numpy as np
import pytest

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.program import open_program
from autofdo_py.flow.graph import EdgeKind, build_graph
from autofdo_py.flow.network import OUTSIDE
from tests.support.tools import run
from tests.support.work import lines_run

BUILDS = {
    "pie": ((), False),
    "no-pie": (("-fno-pie", "-no-pie"), False),
    "cet": (("-fcf-protection",), False),
    "aarch64": ((), True),
}


def graph_of(binary):
    program = open_program(binary)
    disassembler = Disassembler(program)
    code = disassembler.decode(np.arange(len(program.functions)))
    return program, build_graph(disassembler, code)


def blocks_of(program, graph, name):
    function = program.functions.index_at([program.symbol_address(name)])[0]
    return np.flatnonzero(graph.code.function[graph.blocks.first] == function)


@pytest.mark.parametrize(("flags", "aarch64"), BUILDS.values(), ids=BUILDS)
def test_every_jump_that_ran_is_an_edge(traced, flags, aarch64):
    ran = traced("shapes.c", *flags, aarch64=aarch64)
    program, graph = graph_of(ran.binary)
    edges = set(zip(graph.source.tolist(), graph.target.tolist(), strict=True))
    tables = {source: target for source, target in edges if target >= len(graph.blocks)}
    through_tables = set()
    for ends in ran.truth.branches:
        source, target = graph.code.index_of(np.array([end or 0 for end in ends]))
        if min(source, target) < 0 or not Kind.CONDITIONAL <= graph.code.kind[source] < Kind.RETURN:
            continue
        block, label = graph.blocks.of_instruction[source], graph.blocks.of_instruction[target]
        assert graph.blocks.first[label] == target
        assert (tables.get(block, block), label) in edges
        if block in tables:
            through_tables.add(label)
    assert len(through_tables & set(blocks_of(program, graph, "threaded"))) == 4
    if not aarch64:  # where GCC 12 makes a tree of so few cases
        assert len(through_tables & set(blocks_of(program, graph, "choose"))) == 6


def test_a_table_has_only_its_own_entries(compiled):
    program, graph = graph_of(compiled("shapes.c"))
    cases = graph.target[graph.kind == EdgeKind.CASE]
    assert np.isin(cases, blocks_of(program, graph, "threaded")).sum() == 4
    assert np.isin(cases, blocks_of(program, graph, "choose")).sum() == 6


def test_a_cold_part_is_no_function_and_abort_does_not_return(compiled):
    program, graph = graph_of(compiled("shapes.c"))
    cold = blocks_of(program, graph, "checked.cold")
    assert graph.is_cold[cold].all()
    assert not graph.is_cold[blocks_of(program, graph, "checked")].any()
    assert set(graph.kind[np.isin(graph.target, cold)]) == {EdgeKind.TAKEN}
    assert OUTSIDE in graph.target[np.isin(graph.source, cold) & (graph.kind == EdgeKind.LEAVE)]


def test_padding_leads_nowhere(compiled):
    _, graph = graph_of(compiled("shapes.c"))
    padding = graph.target[graph.kind == EdgeKind.UNKNOWN_ENTRY]
    assert (graph.code.kind[graph.blocks.last[padding]] == Kind.NOP).all()
    assert len(padding) > 3
    assert (graph.kind[np.isin(graph.source, padding)] == EdgeKind.LEAVE).all()


def test_work_on_a_threaded_interpreter_grows_linearly(tmp_path):
    """Every opcode jumps through one table, whose address is loaded only at the start."""

    def work(opcodes):
        (source := tmp_path / "machine.s").write_text(
            ".globl main; .type main, @function; main: lea table(%rip), %rbx\n"
            + "".join(f"op{n}: inc %eax; jmp *(%rbx,%rax,8)\n" for n in range(opcodes))
            + ".size main, .-main; .data; table:\n"
            + "".join(f".quad op{n}\n" for n in range(opcodes))
        )
        run("gcc", source, "-o", binary := tmp_path / f"machine{opcodes}")
        _, graph = graph_of(binary)
        assert np.count_nonzero(graph.kind == EdgeKind.DISPATCH) == opcodes
        return lines_run(lambda: graph_of(binary))

    assert work(900) < 3.6 * work(300)
