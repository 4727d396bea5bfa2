"""From executed instructions to source positions, with line tables that are written by hand."""

import re
import struct
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.binary.source_map import LineRows, Scope, SourceMap
from autofdo_py.binary.symbols import Functions, SymbolTable
from autofdo_py.flow.branch_stacks import Outcomes
from autofdo_py.flow.executions import Calls, Executions, Jumps
from autofdo_py.profile.attribution import DecodedUnits, build_profile
from autofdo_py.profile.model import (
    BY_TABLE,
    BranchCounts,
    Function,
    SourceProfile,
    Split,
    Trait,
)
from tests.afdo.profiles import at

START = 0x1000
DECLARED = 100
"""The line that names the function `f`. The lines in these tests are relative to it."""
GLOBAL_FUNCTION = 0x12


class Op(NamedTuple):
    """An instruction of one byte, so that its index is also its offset."""

    count: int
    rows: str
    """Each is LINE:COLUMN, with `*` before it for is_stmt, and perhaps /DISCRIMINATOR after it.
    The last is the instruction's own."""
    kind: Kind = Kind.PLAIN
    to: int | None = None
    taken: int = 0


def branch(count, rows, to, taken):
    return Op(count, rows, Kind.CONDITIONAL, to, taken)


def leave(count, rows):
    return Op(count, rows, Kind.RETURN, taken=count)


def scope(name, line, first, end, parent=-1, call=(0, 0)):
    """A function that is named on `line`, and has the instructions from `first` up to `end`."""
    return Scope(
        parent=parent,
        name=name,
        linkage_name="",
        decl_file=1,
        decl_line=DECLARED + line,
        call_file=1,
        call_line=DECLARED + call[0],
        call_column=call[1],
        call_discriminator=0,
        entry_address=START + first,
        entry_view=0,
        ranges=[(START + first, START + end)],
        external=True,
        position=0,
    )


def line_table(ops):
    rows = []
    for address, op in enumerate(ops, START):
        own = re.findall(r"(\*?)(\d+):(\d+)/?(\d*)", op.rows)
        for number, (star, line, column, discriminator) in enumerate(own, 1):
            end = address + (number == len(own))
            place = DECLARED + int(line), int(column), int(discriminator or 0)
            rows.append((address, end, *place, 1, bool(star)))
    return LineRows(*map(np.array, zip(*rows, strict=True)))


def attribute(*ops, inlined=(), gcc=14, jumps=()):
    """Return the measured body of `f`, which consists of these instructions."""
    size = len(ops)
    count, taken = np.array([(op.count, op.taken) for op in ops], float).T
    code = Instructions(
        address=START + np.arange(size),
        size=np.ones(size, np.uint8),
        kind=np.array([op.kind for op in ops], np.uint8),
        target=np.array([0 if op.to is None else START + op.to for op in ops]),
        function=np.zeros(size, np.int32),
    )
    none = np.arange(0), np.arange(0), np.zeros(0)
    edges = [np.array(column) for column in zip(*jumps, strict=True)] or none
    executions = Executions(
        code,
        count,
        fallen_through=np.append(0, (count - taken)[:-1]),
        entries=count * code.starts_function,
        calls=Calls(*none),
        jumps=Jumps(*edges),
    )
    outcomes = Outcomes(np.stack([taken, count - taken, *np.zeros((4, size))]), inferred=False)
    scopes = [scope("f", 0, 0, size), *inlined]
    source = SourceMap(f"GNU C17 {gcc}.1.0 -O2", ["", "/src/f.c"], line_table(ops), scopes)
    symbol = struct.pack("<IBBHqq", 1, GLOBAL_FUNCTION, 0, 1, START, size)
    program = SimpleNamespace(
        functions=Functions(SymbolTable(memoryview(symbol), b"\0f\0", 64)),
        debug_info=SimpleNamespace(units_at=np.zeros_like, read_unit=lambda *_: source),
    )
    built = build_profile(DecodedUnits(program, code), executions, outcomes)
    return built.profile.functions[Function("f")]


def test_a_statement_is_counted_at_its_marker_and_not_where_its_code_was_hoisted():
    body = attribute(
        Op(100, "*0:1 *1:3 2:9"),
        branch(100, "1:6", to=3, taken=90),
        Op(10, "*2:5 2:7"),
        leave(100, "*3:3 3:10"),
    )
    assert body.head == 100
    assert body.line_counts() == ({0: 100, at(1): 100, at(2): 10, at(3): 100}, set())


def test_the_copies_of_an_unrolled_statement_add_up():
    copy = Op(100, "*2:5 2:7"), Op(100, "*1:20 1:22")
    body = attribute(Op(100, "*0:1 0:2"), *copy * 3, leave(100, "*3:3 3:10"))
    assert body.counts[at(2, column=5)] == 300


def test_so_do_copies_on_two_paths():
    body = attribute(
        branch(100, "*0:1 *1:3 1:6", to=2, taken=70),
        leave(30, "*4:3 4:10"),
        leave(70, "*4:3 4:10"),
    )
    assert body.counts[at(4, column=3)] == 100


def test_the_statements_of_a_macro_do_not():
    body = attribute(Op(100, "*0:1 0:2"), *[Op(100, "*2:5 2:5")] * 3, leave(100, "*3:3 3:10"))
    assert body.counts[at(2, column=5)] == 100


def test_statements_on_one_line_keep_their_own_counts():
    body = attribute(
        branch(100, "*0:1 *1:3 1:6", to=2, taken=90),
        Op(10, "*1:12 1:14"),
        leave(100, "*2:3 2:10"),
    )
    assert (body.counts[at(1, column=3)], body.counts[at(1, column=12)]) == (100, 10)


def test_a_marker_that_an_emptied_block_left_at_a_join_does_not_get_the_count_of_the_join():
    body = attribute(
        branch(100, "*0:1 *1:3 1:6", to=2, taken=10),
        Op(90, "*4:5 4:7"),
        leave(100, "*2:5 *5:3 5:10"),
    )
    assert at(2, column=5) not in body.counts
    assert body.counts[at(5, column=3)] == 100


def test_such_a_marker_makes_the_count_of_the_other_copies_a_lower_bound():
    body = attribute(
        branch(100, "*0:1 *1:3 1:6", to=2, taken=90),
        Op(10, "*2:5 2:7"),
        Op(100, "*2:5 *5:3 5:8", Kind.JUMP, to=3, taken=100),
        leave(100, "*6:3 6:10"),
    )
    assert (body.counts[at(2, column=5)], body.traits[at(2, column=5)]) == (10, Trait.PARTIAL)


def test_without_markers_a_line_that_the_scheduler_split_counts_once():
    body = attribute(*(Op(100, rows) for rows in ["*1:3", "*2:3"] * 3), leave(100, "*3:1"))
    assert body.counts == {at(1, column=3): 100, at(2, column=3): 100, at(3, column=1): 100}
    assert set(body.traits.values()) == {Trait.INSTRUCTION}


@pytest.mark.parametrize(("load", "loads"), [(Kind.PLAIN, 0), (Kind.LOAD, Trait.LOADS)])
def test_a_line_that_lost_its_marker_and_its_branch_was_if_converted(load, loads):
    body = attribute(Op(100, "*0:1 *1:3 1:6"), Op(100, "2:7", load), leave(100, "*3:3 3:10"))
    assert body.traits[at(2, column=7)] == Trait.INSTRUCTION | Trait.IF_CONVERTED | loads


@pytest.mark.parametrize(("gcc", "iterations"), [(16, 4000), (12, 1000)])
def test_gcc_16_states_the_vector_factor_on_one_instruction_for_its_whole_block(gcc, iterations):
    body = attribute(
        Op(10, "*0:1 0:2"),
        Op(1000, f"*2:5 2:7/{4 << 8}"),
        branch(1000, "*3:5 3:9", to=1, taken=990),
        leave(10, "*4:3 4:10"),
        gcc=gcc,
    )
    assert [body.counts[each] for each in (at(2, column=5), at(3, column=5))] == [iterations] * 2
    assert body.counts[at(4, column=3)] == 10


def test_an_inlined_function_has_an_instance_at_each_call_with_offsets_from_its_own_name():
    calls = [scope("g", 20, 1, 2, 0, call=(2, 9)), scope("g", 20, 2, 3, 0, call=(3, 7))]
    body = attribute(
        branch(100, "*0:1 *1:3 1:6", to=2, taken=70),
        Op(30, "*20:5 *22:3 22:8"),
        Op(100, "*20:5 *22:3 22:8"),
        leave(100, "*4:3 4:10"),
        inlined=calls,
    )
    found = {call: (each.head, each.counts[at(2, column=3)]) for call, each in body.inlined.items()}
    assert found == {
        (at(2, column=9), Function("g")): (30, 30),
        (at(3, column=7), Function("g")): (100, 100),
    }
    assert at(22, column=3) not in body.counts


def test_a_marker_of_the_caller_at_an_address_of_the_callee_stays_the_callers():
    body = attribute(
        Op(100, "*0:1 0:2"),
        Op(100, "*2:3 *22:3 22:8"),
        leave(100, "*4:3 4:10"),
        inlined=[scope("g", 20, 1, 2, 0, call=(2, 9))],
    )
    (callee,) = body.inlined.values()
    assert (body.counts[at(2, column=3)], callee.counts) == (100, {at(2, column=3): 100})


def test_a_split_names_the_first_statement_of_each_way():
    body = attribute(
        branch(100, "*0:1 *1:3 1:6", to=2, taken=70),
        leave(30, "*2:5 *3:5 3:12"),
        leave(70, "*5:3 5:10"),
    )
    assert body.splits == {
        Split(at(1, column=6), at(5, column=3), at(2, column=5)): BranchCounts(70, 30)
    }


def test_a_jump_table_has_a_split_for_each_case_without_what_falls_into_it():
    body = attribute(
        Op(100, "*0:1 *1:3 1:3", Kind.INDIRECT_JUMP, taken=100),
        Op(30, "*2:5 2:7"),
        leave(100, "*3:5 3:12"),
        jumps=[(0, 1, 30.0), (0, 2, 70.0)],
    )
    assert body.splits == {
        Split(at(1, column=3), at(2, column=5), BY_TABLE): BranchCounts(30, 0),
        Split(at(1, column=3), at(3, column=5), BY_TABLE): BranchCounts(70, 0),
    }
    assert not SourceProfile({Function("f"): body}).branches_by_site()


def test_the_test_of_a_rotated_loop_also_counts_the_first_one_that_gcc_left_out():
    body = attribute(
        Op(10, "*0:1 *1:8 1:10"),
        Op(50, "*2:5 2:7"),
        branch(50, "*1:28 *1:21 1:23", to=1, taken=40),
        leave(10, "*3:3 3:10"),
    )
    test, step, statement = (
        body.counts[each] for each in (at(1, column=21), at(1, column=28), at(2, column=5))
    )
    assert (test, step, statement) == (60, 50, 50)


def test_the_test_of_a_do_loop_runs_as_often_as_its_body():
    body = attribute(
        Op(10, "*0:1 0:2"),
        Op(50, "*2:5 2:7"),
        branch(50, "*3:10 3:12", to=1, taken=40),
        leave(10, "*4:3 4:10"),
    )
    assert body.counts[at(3, column=10)] == 50
