"""The units of one file, and the meaning that a unit gives to its entries' stored values."""

import bisect
import functools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakValueDictionary

from autofdo_py.binary.dwarf import constants as dw
from autofdo_py.binary.dwarf.abbreviations import Abbreviations, Values
from autofdo_py.binary.dwarf.encoding import (
    Encoding,
    address_code,
    fixed_reader,
    read_initial_length,
    read_uleb,
    read_unsigned,
    string_at,
)
from autofdo_py.binary.dwarf.line_header import LineHeader
from autofdo_py.binary.errors import FormatError

_UT_COMPILE, _UT_TYPE, _UT_PARTIAL, _UT_SKELETON, _UT_SPLIT_COMPILE, _UT_SPLIT_TYPE = range(1, 7)
_CACHED_UNITS = 64


class Sections(dict[str, memoryview]):
    """Debug sections by short name ("info", "str"), each loaded when first used."""

    def __init__(self, load: Callable[[str], memoryview]) -> None:
        self._load = load

    def __missing__(self, name: str) -> memoryview:
        section = self[name] = self._load(name)
        return section


class UnitHeader(NamedTuple):
    """A unit's place in .debug_info, and what is needed to read its entries."""

    start: int
    end: int
    root: int
    """The position of its first entry, from the unit's start."""
    encoding: Encoding
    abbreviations: int
    dwo_id: int | None
    is_type_unit: bool


class DwarfFile:
    """The units of a binary, a .dwo file or a supplementary file that dwz made."""

    def __init__(
        self, sections: Sections, find_supplement: Callable[[], "DwarfFile"] | None = None
    ) -> None:
        self.sections = sections
        self.headers = _read_headers(sections["info"])
        self._find_supplement = find_supplement
        self._starts = [header.start for header in self.headers]
        self._table_starts = sorted({header.abbreviations for header in self.headers})
        # A referenced unit stays while any reader uses it, and a few stay for the next reader.
        self._referenced: WeakValueDictionary[int, Unit] = WeakValueDictionary()
        self._recent: deque[Unit] = deque(maxlen=_CACHED_UNITS)

    @functools.cached_property
    def supplement(self) -> "DwarfFile":
        """The file that holds what this one shares with other binaries."""
        if self._find_supplement is None:
            raise FormatError("it refers to a supplementary file where none is allowed")
        return self._find_supplement()

    def unit(self, number: int) -> "Unit":
        """Open a unit."""
        return Unit(self, self.headers[number])

    def locate(self, info_offset: int) -> tuple["Unit", int]:
        """Return the unit that holds an offset of .debug_info, and the position in it."""
        number = bisect.bisect_right(self._starts, info_offset) - 1
        unit = self._referenced.get(number)
        if unit is None:
            unit = self._referenced[number] = self.unit(number)
            self._recent.append(unit)
        return unit, info_offset - self._starts[number]

    def abbreviations(self, header: UnitHeader) -> Abbreviations:
        """Return a unit's abbreviation table, which ends no later than the next one starts."""
        following = bisect.bisect_right(self._table_starts, header.abbreviations)
        end = self._table_starts[following] if following < len(self._table_starts) else None
        table = self.sections["abbrev"][header.abbreviations : end]
        return Abbreviations(table.tobytes(), header.encoding)


class Unit:
    """One unit. Positions count from its start, as its own references do.

    A split unit takes its addresses and its line table from its `skeleton` in the binary.
    """

    def __init__(self, file: DwarfFile, header: UnitHeader, skeleton: "Unit | None" = None) -> None:
        self.file = file
        self.encoding = header.encoding
        self.skeleton = skeleton
        self.data = file.sections["info"][header.start : header.end]
        self.plans = file.abbreviations(header)
        self.read_address = fixed_reader(address_code(self.encoding.address_size))
        self.root_position = header.root
        self.root, self.root_forms, self.first_child = self.entry_at(header.root)
        self.dwo_id = self.root.get(dw.AT_DWO_ID, header.dwo_id)
        linked = skeleton or self
        self._addresses_file: DwarfFile = linked.file
        self._addresses_base: int = linked.root.get(dw.AT_ADDR_BASE, 0)

    def entry_at(self, position: int) -> tuple[Values, dict[int, int], int]:
        """Return an entry's values, their forms, and the position after it."""
        code, position = read_uleb(self.data, position)
        layout = self.plans[code][-1]
        values, end = layout.read(self.data, position)
        return values, layout.forms, end

    def root_string(self, attribute: int) -> str:
        """Return a string attribute of the unit itself, or "" if it has none."""
        if attribute not in self.root:
            return ""
        return self.string(self.root_forms[attribute], self.root[attribute])

    def string(self, form: int, value: int) -> str:
        """Return the string that a stored value stands for."""
        sections = self.file.sections
        if form == dw.FORM_STRP:
            return string_at(sections["str"], value)
        if form == dw.FORM_STRING:
            return string_at(self.data, value)
        if form == dw.FORM_LINE_STRP:
            return string_at(sections["line_str"], value)
        if form in dw.STRING_INDEX_FORMS:
            size = self.encoding.offset_size
            table_header = 2 * size if self.encoding.version >= 5 else 0
            slot = self.root.get(dw.AT_STR_OFFSETS_BASE, table_header) + value * size
            return string_at(sections["str"], read_unsigned(sections["str_offsets"], slot, size)[0])
        if form in dw.SUPPLEMENT_STRING_FORMS:
            return string_at(self.file.supplement.sections["str"], value)
        raise FormatError(f"a name has form {form:#x}, which is not a string")

    def address(self, form: int, value: int) -> int:
        """Return the address that a stored value stands for."""
        if form == dw.FORM_ADDR:
            return value
        if form in dw.ADDRESS_INDEX_FORMS:
            return self.indexed_address(value)
        raise FormatError(f"an address has form {form:#x}")

    def indexed_address(self, index: int) -> int:
        """Return one of the unit's addresses in .debug_addr."""
        slot = self._addresses_base + index * self.encoding.address_size
        return self.read_address(self._addresses_file.sections["addr"], slot)[0]

    def follow(self, form: int, value: int) -> tuple["Unit", int]:
        """Return the unit and position that a reference leads to."""
        if form in dw.LOCAL_REFERENCE_FORMS:
            return self, value
        if form == dw.FORM_REF_ADDR:
            return self.file.locate(value)
        if form in dw.SUPPLEMENT_REFERENCE_FORMS:
            return self.file.supplement.locate(value)
        raise FormatError(f"a function's origin has form {form:#x}")

    @functools.cached_property
    def base_address(self) -> int:
        """What the offsets in a range list count from, until the list says otherwise."""
        if self.skeleton:
            return self.skeleton.base_address
        if dw.AT_LOW_PC not in self.root:
            return 0
        return self.address(self.root_forms[dw.AT_LOW_PC], self.root[dw.AT_LOW_PC])

    @functools.cached_property
    def line_header(self) -> LineHeader | None:
        """The header of the unit's line table, with its file names."""
        if dw.AT_STMT_LIST not in self.root:
            return None
        return LineHeader(
            self.file.sections["line"][self.root[dw.AT_STMT_LIST] :],
            self.encoding.address_size,
            self.root_string(dw.AT_COMP_DIR),
        )


def _read_headers(info: memoryview) -> list[UnitHeader]:
    headers = []
    start = 0
    while start < len(info):
        headers.append(_read_header(info, start))
        start = headers[-1].end
    return headers


def _read_header(info: memoryview, start: int) -> UnitHeader:
    offset_size, position, end = read_initial_length(info, start)
    unit = info[:end]
    version, position = read_unsigned(unit, position, 2)
    if not 2 <= version <= 5:
        raise FormatError(f"a unit has DWARF version {version}, and only 2 to 5 are known")
    kind, dwo_id = _UT_COMPILE, None
    if version == 5:
        kind, address_size = unit[position], unit[position + 1]
        abbreviations, position = read_unsigned(unit, position + 2, offset_size)
        if kind in (_UT_SKELETON, _UT_SPLIT_COMPILE):
            dwo_id, position = read_unsigned(unit, position, 8)
    else:
        abbreviations, position = read_unsigned(unit, position, offset_size)
        address_size, position = read_unsigned(unit, position, 1)
    is_type_unit = kind in (_UT_TYPE, _UT_SPLIT_TYPE)
    if is_type_unit:
        position += 8 + offset_size
    encoding = Encoding(version, address_size, offset_size)
    return UnitHeader(start, end, position - start, encoding, abbreviations, dwo_id, is_type_unit)


class FileIndex:
    """One numbering for the source files of any number of units, in which 0 is unknown."""

    def __init__(self) -> None:
        self._by_path = {"": 0}
        self._by_number: dict[tuple[Unit, int | None], int] = {}

    @property
    def paths(self) -> list[str]:
        """The paths met so far, by index."""
        return list(self._by_path)

    def index(self, unit: Unit, file_number: int | None) -> int:
        """Return the index of a file in a unit's line table."""
        index = self._by_number.get((unit, file_number))
        if index is None:
            owner = unit.skeleton or unit
            path = ""
            if file_number is not None and owner.line_header:
                path = owner.line_header.path(file_number, owner.string)
            index = self._by_path.setdefault(path, len(self._by_path))
            self._by_number[unit, file_number] = index
        return index
