"""One control-flow graph over all decoded functions, and what it suggests before any sample."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.disassembly import Disassembler, find_jump_tables, is_cold_part
from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.binary.intervals import distinct, is_among
from autofdo_py.flow.basic_blocks import BasicBlocks
from autofdo_py.flow.network import OUTSIDE, BranchPrior, Evidence, Network, SampleCounts

# Imagined passes along each kind of edge. Far below 1, since most branches go just one way.
FALL_THROUGH_PRIOR, FORWARD_PRIOR, BACKWARD_PRIOR, COLD_PRIOR = 0.1, 0.07, 0.15, 0.005
SURPRISE_EXPOSURE, SURPRISE_VARIANCE = 30.0, 0.25


class EdgeKind(IntEnum):
    """How control passes along an edge."""

    FALL_THROUGH = 0
    TAKEN = 1
    DISPATCH = 2  # from an indirect jump to its table
    CASE = 3  # from a table to a label
    ENTER = 4  # into a function, from a caller that the graph does not show
    UNKNOWN_ENTRY = 5  # into a landing pad, or a case of an unknown table
    LEAVE = 6


@dataclass(frozen=True, kw_only=True)
class FlowGraph(Network):
    """Nodes are the basic blocks, in address order, and then one for each jump table.

    A node per table keeps the edges of a threaded interpreter linear in its number of opcodes.
    A call does not end a block: it adds the block's count to the callee's first block.
    """

    code: Instructions
    blocks: BasicBlocks
    is_cold: NDArray[np.bool_]  # by block: the compiler split it off as unlikely
    kind: NDArray[np.intp]  # by edge

    def priors(self) -> list[Evidence]:
        return [BranchPrior(self, self._imagined_passes()), self._doubt_hidden_entries()]

    def _imagined_passes(self) -> NDArray[np.float64]:
        source, target, kind = self.source, self.target, self.kind
        passes = np.where(kind == EdgeKind.FALL_THROUGH, FALL_THROUGH_PRIOR, FORWARD_PRIOR)
        passes[(kind == EdgeKind.TAKEN) & (target != OUTSIDE) & (target <= source)] = BACKWARD_PRIOR
        is_cold = np.zeros(self.nodes + 1, np.bool_)  # the extra entry is for OUTSIDE
        is_cold[: len(self.is_cold)] = self.is_cold
        passes[is_cold[target] & ~is_cold[source]] = COLD_PRIOR
        return passes

    def _doubt_hidden_entries(self) -> SampleCounts:
        """Prefer the ways into code that the graph shows. Enough samples overrule this."""
        jumps = (self.kind == EdgeKind.TAKEN) & (self.target != OUTSIDE)
        function = self.code.function[self.blocks.first]
        source, target = self.source[jumps], self.target[jumps]
        called = np.append(self.callee, target[function[source] != function[target]])
        hidden = (self.kind == EdgeKind.ENTER) & np.isin(self.target, called)
        hidden |= self.kind == EdgeKind.UNKNOWN_ENTRY
        edges = self.nodes + np.flatnonzero(hidden)
        return SampleCounts(edges, 0.0, SURPRISE_EXPOSURE, SURPRISE_VARIANCE)


def build_graph(disassembler: Disassembler, code: Instructions) -> FlowGraph:
    """Split the code into basic blocks and connect them."""
    tables = find_jump_tables(disassembler, code)
    is_jump = code.are(Kind.JUMP, Kind.CONDITIONAL)
    target = np.where(is_jump | (code.kind == Kind.CALL), code.index_of(code.target), -1)
    falls = _falls_through(code)

    is_label = code.starts_function
    is_label[np.concatenate([target[target >= 0], *(table.targets for table in tables)])] = True
    blocks = BasicBlocks(code, is_label | np.roll(~falls, 1))
    block_of, first, last = blocks.of_instruction, blocks.first, blocks.last
    nodes = len(first) + len(tables)

    edges = []

    def connect(source: NDArray[np.intp] | int, to: NDArray[np.intp] | int, kind: EdgeKind) -> None:
        edges.append(np.stack(np.broadcast_arrays(source, to, kind)))

    # Padding after a jump never runs, and must not be a way into the label that follows.
    is_padding = np.logical_and.reduceat(code.kind == Kind.NOP, first)
    is_padding &= ~is_label[first] & ~falls[first - 1]
    falling = np.flatnonzero(falls[last] & ~is_padding)
    connect(falling, falling + 1, EdgeKind.FALL_THROUGH)
    jumping = np.flatnonzero(is_jump[last])
    labels = target[last[jumping]]
    connect(jumping, np.where(labels < 0, OUTSIDE, block_of[labels]), EdgeKind.TAKEN)
    for node, table in enumerate(tables, len(first)):
        connect(block_of[table.jumps], node, EdgeKind.DISPATCH)
        connect(node, distinct(block_of[table.targets]), EdgeKind.CASE)

    names = disassembler.program.functions.names
    cold_parts = [f for f in code.function[code.starts_function].tolist() if is_cold_part(names(f))]
    is_cold = np.isin(code.function[first], cold_parts)
    connect(OUTSIDE, np.flatnonzero(code.starts_function[first] & ~is_cold), EdgeKind.ENTER)
    sources, targets, _ = np.concatenate(edges, axis=1)
    connect(OUTSIDE, _absent(targets, nodes), EdgeKind.UNKNOWN_ENTRY)
    connect(_absent(sources, nodes), OUTSIDE, EdgeKind.LEAVE)

    sources, targets, kinds = np.concatenate(edges, axis=1)
    calls = np.flatnonzero((code.kind == Kind.CALL) & (target >= 0))
    network = nodes, sources, targets, block_of[calls], block_of[target[calls]]
    return FlowGraph(*network, code=code, blocks=blocks, is_cold=is_cold, kind=kinds)


def _absent(ends: NDArray[np.intp], nodes: int) -> NDArray[np.intp]:
    """The nodes that are not among these ends of edges."""
    return np.flatnonzero(np.bincount(ends + 1, minlength=nodes + 1)[1:] == 0)


def _falls_through(code: Instructions) -> NDArray[np.bool_]:
    """Whether the next instruction of the function can follow each one."""
    ends_function = np.append(code.starts_function[1:], True)
    is_call = code.kind == Kind.CALL
    # A callee that some function ends with does not return. This needs no names, so it also
    # finds the ones behind the PLT.
    never_returns = is_call.copy()
    never_returns[is_call] = is_among(code.target[is_call], code.target[is_call & ends_function])
    falls: NDArray[np.bool_] = (code.kind < Kind.JUMP) & ~ends_function & ~never_returns
    return falls
