"""The metadata, sources and branches sections. autofdo-py-profile(5) has their layouts."""

import json
import os
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from typing import Any

from autofdo_py.backends.afdo.extensions import BRANCHES, SOURCES
from autofdo_py.backends.afdo.format import MAX_INLINE_DEPTH, ProfileFormatError
from autofdo_py.profile.model import (
    BranchCounts,
    BranchSite,
    Definition,
    Function,
    InlineStack,
    SourceProfile,
)
from autofdo_py.profile.names import guid, standalone_name
from autofdo_py.profile.trees import tables_of
from perfparse.byte_reader import ByteReader

EXECUTIONS = "executions"
NO_CALLER = 0xFFFFFFFF
INFERRED = 1

_U32 = struct.Struct("<I")
_TABLE_HEAD = struct.Struct("<II")  # rows, and the bytes in each
_DEFINITION = struct.Struct("<QII")  # the name's GUID, the path's index, the line
_FRAME = struct.Struct("<4I")  # the caller's frame, name, file, location
_BRANCH = struct.Struct("<3I4Q")  # frame, column, flags, taken, not taken, judged, mispredicted

Row = tuple[int, ...]


@dataclass(frozen=True, order=True)
class Origin:
    """The samples of one event in one binary."""

    name: str
    """The binary's base name."""
    build_id: str
    """In hexadecimal; empty if there is none."""
    built_by: int
    """The GCC release; 0 for another compiler."""
    event: str
    kind: str
    """Of sample: `branch stack`, `spe` or `ip`."""
    inferred: bool
    """The counts were fitted to the control-flow graph, and not read off branch stacks."""
    samples: int


@dataclass(frozen=True)
class Metadata:
    """What a profile file says of its own making."""

    gcc: int
    """The release that the profile is written for."""
    unit: str
    """Counts of the same unit can be added as they are. Empty if it is unknown."""
    floor: int
    """The count that stands for code that is cold."""
    binaries: tuple[Origin, ...] = ()


def encode_metadata(metadata: Metadata) -> bytes:
    return json.dumps(asdict(metadata), sort_keys=True, separators=(",", ":")).encode()


def decode_metadata(section: memoryview) -> Metadata:
    """Keys that are unknown are skipped."""
    try:
        values = json.loads(bytes(section))
        origins = tuple(Origin(**_plain_fields(Origin, each)) for each in values["binaries"])
        return Metadata(**_plain_fields(Metadata, values), binaries=origins)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ProfileFormatError(f"its metadata section is damaged: {error!r}") from error


def _plain_fields(record: type[Origin | Metadata], values: dict[str, Any]) -> dict[str, Any]:
    types = {field.name: field.type for field in fields(record) if field.type in (int, str, bool)}
    if wrong := [name for name, wanted in types.items() if type(values[name]) is not wanted]:
        raise TypeError(wrong[0])
    return {name: values[name] for name in types}


def _pack_strings(strings: Collection[str]) -> bytes:
    text = b"".join(os.fsencode(string) + b"\0" for string in strings)
    return _U32.pack(len(text)) + text


def _pack_table(layout: struct.Struct, rows: Collection[Row]) -> bytes:
    return _TABLE_HEAD.pack(len(rows), layout.size) + b"".join(layout.pack(*row) for row in rows)


class _TableReader:
    def __init__(self, section: memoryview) -> None:
        self._bytes = ByteReader(section, lambda *_: ValueError("it is cut short"))

    def strings(self) -> list[str]:
        return [os.fsdecode(each) for each in bytes(self._bytes.sized()).split(b"\0")[:-1]]

    def table(self, layout: struct.Struct) -> Iterator[Row]:
        """Rows may have grown since `layout`; the rest of each is skipped."""
        rows, size = self._bytes.read(_TABLE_HEAD)
        if size < layout.size:
            raise ValueError("its rows are too short")
        padded = f"{layout.format}{size - layout.size}x"
        return struct.iter_unpack(padded, self._bytes.take(rows * size))


@contextmanager
def _reading(tag: str, section: memoryview) -> Iterator[_TableReader]:
    """Report a ValueError, or an index that is out of range, as damage to the section."""
    try:
        yield _TableReader(section)
    except (ValueError, IndexError) as error:
        raise ProfileFormatError(f"its {tag} section is damaged: {error}") from error


def encode_sources(profile: SourceProfile) -> bytes:
    names = _names(profile)
    definitions = [each for each in profile.definitions if each.name in names]
    paths = {path: i for i, path in enumerate(sorted({each.path for each in definitions}))}
    rows = sorted((guid(name), paths[path], line) for name, path, line in definitions)
    return _pack_strings(paths) + _pack_table(_DEFINITION, rows)


def decode_sources(section: memoryview, profile: SourceProfile) -> set[Definition]:
    """Return the definitions of the functions that the profile names."""
    names = {guid(name): name for name in _names(profile)}
    with _reading(SOURCES, section) as reader:
        paths, rows = reader.strings(), reader.table(_DEFINITION)
        return {Definition(names[key], paths[i], line) for key, i, line in rows if key in names}


def _names(profile: SourceProfile) -> set[str]:
    tables = tables_of(profile)
    in_branches = (function.name for site in profile.branches for function, _ in site.stack)
    return set(map(standalone_name, tables.names_in(tables.instances).union(in_branches)))


def encode_branches(branches: dict[BranchSite, BranchCounts]) -> bytes:
    strings: dict[str, int] = {}
    frames: dict[Row, int] = {}
    rows = []
    for (stack, column), counts in sorted(branches.items()):
        frame = NO_CALLER
        for function, location in stack:
            name, file = (strings.setdefault(text, len(strings)) for text in function)
            frame = frames.setdefault((frame, name, file, location), len(frames))
        rows.append((frame, column, INFERRED * counts.inferred, *counts[:4]))
    return _pack_strings(strings) + _pack_table(_FRAME, frames) + _pack_table(_BRANCH, rows)


def decode_branches(section: memoryview) -> dict[BranchSite, BranchCounts]:
    with _reading(BRANCHES, section) as reader:
        strings = reader.strings()
        stacks: list[InlineStack] = []
        for caller, name, file, location in reader.table(_FRAME):
            outer = () if caller == NO_CALLER else stacks[caller]
            if len(outer) > MAX_INLINE_DEPTH:
                raise ValueError(f"calls are inlined more than {MAX_INLINE_DEPTH} deep")
            stacks.append((*outer, (Function(strings[name], strings[file]), location)))
        return {
            BranchSite(stacks[frame], column): BranchCounts._make(
                (*n, bool(flags & INFERRED), 0, 0)
            )
            for frame, column, flags, *n in reader.table(_BRANCH)
        }
