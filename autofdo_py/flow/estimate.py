"""Choosing how to get executions from the samples at hand."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.binary.spectre_thunks import fold_thunks
from autofdo_py.flow.branch_stacks import count_branch_stacks
from autofdo_py.flow.executions import Executions, add_by
from autofdo_py.flow.placed_counts import PlacedCounts, bypass_thunks
from autofdo_py.samples.counts import Event, SampleKind

MAX_UNSEEN_SHARE = 0.02
"""Branch stacks are taken as they are while they have missed less of the execution than this."""
BUSY_SHARE = 0.001
"""The callers of a function with this share of the samples are looked for."""
MOST_CALLERS = 16
MOST_CALLER_LEVELS = 8


def estimate_executions(
    disassembler: Disassembler, placed: PlacedCounts, event: Event
) -> Executions:
    """Count dense branch stacks; from anything else, infer the flow. Add the probed values."""
    executions = _count_or_infer(disassembler, placed, event)
    if not len(placed.values.table):
        return executions
    from autofdo_py.flow.probe_evidence import probed_values

    return replace(
        executions, values=probed_values(executions.code, executions.count, placed.values)
    )


def _count_or_infer(disassembler: Disassembler, placed: PlacedCounts, event: Event) -> Executions:
    decoded = disassembler.decode(placed.functions(disassembler.program))
    code, thunks = fold_thunks(disassembler.program, decoded)
    placed = bypass_thunks(placed, thunks)
    callers = _unsampled_callers(disassembler, code, placed)
    if event.kind is SampleKind.BRANCH_STACK and _is_dense(placed):
        code = _with_functions(disassembler, code, callers)
        counted = count_branch_stacks(code, placed)
        entries = counted.entries + code.starts_function * np.isin(code.function, callers)
        return replace(counted, entries=entries, missed_share=placed.share_of_a_sample)

    from autofdo_py.flow.graph import build_graph
    from autofdo_py.flow.inference import infer_executions

    code = _with_functions(disassembler, code, np.union1d(_callees(disassembler, code), callers))
    graph = build_graph(disassembler, code)
    missed_share = placed.missed_share(disassembler.program)
    return replace(infer_executions(graph, placed, event), missed_share=missed_share, inferred=True)


def _is_dense(placed: PlacedCounts) -> bool:
    samples = placed.ranges.samples
    return len(samples) > 0 and placed.unseen_share(samples) < MAX_UNSEEN_SHARE


def _callees(disassembler: Disassembler, code: Instructions) -> NDArray[np.intp]:
    """What the sampled functions jump to or call: having no samples there is evidence too."""
    functions = disassembler.program.functions
    reached = functions.index_at(code.target[code.are(Kind.CALL, Kind.JUMP, Kind.CONDITIONAL)])
    return reached[reached >= 0]


def _unsampled_callers(
    disassembler: Disassembler, code: Instructions, placed: PlacedCounts
) -> NDArray[np.intp]:
    """The functions through which busy ones were reached, if no sampled function calls those.

    They ran, however briefly. Only those in the same unit matter: GCC passes their coldness on to
    their local callees, and to the clones that it makes for their constant arguments.
    """
    program, functions = disassembler.program, disassembler.program.functions
    seen = placed.ranges if len(placed.ranges.samples) else placed.addresses
    samples = add_by(functions.index_at(seen.addresses[0]) + 1, seen.samples)[1:]
    called = functions.index_at(code.target[code.are(Kind.CALL, Kind.JUMP)])
    called = called[called != code.function[code.are(Kind.CALL, Kind.JUMP)]]
    orphans = np.setdiff1d(np.flatnonzero(samples > BUSY_SHARE * samples.sum()), called)
    units = program.debug_info.units_at(functions.starts)
    candidates = np.flatnonzero(np.isin(units, units[orphans]) & (units >= 0))
    sites, callees = disassembler.possible_calls(np.setdiff1d(candidates, code.function))
    callers, callees = np.unique(np.stack([functions.index_at(sites), callees]), axis=1)
    is_telling = np.bincount(callees)[callees] <= MOST_CALLERS
    found = np.zeros(0, np.intp)
    for _ in range(MOST_CALLER_LEVELS):
        orphans = np.setdiff1d(callers[is_telling & np.isin(callees, orphans)], found)
        found = np.union1d(found, orphans)
        orphans = np.setdiff1d(orphans, called)
    return found


def _with_functions(
    disassembler: Disassembler, code: Instructions, functions: NDArray[np.intp]
) -> Instructions:
    added = disassembler.decode(np.setdiff1d(functions, code.function))
    return Instructions.join([code, fold_thunks(disassembler.program, added)[0]])
