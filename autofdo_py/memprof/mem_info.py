"""The statistics of an allocation context (LLVM's MemInfoBlock): fields, merging, and hotness.

The rules use only arithmetic, so that they serve for single values and for columns of uint64.
"""

import operator
from collections.abc import Callable, Mapping
from enum import IntEnum, IntFlag
from itertools import zip_longest
from typing import Any, NamedTuple

Statistics = dict[str, int]
"""Unsigned 64-bit values by field name. A field that the source did not measure is absent."""

LARGEST_VALUE = (1 << 64) - 1


class Verdict(IntEnum):
    """Ordered so that the verdict of a whole is the greatest of its parts'."""

    COLD = 1
    UNKNOWN = 2
    NOT_COLD = 3


class Doubt(IntEnum):
    """Why a context that lives long enough to be cold has the verdict unknown."""

    TOO_SMALL = 1
    """Its sampled blocks could have been busy between samples, even if no sample was near."""
    SHORT_TASKS = 2
    """The same, but only because of threads or processes that ended between samples."""
    NEAR_SAMPLES = 3
    """No sample was seen to touch it, but some may have."""
    FEW_SAMPLES = 4
    """Samples touched it: too many for cold, and too few for not cold."""
    LEFT_RUNNING = 5
    """It looks cold, but a process went on after the samples ended."""
    RECORDS_LOST = 6
    """It looks cold, but its accesses may be among the records that were lost."""


class AccessSource(IntFlag):
    """Where access samples came from."""

    REGISTERS = 1
    PEBS = 2
    SPE = 4


class LuaSite(IntEnum):
    """What a LuaJIT context stands for, numbered as in its streams."""

    INTERNAL = 1
    LINE = 2
    C_FUNCTION = 3
    TRACE = 4


class Field(NamedTuple):
    """One statistic."""

    tag: int
    """Its number in files, for ever. Tags below FIRST_OWN_TAG are LLVM's."""
    name: str
    merge: Callable[[Any, Any], Any]
    """Takes the older value and the newer."""


def _min(older: Any, newer: Any) -> Any:
    return older - (older - newer) * (newer < older)


def _max(older: Any, newer: Any) -> Any:
    return older + (newer - older) * (newer > older)


def _sum(older: Any, newer: Any) -> Any:
    return older + _min(LARGEST_VALUE - older, newer)


def _older(older: Any, newer: Any) -> Any:
    return older


def _newer(older: Any, newer: Any) -> Any:
    return newer


def _total_min_max(tag: int, name: str) -> tuple[Field, ...]:
    return (
        Field(tag, f"total_{name}", _sum),
        Field(tag + 1, f"min_{name}", _min),
        Field(tag + 2, f"max_{name}", _max),
    )


HISTOGRAM_TAG = 27
"""LLVM's last field is a list, and is kept in `MemoryProfile.histograms`."""
FIRST_OWN_TAG = 256

# Sizes are in bytes and times in milliseconds.
_TABLE = (
    Field(1, "alloc_count", _sum),
    *_total_min_max(2, "access_count"),
    *_total_min_max(5, "size"),
    Field(8, "alloc_timestamp", _newer),
    Field(9, "dealloc_timestamp", _newer),
    *_total_min_max(10, "lifetime"),
    Field(13, "alloc_cpu_id", _newer),
    Field(14, "dealloc_cpu_id", _newer),
    Field(15, "num_migrated_cpu", _older),
    Field(16, "num_lifetime_overlaps", _older),
    Field(17, "num_same_alloc_cpu", _older),
    Field(18, "num_same_dealloc_cpu", _older),
    Field(19, "data_type_id", _older),
    *_total_min_max(20, "access_density"),
    *_total_min_max(23, "lifetime_access_density"),
    Field(26, "access_histogram_size", _max),
    Field(256, "verdict", _max),  # a Verdict
    # Collected by sampling. Counts, sizes and lifetimes above are then estimates of the whole.
    Field(272, "sampled_blocks", _sum),  # the allocations that were tracked
    Field(273, "tracked_byte_ms", _sum),  # size times lifetime, over those
    Field(274, "access_samples", _sum),  # samples whose data address lay in one of those
    Field(275, "pointer_samples", _sum),  # samples that loaded a pointer into one of those
    Field(276, "access_sources", operator.or_),  # AccessSource flags
    Field(277, "live_count", _sum),  # blocks that were never freed
    Field(278, "live_size", _sum),
    Field(279, "doubt", _max),  # a Doubt, or 0
    Field(280, "needed_lifetime", _max),  # for TOO_SMALL, the mean that could show it to be cold
    # LuaJIT. Its allocations are in alloc_count and total_size.
    Field(304, "lua_site", _older),  # a LuaSite
    Field(305, "realloc_count", _sum),
    Field(306, "realloc_new_size", _sum),
    Field(307, "realloc_old_size", _sum),
    Field(308, "free_count", _sum),  # frees made here, of blocks from anywhere
    Field(309, "free_size", _sum),
    Field(310, "released_count", _sum),  # blocks from here that were freed or reallocated
    Field(311, "released_size", _sum),
    Field(312, "resized_count", _sum),  # of those, the ones that were reallocated
    Field(313, "resized_size", _sum),  # their new sizes
)
FIELDS = {field.name: field for field in _TABLE}
FIELDS_BY_TAG = {field.tag: field for field in _TABLE}

# Each goes up by one if the test holds between a field of the newer block and one of the older.
_COINCIDENCES = (
    ("num_lifetime_overlaps", "alloc_timestamp", operator.lt, "dealloc_timestamp"),
    ("num_same_alloc_cpu", "alloc_cpu_id", operator.eq, "alloc_cpu_id"),
    ("num_same_dealloc_cpu", "dealloc_cpu_id", operator.eq, "dealloc_cpu_id"),
)


def verdict_of(statistics: Statistics) -> Verdict:
    """The verdict on a context; one that was never judged is unknown."""
    return Verdict(statistics.get("verdict", Verdict.UNKNOWN))


def merged(older: dict[str, Any], newer: dict[str, Any]) -> dict[str, Any]:
    """The statistics of two parts of one context.

    One of LLVM's fields that only one part has is left out: it is read against `alloc_count`,
    and accesses to some blocks, spread over all of them, would look cold. Our own fields count
    events, and stay.
    """
    whole = {}
    for name, value in (older | newer).items():
        field = FIELDS[name]
        if name in older and name in newer:
            whole[name] = field.merge(older[name], value)
        elif field.tag >= FIRST_OWN_TAG:
            whole[name] = value
    for name, of_newer, holds, of_older in _COINCIDENCES:
        if name in whole and of_newer in whole and of_older in whole:
            whole[name] = _sum(whole[name], holds(newer[of_newer], older[of_older]))
    if ("verdict" in older) != ("verdict" in newer):
        whole["verdict"] = _max(whole["verdict"], Verdict.UNKNOWN.value)
    return whole


def added_histograms(one: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    if not one:
        return other
    return tuple(_sum(*pair) for pair in zip_longest(one, other, fillvalue=0))


COLD_SECONDS = 200
"""The least mean lifetime, unless -memprof-ave-lifetime-cold-threshold sets another."""
RULE_FIELDS = "alloc_count", "total_lifetime", "total_lifetime_access_density"

# In hundredths of an access per byte and second.
_COLD_DENSITY = 5


def llvm_verdict(statistics: Mapping[str, Any], cold_seconds: int = COLD_SECONDS) -> Any:
    """Judge exact access counts by LLVM's rule: a Verdict's number, or a column of them."""
    try:
        count, lifetime, density = (statistics[name] for name in RULE_FIELDS)
    except KeyError:
        return Verdict.UNKNOWN.value
    is_cold = (density < _COLD_DENSITY * count) & (lifetime >= 1000 * cold_seconds * count)
    return Verdict.NOT_COLD.value - (Verdict.NOT_COLD - Verdict.COLD) * is_cold
