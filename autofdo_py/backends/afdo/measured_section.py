"""The measured section: the source profile as it was measured, for any reader."""

import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice, repeat

import numpy as np
from numpy.typing import ArrayLike

from autofdo_py.backends.afdo.extensions import MEASURED
from autofdo_py.backends.afdo.format import MAX_INLINE_DEPTH, ProfileFormatError
from autofdo_py.profile.model import BranchCounts, Function, Instance, SourceProfile, Split
from autofdo_py.support.values import Value

VERSION = 1

_HEAD = struct.Struct("<II")  # the version, and the expanded size
_COLUMN = struct.Struct("<IB")  # the values, and the bytes in each
_SETS = "unobserved", "asm_labels", "versioned", "units"
_COLUMNS = 24 + len(_SETS)
_LATER_COLUMNS = 5, 5, 1, 3
"""Of the tables of values, calls, unseen instances and probed splits, which follow the others.

They are written up to the last that has rows.
"""
_MAX_RATIO = 1100  # just above the most that zlib can do


def encode(profile: SourceProfile) -> bytes:
    """The bytes do not depend on the order that the profile was built in."""
    strings: dict[str, int] = {}

    def numbers(texts: Iterable[str]) -> list[int]:
        return [strings.setdefault(text, len(strings)) for text in texts]

    calls = [((0, function), body) for function, body in sorted(profile.functions.items())]
    # One pass, since a large profile is far larger than the CPU's cache. Tables are flat.
    own: list[int] = []
    positions: list[int] = []
    counts: list[int] = []
    traits: list[int] = []
    splits: list[int] = []
    targets, values, direct, unseen, probed = [], [], [], [], []
    for number, ((position, _), each) in enumerate(calls):  # which grows meanwhile
        if each.inlined:
            calls += sorted(each.inlined.items())
        ordered = sorted(each.counts)
        own += position, each.line, each.head, len(each.inlined), len(ordered)
        positions += ordered
        counts += map(each.counts.__getitem__, ordered)
        traits += map(each.traits.get, ordered, repeat(0))
        for split, ways in sorted(each.splits.items()) if each.splits else ():
            if ways.probed:
                probed.append((len(splits) // 9, ways.probed, ways.probed_taken))
            splits += number, *split, *ways[:5]
        for at, callees in sorted(each.targets.items()) if each.targets else ():
            targets += [(number, at, *target) for target in sorted(callees.items()) or [("", 0)]]
        for at, seen in sorted(each.values.items()) if each.values else ():
            values += [(number, at, *value, count) for value, count in sorted(seen.items())]
        for (at, callee), count in sorted(each.calls.items()) if each.calls else ():
            direct.append((number, at, *numbers(callee), count))
        if each.is_unseen:
            unseen.append((number,))
    columns: list[ArrayLike] = [
        numbers([function.name for (_, function), _ in calls]),
        numbers([function.file for (_, function), _ in calls]),
        *np.array(own, np.uint64).reshape(-1, 5).T,
        positions,
        counts,
        traits,
        [target[0] for target in targets],
        [target[1] for target in targets],
        numbers(target[2] for target in targets),
        [target[3] for target in targets],
        *np.array(splits, np.uint64).reshape(-1, 9).T,
        *(numbers(sorted(getattr(profile, name))) for name in _SETS),
    ]
    later: tuple[Sequence[tuple[int, ...]], ...] = values, direct, unseen, probed
    for n, (rows, width) in enumerate(zip(later, _LATER_COLUMNS, strict=True)):
        columns += zip(*rows, strict=True) if rows else [()] * width * any(later[n:])
    text = np.frombuffer(b"".join(os.fsencode(each) + b"\0" for each in strings), np.uint8)
    body = _pack_column(text) + b"".join(map(_pack_column, columns))
    return _HEAD.pack(VERSION, len(body)) + zlib.compress(body)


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
    array = np.ascontiguousarray(values, "<u8")
    width = max(1, (int(array.max(initial=0)).bit_length() + 7) // 8)
    return _COLUMN.pack(len(array), width) + array.view(np.uint8).reshape(-1, 8).T[:width].tobytes()


def _columns(body: bytes) -> Iterator[list[int]]:
    at = 0
    while at < len(body):
        length, width = _COLUMN.unpack_from(body, at)
        if not 0 < width <= 8:
            raise ValueError(f"a column is {width} bytes wide")
        planes = np.frombuffer(body, np.uint8, length * width, at + _COLUMN.size)
        values = np.zeros((length, 8), np.uint8)
        values[:, :width] = planes.reshape(width, length).T
        yield values.view("<u8").ravel().tolist()
        at += _COLUMN.size + len(planes)


def _read_profile(found: Iterator[list[int]]) -> SourceProfile:
    known = list(islice(found, _COLUMNS))
    if len(known) < _COLUMNS:
        raise ValueError("it is cut short")
    columns = iter(known)
    strings = [os.fsdecode(each) for each in bytes(next(columns)).split(b"\0")]
    names, files, call_positions, lines, heads, callees, sizes = islice(columns, 7)
    positions, counts, traits = islice(columns, 3)
    instances = []
    for line, head, size, end in zip(lines, heads, sizes, accumulate(sizes), strict=True):
        own = positions[end - size : end]
        instances.append(
            instance := Instance(head, dict(zip(own, counts[end - size : end], strict=True)))
        )
        instance.line = line
        instance.traits = {at: n for at, n in zip(own, traits[end - size : end], strict=True) if n}

    functions = [Function(strings[n], strings[f]) for n, f in zip(names, files, strict=True)]
    roots = len(instances) - sum(callees)
    profile = SourceProfile(dict(zip(functions[:roots], instances[:roots], strict=True)))
    depths = [0] * roots
    for number, (caller, children) in enumerate(zip(instances, callees, strict=True)):
        # Callees come after their caller, so a false number runs out of depths.
        if depths[number] > MAX_INLINE_DEPTH:
            raise ValueError(f"calls are inlined more than {MAX_INLINE_DEPTH} deep")
        for child in range(len(depths), len(depths) + children):
            caller.inlined[call_positions[child], functions[child]] = instances[child]
        depths += [depths[number] + 1] * children

    for number, at, name, count in zip(*islice(columns, 4), strict=True):
        instances[number].targets.setdefault(at, {}).update(
            {strings[name]: count} if strings[name] else {}
        )
    values, calls, unseen, probed = [zip(*islice(found, n), strict=True) for n in _LATER_COLUMNS]
    probes = {split: numbers for split, *numbers in probed}
    for split, (number, *row, inferred) in enumerate(zip(*islice(columns, 9), strict=True)):
        seen, seen_taken = probes.get(split, (0, 0))
        instances[number].splits[Split._make(row[:3])] = BranchCounts._make(
            (*row[3:], bool(inferred), seen, seen_taken)
        )
    for name, column in zip(_SETS, columns, strict=True):
        setattr(profile, name, {strings[number] for number in column})
    for number, at, kind, value, count in values:
        instances[number].values.setdefault(at, {})[Value(kind, value)] = count
    for number, at, name, file, count in calls:
        instances[number].calls[at, Function(strings[name], strings[file])] = count
    for (number,) in unseen:
        instances[number].is_unseen = True
    return profile
