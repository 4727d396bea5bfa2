"""Giving the conditional branches of a unit their places in the source."""

import numpy as np

from autofdo_py.binary.instructions import Kind
from autofdo_py.flow.outcomes import Outcomes
from autofdo_py.profile.model import BranchCounts, BranchSite
from autofdo_py.profile.placement import Placement
from autofdo_py.profile.unit_code import UnitCode


def add_branches(unit: UnitCode, placement: Placement, outcomes: Outcomes) -> None:
    """Add those that ran to the unit's profile. Copies of one branch are added up."""
    branches = np.flatnonzero(unit.kind == Kind.CONDITIONAL)
    row, scope = unit.row[branches], unit.scope[branches]
    for at, location, column, counts in zip(
        scope.tolist(),
        unit.locations(row, scope).tolist(),
        unit.source.rows.column[row].tolist(),
        np.rint(outcomes.columns[:, unit.index[branches]]).astype(np.int64).T.tolist(),
        strict=True,
    ):
        if any(counts):
            callers, function = placement.places[at]
            site = BranchSite((*callers, (function, location)), column)
            placement.profile.add_branch(site, BranchCounts._make((*counts, outcomes.inferred)))
