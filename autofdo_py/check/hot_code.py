"""Finding a profile's hot functions in a binary: in which unit, and whether among cold code."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.program import Program
from autofdo_py.binary.source_map import Scope, SourceMap
from autofdo_py.check.usage import UnitUsages, Usage
from autofdo_py.profile.model import Function
from autofdo_py.profile.names import original_name

_COLD_PART = re.compile(r"\.cold(\.\d+)?$")
_START_FILE_FUNCTION = "frame_dummy"  # of crtbegin.o, which is among the first in plain .text
_WITHOUT_PROFILE = {Usage.NOT_USED, Usage.OTHER_PROFILE}


class CompiledFunctions:
    """The code that one binary has for some functions: their bodies and clones."""

    def __init__(self, program: Program, usages: UnitUsages, names: Collection[str]) -> None:
        self._program, self._usages = program, usages
        self._has_units_without_profile = not _WITHOUT_PROFILE.isdisjoint(usages.by_unit.values())
        self._read = functools.cache(self._read_unit)
        self._starts: dict[str, list[int]] = defaultdict(list)
        self._cold_parts: list[int] = []
        for index, start in enumerate(program.functions.starts.tolist()):
            for symbol in program.functions.names(index):
                if _COLD_PART.search(symbol):
                    self._cold_parts.append(start)
                elif (name := original_name(symbol)) in names:
                    self._starts[name].append(start)

    def lacks_profile(self, function: Function) -> bool:
        """Whether the function is here, and all its code was compiled without the profile."""
        if not self._has_units_without_profile:
            return False
        usages = {self._usage(*each) for each in self._copies(function)}
        return bool(usages) and usages <= _WITHOUT_PROFILE

    def files_without_profile(self) -> set[str]:
        """The base names of the sources that were compiled without it."""
        by_file = self._usages_by_file if self._has_units_without_profile else {}
        return {file for file, usages in by_file.items() if usages <= _WITHOUT_PROFILE}

    def is_cold(self, function: Function) -> bool:
        """Whether all its code is in .text.unlikely, where GCC puts what it optimises for size.

        What is left of a function once its hot calls are inlined is rightly cold.
        """
        if all(start >= self._cold_end for start in self._starts.get(function.name, [])):
            return False
        copies = self._copies(function)
        return bool(copies) and all(
            scope.entry_address < self._cold_end and _identity(scope) not in self._inlined
            for _, _, scope in copies
        )

    def _copies(self, function: Function) -> list[tuple[int, SourceMap, Scope]]:
        info, starts = self._program.debug_info, self._starts.get(function.name, [])
        copies = []
        for start, unit in zip(starts, info.units_at(starts).tolist(), strict=True):
            if unit < 0 or (number := (source := self._read(unit)).scope_at([start])[0]) < 0:
                continue
            while (scope := source.scopes[number]).parent >= 0:
                number = scope.parent
            if PurePath(function.file).name in ("", _file_name(source, scope)):
                copies.append((unit, source, scope._replace(entry_address=start)))
        return copies

    def _read_unit(self, unit: int) -> SourceMap:
        """All our functions in it at once, since each reading decodes its whole line table."""
        starts, units = self._all_starts
        return self._program.debug_info.read_unit(unit, starts[units == unit])

    @functools.cached_property
    def _all_starts(self) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
        """With the unit of each."""
        starts = np.array([start for each in self._starts.values() for start in each], np.int64)
        return starts, self._program.debug_info.units_at(starts)

    def _usage(self, unit: int, source: SourceMap, scope: Scope) -> Usage:
        if unit in self._usages.by_unit:
            return self._usages.by_unit[unit]
        # After -flto, the options are in a unit without code that is named after the source.
        usages = self._usages_by_file.get(_file_name(source, scope), set())
        return min(usages, key=[*Usage].index, default=Usage.UNKNOWN)

    @functools.cached_property
    def _usages_by_file(self) -> dict[str, set[Usage]]:
        usages = defaultdict(set)
        for unit, usage in self._usages.by_unit.items():
            usages[PurePath(self._program.debug_info.read_unit(unit, []).name).name].add(usage)
        return usages

    @functools.cached_property
    def _cold_end(self) -> int:
        """The linker joins .text.unlikely, .text.exit, .text.startup and the rest, in that order.

        No bounds are kept. So cold code is what lies before a function's cold part, or before all
        that runs at start-up or exit. A linker that does not sort them puts crtbegin.o before both.
        """
        program = self._program
        plain_text = program.symbol_address(_START_FILE_FUNCTION) or 0
        arrays = map(program.code.section_pointers, (".init_array", ".fini_array"))
        entries = [program.symbol_address("main") or 0, *np.concatenate([*arrays]).tolist()]
        sorted_first = [at for at in entries if 0 < at < plain_text]
        # crtbegin.o has a destructor of its own, whose symbol has no size.
        at_ends = [at for at in sorted_first if program.functions.index_at([at])[0] >= 0]
        return max([min(at_ends, default=0), *(at for at in self._cold_parts if at < plain_text)])

    @functools.cached_property
    def _inlined(self) -> set[tuple[str, int]]:
        """The functions that are inlined into those of the profile that are not cold."""
        info, (starts, units) = self._program.debug_info, self._all_starts
        starts, units = starts[starts >= self._cold_end], units[starts >= self._cold_end]
        sources = (info.read_unit(unit, starts[units == unit]) for unit in {*units.tolist()} - {-1})
        return {_identity(s) for source in sources for s in source.scopes if s.parent >= 0}


def _identity(scope: Scope) -> tuple[str, int]:
    """Not the linkage name, which an inlined static function lacks."""
    return scope.name, scope.decl_line


def _file_name(source: SourceMap, scope: Scope) -> str:
    return PurePath(source.files[scope.decl_file]).name
