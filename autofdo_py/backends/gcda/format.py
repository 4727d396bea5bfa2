"""The bytes of GCC's notes files (.gcno), which we read, and of its counts files (.gcda)."""

import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain, repeat
from typing import NamedTuple

from autofdo_py.support.errors import AutofdoError
from perfparse.byte_reader import ByteReader, c_string

NOTES_MAGIC, DATA_MAGIC = 0x67636E6F, 0x67636461
FUNCTION, BLOCKS, ARCS, LINES, SUMMARY = 0x01000000, 0x01410000, 0x01430000, 0x01450000, 0xA1000000
FIRST_COUNTER = 0x01A10000
ENTRY, EXIT = 0, 1  # block numbers
ON_TREE, FAKE = 1, 2
_SLOTS = 4
_PAIR = struct.Struct("=II")


class UnknownGraphError(AutofdoError):
    """What GCC said of a unit's control flow is not in a form that we know."""


class CounterKind(IntEnum):
    """As numbered in gcov-counter.def."""

    ARCS = 0
    INTERVAL = 1
    POW2 = 2
    TOPN = 3
    INDIRECT_CALL = 4
    AVERAGE = 5
    IOR = 6


class Arc(NamedTuple):
    source: int
    target: int
    flags: int
    """An arc that is not ON_TREE has a counter. A FAKE one stands for a call that does not return,
    or for half of an abnormal edge such as a computed goto."""


@dataclass
class FunctionNotes:
    ident: int
    checksums: tuple[int, ...]
    linkage_name: str
    """Without the star that GCC puts before a name that the source gave with `asm`."""
    path: str
    line: int
    blocks: int = 0
    arcs: list[Arc] = field(default_factory=list)
    lines: dict[int, list[int]] = field(default_factory=dict)
    """The distinct lines of each block, in order, if they were asked for."""


class Notes(NamedTuple):
    version: int
    functions: list[FunctionNotes]
    folder: str
    """The compiler's working folder."""


def release_of(version: int) -> int:
    """The version of a file reads `B22*` for GCC 12.2."""
    tens, units, _, _ = version.to_bytes(4)
    return 10 * (tens - ord("A")) + units - ord("0")


def _length_unit(version: int) -> int:
    """Lengths count words before GCC 12, and then bytes."""
    return 1 if release_of(version) >= 12 else 4


def read_notes(data: bytes, with_lines: bool = False) -> Notes:
    reader = ByteReader(data, lambda at, _: UnknownGraphError(f"GCC's notes end at byte {at}"), "=")
    magic, version, _stamp = reader.unpack("III")
    if magic != NOTES_MAGIC:
        raise UnknownGraphError("GCC's notes file has the wrong magic")
    unit = _length_unit(version)

    def string() -> str:
        return c_string(reader.take(unit * reader.unpack("I")[0]))

    reader.take(4 * (unit == 1))  # a checksum
    folder = string()
    reader.take(4)
    functions: list[FunctionNotes] = []
    while reader.remaining >= 8:
        tag, length = reader.read(_PAIR)
        end = reader.position + unit * length
        if tag == FUNCTION:
            ident, checksums = reader.unpack("I")[0], reader.unpack("II")
            name, _artificial, path = string().removeprefix("*"), reader.unpack("I"), string()
            functions.append(FunctionNotes(ident, checksums, name, path, *reader.unpack("I")))
        elif tag == BLOCKS and functions:
            (functions[-1].blocks,) = reader.unpack("I")
        elif tag == ARCS and functions:
            source, *ways = memoryview(reader.take(unit * length)).cast("I")
            functions[-1].arcs += map(Arc, repeat(source), ways[::2], ways[1::2])
        elif tag == LINES and functions and with_lines:
            lines = functions[-1].lines.setdefault(reader.unpack("I")[0], [])
            while reader.position < end:
                if line := reader.unpack("I")[0]:
                    lines.append(line)
                else:
                    string()  # the file of the lines that follow
        reader.take(end - reader.position)
    return Notes(version, functions, folder)


Counters = dict[CounterKind, list[int]]
"""A TOPN or INDIRECT_CALL site has its executions, a number of values, and each with its count."""


def _in_fixed_slots(counters: list[int]) -> list[int]:
    """GCC 10 has four slots for the values of each site, and divides their counts by that number.

    It ignores a kind of counter that is not there for exactly the function's sites.
    """
    slots, rest = [], iter(counters)
    for executions in rest:
        pairs = [(next(rest), _SLOTS * next(rest)) for _ in range(next(rest))]
        slots += [executions, *chain(*(pairs + [(0, 0)] * _SLOTS)[:_SLOTS])]
    return slots


def encode_counts(
    version: int, largest: int, functions: Iterable[tuple[FunctionNotes, Counters]]
) -> bytes:
    """A file of one run. GCC's hot threshold is a share of the program's `largest` count."""
    unit = _length_unit(version)

    def record(tag: int, contents: bytes) -> bytes:
        return struct.pack("=II", tag, len(contents) // unit) + contents

    stamp_and_checksum = bytes(8 if unit == 1 else 4)
    parts = [struct.pack("=II", DATA_MAGIC, version), stamp_and_checksum]
    parts.append(record(SUMMARY, struct.pack("=II", 1, largest)))
    for function, counters in functions:
        parts.append(record(FUNCTION, struct.pack("=III", function.ident, *function.checksums)))
        for kind, given in sorted(counters.items()):
            has_values = kind in (CounterKind.TOPN, CounterKind.INDIRECT_CALL)
            values = _in_fixed_slots(given) if has_values and release_of(version) <= 10 else given
            halves = [half for value in values for half in (value & 0xFFFFFFFF, value >> 32)]
            parts.append(
                record(FIRST_COUNTER + (kind << 17), struct.pack(f"={len(halves)}I", *halves))
            )
    return b"".join([*parts, bytes(4)])


def public_ident(linkage_name: str) -> int:
    """GCC's number for a function that other units can call: a CRC of its name, top bit first."""
    crc = 0
    for byte in os.fsencode(linkage_name) + b"\0":
        crc ^= byte << 24
        for _ in range(8):
            crc = (crc << 1 ^ 0x04C11DB7 * (crc >> 31)) & 0xFFFFFFFF
    return crc & 0x7FFFFFFF or 1
