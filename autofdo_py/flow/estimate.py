"""Choosing how to get executions from the samples at hand."""

from dataclasses import replace

import numpy as np

from autofdo_py.aggregate.counts import Event, SampleKind
from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.binary.thunks import fold_thunks
from autofdo_py.flow.branch_stacks import count_branch_stacks
from autofdo_py.flow.executions import Executions
from autofdo_py.flow.samples import PlacedCounts
from autofdo_py.flow.thunks import bypass_thunks

MAX_UNSEEN_SHARE = 0.02
"""Branch stacks are taken as they are while they have missed less of the execution than this."""


def estimate_executions(
    disassembler: Disassembler, placed: PlacedCounts, event: Event
) -> Executions:
    """Count dense branch stacks; from anything else, infer the flow."""
    decoded = disassembler.decode(placed.functions(disassembler.program))
    code, thunks = fold_thunks(disassembler.program, decoded)
    placed = bypass_thunks(placed, thunks)
    if event.kind is SampleKind.BRANCH_STACK and _is_dense(placed):
        return replace(count_branch_stacks(code, placed), missed_share=placed.share_of_a_sample)

    from autofdo_py.flow.graph import build_graph
    from autofdo_py.flow.inference import infer_executions

    graph = build_graph(disassembler, _with_neighbours(disassembler, code))
    missed_share = placed.missed_share(disassembler.program)
    return replace(infer_executions(graph, placed, event), missed_share=missed_share, inferred=True)


def _is_dense(placed: PlacedCounts) -> bool:
    samples = placed.ranges.samples
    return len(samples) > 0 and placed.unseen_share(samples) < MAX_UNSEEN_SHARE


def _with_neighbours(disassembler: Disassembler, code: Instructions) -> Instructions:
    """Add what the sampled functions jump to or call: having no samples there is evidence too."""
    functions = disassembler.program.functions
    reached = functions.index_at(code.target[code.are(Kind.CALL, Kind.JUMP, Kind.CONDITIONAL)])
    added = np.setdiff1d(reached[reached >= 0], code.function)
    neighbours, _ = fold_thunks(disassembler.program, disassembler.decode(added))
    return Instructions.join([code, neighbours])
