"""A profiled binary as one whole, however its code, symbols and DWARF are spread over files."""

import functools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.debug_files import find_code_file, find_debug_file
from autofdo_py.binary.debug_info import DebugInfo
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import BinaryError, NoDebugInfoError
from autofdo_py.binary.symbols import Functions
from autofdo_py.support.paths import StrPath


class Program:
    """The instructions in `code`, with their symbols and DWARF, which are sought when needed."""

    def __init__(self, code: ElfFile, given: ElfFile, debug_dirs: list[Path]) -> None:
        self.code = code
        self._given = given
        self._debug_dirs = debug_dirs

    @property
    def has_debug_info(self) -> bool:
        """Whether there is DWARF, in the binary or in a file found for it."""
        return isinstance(self._debug_file, ElfFile)

    @functools.cached_property
    def debug_info(self) -> DebugInfo:
        """The DWARF; raises NoDebugInfoError if there is none."""
        if isinstance(self._debug_file, NoDebugInfoError):
            raise self._debug_file
        return DebugInfo(self._debug_file, self.code.path, self._debug_dirs)

    @functools.cached_property
    def functions(self) -> Functions:
        """The function symbols, from the debug file if that has them."""
        return Functions(self._symbol_file.symbols)

    def described_starts(self) -> NDArray[np.int64]:
        """The addresses of the functions that lie in a unit of the DWARF."""
        starts = self.functions.starts
        return starts.compress(self.debug_info.units_at(starts) >= 0)

    def symbol_address(self, name: str) -> int | None:
        """Return the address of a symbol of any type, even if the binary is stripped."""
        return self._symbol_file.symbol_address(name)

    @property
    def _symbol_file(self) -> ElfFile:
        debug_file = self._debug_file
        if isinstance(debug_file, ElfFile) and debug_file.has_section(".symtab"):
            return debug_file
        return self.code

    @functools.cached_property
    def _debug_file(self) -> ElfFile | NoDebugInfoError:
        """The outcome of the search. A failure is kept too, since it may have asked servers."""
        for file in (self._given, self.code):
            if file.has_section(".debug_info"):
                return file
        try:
            return find_debug_file(self.code, self._debug_dirs)
        except NoDebugInfoError as error:
            return error


def open_program(
    path: StrPath, debug_dirs: Iterable[StrPath] = (), code_candidates: Iterable[StrPath] = ()
) -> Program:
    """Open a binary, stripped or not, or its separate debug file.

    A debug file has no instructions; they come from one of `code_candidates` or another known
    place, once the build id or the debug link shows that the two belong together.
    """
    given = ElfFile(path)
    if given.is_relocatable:
        raise BinaryError(
            f"{given.path} is an object file or a kernel module; only linked programs, "
            "shared libraries and vmlinux are supported"
        )
    folders = [Path(folder) for folder in debug_dirs]
    if given.has_code:
        return Program(given, given, folders)
    if not given.has_section(".debug_info"):
        raise BinaryError(f"{given.path} holds no instructions; name the profiled program")
    return Program(find_code_file(given, list(map(Path, code_candidates)), folders), given, folders)
