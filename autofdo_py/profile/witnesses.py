"""The places in the machine code that vouch for how often a source location ran."""

from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Kind
from autofdo_py.profile.blocks import Blocks
from autofdo_py.profile.row_scopes import scopes_of_rows
from autofdo_py.profile.runs import Runs, latest
from autofdo_py.profile.unit_code import Indices, UnitCode


class Trust(IntEnum):
    """The kinds of witness, best first."""

    MARKER = 0
    """A statement's start. It is copied with its block, and stays when its instructions move."""
    BRANCH = 1
    """A call or a conditional jump, which cannot leave its path either."""
    INSTRUCTION = 2
    """Any other, which may have been hoisted, sunk, merged or made unconditional."""


@dataclass(frozen=True)
class Witnesses:
    """One entry per witness."""

    row: Indices
    scope: Indices
    block: Indices
    count: NDArray[np.float64]
    trust: NDArray[np.intp]
    follows_another: NDArray[np.bool_]
    """A marker after that of another statement in its scope.

    Seen twice in one block, it is an unrolled copy. A macro's statements also share a place, but
    have nothing between them.
    """
    is_guest: NDArray[np.bool_]
    """Its block may be another statement's: it is a join, or has a marker further up."""

    @property
    def is_weak(self) -> NDArray[np.bool_]:
        return np.equal(self.trust, Trust.INSTRUCTION)

    def take(self, chosen: NDArray[np.bool_] | Indices) -> "Witnesses":
        return Witnesses(*(getattr(self, column.name)[chosen] for column in fields(self)))


def find_witnesses(unit: UnitCode, blocks: Blocks) -> Witnesses:
    """Line-table rows, and then branches. Code that was not decoded has a count of 0."""
    rows, executions = unit.source.rows, unit.executions
    first = executions.code.index_of(rows.address)
    decoded = first >= 0
    block = np.where(decoded, blocks.of_instruction[first], -1)
    scope = scopes_of_rows(
        unit,
        np.where(decoded, blocks.start[block], rows.address),
        np.where(decoded, blocks.end[block], rows.address),
    )
    is_code = rows.end > rows.address
    is_marker = rows.is_stmt & unit.has_markers
    strayed = decoded & blocks.is_join[first] & _before_own_markers(unit, block, is_marker)
    usable = np.flatnonzero(np.where(is_marker, ~strayed, is_code) & (scope >= 0) & (rows.line > 0))

    # An instruction that GCC made up has no location, and so continues that of another block.
    repeats = Runs(
        rows.file, rows.line, rows.column, rows.discriminator, is_marker, rows.address * is_marker
    )
    is_branch = (unit.kind >= Kind.CALL) & (unit.kind <= Kind.CONDITIONAL)
    is_branch |= unit.kind == Kind.INDIRECT_JUMP
    is_branch &= block[repeats.first[repeats.of_row[unit.row]]] == blocks.of_instruction[unit.index]

    row = np.append(usable, unit.row[is_branch])
    instruction = np.append(first[usable], unit.index[is_branch])
    count = executions.count[instruction] * (instruction >= 0)
    trust = np.where(is_marker[row], Trust.MARKER, Trust.INSTRUCTION)
    trust[len(usable) :] = Trust.BRANCH
    last_marker = latest(is_marker & ~strayed)
    is_guest = (last_marker >= 0) & (block[last_marker] == block)
    is_guest |= blocks.is_join[executions.code.index_of(blocks.start[block])]
    return Witnesses(
        row,
        np.append(scope[usable], unit.scope[is_branch]),
        block[row],
        count * unit.producer.multiplicity(rows.discriminator[row]),
        trust,
        _follows_another(unit, scope, is_marker)[row] & (trust == Trust.MARKER),
        is_guest[row],
    )


def _follows_another(
    unit: UnitCode, scope: Indices, is_marker: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    rows = unit.source.rows
    markers = np.flatnonzero(is_marker)
    markers = markers[np.argsort(scope[markers], kind="stable")]
    follows = np.zeros(len(rows), np.bool_)
    follows[markers] = Runs(scope[markers], rows.line[markers], rows.column[markers]).is_first
    return follows


def _before_own_markers(
    unit: UnitCode, block: Indices, is_marker: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Whether each row precedes, at its address, every marker that has code in the block.

    When a block is left without instructions, GCC hands its markers to the next. At a join or a
    loop head they would then get the executions of the other ways in as well.
    """
    rows = unit.source.rows
    key = (
        block << 40 | rows.line << 16 & (1 << 40) - 1 | unit.producer.line_block(rows.discriminator)
    )
    has_code_here = is_marker & np.isin(key, key[rows.end > rows.address])
    return latest(has_code_here) < rows.address.searchsorted(rows.address)
