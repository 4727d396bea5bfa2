"""The places in the machine code that show how often a source position ran."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.intervals import is_among
from autofdo_py.flow.basic_blocks import ExecutedBlocks
from autofdo_py.profile.columns import Table
from autofdo_py.profile.unit_code import Indices, Runs, UnitCode, latest, scopes_of_rows


class Trust(IntEnum):
    """The kinds of observation, best first."""

    MARKER = 0
    """A statement's start. It is copied with its block, and stays when its instructions move."""
    BRANCH = 1
    """A call or a conditional jump, which cannot leave its path either."""
    INSTRUCTION = 2
    """Any other, which may have been hoisted, sunk, merged or made unconditional."""


@dataclass(frozen=True)
class LineObservations(Table):
    """One entry per observation."""

    row: Indices
    scope: Indices
    block: Indices
    count: NDArray[np.float64]
    trust: NDArray[np.intp]
    copy: NDArray[np.intp]
    """Those of one position with the same number are parts of one copy of the statement."""
    shares_block: NDArray[np.bool_]
    """Its block may be another statement's: it is a join, or has a marker further up."""
    has_code: NDArray[np.bool_]
    """Its line has an instruction in its block."""
    is_stray: NDArray[np.bool_]
    """A marker at a join, which may be left over from an emptied block on one way into it."""

    @property
    def is_weak(self) -> NDArray[np.bool_]:
        return np.equal(self.trust, Trust.INSTRUCTION)


def observe_lines(unit: UnitCode, blocks: ExecutedBlocks) -> LineObservations:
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
    is_marker = rows.is_stmt & unit.has_markers[scope]
    has_code = _has_code_in_block(unit, block)
    # When a block is left without instructions, GCC hands its markers to the next. They then come
    # before all the markers that have code there.
    before_own_markers = latest(is_marker & has_code) < rows.address.searchsorted(rows.address)
    strayed = is_marker & decoded & blocks.is_join[first] & before_own_markers
    usable = np.flatnonzero((is_marker | is_code) & (scope >= 0) & (rows.line > 0))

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
    shares_block = (last_marker >= 0) & (block[last_marker] == block)
    shares_block |= blocks.is_join[blocks.first[block]]
    # GCC 16 puts the vector factor on the vector instructions, and not on the block's markers.
    in_block = Runs(block)
    vector_factor = np.maximum.reduceat(
        unit.producer.multiplicity(rows.discriminator), in_block.first
    )
    return LineObservations(
        row,
        np.append(scope[usable], unit.scope[is_branch]),
        block[row],
        count * vector_factor[in_block.of_row[row]],
        trust,
        _marker_runs(unit, scope, is_marker)[row] << 32 | blocks.path[instruction],
        shares_block[row],
        has_code[row],
        strayed[row] & (trust == Trust.MARKER),
    )


def _marker_runs(unit: UnitCode, scope: Indices, is_marker: NDArray[np.bool_]) -> Indices:
    """Tell the copies of a statement from the statements of a macro, which also share a position.

    Between two copies lies a marker of another statement, or a jump that ends the fall-through.
    By row, this is a number that changes with the former.
    """
    rows = unit.source.rows
    markers = np.flatnonzero(is_marker)
    markers = markers[np.argsort(scope[markers], kind="stable")]
    run = np.zeros(len(rows), np.intp)
    run[markers] = Runs(scope[markers], rows.line[markers], rows.column[markers]).of_row
    return run[latest(is_marker)]


def _has_code_in_block(unit: UnitCode, block: Indices) -> NDArray[np.bool_]:
    """Whether each row's line has an instruction in the row's block."""
    rows = unit.source.rows
    key = (
        block << 40 | rows.line << 16 & (1 << 40) - 1 | unit.producer.line_block(rows.discriminator)
    )
    return is_among(key, key[rows.end > rows.address])
