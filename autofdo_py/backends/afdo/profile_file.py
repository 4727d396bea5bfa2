"""A whole profile file: GCC's part and the extensions."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from autofdo_py.backends.afdo import format as afdo
from autofdo_py.backends.afdo import measured_section
from autofdo_py.backends.afdo.cold_counts import COLD
from autofdo_py.backends.afdo.extensions import (
    BRANCHES,
    MEASURED,
    MEMORY,
    METADATA,
    SOURCES,
    Directory,
    attach,
)
from autofdo_py.backends.afdo.format import AfdoFile, ProfileFormatError
from autofdo_py.backends.afdo.releases import DIALECTS, nearest_release
from autofdo_py.backends.afdo.sections import (
    EXECUTIONS,
    Metadata,
    decode_branches,
    decode_metadata,
    decode_sources,
    encode_branches,
    encode_metadata,
    encode_sources,
)
from autofdo_py.profile.model import SourceProfile
from autofdo_py.support.paths import StrPath

if TYPE_CHECKING:
    from autofdo_py.memprof.memory_profile import MemoryProfile


@dataclass(frozen=True)
class ProfileFile(AfdoFile):
    """`profile` is the part that GCC reads, with the branches and sources sections."""

    metadata: Metadata | None = None
    memory: "MemoryProfile | None" = None
    measured: SourceProfile | None = None
    """The counts before they were adapted to one release. Files of create_gcov have none."""
    skipped: tuple[str, ...] = ()
    """The tags of the sections that a later version must have written."""


def encode_profile(file: ProfileFile, extensions: bool = True) -> bytes:
    """Return the file's bytes, by default with a section for each part that it has."""
    return attach(afdo.encode(file), _sections(file) if extensions else {})


def _sections(file: ProfileFile) -> dict[str, bytes]:
    sections = {}
    if file.metadata:
        sections[METADATA] = encode_metadata(file.metadata)
    if file.measured:
        sections[MEASURED] = measured_section.encode(file.measured)
    if file.profile.definitions:
        sections[SOURCES] = encode_sources(file.measured or file.profile)
    if file.profile.branches:
        sections[BRANCHES] = encode_branches(file.profile.branches)
    if file.memory is not None:
        from autofdo_py.memprof.formats import section as memory_section

        sections[MEMORY] = memory_section.encode(file.memory)
    return sections


def encode_without_counts(gcc: int | None, memory: "MemoryProfile | None" = None) -> bytes:
    """A file with no functions, for the release nearest to `gcc`, or else the newest."""
    release = nearest_release(gcc or max(DIALECTS))
    described = Metadata(release, EXECUTIONS, COLD)
    version = DIALECTS[release].file_version
    return encode_profile(ProfileFile(version, SourceProfile(), 0, described, memory))


def decode_profile(directory: Directory) -> ProfileFile:
    bare, sections = afdo.decode(bytes(directory.bare)), directory.sections()
    described = decode_metadata(sections.pop(METADATA)) if METADATA in sections else None
    if BRANCHES in sections:
        bare.profile.branches = decode_branches(sections.pop(BRANCHES))
    measured = measured_section.decode(sections.pop(MEASURED)) if MEASURED in sections else None
    if SOURCES in sections:
        named = measured or bare.profile
        named.definitions = decode_sources(sections.pop(SOURCES), named)
        bare.profile.definitions = named.definitions
    memory = None
    if MEMORY in sections:
        from autofdo_py.memprof.formats import section as memory_section

        memory = memory_section.decode(sections.pop(MEMORY))
    return ProfileFile(
        bare.version, bare.profile, bare.hot_threshold, described, memory, measured, tuple(sections)
    )


def read_profile(path: StrPath) -> ProfileFile:
    """Read a profile of any version, ours or create_gcov's, with its extensions."""
    with open_profile(path) as directory:
        return decode_profile(directory)


@contextmanager
def open_profile(path: StrPath) -> Iterator[Directory]:
    """Give access to a file's parts without reading it all. Errors inside get its name."""
    try:
        with Path(path).open("rb") as file:
            afdo.check_magic(start := file.read(8))
            data = contents(file, start)
        yield Directory(data)
    except OSError as error:
        raise ProfileFormatError(f"cannot read {path}: {error.strerror}") from error
    except ProfileFormatError as error:
        raise ProfileFormatError(f"{path}: {error}") from error


def contents(file: BinaryIO, start: bytes) -> memoryview:
    """All of a file, or of a pipe, whose `start` has been read."""
    if file.seekable():
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    return memoryview(start + file.read())
