"""Choosing how to get executions from the samples at hand."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.binary.intervals import all_but, distinct, is_among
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


class Estimator:
    """Decodes the code that the samples bear on, and then estimates how often it ran."""

    def __init__(self, disassembler: Disassembler, placed: PlacedCounts, event: Event) -> None:
        self._disassembler, self._event = disassembler, event
        decoded = disassembler.decode(placed.functions(disassembler.program))
        code, thunks = fold_thunks(disassembler.program, decoded)
        self._placed = bypass_thunks(placed, thunks)
        self._sampled = code.address[code.starts_function]
        self._callers = others = _unsampled_callers(
            disassembler, self._past_plt(code), self._placed
        )
        self.infers = not (event.kind is SampleKind.BRANCH_STACK and _is_dense(self._placed))
        """Dense branch stacks are counted; from anything else, the flow is inferred."""
        if self.infers:
            others = np.append(others, _callees(disassembler, code))
        self.code = _with_functions(disassembler, code, others)

    def executions(self) -> Executions:
        """With the probed values, if there are any."""
        # Recorded branches lead to the PLT, and so must the code that is fitted to them.
        direct = self._past_plt(self.code)
        code = self.code if len(self._placed.branches.samples) else direct
        executions = replace(self._infer(code) if self.infers else self._count(code), code=direct)
        if not len(self._placed.values.table):
            return executions
        from autofdo_py.flow.probe_evidence import probed_values

        values = probed_values(self.code, executions.count, self._placed.values)
        return replace(executions, values=values)

    def _past_plt(self, code: Instructions) -> Instructions:
        """Only to functions with samples, as another binary's copy may have run in their place."""
        branches, target = np.flatnonzero(code.are(Kind.CALL, Kind.JUMP)), code.target.copy()
        ends = self._disassembler.past_plt(target[branches])
        target[branches] = np.where(is_among(ends, self._sampled), ends, target[branches])
        return replace(code, target=target)

    def _count(self, code: Instructions) -> Executions:
        counted = count_branch_stacks(code, self._placed)
        entries = counted.entries + code.starts_function * is_among(code.function, self._callers)
        return replace(counted, entries=entries, missed_share=self._placed.share_of_a_sample)

    def _infer(self, code: Instructions) -> Executions:
        from autofdo_py.flow.graph import build_graph
        from autofdo_py.flow.inference import infer_executions

        graph = build_graph(self._disassembler, code)
        inferred = infer_executions(graph, self._placed, self._event)
        missed_share = self._placed.missed_share(self._disassembler.program)
        return replace(inferred, missed_share=missed_share, inferred=True)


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
    orphans = all_but(np.flatnonzero(samples > BUSY_SHARE * samples.sum()), called)
    units = program.debug_info.units_at(functions.starts)
    candidates = np.flatnonzero(is_among(units, units[orphans]) & (units >= 0))
    sites, callees = disassembler.possible_calls(all_but(candidates, code.function))
    calls = distinct(functions.index_at(sites) * len(functions) + callees)
    callers, callees = np.divmod(calls, len(functions))
    is_telling = np.bincount(callees)[callees] <= MOST_CALLERS
    found = np.zeros(0, np.intp)
    for _ in range(MOST_CALLER_LEVELS):
        orphans = all_but(callers[is_telling & is_among(callees, orphans)], found)
        found = np.append(found, orphans)
        orphans = all_but(orphans, called)
    return found


def _with_functions(
    disassembler: Disassembler, code: Instructions, functions: NDArray[np.intp]
) -> Instructions:
    added = disassembler.decode(all_but(functions, code.function))
    return Instructions.join([code, fold_thunks(disassembler.program, added)[0]])
