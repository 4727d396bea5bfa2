"""Picks from a unit's line table the rows of the subprograms that were read."""

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.dwarf.files import FileIndex
from autofdo_py.binary.dwarf.line_program import Column, LineMatrix, run_line_program
from autofdo_py.binary.dwarf.ranges import TOMBSTONES
from autofdo_py.binary.dwarf.units import Unit
from autofdo_py.binary.source_map import LineRows, Scope


def read_rows(unit: Unit, subprograms: list[Scope], files: FileIndex) -> LineRows:
    """Return the rows that lie in these subprograms."""
    if not subprograms or unit.line_header is None:
        nothing = np.zeros(0, np.int64)
        return LineRows(
            nothing, nothing, nothing, nothing, nothing, nothing, nothing.astype(np.bool_)
        )
    matrix = run_line_program(unit.line_header)
    rows = _rows_in(matrix, _live_sequences(matrix, unit, subprograms, files), subprograms)
    rows = rows[matrix.address[rows].argsort(kind="stable")]
    address = matrix.address[rows]
    end = np.maximum(address, matrix.address[rows + 1])
    end[:-1] = np.minimum(end[:-1], address[1:])
    return LineRows(
        address,
        end,
        matrix.line[rows],
        matrix.column[rows],
        matrix.discriminator[rows],
        _file_indices(matrix.file[rows], unit, files),
        matrix.is_stmt[rows],
    )


def _live_sequences(
    matrix: LineMatrix, unit: Unit, subprograms: list[Scope], files: FileIndex
) -> NDArray[np.bool_]:
    """Mark the sequences that describe code which is really at their address.

    Identical code folding leaves several at one address. The one kept is the one that starts
    nearest the subprogram's declaration, so that lines and scopes describe the same function.
    """
    firsts = np.append(0, matrix.sequence_ends + 1)[:-1]
    owners = {start: scope for scope in subprograms for start, _ in scope.ranges}

    def distance(sequence: int, owner: Scope) -> tuple[bool, bool, int]:
        row = firsts[sequence]
        lines_below = int(matrix.line[row]) - owner.decl_line
        elsewhere = files.index(unit, int(matrix.file[row])) != owner.decl_file
        return elsewhere, lines_below < 0, abs(lines_below)

    chosen: dict[int, int] = {}
    starts = matrix.address[firsts]
    has_code = matrix.address[matrix.sequence_ends] > starts
    for sequence, start in zip(
        np.flatnonzero(has_code).tolist(), starts[has_code].tolist(), strict=True
    ):
        if start not in TOMBSTONES:
            rival = chosen.setdefault(start, sequence)
            owner = owners.get(start)
            if rival != sequence and owner and distance(sequence, owner) < distance(rival, owner):
                chosen[start] = sequence
    live = np.zeros(len(firsts), np.bool_)
    live[list(chosen.values())] = True
    return live


def _rows_in(matrix: LineMatrix, live: NDArray[np.bool_], subprograms: list[Scope]) -> Column:
    lengths = np.diff(matrix.sequence_ends, prepend=-1)
    # A row at its sequence's end covers nothing, and would pass for a view of what follows.
    before_end = matrix.address < matrix.address[matrix.sequence_ends].repeat(lengths)
    rows = np.flatnonzero(before_end & live.repeat(lengths))
    starts, ends = np.array(sorted(pair for scope in subprograms for pair in scope.ranges)).T
    address = matrix.address[rows]
    next_range = np.maximum.accumulate(ends).searchsorted(address, "right")
    next_start = starts.take(next_range, mode="clip")
    touches = (next_start <= address) | (next_start < matrix.address[rows + 1])
    return rows.compress(touches & (next_range < len(starts)))


def _file_indices(numbers: Column, unit: Unit, files: FileIndex) -> Column:
    runs = np.flatnonzero(np.diff(numbers, prepend=~numbers[:1]))
    distinct, of_run = np.unique(numbers[runs], return_inverse=True)
    indices = np.array([files.index(unit, number) for number in distinct.tolist()], np.int64)
    return indices[of_run].repeat(np.diff(runs, append=len(numbers)))
