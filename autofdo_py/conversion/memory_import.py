"""Reading memory profiles of any kind, and putting them into a profile of ours."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from autofdo_py.conversion.files import OutputError, check_writable, first_bytes, replace_files
from autofdo_py.formats import gcov, memory_section, metadata
from autofdo_py.formats.extensions import MEMORY, Directory, attach
from autofdo_py.formats.floors import COLD
from autofdo_py.formats.gcc_releases import DIALECTS, check_release, nearest_release
from autofdo_py.formats.memory import luajit
from autofdo_py.formats.memory.llvm_indexed import read_indexed
from autofdo_py.formats.memory.llvm_layout import INDEXED_MAGIC, RAW_MAGIC
from autofdo_py.formats.memory.llvm_raw import read_dumps
from autofdo_py.formats.profile_file import ProfileFile, encode_profile, open_profile
from autofdo_py.memprof.model import MemoryProfile, MemoryProfileError
from autofdo_py.profile.model import SourceProfile

if TYPE_CHECKING:
    from autofdo_py.binary.program import Program, StrPath
    from autofdo_py.conversion.raw_memory import RawSymbolizer


@dataclass
class ImportedMemory:
    memory: MemoryProfile = field(default_factory=MemoryProfile)
    notes: list[str] = field(default_factory=list)
    """What the user should know of."""


def read_memory_profile(
    paths: "Iterable[StrPath]",
    binaries: "Iterable[StrPath]" = (),
    debug_dirs: "Iterable[StrPath]" = (),
) -> ImportedMemory:
    """Read and merge LLVM's raw and indexed profiles, LuaJIT streams, and profiles of ours.

    A raw profile needs the binary that wrote it. Frames in other modules are kept if those are
    among the `binaries` too.
    """
    return _Importer(binaries, debug_dirs).read(paths)


def import_memory_profile(
    paths: "Iterable[StrPath]",
    output: "StrPath",
    binaries: "Iterable[StrPath]" = (),
    debug_dirs: "Iterable[StrPath]" = (),
    into: "StrPath | None" = None,
    gcc: int | None = None,
) -> ImportedMemory:
    """Write what `read_memory_profile` reads, merged into a copy of the profile `into`.

    Without one, the output has no functions, and is for release `gcc`: by default the one that
    built the binaries, or else the newest.
    """
    _check_output(Path(output), into, gcc)
    importer = _Importer(binaries, debug_dirs)
    imported = importer.read(paths)
    if into is None:
        release = gcc or nearest_release(importer.built_by() or max(DIALECTS))
        described = metadata.Metadata(release, metadata.EXECUTIONS, COLD)
        version = DIALECTS[release].file_version
        data = encode_profile(ProfileFile(version, SourceProfile(), 0, described, imported.memory))
    else:
        with open_profile(into) as directory:
            gcov.decode(bytes(directory.bare))
            sections = directory.sections()
            memory = _memory_in(directory)
            memory.add(imported.memory)
            data = attach(directory.bare, {**sections, MEMORY: memory_section.encode(memory)})
    replace_files({Path(output): data})
    return imported


def _check_output(output: Path, into: "StrPath | None", gcc: int | None) -> None:
    if gcc is not None and into is not None:
        raise OutputError(f"{into} is already for one GCC release; leave --gcc out")
    check_release(gcc)
    check_writable(output)
    start = first_bytes(output)
    if start == INDEXED_MAGIC:
        raise OutputError(f"the output {output} is an LLVM profile; choose another name with -o")
    if into is None and gcov.has_magic(start):
        with open_profile(output) as directory:
            if gcov.decode(bytes(directory.bare)).profile.functions:
                raise OutputError(
                    f"the output {output} has execution counts, which would be lost; keep them "
                    "by naming it with --into as well, or choose another name with -o"
                )


def _memory_in(directory: Directory) -> MemoryProfile:
    section = directory.section(MEMORY)
    return MemoryProfile() if section is None else memory_section.decode(section)


class _Importer:
    """Loads what reads binaries only if they are needed."""

    def __init__(self, binaries: "Iterable[StrPath]", debug_dirs: "Iterable[StrPath]") -> None:
        self._binaries, self._debug_dirs = list(binaries), list(debug_dirs)
        self._result = ImportedMemory()

    def read(self, paths: "Iterable[StrPath]") -> ImportedMemory:
        for path in paths:
            try:
                with Path(path).open("rb") as file:
                    memory, notes = self._read_file(file)
            except OSError as error:
                raise MemoryProfileError(f"cannot read {path}: {error.strerror}") from error
            except (MemoryProfileError, gcov.ProfileFormatError) as error:
                raise MemoryProfileError(f"{path}: {error}") from error
            if not memory.contexts:
                notes.append("it has no allocations")
            self._result.notes += [f"{path}: {note}" for note in notes]
            if self._result.memory == MemoryProfile():
                self._result.memory = memory
            else:
                self._result.memory.add(memory)
        if not self._result.memory.contexts:
            raise MemoryProfileError(
                "; ".join([*self._result.notes[-2:], "profile a run that allocates, built with -g"])
            )
        return self._result

    def built_by(self) -> int | None:
        if not self._binaries:
            return None
        from autofdo_py.profile.producer import newest_gcc_release

        comments = [program.code.comment_producers for program in self._programs]
        # A program from clang has GCC's start-up files.
        by_gcc = [each for each in comments if not any("clang version" in c for c in each)]
        return newest_gcc_release(comment for each in by_gcc for comment in each)

    def _read_file(self, file: BinaryIO) -> tuple[MemoryProfile, list[str]]:
        start = file.read(8)
        if start.startswith(luajit.MAGIC):
            return luajit.read_luajit(file, start), []
        if start == INDEXED_MAGIC:
            return read_indexed(start + file.read())
        if start == RAW_MAGIC:
            memory = MemoryProfile()
            dumps = read_dumps(start + file.read())
            unplaced = sum(self._symbolizer.add(dump, memory) for dump in dumps)
            note = f"left out {unplaced:,} contexts that never enter the source of a -b binary"
            return memory, [note] if unplaced else []
        if gcov.has_magic(start):
            directory = Directory(memoryview(start + file.read()))
            if MEMORY not in directory.tags:
                raise MemoryProfileError("it is an AutoFDO profile with no memory section")
            return _memory_in(directory), []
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
        from autofdo_py.conversion.raw_memory import RawSymbolizer

        return RawSymbolizer(self._programs)
