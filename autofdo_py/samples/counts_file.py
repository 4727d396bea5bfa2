"""Address counts as a file, which can be written with no debug information and converted elsewhere.

    "AFDOCNTS", u32 version, then one zlib stream of:
        u32 length, and a JSON index of that length
        the words of each table that the index lists, in its order

Integers are little-endian. A table's 64-bit words are its key columns, each as the differences
between rows, then its named columns. They are stored byte plane by byte plane, to compress well.
Readers ignore unknown keys of the index and keep unknown columns, so neither needs a new version.
Version 2 added the tables of probes, which the index lists only if they have rows.
"""

import json
import struct
import zlib
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from autofdo_py.samples.counts import (
    PROBE_TABLES,
    TABLES,
    AddressCounts,
    CountTable,
    Event,
    Module,
    RecordingCounts,
    SampleKind,
    Unit,
)
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.output_files import COUNTS, check_writable, replace_files
from autofdo_py.support.paths import StrPath
from perfparse.byte_reader import ByteReader

MAGIC = b"AFDOCNTS"
VERSION = 2
MAX_BYTES = 1 << 30
"""The limit on the contents once they are decompressed: some 30 million rows."""

_U32 = struct.Struct("<I")
_TOTALS = ("lost", "unmapped", "anonymous", "throttled", "unreadable")
_OPTIONAL_TOTALS = ("cpu_ns", "missed_ns", "left_running")  # left out when 0

_Json = dict[str, Any]
_T = TypeVar("_T")


class CountsFileError(AutofdoError):
    """The bytes are not address counts that this version can read."""


def encode_counts(counts: RecordingCounts) -> bytes:
    """Return the file's bytes. They do not depend on the order in which counts were added."""
    modules = sorted(counts.modules.items(), key=lambda item: repr(item[0]))
    index = {
        "modules": [_describe_module(*key, each) for key, each in modules],
        "events": [
            {"event": _describe_event(event), "samples": counts.samples[event]}
            for event in sorted(counts.samples, key=repr)
        ],
        "warnings": counts.warnings,
        **{name: getattr(counts, name) for name in _TOTALS},
        **{name: total for name in _OPTIONAL_TOTALS if (total := getattr(counts, name))},
    }
    text = json.dumps(index, sort_keys=True, separators=(",", ":")).encode()
    tables = [_planes(getattr(each, name)) for _, each in modules for name in TABLES]
    contents = b"".join([_U32.pack(len(text)), text, *tables])
    if len(contents) > MAX_BYTES:
        raise CountsFileError(f"the counts exceed the limit of {MAX_BYTES:,} bytes; sample less")
    return MAGIC + _U32.pack(VERSION) + zlib.compress(contents)


def decode_counts(data: bytes) -> RecordingCounts:
    """Read what `encode_counts` of this or an earlier version wrote."""
    if not data.startswith(MAGIC):
        raise CountsFileError("this is not a counts file")
    try:
        (version,) = _U32.unpack_from(data, len(MAGIC))
        if version > VERSION:
            raise CountsFileError(
                f"the counts have format version {version}, and this autofdo-py reads up to "
                f"{VERSION}; upgrade it"
            )
        return _Reader(_inflate(data[len(MAGIC) + _U32.size :])).counts()
    except (struct.error, zlib.error, ValueError, KeyError, RecursionError) as error:
        raise CountsFileError(f"the counts are damaged ({error}); copy them again") from error


def _describe_event(event: Event) -> _Json:
    return {**vars(event), "kind": event.kind.value, "unit": event.unit.value}


def _describe_module(module: Module, event: Event, counts: AddressCounts) -> _Json:
    tables: dict[str, CountTable] = {
        name: getattr(counts, name)
        for name in TABLES
        if name not in PROBE_TABLES or len(getattr(counts, name))
    }
    return {
        **vars(module),
        "build_id": module.build_id.hex() if module.build_id else None,
        "event": _describe_event(event),
        "samples": counts.samples,
        "mappings": sorted(counts.mappings),
        **{name: {"rows": len(t), "columns": list(t.columns)} for name, t in tables.items()},
    }


def _planes(table: CountTable) -> bytes:
    steps = np.diff(table.keys.T, prepend=np.uint64(0))
    words = np.vstack([steps, *(column.view(np.uint64) for column in table.columns.values())])
    return words.astype("<u8").reshape(-1, 1).view(np.uint8).T.tobytes()


def _inflate(stream: bytes) -> bytes:
    inflater = zlib.decompressobj()
    contents = inflater.decompress(stream, MAX_BYTES + 1)
    if len(contents) > MAX_BYTES:
        raise CountsFileError(f"the counts expand past the limit of {MAX_BYTES:,} bytes")
    if not inflater.eof or inflater.unused_data:
        raise ValueError("other data follows them" if inflater.eof else "they are cut short")
    return contents


class _Reader:
    """Takes the contents apart, and raises ValueError or KeyError for any fault in them."""

    def __init__(self, contents: bytes) -> None:
        self._bytes = ByteReader(
            memoryview(contents), lambda *_: ValueError("their index lists more than they hold")
        )

    def counts(self) -> RecordingCounts:
        index = _typed(json.loads(bytes(self._bytes.sized())), dict)
        modules = {
            (_module(entry), _event(entry)): self._address_counts(entry)
            for entry in _list_of(index["modules"], dict)
        }
        samples = {_event(e): _number(e["samples"]) for e in _list_of(index["events"], dict)}
        return RecordingCounts(
            modules,
            Counter(samples),
            warnings=_list_of(index["warnings"], str),
            **{name: _number(index[name]) for name in _TOTALS},
            **{name: _number(index.get(name, 0)) for name in _OPTIONAL_TOTALS},
        )

    def _address_counts(self, entry: _Json) -> AddressCounts:
        extents = (map(_number, extent) for extent in _list_of(entry["mappings"], list))
        return AddressCounts(
            _number(entry["samples"]),
            frozenset((offset, length) for offset, length in extents),
            **{
                name: self._table(_typed(entry[name], dict), shape.width)
                for name, shape in TABLES.items()
                if name in entry or name not in PROBE_TABLES
            },
        )

    def _table(self, entry: _Json, key_width: int) -> CountTable:
        rows, names = _number(entry["rows"]), _list_of(entry["columns"], str)
        height = key_width + len(names)
        planes = np.frombuffer(self._bytes.take(8 * height * rows), np.uint8)
        words = planes.reshape(8, height * rows).T.copy().view("<u8").reshape(height, rows)
        columns = words[key_width:].astype(np.int64)
        if (columns < 0).any():
            raise ValueError("a count is negative")
        keys = words[:key_width].cumsum(axis=1).T
        return CountTable(keys, dict(zip(names, columns, strict=True)))


def _module(entry: _Json) -> Module:
    path, inode, anchor = _typed(entry["path"], str), entry["inode"], entry["anchor_symbol"]
    if "\0" in path:
        raise ValueError("a path has a NUL")
    if inode is not None:
        major, minor, number, generation = map(_number, _typed(inode, list))
        inode = major, minor, number, generation
    build_id = bytes.fromhex(_typed(entry["build_id"] or "", str)) or None
    is_copy = _typed(entry.get("is_copy", False), bool)
    return Module(path, build_id, inode, None if anchor is None else _typed(anchor, str), is_copy)


def _event(entry: _Json) -> Event:
    event = _typed(entry["event"], dict)
    kind, unit = SampleKind(event["kind"]), Unit(event["unit"])
    return Event(_typed(event["name"], str), kind, unit, _typed(event["branches_only"], bool))


def _typed(value: object, expected: type[_T]) -> _T:
    if not isinstance(value, expected):
        raise ValueError(f"found {type(value).__name__} in place of {expected.__name__}")
    return value


def _list_of(value: object, expected: type[_T]) -> list[_T]:
    return [_typed(item, expected) for item in _typed(value, list)]


def _number(value: object) -> int:
    if not 0 <= (number := _typed(value, int)) < 2**64:
        raise ValueError("a number is out of range")
    return number


def check_counts_output(path: StrPath) -> None:
    """Fail now, and not after the samples have been taken, if writing is bound to fail."""
    check_writable(Path(path), COUNTS)


def write_counts(counts: RecordingCounts, path: StrPath) -> None:
    """Replace a counts file atomically. A new one is private, as it names all that was run."""
    replace_files({Path(path): encode_counts(counts)}, COUNTS)
