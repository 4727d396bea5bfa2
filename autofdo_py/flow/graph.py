"""One control-flow graph over all decoded functions."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.binary.jump_tables import find_jump_tables, is_cold_part

NOWHERE = -1  # the end of an edge that is outside the graph


class Way(IntEnum):
    """How control passes along an edge."""

    FALL = 0
    TAKEN = 1
    DISPATCH = 2  # from an indirect jump to its table
    CASE = 3  # from a table to a label
    ENTER = 4  # into a function, from a caller that the graph does not show
    STRAY = 5  # into a block that nothing leads to: a landing pad, or a case of an unknown table
    LEAVE = 6


@dataclass(frozen=True)
class FlowGraph:
    """Nodes are the basic blocks, in address order, and then one for each jump table.

    A node per table keeps the edges of a threaded interpreter linear in its number of opcodes.
    A call does not end a block: it adds the block's count to the callee's first block.
    """

    code: Instructions
    block_of: NDArray[np.intp]  # by instruction
    first: NDArray[np.intp]  # instruction, by block
    last: NDArray[np.intp]
    is_cold: NDArray[np.bool_]  # by block: the compiler split it off as unlikely
    nodes: int
    source: NDArray[np.intp]  # node, by edge
    target: NDArray[np.intp]
    way: NDArray[np.intp]
    call_site: NDArray[np.intp]  # instruction, by direct call
    call_target: NDArray[np.intp]  # node


def build_graph(disassembler: Disassembler, code: Instructions) -> FlowGraph:
    """Split the code into basic blocks and connect them."""
    tables = find_jump_tables(disassembler, code)
    is_jump = code.are(Kind.JUMP, Kind.CONDITIONAL)
    target = np.where(is_jump | (code.kind == Kind.CALL), code.index_of(code.target), -1)
    falls = _falls_through(code)

    is_label = code.starts_function
    is_label[np.concatenate([target[target >= 0], *(table.targets for table in tables)])] = True
    is_first = is_label | np.roll(~falls | is_jump, 1)
    block_of = np.cumsum(is_first) - 1
    first = np.flatnonzero(is_first)
    last = np.append(first[1:], len(code)) - 1
    nodes = len(first) + len(tables)

    edges = []

    def connect(source: NDArray[np.intp] | int, to: NDArray[np.intp] | int, way: Way) -> None:
        edges.append(np.stack(np.broadcast_arrays(source, to, way)))

    # Padding after a jump never runs, and must not be a way into the label that follows.
    is_padding = np.logical_and.reduceat(code.kind == Kind.NOP, first)
    is_padding &= ~is_label[first] & ~falls[first - 1]
    falling = np.flatnonzero(falls[last] & ~is_padding)
    connect(falling, falling + 1, Way.FALL)
    jumping = np.flatnonzero(is_jump[last])
    labels = target[last[jumping]]
    connect(jumping, np.where(labels < 0, NOWHERE, block_of[labels]), Way.TAKEN)
    for node, table in enumerate(tables, len(first)):
        connect(block_of[table.jumps], node, Way.DISPATCH)
        connect(node, np.unique(block_of[table.targets]), Way.CASE)

    names = disassembler.program.functions.names
    cold_parts = [f for f in np.unique(code.function).tolist() if is_cold_part(names(f))]
    is_cold = np.isin(code.function[first], cold_parts)
    connect(NOWHERE, np.flatnonzero(code.starts_function[first] & ~is_cold), Way.ENTER)
    sources, targets, _ = np.concatenate(edges, axis=1)
    connect(NOWHERE, np.setdiff1d(np.arange(nodes), targets), Way.STRAY)
    connect(np.setdiff1d(np.arange(nodes), sources), NOWHERE, Way.LEAVE)

    sources, targets, ways = np.concatenate(edges, axis=1)
    calls = np.flatnonzero((code.kind == Kind.CALL) & (target >= 0))
    return FlowGraph(
        code, block_of, first, last, is_cold, nodes, sources, targets, ways, calls,
        block_of[target[calls]],
    )  # fmt: skip


def _falls_through(code: Instructions) -> NDArray[np.bool_]:
    """Whether the next instruction of the function can follow each one."""
    ends_function = np.append(code.starts_function[1:], True)
    is_call = code.kind == Kind.CALL
    # A callee that some function ends with does not return. This needs no names, so it also
    # finds the ones behind the PLT.
    never_returns = is_call & np.isin(code.target, code.target[is_call & ends_function])
    falls: NDArray[np.bool_] = (code.kind < Kind.JUMP) & ~ends_function & ~never_returns
    return falls
