"""Single entries and their relatives, for the few questions that the scan for scopes leaves."""

import functools
from bisect import bisect_right
from collections.abc import Iterator

from elftools.dwarf.enums import ENUM_DW_TAG

from autofdo_py.binary.dwarf import constants as dw
from autofdo_py.binary.dwarf.encoding import read_uleb
from autofdo_py.binary.dwarf.units import Unit
from autofdo_py.binary.errors import FormatError

_CACHED_FAMILIES = 64
_TAG_NAMES = {code: name.removeprefix("DW_TAG_") for name, code in ENUM_DW_TAG.items()}


class Entry:
    """One debugging information entry."""

    def __init__(self, unit: Unit, position: int) -> None:
        self.unit = unit
        self.position = position
        code, start = read_uleb(unit.data, position)
        *_, self._has_children, layout = unit.plans[code]
        self._forms = layout.forms
        self.values, self._end = layout.read(unit.data, start)
        self.tag: str = _TAG_NAMES.get(layout.tag, "")

    @property
    def name(self) -> str:
        if dw.AT_NAME not in self.values:
            return ""
        return self.unit.string(self._forms[dw.AT_NAME], self.values[dw.AT_NAME])

    def follow(self, attribute: int) -> "Entry | None":
        """The entry that an attribute refers to, if this one has the attribute."""
        if attribute not in self.values:
            return None
        return Entry(*self.unit.follow(self._forms[attribute], self.values[attribute]))

    def children(self) -> Iterator["Entry"]:
        position = self._end
        while self._has_children and self.unit.data[position]:
            yield (child := Entry(self.unit, position))
            position = child._next()

    def ancestors(self) -> list["Entry"]:
        """Outermost first, without the unit's own entry."""
        found: list[Entry] = []
        parent = self.unit.root_position
        while True:
            children = _child_positions(self.unit, parent)
            if not (before := bisect_right(children, self.position)):
                raise FormatError("a reference leads into the middle of an entry")
            if (parent := children[before - 1]) == self.position:
                return found
            found.append(Entry(self.unit, parent))

    def _next(self) -> int:
        """The position after this entry and all its descendants."""
        position, depth = self._end, int(self._has_children)
        if depth and self.values.get(dw.AT_SIBLING, 0) > position:
            return self.values[dw.AT_SIBLING]
        while depth:
            if self.unit.data[position]:
                entry = Entry(self.unit, position)
                position, depth = entry._end, depth + entry._has_children
            else:
                position, depth = position + 1, depth - 1
        return position


@functools.lru_cache(maxsize=_CACHED_FAMILIES)
def _child_positions(unit: Unit, parent: int) -> list[int]:
    return [child.position for child in Entry(unit, parent).children()]
