"""Which way conditional branches went, and how often the processor guessed wrong."""

from typing import NamedTuple

import numpy as np

from autofdo_py.flow.executions import Executions, Floats
from autofdo_py.flow.samples import PlacedCounts
from autofdo_py.samples.counts import SampleKind


class Outcomes(NamedTuple):
    columns: Floats
    """Taken, not taken, judged and mispredicted, by instruction; see `BranchCounts`."""
    inferred: bool


def branch_outcomes(executions: Executions, placed: PlacedCounts, kind: SampleKind) -> Outcomes:
    """Only the entries of conditional branches mean anything."""
    code = executions.code
    not_taken = np.minimum(np.append(executions.fallen_into[1:], 0), executions.count)
    taken = executions.count - not_taken
    judged, mispredicted = np.zeros((2, len(code)))
    ways = [(taken, placed.branches, "samples", "mispredicted")]
    if kind is SampleKind.SPE:  # a branch stack holds taken branches alone
        ways.append((not_taken, placed.addresses, "not_taken", "not_taken_mispredicted"))
    # Hardware that does not report mispredictions reports none.
    if any(table.table[wrong].any() for _, table, _, wrong in ways):
        for executed, table, every, wrong in ways:
            seen = table.by_instruction(code, every)
            judged += executed * (seen > 0)
            mispredicted += executed * table.by_instruction(code, wrong) / np.where(seen, seen, 1)
    return Outcomes(np.stack([taken, not_taken, judged, mispredicted]), executions.inferred)
