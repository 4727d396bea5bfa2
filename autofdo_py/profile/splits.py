"""Giving the conditional jumps of a unit their places in the source."""

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Kind
from autofdo_py.flow.outcomes import Outcomes
from autofdo_py.profile.blocks import Blocks
from autofdo_py.profile.model import NOWHERE, BranchCounts, Split, add_branch
from autofdo_py.profile.placement import Placement
from autofdo_py.profile.unit_code import Indices, UnitCode
from autofdo_py.profile.witnesses import Witnesses


def add_splits(
    unit: UnitCode, blocks: Blocks, witnesses: Witnesses, placement: Placement, outcomes: Outcomes
) -> None:
    """Add the jumps that ran to the unit's profile."""
    code, witnesses = unit.executions.code, witnesses.take(~witnesses.is_stray)
    jumps = np.flatnonzero(
        (unit.kind == Kind.CONDITIONAL) & (unit.executions.count[unit.index] > 0.5)
    )
    if not (len(jumps) and len(witnesses.row)):
        return
    instruction, scope = unit.index[jumps], unit.scope[jumps]

    # Sorted so that the first witness of each instance in each block can be looked up.
    key = witnesses.block.astype(np.int64) << 32 | placement.owner[witnesses.scope]
    order = np.lexsort((witnesses.row, witnesses.trust, key))
    key, position = key[order], unit.positions(witnesses.row[order], witnesses.scope[order])

    def first_statement(destination: Indices) -> NDArray[np.int64]:
        wanted = blocks.of_instruction[destination].astype(np.int64) << 32 | placement.owner[scope]
        found = key.searchsorted(wanted).clip(max=len(key) - 1)
        return np.where((destination >= 0) & (key[found] == wanted), position[found], NOWHERE)

    splits = zip(
        unit.positions(unit.row[jumps], scope).tolist(),
        first_statement(code.index_of(code.target[instruction])).tolist(),
        first_statement(code.index_of(code.address[instruction] + code.size[instruction])).tolist(),
        strict=True,
    )
    counts = np.rint(outcomes.columns[:, instruction]).astype(np.int64).T.tolist()
    for at, split, ways in zip(scope.tolist(), splits, counts, strict=True):
        counted = BranchCounts._make((*ways, outcomes.inferred))
        add_branch(placement.instances[at].splits, Split._make(split), counted)
