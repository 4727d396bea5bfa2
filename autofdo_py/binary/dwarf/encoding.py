"""How DWARF stores single values. Each reader returns a value and the position after it."""

import functools
import os
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

from autofdo_py.binary.dwarf.constants import forms
from autofdo_py.binary.errors import FormatError

Reader = Callable[[memoryview, int], tuple[int, int]]

_match_string = re.compile(rb"[^\0]*\0").match


class Encoding(NamedTuple):
    """What the width of a form depends on."""

    version: int
    address_size: int
    offset_size: int


def read_uleb(data: memoryview, position: int) -> tuple[int, int]:
    """Read an unsigned LEB128 number."""
    value = data[position]
    if value < 0x80:
        return value, position + 1
    value &= 0x7F
    for shift in (7, 14, 21, 28, 35, 42, 49, 56, 63, 70, 77, 84, 91, 98, 105, 112, 119, 126):
        position += 1
        byte = data[position]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position + 1
    raise FormatError("a number does not end")


def read_sleb(data: memoryview, position: int) -> tuple[int, int]:
    """Read a signed LEB128 number."""
    value, end = read_uleb(data, position)
    return value - (1 << 7 * (end - position)) if data[end - 1] & 0x40 else value, end


def read_unsigned(data: memoryview, position: int, size: int) -> tuple[int, int]:
    """Read an unsigned number of `size` bytes."""
    end = position + size
    if end > len(data):
        raise FormatError("an offset points past the end of its section")
    return int.from_bytes(data[position:end], "little"), end


def read_initial_length(data: memoryview, position: int) -> tuple[int, int, int]:
    """Return the offset size, start and end of what the length at `position` covers."""
    length, start = read_unsigned(data, position, 4)
    offset_size = 4
    if length == 0xFFFFFFFF:
        length, start = read_unsigned(data, start, 8)
        offset_size = 8
    if start + length > len(data):
        raise FormatError("a unit is longer than its section")
    return offset_size, start, start + length


def skip_string(data: memoryview, position: int) -> tuple[int, int]:
    """Return a string's own position as its value: few are ever decoded."""
    match = _match_string(data, position)
    if match is None:
        raise FormatError("a string does not end")
    return position, match.end()


def string_at(data: memoryview, position: int) -> str:
    """Decode the string that starts at `position`."""
    return os.fsdecode(data[position : skip_string(data, position)[1] - 1].tobytes())


def _skip_block(data: memoryview, position: int) -> tuple[int, int]:
    size, position = read_uleb(data, position)
    return 0, position + size


def _skip_sized_block(width: int, data: memoryview, position: int) -> tuple[int, int]:
    size, position = read_unsigned(data, position, width)
    return 0, position + size


@functools.cache
def fixed_reader(code: str) -> Reader:
    """Return the reader of one `struct` format character."""
    unpack, size = struct.Struct("<" + code).unpack_from, struct.calcsize("<" + code)
    return lambda data, position: (unpack(data, position)[0], position + size)


def address_code(address_size: int) -> str:
    """Return the `struct` format of an address, which is signed when it fills an int64."""
    if address_size not in (4, 8):
        raise FormatError(f"an address cannot have {address_size} bytes")
    return "q" if address_size == 8 else "I"


@functools.cache
def form_storage(encoding: Encoding) -> dict[int, str | Reader]:
    """Map each form to its `struct` format character if it has one, else to its reader."""
    address = address_code(encoding.address_size)
    offset = "Q" if encoding.offset_size == 8 else "I"
    groups: list[tuple[frozenset[int], str | Reader]] = [
        (forms("addr"), address),
        (forms("data1", "ref1", "flag", "strx1", "addrx1"), "B"),
        (forms("data2", "ref2", "strx2", "addrx2"), "H"),
        (forms("strx3", "addrx3"), functools.partial(read_unsigned, size=3)),
        (forms("data4", "ref4", "ref_sup4", "strx4", "addrx4"), "I"),
        (forms("data8", "ref8", "ref_sup8", "ref_sig8"), "Q"),
        (forms("data16"), functools.partial(read_unsigned, size=16)),
        (forms("strp", "line_strp", "strp_sup", "GNU_strp_alt"), offset),
        (forms("sec_offset", "GNU_ref_alt"), offset),
        (forms("ref_addr"), address.upper() if encoding.version == 2 else offset),
        (forms("udata", "ref_udata", "loclistx", "rnglistx"), read_uleb),
        (forms("strx", "addrx", "GNU_str_index", "GNU_addr_index"), read_uleb),
        (forms("sdata"), read_sleb),
        (forms("string"), skip_string),
        (forms("block", "exprloc"), _skip_block),
        (forms("block1"), functools.partial(_skip_sized_block, 1)),
        (forms("block2"), functools.partial(_skip_sized_block, 2)),
        (forms("block4"), functools.partial(_skip_sized_block, 4)),
    ]
    return {form: storage for group, storage in groups for form in group}
