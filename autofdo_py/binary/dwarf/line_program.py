"""A unit's line table: its line program, run as column operations, and the rows that are wanted.

There is no Python step for each opcode.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.dwarf.line_header import LineHeader
from autofdo_py.binary.dwarf.ranges import TOMBSTONES
from autofdo_py.binary.dwarf.units import FileIndex, Unit
from autofdo_py.binary.errors import FormatError
from autofdo_py.binary.source_map import LineRows, Scope

Column = NDArray[np.int64]

_EXTENDED, _COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE, _SET_COLUMN = range(6)
_NEGATE_STMT, _CONST_ADD_PC, _FIXED_ADVANCE_PC = 6, 8, 9
_LNE_END_SEQUENCE, _LNE_SET_ADDRESS, _LNE_SET_DISCRIMINATOR = 1, 2, 4
_LONGEST_NUMBER = 10
_PADDING = 32  # Lets every operand be read before it is known to lie inside the program.


class LineMatrix(NamedTuple):
    """Every row that a program emits, in its order; `file` holds the table's own numbers."""

    address: Column
    line: Column
    column: Column
    discriminator: Column
    file: Column
    is_stmt: NDArray[np.bool_]
    sequence_ends: Column
    """The index of each row that ends a sequence. The last row is always one."""


def run_line_program(header: LineHeader) -> LineMatrix:
    """Return the rows of a line table."""
    program = _Program(header)
    ends = program.row_of(program.extended(_LNE_END_SEQUENCE)[0])
    if (ends[-1] + 1 if len(ends) else 0) != len(program.row_opcodes):
        raise FormatError("a line table ends inside a sequence")
    firsts = np.append(0, ends + 1)[:-1]
    return LineMatrix(
        _addresses(program, header, firsts),
        _lines(program, header, firsts),
        _last_set(program, _SET_COLUMN, 0, firsts),
        _discriminators(program),
        _last_set(program, _SET_FILE, 1, firsts),
        _statement_flags(program, header, firsts),
        ends,
    )


class _Program:
    """A program split into instructions, each known by the position of its opcode."""

    def __init__(self, header: LineHeader) -> None:
        size = len(header.program)
        self.bytes = np.zeros(size + _PADDING, np.uint8)
        self.bytes[:size] = header.program
        self._opcode_base = header.opcode_base
        starts, ends = _instructions_with_operands(self.bytes, size, header.operand_counts)
        edges = np.zeros(size + 1, np.bool_)
        edges[starts + 1] = edges[ends] = True
        is_opcode = ~np.logical_xor.accumulate(edges[:size])
        # An operand reads as opcode 0, which no query below asks for.
        self._opcodes = self.bytes[:size] * is_opcode
        self._extended = starts[self.bytes[starts] == _EXTENDED]
        self._subcodes = _read_numbers(self.bytes, self._extended + 1)[1]
        emits_row = (self._opcodes >= header.opcode_base) | (self._opcodes == _COPY)
        emits_row[self.extended(_LNE_END_SEQUENCE)[0]] = True
        self._row_positions = np.flatnonzero(emits_row)
        self._rows_before = np.append(False, emits_row).cumsum(dtype=np.int32)
        self.row_opcodes = self.bytes[self._row_positions].astype(np.intp)

    def standard(self, opcode: int) -> Column:
        """Return the positions of a standard opcode, up to the last row."""
        last_row = self._row_positions[-1] if len(self._row_positions) else 0
        defined = opcode < self._opcode_base
        return np.flatnonzero(self._opcodes[: last_row if defined else 0] == opcode)

    def extended(self, subcode: int) -> tuple[Column, Column]:
        """Return the positions of an extended opcode, and those of its operands."""
        chosen = self.bytes[self._subcodes] == subcode
        return self._extended[chosen], self._subcodes[chosen] + 1

    def row_of(self, positions: Column) -> Column:
        """Return the first row that each instruction affects."""
        return self._rows_before[positions].astype(np.int64)

    def fixed_numbers(self, positions: Column, size: int) -> Column:
        """Read little-endian numbers of `size` bytes."""
        stored: NDArray[np.uint8] = self.bytes[positions[:, None] + np.arange(size)]
        return stored.view(f"<u{size}")[:, 0].astype(np.int64)


def _instructions_with_operands(
    program: NDArray[np.uint8], size: int, operand_counts: bytes
) -> tuple[Column, Column]:
    """Return the start and end of each instruction that is longer than one byte.

    Every byte that looks like such an opcode is decoded as if it were one. The first is real, and
    each real one leads to the next, so the real ones are a chain, which pointer doubling follows.
    """
    if max(operand_counts, default=0) > 1:
        raise FormatError("a line table defines an opcode with several operands")
    has_operand = (b"\1" + operand_counts).ljust(256, b"\0")
    starts = np.flatnonzero(
        np.frombuffer(program[:size].tobytes().translate(has_operand), np.bool_)
    )
    opcodes = program[starts]
    operands, ends = _read_numbers(program, starts + 1)
    extended = np.flatnonzero(opcodes == _EXTENDED)
    ends[extended] += operands[extended].clip(0, size)
    fixed = np.flatnonzero(opcodes == _FIXED_ADVANCE_PC)
    ends[fixed] = starts[fixed] + 3

    count = len(starts)
    following = np.arange(1, count + 2)
    following[count] = count
    swallowing = np.flatnonzero(ends[:-1] > starts[1:])
    following[swallowing] = starts.searchsorted(ends[swallowing])
    chain = np.zeros(1, np.intp)
    while chain[-1] != count:
        chain = np.concatenate((chain, following.take(chain)))
        following = following.take(following)
    chain = chain[: chain.searchsorted(count)]
    if len(chain) and ends[chain[-1]] > size:
        raise FormatError("a line table ends inside an instruction")
    return starts[chain], ends[chain]


def _read_numbers(program: NDArray[np.uint8], positions: Column) -> tuple[Column, Column]:
    """Read the unsigned LEB128 number at each position; return the values and their ends."""
    stored = program[positions]
    values = (stored & 0x7F).astype(np.int64)
    ends = positions + 1
    longer = np.flatnonzero(stored >= 0x80)
    for shift in range(7, 7 * _LONGEST_NUMBER, 7):
        if not len(longer):
            break
        stored = program[ends[longer]]
        values[longer] |= (stored & 0x7F).astype(np.int64) << shift
        ends[longer] += 1
        longer = longer[stored >= 0x80]
    return values, ends


def _register(steps: Column, firsts: Column, initial: int, rows: Column, values: Column) -> Column:
    """Return a register's value at each row.

    It starts each sequence at `initial`, is set to `values` just before `rows`, and then moves by
    each row's step.
    """
    inside = rows < len(steps)
    rows = np.concatenate((firsts, rows[inside]))
    values = np.concatenate((np.full(len(firsts), initial), values[inside]))
    order = rows.argsort(kind="stable")
    rows, values = rows[order], values[order]
    totals = steps.cumsum()
    lengths = np.append(rows, len(steps))[1:] - rows
    totals += (values - totals[rows] + steps[rows]).repeat(lengths)
    return totals


def _special_steps(header: LineHeader) -> tuple[Column, Column]:
    """Return how far each opcode moves the address and the line as it emits a row."""
    advance, line = np.divmod(np.arange(256) - header.opcode_base, header.line_range)
    special = advance >= 0
    return advance * special * header.instruction_size, (line + header.line_base) * special


def _addresses(program: _Program, header: LineHeader, firsts: Column) -> Column:
    special = _special_steps(header)[0]
    steps = special[program.row_opcodes]
    variable, constant, fixed = map(
        program.standard, (_ADVANCE_PC, _CONST_ADD_PC, _FIXED_ADVANCE_PC)
    )
    advances = np.concatenate((variable, constant, fixed))
    amounts = np.concatenate(
        (
            _read_numbers(program.bytes, variable + 1)[0] * header.instruction_size,
            np.full(len(constant), special[255]),
            program.fixed_numbers(fixed + 1, 2),
        )
    )
    settings, operands = program.extended(_LNE_SET_ADDRESS)
    set_rows, advance_rows = program.row_of(settings), program.row_of(advances)
    last_setting = np.zeros(len(steps) + 1, np.int64)
    last_setting[set_rows] = settings
    np.add.at(steps, advance_rows, amounts * (advances >= last_setting[advance_rows]))
    return _register(
        steps, firsts, 0, set_rows, program.fixed_numbers(operands, header.address_size)
    )


def _lines(program: _Program, header: LineHeader, firsts: Column) -> Column:
    steps = _special_steps(header)[1][program.row_opcodes]
    advances = program.standard(_ADVANCE_LINE)
    amounts, ends = _read_numbers(program.bytes, advances + 1)
    unused_bits = np.maximum(64 - 7 * (ends - advances - 1), 0)
    np.add.at(steps, program.row_of(advances), amounts << unused_bits >> unused_bits)
    return _register(steps, firsts, 1, firsts[:0], firsts[:0]) & 0xFFFFFFFF


def _discriminators(program: _Program) -> Column:
    settings, operands = program.extended(_LNE_SET_DISCRIMINATOR)
    discriminators = np.zeros(len(program.row_opcodes) + 1, np.int64)
    discriminators[program.row_of(settings)] = (
        _read_numbers(program.bytes, operands)[0] & 0xFFFFFFFF
    )
    return discriminators[:-1]


def _last_set(program: _Program, opcode: int, initial: int, firsts: Column) -> Column:
    settings = program.standard(opcode)
    numbers = _read_numbers(program.bytes, settings + 1)[0]
    return _register(
        np.zeros_like(program.row_opcodes), firsts, initial, program.row_of(settings), numbers
    )


def _statement_flags(program: _Program, header: LineHeader, firsts: Column) -> NDArray[np.bool_]:
    rows = program.row_of(program.standard(_NEGATE_STMT))
    negations = np.bincount(rows, minlength=len(program.row_opcodes))
    initial = int(bool(header.default_is_stmt))
    return (_register(negations, firsts, initial, firsts[:0], firsts[:0]) & 1).astype(np.bool_)


def read_rows(unit: Unit, subprograms: list[Scope], files: FileIndex) -> LineRows:
    """Return the rows of a unit's line table that lie in these subprograms."""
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
