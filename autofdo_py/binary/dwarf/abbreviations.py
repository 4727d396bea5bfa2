"""Abbreviations, compiled into plans for reading or skipping an entry in a few steps."""

import functools
import struct
from collections.abc import Callable, Container, Iterable
from typing import Any

from autofdo_py.binary.dwarf import constants as dw
from autofdo_py.binary.dwarf.encoding import (
    Encoding,
    Reader,
    fixed_reader,
    form_storage,
    read_sleb,
    read_uleb,
)
from autofdo_py.binary.errors import FormatError

Values = dict[int, int]
"""An entry's attributes as stored. `Layout.forms` tells how to interpret each."""

Steps = tuple[tuple[int, Reader], ...]
"""Pairs of a run of fixed-size fields, given by its size, and the reader of the field after it."""

# What the scan for scopes does with an entry.
LEAF, SKIPPABLE, OTHER_PARENT, GROUP, SUBPROGRAM, INLINED = range(6)


class Layout:
    """The fields of one kind of record, with each run of fixed-size ones in a single struct."""

    __slots__ = (
        "_constants",
        "_keys",
        "_runs",
        "_unpack_tail",
        "forms",
        "steps",
        "tag",
        "tail",
        "to_sibling",
    )

    def __init__(
        self, fields: Iterable[tuple[int, int, int]], used: Container[int], encoding: Encoding
    ) -> None:
        """Take (attribute, form, implicit value) triples; `read` returns the `used` attributes."""
        storage_of = form_storage(encoding)
        self.tag = 0
        """Set if the record is an entry."""
        self.forms: dict[int, int] = {}
        self.to_sibling: Steps = ()
        """The steps whose last value is the next sibling's position, if the record has that."""
        self._constants: Values = {}
        self._keys: list[int] = []
        self._runs: list[tuple[Callable[..., tuple[Any, ...]], int, Reader]] = []
        self.steps: Steps = ()
        run = "<"
        for attribute, form, implicit_value in fields:
            self.forms[attribute] = form
            storage = storage_of.get(form)
            if storage is None:
                if form not in (dw.FORM_IMPLICIT_CONST, dw.FORM_FLAG_PRESENT):
                    raise FormatError(f"form {form:#x} is not supported")
                self._constants[attribute] = implicit_value
                continue
            if attribute == dw.AT_SIBLING and form in dw.LOCAL_REFERENCE_FORMS:
                reader = fixed_reader(storage) if isinstance(storage, str) else storage
                self.to_sibling = (*self.steps, (struct.calcsize(run), reader))
            if not isinstance(storage, str):
                fixed = struct.Struct(run)
                self._runs.append((fixed.unpack_from, fixed.size, storage))
                self.steps += ((fixed.size, storage),)
                self._keys.append(attribute)
                run = "<"
            elif attribute in used:
                self._keys.append(attribute)
                run += storage
            else:
                run += "x" * struct.calcsize(storage)
        fixed = struct.Struct(run)
        self._unpack_tail = fixed.unpack_from
        self.tail = fixed.size
        """The size of the fixed fields that follow the last step."""

    def read(self, data: memoryview, position: int) -> tuple[Values, int]:
        """Return the record's values and the position after it."""
        stored: tuple[int, ...] = ()
        for unpack, size, reader in self._runs:
            value, end = reader(data, position + size)
            stored += (*unpack(data, position), value)
            position = end
        values = self._constants.copy()
        values.update(zip(self._keys, stored + self._unpack_tail(data, position)))  # noqa: B905
        return values, position + self.tail


Plan = tuple[int, Steps, int, bool, Layout]
"""An abbreviation's role, `steps`, `tail`, whether children follow, and its layout.

A plain tuple, since the scan unpacks one for each entry and that is fastest.
"""

MAX_ATTRIBUTES = 1000


class Abbreviations(dict[int, Plan]):
    """One abbreviation table, by code. A plan is compiled when its code is first met."""

    def __init__(self, table: bytes, encoding: Encoding) -> None:
        self._encoding = encoding
        # Two zeros in a row occur only where a declaration ends. Further zeros there are a last
        # field that is 0, which `_compile` puts back, or the end of the table.
        self._unread = iter(table.split(b"\0\0"))
        self._declarations: dict[int, bytes] = {}

    def __missing__(self, code: int) -> Plan:
        declarations = self._declarations
        if code not in declarations:
            for padded in self._unread:
                if declaration := padded.lstrip(b"\0"):
                    found, start = read_uleb(declaration, 0)  # type: ignore[arg-type]
                    declarations[found] = declaration[start:]
                    if found == code:
                        break
            else:
                raise FormatError(f"abbreviation {code} is not defined")
        plan = self[code] = _compile(declarations[code], self._encoding)
        return plan


@functools.lru_cache(maxsize=4096)  # Units repeat each other's declarations under other codes.
def _compile(declaration: bytes, encoding: Encoding) -> Plan:
    data = memoryview(declaration + b"\0\0")
    tag, position = read_uleb(data, 0)
    has_children = bool(data[position])
    position += 1
    fields = []
    while data[position]:
        attribute, position = read_uleb(data, position)
        form, position = read_uleb(data, position)
        implicit_value = 1
        if form == dw.FORM_IMPLICIT_CONST:
            implicit_value, position = read_sleb(data, position)
        fields.append((dw.SYNONYMS.get(attribute, attribute), form, implicit_value))
        if len(fields) > MAX_ATTRIBUTES:
            raise FormatError(f"an entry has more than {MAX_ATTRIBUTES} attributes")
    layout = Layout(fields, dw.USED_ATTRIBUTES, encoding)
    layout.tag = tag
    role = _role(tag, has_children, layout)
    return role, layout.steps, layout.tail, has_children, layout


def _role(tag: int, has_children: bool, layout: Layout) -> int:
    if tag == dw.TAG_INLINED_SUBROUTINE:
        return INLINED
    if tag == dw.TAG_SUBPROGRAM and (dw.AT_LOW_PC in layout.forms or dw.AT_RANGES in layout.forms):
        return SUBPROGRAM
    if not has_children:
        return LEAF
    if tag in dw.GROUPING_TAGS:
        return GROUP
    return SKIPPABLE if layout.to_sibling else OTHER_PARENT
