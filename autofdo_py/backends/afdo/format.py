"""The bytes of GCC's AutoFDO profile, in file versions 1 to 3."""

import os
import re
import struct
from collections import Counter
from dataclasses import dataclass

import numpy as np

from autofdo_py.backends.afdo.releases import CREATE_GCOV_DEFAULT_VERSION
from autofdo_py.profile.columns import Column, find_rows, reduce_by, sizes_before
from autofdo_py.profile.model import Function, Instance, SourceProfile
from autofdo_py.profile.tables import STANDS_ALONE, Counts, ProfileTables
from autofdo_py.profile.trees import tables_of
from autofdo_py.support.errors import AutofdoError
from perfparse.byte_reader import ByteReader, c_string

MAGIC = 0x67636461
SUMMARY, NAMES, FUNCTIONS, MODULES, WORKING_SET = (t << 24 for t in (0xA8, 0xAA, 0xAC, 0xAE, 0xAF))
NO_FILE = 0xFFFFFFFF
INDIRECT_CALLS = 7  # GCC ignores the histogram's type; the other readers insist on this one
CUTOFFS = (10_000, *range(100_000, 1_000_000, 100_000), 950_000, 990_000, 999_000, 999_900,
           999_990, 999_999)  # fmt: skip
HOT_CUTOFF = 990_000  # the row from which GCC takes its hot threshold
MAX_INLINE_DEPTH = 256

_MAGIC_BYTES = struct.pack("<I", MAGIC)
_U32 = struct.Struct("<I")
_HEADER = struct.Struct("<III")
_SECTION = struct.Struct("<II")
_SUMMARY = struct.Struct("<I6Q")
_SUMMARY_ROW = struct.Struct("<IQQ")
_INSTANCE = struct.Struct("<III")
_LINE = struct.Struct("<IIQ")
_TARGET = struct.Struct("<IQQ")
_CLASH_SUFFIX = re.compile(r"\.lto_priv\.\d+$")


class ProfileFormatError(AutofdoError):
    """A file is not an AutoFDO profile, or is damaged."""


@dataclass(frozen=True)
class AfdoFile:
    """A profile as a file holds it."""

    version: int
    profile: SourceProfile
    hot_threshold: int = 0
    """Version 3: the least count that GCC optimises for speed."""


def encode(file: AfdoFile) -> bytes:
    """Return the file's bytes, which do not depend on the order the profile was built in."""
    version, tables = file.version, tables_of(file.profile)
    names, lines = _NameTable(tables), _lines(tables)
    return b"".join(
        [
            _HEADER.pack(MAGIC, version, 0),
            _encode_summary(tables, file.hot_threshold) if version >= 3 else b"",
            _section(NAMES, names.encode(version)),
            _section(FUNCTIONS, _encode_functions(tables, lines, names, version)),
            _section(MODULES, bytes(4)),
            _section(WORKING_SET, bytes(128 * 12)),
        ]
    )


class _NameTable:
    """Entry 0 is never used. Functions that share a name are told apart by suffix and file."""

    def __init__(self, tables: ProfileTables) -> None:
        names = sorted(tables.names_in(tables.instances, tables.targets) | {""})
        by_name = dict(zip(names, range(len(names)), strict=True))
        self.entries = list(map(Function, names))
        self.of_function = np.array([by_name.get(f.name, 0) for f in tables.functions], np.int64)
        self.of_instance = self.of_function[tables.instances.function]
        bodies = tables.bodies
        uses = Counter(function.name for function in bodies)
        clashing = [row for row, (name, file) in enumerate(bodies) if file and uses[name] > 1]
        for number, row in enumerate(clashing):
            self.of_instance[row] = len(self.entries)
            self.entries.append(Function(f"{bodies[row].name}.lto_priv.{number}", bodies[row].file))

    def encode(self, version: int) -> bytes:
        parts = []
        files = {name: i for i, name in enumerate(sorted({e.file for e in self.entries} - {""}))}
        if version >= 3:
            parts += [_U32.pack(len(files)), *(_string(name, version) for name in files)]
        parts.append(_U32.pack(len(self.entries)))
        for entry in self.entries:
            parts.append(_string(entry.name, version))
            if version >= 3:
                parts.append(_U32.pack(files.get(entry.file, NO_FILE)))
        return b"".join(parts)


def _head_layout(version: int) -> struct.Struct:
    """Version 3 adds a timestamp, which we leave at 0."""
    return struct.Struct("<Q8x" if version >= 3 else "<Q")


def _string(text: str, version: int) -> bytes:
    raw = os.fsencode(text) + b"\0"
    if version >= 2:
        return _U32.pack(len(raw)) + raw
    raw += bytes(-len(raw) % 4)
    return _U32.pack(len(raw) // 4) + raw


def _section(tag: int, contents: bytes) -> bytes:
    return _SECTION.pack(tag, len(contents) // 4) + contents


def _lines(tables: ProfileTables) -> Counts:
    """The locations that have a count or targets."""
    counts, targets = tables.counts, tables.targets
    zeros = 0 * targets.count
    return counts.filled_from(Counts(targets.instance, targets.position, zeros, zeros))


def _encode_functions(
    tables: ProfileTables, lines: Counts, names: _NameTable, version: int
) -> bytes:
    """Each instance has its lines, each with its targets, and then the instances that it inlines.

    A body starts with its head, and an inlined instance with its location. Sizes are in words.
    """
    instances, targets = tables.instances, tables.targets.take(tables.is_target(tables.targets))
    line_of = find_rows((lines.instance, lines.position), (targets.instance, targets.position))
    bodies, inlined = tables.levels[0], slice(len(tables.levels[0]), None)
    targets_by_line = np.bincount(line_of, minlength=len(lines))
    line_size = _words(_LINE) + _words(_TARGET) * targets_by_line
    lead = np.where(instances.caller == STANDS_ALONE, _words(_head_layout(version)), 1)
    own_size = lead + _words(_INSTANCE) + reduce_by(np.add, lines.instance, line_size, len(lead))
    start, size = tables.depth_first(own_size)
    start += 1  # for the number of functions
    line_start = (start + lead + _words(_INSTANCE))[lines.instance]
    line_start += sizes_before(lines.instance, line_size)
    target_start = line_start[line_of] + _words(_LINE)
    target_start += sizes_before(line_of, np.full(len(line_of), _words(_TARGET)))

    words = np.zeros(1 + size[bodies].sum(), "<u4")

    def put(at: Column, layout: struct.Struct, *fields: Column) -> None:
        for code, values in zip(layout.format[1:], fields, strict=False):
            words[at] = values
            if code == "Q":
                words[at := at + 1] = values >> 32
            elif (values >> 32).any():
                raise OverflowError("a field of GCC's format has 32 bits")
            at = at + 1

    words[0] = len(bodies)
    put(start[bodies], _head_layout(version), instances.head[bodies])
    put(start[inlined], _U32, instances.position[inlined])
    lines_in, calls_in = (
        np.bincount(owner, minlength=len(lead))
        for owner in (lines.instance, instances.caller[inlined])
    )
    put(start + lead, _INSTANCE, names.of_instance, lines_in, calls_in)
    put(line_start, _LINE, lines.position, targets_by_line, lines.count)
    kind = np.full(len(targets), INDIRECT_CALLS)
    put(target_start, _TARGET, kind, names.of_function[targets.function], targets.count)
    return words.tobytes()


def _words(layout: struct.Struct) -> int:
    return layout.size // 4


def _encode_summary(tables: ProfileTables, hot_threshold: int) -> bytes:
    counts = np.sort(tables.counts.count.view(np.uint64))[::-1]
    running = np.cumsum(counts, dtype=float)
    heads = tables.instances.head[tables.levels[0]].view(np.uint64).tolist()
    total, largest = (min(int(running[-1]), 2**63 - 1), counts[0]) if len(counts) else (0, 0)
    rows = []
    for cutoff in CUTOFFS:
        taken = min(int(running.searchsorted(total * cutoff / 1e6)) + 1, len(counts))
        least = int(counts[taken - 1]) if taken else 0
        if hot_threshold and cutoff >= HOT_CUTOFF:
            least = hot_threshold if cutoff == HOT_CUTOFF else min(least, hot_threshold)
            taken = int(np.count_nonzero(counts >= least))
        rows.append(_SUMMARY_ROW.pack(cutoff, least, taken))
    totals = total, largest, max(heads, default=0), len(counts), len(heads), len(rows)
    return _SUMMARY.pack(SUMMARY, *totals) + b"".join(rows)


def has_magic(start: bytes) -> bool:
    return start.startswith(_MAGIC_BYTES)


def check_magic(start: bytes) -> None:
    """Raise an error unless a file that starts so is a profile."""
    if not has_magic(start):
        hint = (
            "it is a perf recording"
            if start.startswith(b"PERFILE2")
            else "its magic is wrong; `run` and `offline` make profiles"
        )
        raise ProfileFormatError(f"not an AutoFDO profile: {hint}")


def decode(data: bytes) -> AfdoFile:
    """Read a profile written by us or by create_gcov. Bytes after the functions are ignored."""
    check_magic(data)
    return _Decoder(data).read_file()


class _Decoder:
    """Every loop consumes bytes, so a false count ends at the end of the file."""

    def __init__(self, data: bytes) -> None:
        self._bytes = ByteReader(data, _cut_short)
        self._read = self._bytes.read
        _, version, _ = self._read(_HEADER)
        self._version = 1 if version == CREATE_GCOV_DEFAULT_VERSION else version
        if self._version not in (1, 2, 3):
            raise ProfileFormatError(f"profile version {version:#x} is unknown; 1 to 3 are read")
        self._names: list[Function] = []

    def read_file(self) -> AfdoFile:
        hot_threshold = self._read_summary() if self._version >= 3 else 0
        self._expect(NAMES)
        files = [self._string() for _ in range(self._u32())] if self._version >= 3 else []
        for _ in range(self._u32()):
            name = self._string()
            index = self._u32() if self._version >= 3 else NO_FILE
            file = files[index] if index < len(files) else ""
            self._names.append(Function(_CLASH_SUFFIX.sub("", name) if file else name, file))
        self._expect(FUNCTIONS)
        profile = SourceProfile()
        for _ in range(self._u32()):
            (head,) = self._read(_head_layout(self._version))
            function, instance = self._instance(depth=0)
            instance.head = head
            profile.add_function(function, instance)
        return AfdoFile(self._version, profile, hot_threshold)

    def _read_summary(self) -> int:
        rows = [self._read(_SUMMARY_ROW) for _ in range(self._expect(SUMMARY, _SUMMARY)[-1])]
        return next((least for cutoff, least, _ in rows if cutoff >= HOT_CUTOFF), 0)

    def _instance(self, depth: int) -> tuple[Function, Instance]:
        if depth > MAX_INLINE_DEPTH:
            raise ProfileFormatError(f"calls are inlined more than {MAX_INLINE_DEPTH} deep")
        name, lines, calls = self._read(_INSTANCE)
        instance = Instance()
        for _ in range(lines):
            location, targets, instance.counts[location] = self._read(_LINE)
            for _ in range(targets):
                _, callee, count = self._read(_TARGET)
                instance.add_target(location, self._name(callee).name, count)
        for _ in range(calls):
            location = self._u32()
            function, inlined = self._instance(depth + 1)
            instance.inlined[location, function] = inlined
        return self._name(name), instance

    def _name(self, index: int) -> Function:
        if index >= len(self._names):
            raise self._damaged(f"there is no name {index}")
        return self._names[index]

    def _string(self) -> str:
        size = self._u32() * (4 if self._version == 1 else 1)
        return c_string(self._bytes.take(size))

    def _expect(self, tag: int, layout: struct.Struct = _SECTION) -> tuple[int, ...]:
        values = self._read(layout)
        if values[0] != tag:
            raise self._damaged(f"no section {tag:#x}")
        return values

    def _u32(self) -> int:
        value: int = self._read(_U32)[0]
        return value

    def _damaged(self, defect: str) -> ProfileFormatError:
        return ProfileFormatError(f"damaged before byte {self._bytes.position}: {defect}")


def _cut_short(position: int, size: int) -> ProfileFormatError:
    return ProfileFormatError(f"cut short: {size} more bytes are due at byte {position}")
