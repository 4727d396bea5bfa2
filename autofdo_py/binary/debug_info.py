"""A binary's DWARF: which unit holds an address, and the source map of a unit's functions."""

import functools
import os
import re
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autofdo_py.binary.debug_files import find_supplement
from autofdo_py.binary.dwarf import constants as dw
from autofdo_py.binary.dwarf.line_program import read_rows
from autofdo_py.binary.dwarf.ranges import ranges_of, read_aranges
from autofdo_py.binary.dwarf.scopes import read_scopes
from autofdo_py.binary.dwarf.split_units import SplitUnits
from autofdo_py.binary.dwarf.units import DwarfFile, FileIndex, Sections, Unit
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import reading
from autofdo_py.binary.intervals import IntervalMap
from autofdo_py.binary.source_map import LineRows, Scope, SourceMap

_RESIDENT_BYTES = 4 << 20
"""After units of this total size, the pages of the file that were read for them are let go."""


class DebugInfo:
    """Reads the DWARF of `elf` on demand. Split units are also sought beside `code_path`."""

    def __init__(self, elf: ElfFile, code_path: str, debug_dirs: list[Path]) -> None:
        self._elf = elf
        paths = [Path(code_path), Path(os.path.realpath(code_path)), Path(elf.path)]
        self._split_units = SplitUnits(paths, debug_dirs)
        self._bytes_read = 0
        with reading(elf.path, "debug information"):
            self._file = DwarfFile(
                _sections(elf), lambda: DwarfFile(_sections(find_supplement(elf, debug_dirs)))
            )
        elf.release_pages()  # the units' headers lie all over the file

    def units_at(self, addresses: ArrayLike) -> NDArray[np.intp]:
        """Return the number of the unit that describes each address, or -1."""
        return self._unit_map.owner_at(addresses)

    def producer(self, unit: int) -> str:
        """Return the compiler of a unit, and as a rule its options."""
        return self.read_unit(unit, []).producer

    def folder(self, unit: int) -> str:
        """Return the working folder of a unit's compiler."""
        with reading(self._elf.path, "debug information"):
            return self._file.unit(int(unit)).root_string(dw.AT_COMP_DIR)

    def producers(self) -> dict[int, str]:
        """Return the producer of every compilation unit, also of those that describe no code."""
        headers = enumerate(self._file.headers)
        return {unit: self.producer(unit) for unit, header in headers if not header.is_type_unit}

    def may_describe(self, symbol: str) -> bool:
        """Whether a symbol seems to be a function in the source, and not just an alias of one."""
        # C++ seldom has aliases, and too many strings to search. Short names are stored elsewhere.
        if symbol.startswith("_Z") or len(symbol) < 4:
            return True
        return bool(re.search(re.escape(os.fsencode(symbol) + b"\0"), self._file.sections["str"]))

    def read_unit(self, unit: int, addresses: ArrayLike) -> SourceMap:
        """Read those subprograms of a unit that hold one of the addresses."""
        wanted = np.sort(np.asarray(addresses, np.int64)).tolist()
        files = FileIndex()
        with reading(self._elf.path, "debug information"):
            linked = self._file.unit(int(unit))
            described, path = self._described(linked)
            with reading(path, "debug information"):
                producer, name = map(described.root_string, (dw.AT_PRODUCER, dw.AT_NAME))
                scopes = read_scopes(described, wanted, files)
            rows = read_rows(linked, [scope for scope in scopes if scope.parent < 0], files)
        self._note_read(len(linked.data))
        if producer.startswith("GNU ") and len(rows):
            scopes = [scope if scope.decl_line else _placed(scope, rows) for scope in scopes]
        return SourceMap(producer, files.paths, rows, scopes, name)

    def rebuilt_names(self, unit: int, scopes: list[Scope]) -> list[str | None]:
        """The linkage names of a unit's scopes that have none, or None where we cannot tell."""
        from autofdo_py.binary.dwarf.entries import Entry
        from autofdo_py.binary.mangling import local_linkage_name

        with reading(self._elf.path, "debug information"):
            described, _ = self._described(self._file.unit(int(unit)))
            return [local_linkage_name(Entry(described, scope.position)) for scope in scopes]

    def _described(self, linked: Unit) -> tuple[Unit, str]:
        """The unit that has the entries of one in the binary, and the file that it is in."""
        is_split = dw.AT_DWO_NAME in linked.root
        return self._split_units.find(linked) if is_split else (linked, self._elf.path)

    @functools.cached_property
    def _unit_map(self) -> IntervalMap:
        # .debug_aranges comes first, since strict DWARF 2 gives a unit only one range of its own.
        # clang does not write that section.
        file = self._file
        with reading(self._elf.path, "debug information"):
            listed = dict(read_aranges(file.sections["aranges"]))
            intervals: list[tuple[int, int, int]] = []
            # Last unit first: of the copies of an inline function, the linker keeps the first.
            for number, header in reversed(list(enumerate(file.headers))):
                if not ((ranges := listed.get(header.start, [])) or header.is_type_unit):
                    unit = file.unit(number)
                    ranges = ranges_of(unit, unit.root, unit.root_forms)
                    self._note_read(len(unit.data))
                intervals += [(start, end, number) for start, end in ranges]
            return IntervalMap(intervals)

    def _note_read(self, size: int) -> None:
        self._bytes_read += size
        if self._bytes_read > _RESIDENT_BYTES:
            self._bytes_read = 0
            self._elf.release_pages()


def _sections(elf: ElfFile) -> Sections:
    sections = Sections(lambda name: elf.section(f".debug_{name}"))
    # Expand compressed sections now, so that forked workers share one copy.
    for name in ("info", "str", "line", "rnglists", "ranges"):
        sections[name]
        elf.release_pages()
    return sections


def _placed(scope: Scope, rows: LineRows) -> Scope:
    """GCC states no line for a lambda or an OpenMP body, yet counts offsets from one.

    That is the line of the row with which the function is entered.
    """
    row = min(int(rows.address.searchsorted(scope.entry_address)) + scope.entry_view, len(rows) - 1)
    if rows.address[row] != scope.entry_address:
        return scope
    return scope._replace(decl_file=int(rows.file[row]), decl_line=int(rows.line[row]))
