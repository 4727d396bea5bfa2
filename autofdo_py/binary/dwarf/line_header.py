"""The header of a line table: the parameters of its program, and its file names."""

import os
import struct
from collections.abc import Callable

from autofdo_py.binary.dwarf.abbreviations import Layout
from autofdo_py.binary.dwarf.constants import FORM_STRING
from autofdo_py.binary.dwarf.encoding import (
    Encoding,
    read_initial_length,
    read_uleb,
    read_unsigned,
    skip_string,
    string_at,
)
from autofdo_py.binary.errors import FormatError

_LNCT_PATH, _LNCT_DIRECTORY_INDEX = 1, 2

_Strings = Callable[[int, int], str]
_Entry = tuple[int, int, int]
"""The form and stored value of a name, and the index of its directory."""


class LineHeader:
    """The header of the line table that starts `table`."""

    def __init__(self, table: memoryview, address_size: int, compilation_directory: str) -> None:
        offset_size, position, end = read_initial_length(table, 0)
        self._data = data = table[:end]
        self._compilation_directory = compilation_directory
        self.address_size = address_size
        version, position = read_unsigned(data, position, 2)
        if not 2 <= version <= 5:
            raise FormatError(f"a line table has version {version}, and only 2 to 5 are known")
        header_size, position = read_unsigned(data, position + 2 * (version >= 5), offset_size)
        self.program = data[position + header_size :]
        self.instruction_size: int = data[position]
        position += 2 if version >= 4 else 1
        parameters: tuple[int, ...] = struct.unpack_from("<BbBB", data, position)
        self.default_is_stmt, self.line_base, self.line_range, self.opcode_base = parameters
        if not self.line_range or not self.opcode_base:
            raise FormatError("a line table has no opcodes")
        names = position + 3 + self.opcode_base
        self.operand_counts = data[position + 4 : names].tobytes()
        """For each standard opcode, from 1 on."""
        if version >= 5:
            encoding = Encoding(version, address_size, offset_size)
            self._directories, position = _read_described_entries(data, names, encoding)
            self._files, _ = _read_described_entries(data, position, encoding)
        else:
            self._directories, position = _read_plain_entries(data, names, numbers=0)
            self._files, _ = _read_plain_entries(data, position, numbers=3)

    def path(self, file_number: int, string: _Strings) -> str:
        """Return a file's full path, or "" if the number names none.

        `string` resolves a form and a value that point into another section.
        """
        entry = self._files.get(file_number)
        if entry is None:
            return ""
        directory = self._directories.get(entry[2])
        parts = (self._name(directory, string) if directory else "", self._name(entry, string))
        # DWARF 5 repeats the compilation directory as directory 0, which matters if it is relative.
        base = self._compilation_directory if entry[2] or not directory else ""
        return os.path.normpath(os.path.join(base, *parts))  # noqa: PTH118 (pathlib is slow)

    def _name(self, entry: _Entry, string: _Strings) -> str:
        form, value, _ = entry
        return string_at(self._data, value) if form == FORM_STRING else string(form, value)


def _read_plain_entries(
    data: memoryview, position: int, numbers: int
) -> tuple[dict[int, _Entry], int]:
    """Read the list of DWARF 2 to 4, where each name is followed by so many `numbers`."""
    entries: dict[int, _Entry] = {}
    while data[position]:
        name, position = skip_string(data, position)
        directory = read_uleb(data, position)[0] if numbers else 0
        for _ in range(numbers):
            _, position = read_uleb(data, position)
        entries[len(entries) + 1] = (FORM_STRING, name, directory)
    return entries, position + 1


def _read_described_entries(
    data: memoryview, position: int, encoding: Encoding
) -> tuple[dict[int, _Entry], int]:
    """Read the list of DWARF 5, which starts with the layout of its entries."""
    fields = []
    field_count, position = read_unsigned(data, position, 1)
    for _ in range(field_count):
        content, position = read_uleb(data, position)
        form, position = read_uleb(data, position)
        fields.append((content, form, 0))
    layout = Layout(fields, (_LNCT_PATH, _LNCT_DIRECTORY_INDEX), encoding)
    count, position = read_uleb(data, position)
    if count > len(data) - position:
        raise FormatError("a line table lists more files than it has room for")
    entries = {}
    for number in range(count):
        values, position = layout.read(data, position)
        directory = values.get(_LNCT_DIRECTORY_INDEX, 0)
        entries[number] = (layout.forms[_LNCT_PATH], values[_LNCT_PATH], directory)
    return entries, position
