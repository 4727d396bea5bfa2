"""Scans a unit's entries for the subprograms at some addresses, and the calls inlined in them."""

from bisect import bisect_left

from autofdo_py.binary.dwarf import constants as dw
from autofdo_py.binary.dwarf.abbreviations import (
    GROUP,
    INLINED,
    LEAF,
    SKIPPABLE,
    SUBPROGRAM,
    Values,
)
from autofdo_py.binary.dwarf.encoding import read_uleb
from autofdo_py.binary.dwarf.ranges import Ranges, ranges_of
from autofdo_py.binary.dwarf.units import FileIndex, Unit
from autofdo_py.binary.elf import NO_ADDRESS, signed
from autofdo_py.binary.errors import FormatError
from autofdo_py.binary.source_map import Scope

MAX_INLINE_DEPTH = 250
MAX_ORIGIN_LINKS = 32

_OUTSIDE = -1
_U32 = 0xFFFFFFFF

_Declaration = tuple[str, str, int, int, bool]
"""Name, linkage name, file, line, and whether the function is external."""
_UNDECLARED: _Declaration = ("", "", 0, 0, False)


def read_scopes(unit: Unit, addresses: list[int], files: FileIndex) -> list[Scope]:
    """Return the inline tree of each subprogram that holds one of the sorted `addresses`."""
    if not addresses:
        return []
    scan = _Scan(unit, addresses, files)
    skipped = scan.walk(unit.first_child, len(unit.data), thorough=False)
    # Lambdas, members of local classes and nested functions can hide in what was jumped over.
    for start, end in skipped:
        if not scan.unclaimed:
            break
        scan.walk(start, end, thorough=True)
    return scan.scopes


class _Scan:
    def __init__(self, unit: Unit, addresses: list[int], files: FileIndex) -> None:
        self.scopes: list[Scope] = []
        self.unclaimed = addresses.copy()
        self._unit = unit
        self._files = files
        self._depths: list[int] = []
        self._origins: dict[tuple[Unit, int, int], _Declaration] = {}

    def walk(self, position: int, end: int, thorough: bool) -> list[tuple[int, int]]:
        """Add the scopes among these entries. Unless `thorough`, jump over unlikely subtrees.

        Returns the start and end of each subtree jumped over.
        This loop runs for millions of entries, which is why it is written out in one piece.
        """
        unit = self._unit
        data, plans = unit.data, unit.plans
        skipped = []
        parent = _OUTSIDE
        outer_parents: list[int] = []
        claimed_depth = 0  # The depth inside the outermost subprogram being read; 0 if none is.
        while position < end:
            entry = position
            code = data[position]
            position += 1
            if code >= 0x80:
                code, position = read_uleb(data, entry)
            if not code:
                parent = outer_parents.pop() if outer_parents else _OUTSIDE
                if len(outer_parents) < claimed_depth:
                    claimed_depth = 0
                    if not self.unclaimed:
                        break
                continue
            role, steps, tail, has_children, layout = plans[code]
            if role == LEAF:
                for size, reader in steps:
                    _, position = reader(data, position + size)
                position += tail
                continue
            if role == SKIPPABLE and not thorough:
                for size, reader in layout.to_sibling:
                    sibling, position = reader(data, position + size)
                if sibling < position:
                    raise FormatError("an entry's sibling comes before it")
                skipped.append((entry, sibling))
                position = sibling
                continue
            scope = parent if role == GROUP else _OUTSIDE
            if role == INLINED and parent != _OUTSIDE:
                values, position = layout.read(data, position)
                scope = self._add(
                    entry, parent, values, layout.forms, ranges_of(unit, values, layout.forms)
                )
            elif role == SUBPROGRAM:
                values, position = layout.read(data, position)
                ranges = ranges_of(unit, values, layout.forms)
                if self._claim(ranges):
                    scope = self._add(entry, _OUTSIDE, values, layout.forms, ranges)
                    if has_children and not claimed_depth:
                        claimed_depth = len(outer_parents) + 1
                elif layout.to_sibling and not thorough and values[dw.AT_SIBLING] >= position:
                    position = values[dw.AT_SIBLING]
                    skipped.append((entry, position))
                    continue
            else:
                for size, reader in steps:
                    _, position = reader(data, position + size)
                position += tail
            if has_children:
                outer_parents.append(parent)
                parent = scope
        return skipped

    def _claim(self, ranges: Ranges) -> bool:
        """Take the wanted addresses in these ranges, so that of folded twins only one is read."""
        unclaimed = self.unclaimed
        before = len(unclaimed)
        for start, end in ranges:
            del unclaimed[bisect_left(unclaimed, start) : bisect_left(unclaimed, end)]
        return len(unclaimed) < before

    def _add(
        self, position: int, parent: int, values: Values, forms: dict[int, int], ranges: Ranges
    ) -> int:
        depth = 0 if parent == _OUTSIDE else self._depths[parent] + 1
        if depth > MAX_INLINE_DEPTH:
            raise FormatError(f"calls are inlined more than {MAX_INLINE_DEPTH} deep, the limit")
        self._depths.append(depth)
        unit, get = self._unit, values.get
        name, linkage_name, file, line, external = self._declaration(unit, values, forms, 0)
        self.scopes.append(
            Scope(
                parent,
                name,
                linkage_name,
                file,
                line,
                self._files.index(unit, get(dw.AT_CALL_FILE)),
                get(dw.AT_CALL_LINE, 0) & _U32,
                get(dw.AT_CALL_COLUMN, 0) & _U32,
                get(dw.AT_DISCRIMINATOR, 0) & _U32,
                _entry_address(unit, values, forms, ranges),
                get(dw.AT_ENTRY_VIEW, 0) & _U32,
                ranges,
                external,
                position,
            )
        )
        return len(self.scopes) - 1

    def _declaration(
        self, unit: Unit, values: Values, forms: dict[int, int], links: int
    ) -> _Declaration:
        """Return what an entry says of its function, completed by what its origins say."""
        inherited = _UNDECLARED
        if dw.AT_ABSTRACT_ORIGIN in values:
            link = unit, forms[dw.AT_ABSTRACT_ORIGIN], values[dw.AT_ABSTRACT_ORIGIN]
            inherited = self._origins.get(link) or self._read_origin(link, links + 1)
        name, linkage_name, file, line, external = inherited
        if dw.AT_NAME in values:
            name = unit.string(forms[dw.AT_NAME], values[dw.AT_NAME])
        if dw.AT_LINKAGE_NAME in values:
            linkage_name = unit.string(forms[dw.AT_LINKAGE_NAME], values[dw.AT_LINKAGE_NAME])
        if dw.AT_DECL_FILE in values:
            file = self._files.index(unit, values[dw.AT_DECL_FILE])
        line = values.get(dw.AT_DECL_LINE, line) & _U32
        return name, linkage_name, file, line, bool(values.get(dw.AT_EXTERNAL, external))

    def _read_origin(self, link: tuple[Unit, int, int], links: int) -> _Declaration:
        if links > MAX_ORIGIN_LINKS:
            raise FormatError("the origins of a function form a loop")
        unit, position = link[0].follow(link[1], link[2])
        values, forms, _ = unit.entry_at(position)
        declaration = self._origins[link] = self._declaration(unit, values, forms, links)
        return declaration


def _entry_address(unit: Unit, values: Values, forms: dict[int, int], ranges: Ranges) -> int:
    if dw.AT_ENTRY_PC in values:
        form, value = forms[dw.AT_ENTRY_PC], values[dw.AT_ENTRY_PC]
        if form in dw.ADDRESS_FORMS:
            return unit.address(form, value)
        if ranges:
            return signed(ranges[0][0] + value)
    if dw.AT_LOW_PC in values:
        return unit.address(forms[dw.AT_LOW_PC], values[dw.AT_LOW_PC])
    return ranges[0][0] if ranges else NO_ADDRESS
