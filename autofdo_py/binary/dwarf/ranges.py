"""The address ranges of entries and of units."""

import struct
from collections.abc import Iterator

from autofdo_py.binary.dwarf import constants as dw
from autofdo_py.binary.dwarf.abbreviations import Values
from autofdo_py.binary.dwarf.encoding import (
    address_code,
    read_initial_length,
    read_uleb,
    read_unsigned,
)
from autofdo_py.binary.dwarf.units import Unit
from autofdo_py.binary.errors import FormatError

Ranges = list[tuple[int, int]]

TOMBSTONES = (0, 1, -1, -2)
"""What linkers put in place of the address of code that they discard."""

_ADDRESS_LIMIT = 1 << 63
(
    _RLE_END_OF_LIST,
    _RLE_BASE_ADDRESSX,
    _RLE_STARTX_ENDX,
    _RLE_STARTX_LENGTH,
    _RLE_OFFSET_PAIR,
    _RLE_BASE_ADDRESS,
    _RLE_START_END,
    _RLE_START_LENGTH,
) = range(8)


def ranges_of(unit: Unit, values: Values, forms: dict[int, int]) -> Ranges:
    """Return an entry's ranges, without those of discarded code."""
    if dw.AT_RANGES in values:
        if unit.encoding.version >= 5:
            ranges = _read_range_list(unit, forms[dw.AT_RANGES], values[dw.AT_RANGES])
        else:
            ranges = _read_range_pairs(unit, values[dw.AT_RANGES])
        return [pair for pair in ranges if _is_live(*pair)]
    if dw.AT_HIGH_PC in values and dw.AT_LOW_PC in values:
        start = unit.address(forms[dw.AT_LOW_PC], values[dw.AT_LOW_PC])
        form, high = forms[dw.AT_HIGH_PC], values[dw.AT_HIGH_PC]
        end = unit.address(form, high) if form in dw.ADDRESS_FORMS else start + high
        if _is_live(start, end):
            return [(start, end)]
    return []


def read_aranges(aranges: memoryview) -> Iterator[tuple[int, Ranges]]:
    """Yield the .debug_info offset and the ranges of each unit listed in .debug_aranges."""
    start = 0
    while start < len(aranges):
        offset_size, position, end = read_initial_length(aranges, start)
        info_offset, position = read_unsigned(aranges[:end], position + 2, offset_size)
        pair = struct.Struct("<" + 2 * address_code(aranges[position]))
        position += 2 + -(position + 2 - start) % pair.size
        pairs = pair.iter_unpack(aranges[position : end - (end - position) % pair.size])
        yield info_offset, [(low, low + size) for low, size in pairs if _is_live(low, low + size)]
        start = end


def _is_live(start: int, end: int) -> bool:
    return start not in TOMBSTONES and -_ADDRESS_LIMIT <= start <= end < _ADDRESS_LIMIT


def _read_range_pairs(unit: Unit, position: int) -> Ranges:
    """Read a list in .debug_ranges (DWARF 2 to 4)."""
    if unit.skeleton:
        position += unit.skeleton.root.get(dw.AT_GNU_RANGES_BASE, 0)
    data = (unit.skeleton or unit).file.sections["ranges"]
    selects_base = -1 if unit.encoding.address_size == 8 else 0xFFFFFFFF
    read_address = unit.read_address
    base, discarded = unit.base_address, False
    ranges: Ranges = []
    while True:
        start, position = read_address(data, position)
        end, position = read_address(data, position)
        if start == selects_base:
            base, discarded = end, end in TOMBSTONES
        elif not start and not end:
            return ranges
        elif not discarded:
            ranges.append((base + start, base + end))


def _read_range_list(unit: Unit, form: int, position: int) -> Ranges:
    """Read a list in .debug_rnglists (DWARF 5)."""
    data = unit.file.sections["rnglists"]
    if form == dw.FORM_RNGLISTX:
        size = unit.encoding.offset_size
        offsets = unit.root.get(dw.AT_RNGLISTS_BASE, 2 * size + 4)
        position = offsets + read_unsigned(data, offsets + position * size, size)[0]
    base, discarded = unit.base_address, False
    ranges: Ranges = []
    while kind := data[position]:
        if kind == _RLE_OFFSET_PAIR:
            start, position = read_uleb(data, position + 1)
            end, position = read_uleb(data, position)
            if not discarded:
                ranges.append((base + start, base + end))
            continue
        if kind > _RLE_START_LENGTH:
            raise FormatError(f"a range list has an entry of the unknown kind {kind}")
        start, position = _read_listed_address(unit, kind, data, position + 1)
        if kind in (_RLE_BASE_ADDRESS, _RLE_BASE_ADDRESSX):
            base, discarded = start, start in TOMBSTONES
        elif kind in (_RLE_START_LENGTH, _RLE_STARTX_LENGTH):
            length, position = read_uleb(data, position)
            ranges.append((start, start + length))
        else:
            end, position = _read_listed_address(unit, kind, data, position)
            ranges.append((start, end))
    return ranges


def _read_listed_address(unit: Unit, kind: int, data: memoryview, position: int) -> tuple[int, int]:
    if kind >= _RLE_BASE_ADDRESS:
        return unit.read_address(data, position)
    index, position = read_uleb(data, position)
    return unit.indexed_address(index), position
