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
from autofdo_py.aggregate.live import LiveCounter, LiveEvent
from autofdo_py.aggregate.recording import RecordingError, count_recording

__all__ = [
    "OUTSIDE",
    "WEIGHT_SCALE",
    "AddressCounts",
    "CountTable",
    "Event",
    "LiveCounter",
    "LiveEvent",
    "Module",
    "RecordingCounts",
    "RecordingError",
    "SampleKind",
    "Unit",
    "count_recording",
]
