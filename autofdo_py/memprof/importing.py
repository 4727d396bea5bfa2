"""Importing and merging memory profiles of any kind: LLVM's, LuaJIT's and ours."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from autofdo_py.backends.afdo import format as afdo
from autofdo_py.backends.afdo.extensions import MEMORY, Directory
from autofdo_py.backends.afdo.profile_file import contents, encode_without_counts, open_profile
from autofdo_py.backends.afdo.releases import check_release
from autofdo_py.memprof.context_table import ContextTable, combine
from autofdo_py.memprof.formats import luajit
from autofdo_py.memprof.formats import section as memory_section
from autofdo_py.memprof.formats.afdo_file import (
    has_execution_counts,
    with_memory_section,
)
from autofdo_py.memprof.formats.llvm_reader import (
    INDEXED_MAGIC,
    RAW_MAGIC,
    read_indexed,
    read_raw,
)
from autofdo_py.memprof.memory_profile import MemoryProfile, MemoryProfileError
from autofdo_py.support.output_files import (
    OutputError,
    check_writable,
    replace_files,
    updating,
)
from autofdo_py.support.paths import StrPath

if TYPE_CHECKING:
    from autofdo_py.binary.program import Program
    from autofdo_py.memprof.symbolize import RawSymbolizer


@dataclass(frozen=True)
class ImportedMemory:
    """The sum of the memory profiles that were read."""

    table: ContextTable
    notes: list[str]
    """What the user should know of."""

    @property
    def contexts(self) -> int:
        """How many there are, which is known without building `memory`."""
        return len(self.table)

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
    return _Importer(binaries, debug_dirs).read(paths)


def import_memory_profile(
    paths: Iterable[StrPath],
    output: StrPath,
    binaries: Iterable[StrPath] = (),
    debug_dirs: Iterable[StrPath] = (),
    into: StrPath | None = None,
    gcc: int | None = None,
) -> ImportedMemory:
    """Write what `read_memory_profile` reads, merged into a copy of the profile `into`.

    Without one, the output has no functions, and is for release `gcc`: by default the one that
    built the first binary, or else the newest.
    """
    _check_output(Path(output), into, gcc)
    importer = _Importer(binaries, debug_dirs)
    imported = importer.read(paths)
    with updating(Path(output)):
        if into is None:
            empty = encode_without_counts(gcc or importer.built_by())
            data = _with_more_memory(Directory(memoryview(empty)), imported.table)
        else:
            with open_profile(into) as directory:
                data = _with_more_memory(directory, imported.table)
        replace_files({Path(output): data})
    return imported


def _check_output(output: Path, into: StrPath | None, gcc: int | None) -> None:
    if gcc is not None and into is not None:
        raise OutputError(f"{into} is already for one GCC release; leave --gcc out")
    check_release(gcc)
    check_writable(output)
    if into is None and has_execution_counts(output):
        raise OutputError(
            f"the output {output} has execution counts, which would be lost; keep them "
            "by naming it with --into as well, or choose another name with -o"
        )


def _with_more_memory(directory: Directory, table: ContextTable) -> bytes:
    afdo.decode(bytes(directory.bare))  # It has no checksum, and only reading shows damage.
    section = directory.section(MEMORY)
    if section is not None:
        table = combine([memory_section.decode_table(section), table])
    return with_memory_section(directory, memory_section.encode_table(table))


class _Importer:
    """Reads files of any kind. Only raw profiles need binaries, so ELF and DWARF load lazily."""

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
            table, notes = read_indexed(contents(file, start))
            return [table], notes
        if start == RAW_MAGIC:
            tables = [self._symbolizer.table(dump) for dump in read_raw(contents(file, start))]
            unplaced = sum(int((table.depths == 0).sum()) for table in tables)
            note = f"contexts left out, for having no frame in the source of a binary: {unplaced:,}"
            return tables, [note] if unplaced else []
        if afdo.has_magic(start):
            section = Directory(contents(file, start)).section(MEMORY)
            if section is None:
                raise MemoryProfileError("it is an AutoFDO profile with no memory section")
            return [memory_section.decode_table(section)], []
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
        from autofdo_py.memprof.symbolize import RawSymbolizer

        return RawSymbolizer(self._programs)
