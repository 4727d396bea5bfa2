"""The measured section: the source profile as it was measured, for any reader."""

import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np
from numpy.typing import ArrayLike

from autofdo_py.backends.afdo.extensions import MEASURED
from autofdo_py.backends.afdo.format import MAX_INLINE_DEPTH, ProfileFormatError
from autofdo_py.profile.columns import Column, Groups
from autofdo_py.profile.model import Function, SourceProfile
from autofdo_py.profile.tables import (
    STANDS_ALONE,
    Calls,
    Counts,
    Instances,
    ProfileTables,
    Splits,
    Values,
)
from autofdo_py.profile.trees import tables_of, with_tables

VERSION = 1

_HEAD = struct.Struct("<II")  # the version, and the expanded size
_COLUMN = struct.Struct("<IB")  # the values, and the bytes in each
_SETS = "unobserved", "asm_labels", "versioned", "units"
_ZLIB_LEVEL = 4
_MAX_RATIO = 1100  # just above the most that zlib can do


def encode(profile: SourceProfile) -> bytes:
    """The bytes do not depend on the order that the profile was built in."""
    tables = tables_of(profile)
    instances, counts, targets, calls = (
        tables.instances,
        tables.counts,
        tables.targets,
        tables.calls,
    )
    splits, sets = tables.splits, [getattr(profile, name) for name in _SETS]
    used = tables.used_functions()
    functions = tables.functions_at(used)
    strings = sorted({*chain(*functions), *chain(*sets)})
    number = dict(zip(strings, range(len(strings)), strict=True)).__getitem__
    name, file = names = np.zeros((2, len(tables.functions)), np.int64)
    names[:, used] = np.fromiter(map(number, chain(*functions)), np.int64).reshape(-1, 2).T
    columns: list[ArrayLike] = [
        np.frombuffer(os.fsencode("\0".join([*strings, ""])), np.uint8),
        name[instances.function],
        file[instances.function],
        instances.position,
        instances.line,
        instances.head,
        np.bincount(instances.caller + 1, minlength=len(instances) + 1)[1:],
        np.bincount(counts.instance, minlength=len(instances)),
        *counts.columns[1:],
        *replace(targets, function=name[targets.function]).columns,
        *splits.columns[:-2],
        *(sorted(map(number, each)) for each in sets),
    ]
    probed = np.flatnonzero(splits.probed)
    optional = [
        tables.values.columns,
        [calls.instance, calls.position, *names[:, calls.function], calls.count],
        [np.flatnonzero(instances.is_unseen)],
        [probed, splits.probed[probed], splits.probed_taken[probed]],
    ]
    while optional and not len(optional[-1][0]):
        optional.pop()
    columns += chain(*optional)
    body = b"".join(map(_pack_column, columns))
    return _HEAD.pack(VERSION, len(body)) + zlib.compress(body, _ZLIB_LEVEL)


def decode(section: memoryview) -> SourceProfile:
    try:
        version, size = _HEAD.unpack_from(section)
        if version != VERSION:
            raise ProfileFormatError(
                f"its {MEASURED} section is of version {version}; upgrade autofdo-py"
            )
        if not 0 < size <= _MAX_RATIO * len(section):
            raise ValueError(f"it claims to expand to {size} bytes")
        return _read_profile(_columns(zlib.decompressobj().decompress(section[_HEAD.size :], size)))
    except (ValueError, IndexError, struct.error, zlib.error) as error:
        raise ProfileFormatError(f"its {MEASURED} section is damaged: {error}") from error


def _pack_column(values: ArrayLike) -> bytes:
    """All the first bytes, then all the second ones, and so on, which compresses far better."""
    array = np.ascontiguousarray(values)
    array = array.view(f"<u{array.itemsize}")
    width = max(1, (int(array.max(initial=0)).bit_length() + 7) // 8)
    planes = array.view(np.uint8).reshape(-1, array.itemsize).T[:width]
    return _COLUMN.pack(len(array), width) + planes.tobytes()


def _columns(body: bytes) -> Iterator[Column]:
    at = 0
    while at < len(body):
        length, width = _COLUMN.unpack_from(body, at)
        if not 0 < width <= 8:
            raise ValueError(f"a column is {width} bytes wide")
        planes = np.frombuffer(body, np.uint8, length * width, at + _COLUMN.size)
        values = np.zeros((length, 8), np.uint8)
        values[:, :width] = planes.reshape(width, length).T
        yield values.view("<i8").ravel()
        at += _COLUMN.size + len(planes)


def _read_profile(columns: Iterator[Column]) -> SourceProfile:
    def read(width: int, is_optional: bool = False) -> list[Column]:
        found = list(islice(columns, width))
        if is_optional and not found:
            return [np.zeros(0, np.int64)] * width
        if len(found) < width:
            raise ValueError("it is cut short")
        if len({len(column) for column in found}) > 1:
            raise ValueError("the columns of a table differ in length")
        return found

    (text,) = read(1)
    strings = os.fsdecode(text.astype(np.uint8).tobytes()).split("\0")
    functions: list[Function] = []

    def function_numbers(name: Column, file: Column) -> Column:
        same, first = Groups(name, file), len(functions)
        texts = (_looked_up(strings, each[same.first]) for each in (name, file))
        functions.extend(map(Function, *texts))
        return first + same.of_row

    name, file, position, line, head, callees, sizes = read(7)
    function = function_numbers(name, file)
    instances = Instances(_callers(callees), position, function, line, head, 0 * head)
    counted = read(3)
    counts = Counts(_owners(sizes, len(counted[0]), len(counted[0])), *counted)
    owner, position, name, count = read(4)
    targets = Calls(owner, position, len(functions) + np.arange(len(name)), count)
    functions += map(Function, _looked_up(strings, name))
    ways = read(9)
    splits = Splits(*ways, *np.zeros((2, len(ways[0])), np.int64))
    profile = SourceProfile()
    for field in _SETS:
        setattr(profile, field, set(_looked_up(strings, *read(1))))
    # The section may end before any of the other tables.
    values = Values(*read(5, is_optional=True))
    owner, position, name, file, count = read(5, is_optional=True)
    calls = Calls(owner, position, function_numbers(name, file), count)
    instances.is_unseen[read(1, is_optional=True)[0]] = 1
    probed, executions, taken = read(3, is_optional=True)
    splits.probed[probed], splits.probed_taken[probed] = executions, taken
    for table in targets, splits, values, calls:
        if (table.instance.view(np.uint64) >= len(instances)).any():
            raise ValueError("a row belongs to no instance")
    tables = ProfileTables(functions, instances, counts, splits, targets, calls, values)
    if len(tables.levels) > MAX_INLINE_DEPTH + 1:
        raise ValueError(f"calls are inlined more than {MAX_INLINE_DEPTH} deep")
    return with_tables(profile, ProfileTables.sum(tables))


def _looked_up(strings: list[str], numbers: Column) -> list[str]:
    return [strings[number] for number in numbers.view(np.uint64).tolist()]


def _owners(sizes: Column, least: int, most: int) -> Column:
    """The instance of each row, from the number of rows that each has."""
    if not least <= sizes.view(np.uint64).sum(dtype=np.float64) <= most:
        raise ValueError("its instances claim other rows than it has")
    return np.arange(len(sizes)).repeat(sizes)


def _callers(callees: Column) -> Column:
    """Bodies come first, and then the callees of each instance in turn."""
    callers = _owners(callees, 0, len(callees))
    callers = np.append(np.full(len(callees) - len(callers), STANDS_ALONE), callers)
    if (callers >= np.arange(len(callers))).any():
        raise ValueError("an instance comes before its caller")
    return callers
