"""The column decoder against pyelftools, on programs that no compiler would write."""

import io
import struct

import pytest
from elftools.dwarf.lineprogram import LineProgram
from elftools.dwarf.structs import DWARFStructs
from hypothesis import given, settings
from hypothesis import strategies as st

from autofdo_py.binary.dwarf.line_header import LineHeader
from autofdo_py.binary.dwarf.line_program import run_line_program
from autofdo_py.binary.errors import FormatError

END_SEQUENCE = b"\0\1\1"


def leb(value, signed=False):
    low, rest = value & 0x7F, value >> 7
    last = rest == (-1 if signed and low & 0x40 else 0)
    return bytes([low]) if last else bytes([low | 0x80]) + leb(rest, signed)


def extended(body):
    return b"\0" + leb(len(body)) + body


def line_table(program, instruction_size=1):
    header = struct.pack("<BBBbBB", instruction_size, 1, 1, -5, 14, 13)
    header += bytes([0, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 1]) + b"\0a.c\0\0\0\0\0"
    body = struct.pack("<HI", 4, len(header)) + header + program
    return struct.pack("<I", len(body)) + body


def our_rows(table):
    return run_line_program(LineHeader(memoryview(table), 8, ""))


def reference_rows(table):
    structs, stream = DWARFStructs(True, 32, 8), io.BytesIO(table)
    header = structs.Dwarf_lineprog_header.parse_stream(stream)
    entries = LineProgram(header, stream, structs, stream.tell(), len(table)).get_entries()
    return [entry.state for entry in entries if entry.state]


# Small operands look like opcodes, which is what could mislead the decoder.
numbers = st.integers(0, 13) | st.integers(0, 2**31)
instructions = st.one_of(
    st.integers(13, 255).map(lambda opcode: bytes([opcode])),
    st.sampled_from([b"\1", b"\6", b"\7", b"\x08", b"\x0a", b"\x0b", END_SEQUENCE]),
    st.builds(lambda opcode, n: bytes([opcode]) + leb(n), st.sampled_from([2, 4, 5, 12]), numbers),
    st.integers(-(2**20), 2**20).map(lambda n: b"\3" + leb(n, signed=True)),
    st.integers(0, 2**16 - 1).map(lambda n: b"\x09" + struct.pack("<H", n)),
    numbers.map(lambda n: extended(b"\2" + struct.pack("<Q", n))),
    numbers.map(lambda n: extended(b"\4" + leb(n))),
    st.binary(max_size=200).map(lambda unknown: extended(b"\x85" + unknown)),
)


@settings(max_examples=200)
@given(st.lists(instructions, max_size=60), st.sampled_from([1, 4]))
def test_any_program(program, instruction_size):
    table = line_table(b"".join(program) + END_SEQUENCE, instruction_size)
    ours, states = our_rows(table), reference_rows(table)
    assert ours.sequence_ends.tolist() == [i for i, s in enumerate(states) if s.end_sequence]
    assert ours.address.tolist() == [state.address for state in states]
    for row, state in enumerate(states):
        if not state.end_sequence:
            found = ours.line[row], ours.file[row], ours.discriminator[row], ours.is_stmt[row]
            assert found == (state.line % 2**32, state.file, state.discriminator, state.is_stmt)


def test_empty_program():
    assert len(our_rows(line_table(b"")).address) == 0


@pytest.mark.parametrize(
    ("program", "defect"), [(b"\x20\x21", "inside a sequence"), (b"\0\x09\2\0", "an instruction")]
)
def test_cut_program(program, defect):
    with pytest.raises(FormatError, match=defect):
        our_rows(line_table(program))
