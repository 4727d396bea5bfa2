"""From perf records to per-module address counts."""

from autofdo_py.aggregate.counts import (
    OUTSIDE,
    WEIGHT_SCALE,
    AddressCounts,
    CountTable,
    Event,
    Module,
    RecordingCounts,
    SampleKind,
    Unit,
)

__all__ = [
    "OUTSIDE",
    "WEIGHT_SCALE",
    "AddressCounts",
    "CountTable",
    "Event",
    "Module",
    "RecordingCounts",
    "SampleKind",
    "Unit",
]
