"""Reading memory profiles of any kind."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from autofdo_py.backends.afdo import format as afdo
from autofdo_py.backends.afdo.extensions import MEMORY, Directory
from autofdo_py.backends.afdo.profile_file import contents
from autofdo_py.memprof.formats import luajit
from autofdo_py.memprof.formats import section as memory_section
from autofdo_py.memprof.formats.llvm_indexed import read_indexed
from autofdo_py.memprof.formats.llvm_layout import INDEXED_MAGIC, RAW_MAGIC
from autofdo_py.memprof.formats.llvm_raw import read_dumps
from autofdo_py.memprof.model import MemoryProfile, MemoryProfileError
from autofdo_py.memprof.table import ContextTable, combine
from autofdo_py.support.paths import StrPath

if TYPE_CHECKING:
    from autofdo_py.binary.program import Program
    from autofdo_py.memprof.raw_profiles import RawSymbolizer


@dataclass(frozen=True)
class ImportedMemory:
    table: ContextTable
    notes: list[str]
    """What the user should know of."""

    @functools.cached_property
    def memory(self) -> MemoryProfile:
        return self.table.profile()


def read_memory_profile(
    paths: Iterable[StrPath],
    binaries: Iterable[StrPath] = (),
    debug_dirs: Iterable[StrPath] = (),
) -> ImportedMemory:
    """Read and merge LLVM's raw and indexed profiles, LuaJIT streams, and profiles of ours.

    A raw profile needs the binary that wrote it. Frames in other modules are kept if those are
    among the `binaries` too.
    """
    return MemoryImporter(binaries, debug_dirs).read(paths)


class MemoryImporter:
    """Loads what reads binaries only if they are needed."""

    def __init__(self, binaries: Iterable[StrPath], debug_dirs: Iterable[StrPath]) -> None:
        self._binaries, self._debug_dirs = list(binaries), list(debug_dirs)

    def read(self, paths: Iterable[StrPath]) -> ImportedMemory:
        tables: list[ContextTable] = []
        all_notes = []
        for path in paths:
            try:
                with Path(path).open("rb") as file:
                    parts, notes = self._read_file(file)
            except OSError as error:
                raise MemoryProfileError(f"cannot read {path}: {error.strerror}") from error
            except (MemoryProfileError, afdo.ProfileFormatError) as error:
                raise MemoryProfileError(f"{path}: {error}") from error
            if not any(map(len, parts)):
                notes.append("it has no allocations")
            all_notes += [f"{path}: {note}" for note in notes]
            tables = [combine([*tables, *parts])]
        if not any(tables):
            remedy = "profile a run that allocates, of a program built with -g"
            raise MemoryProfileError("; ".join([*all_notes[-2:], remedy]))
        return ImportedMemory(tables[0], all_notes)

    def built_by(self) -> int | None:
        """The GCC release that built the first binary."""
        if not self._binaries:
            return None
        from autofdo_py.profile.producer import release_that_built

        return release_that_built(self._programs[0])

    def _read_file(self, file: BinaryIO) -> tuple[list[ContextTable], list[str]]:
        start = file.read(8)
        if start.startswith(luajit.MAGIC):
            return [ContextTable.of(luajit.read_luajit(file, start))], []
        if start == INDEXED_MAGIC:
            memory, notes = read_indexed(start + file.read())
            return [ContextTable.of(memory)], notes
        if start == RAW_MAGIC:
            tables = [self._symbolizer.table(dump) for dump in read_dumps(contents(file, start))]
            unplaced = sum(int((table.depths == 0).sum()) for table in tables)
            note = f"contexts left out, for having no frame in the source of a binary: {unplaced:,}"
            return tables, [note] if unplaced else []
        if afdo.has_magic(start):
            section = Directory(contents(file, start)).section(MEMORY)
            if section is None:
                raise MemoryProfileError("it is an AutoFDO profile with no memory section")
            return [ContextTable.of(memory_section.decode(section))], []
        raise MemoryProfileError(
            "it is not a memory profile; LLVM's raw and indexed profiles, LuaJIT streams and "
            "profiles from autofdo-py can be imported (and YAML, after llvm-profdata merge)"
        )

    @functools.cached_property
    def _programs(self) -> "list[Program]":
        from autofdo_py.binary.program import open_program

        return [open_program(path, self._debug_dirs) for path in self._binaries]

    @functools.cached_property
    def _symbolizer(self) -> "RawSymbolizer":
        from autofdo_py.memprof.raw_profiles import RawSymbolizer

        return RawSymbolizer(self._programs)
