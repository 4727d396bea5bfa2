"""Putting a memory profile into a profile of ours, without losing the counts that it has."""

from collections.abc import Iterable
from pathlib import Path

from autofdo_py.backends.afdo import format as afdo
from autofdo_py.backends.afdo.extensions import MEMORY, Directory, attach
from autofdo_py.backends.afdo.profile_file import encode_without_counts, open_profile
from autofdo_py.backends.afdo.releases import check_release
from autofdo_py.memprof.formats import section as memory_section
from autofdo_py.memprof.formats.section_writer import encode_table
from autofdo_py.memprof.importing import ImportedMemory, MemoryImporter
from autofdo_py.memprof.model import MemoryProfile
from autofdo_py.memprof.table import ContextTable, combine
from autofdo_py.support.output_files import (
    OutputError,
    check_writable,
    has_contents,
    is_folder,
    replace_files,
    updating,
)
from autofdo_py.support.paths import StrPath


def write_memory_profile(
    memory: MemoryProfile, output: StrPath = "fbdata.afdo", gcc: int | None = None
) -> tuple[Path, bool]:
    """Return the file written, and whether it already had execution counts, which are kept.

    Without any, it is for release `gcc`, by default the newest. A folder gets `memory.afdo`.
    """
    path = Path(output, "memory.afdo") if is_folder(output) else Path(output)
    if has_contents(path):
        check_writable(path)
    with updating(path):
        if has_counts := _has_counts(path):
            with open_profile(path) as directory:
                data = _with_section(directory, memory_section.encode(memory))
        else:
            data = encode_without_counts(gcc, memory)
        replace_files({path: data})
    return path, has_counts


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
    importer = MemoryImporter(binaries, debug_dirs)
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
    if into is None and _has_counts(output):
        raise OutputError(
            f"the output {output} has execution counts, which would be lost; keep them "
            "by naming it with --into as well, or choose another name with -o"
        )


def _has_counts(output: Path) -> bool:
    if not has_contents(output):
        return False
    with open_profile(output) as directory:
        return bool(afdo.decode(bytes(directory.bare)).profile.functions)


def _with_more_memory(directory: Directory, table: ContextTable) -> bytes:
    afdo.decode(bytes(directory.bare))  # It has no checksum, and only reading shows damage.
    section = directory.section(MEMORY)
    if section is not None and (older := memory_section.decode(section)) != MemoryProfile():
        table = combine([ContextTable.of(older), table])
    return _with_section(directory, encode_table(table))


def _with_section(directory: Directory, section: bytes) -> bytes:
    """The file with this memory section, and all else as it was."""
    return attach(directory.bare, {**directory.sections(), MEMORY: section})
