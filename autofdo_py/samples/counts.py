"""Address counts: what a recording says about each module, before any DWARF is read."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.values import ValueKind

OUTSIDE = np.uint64(2**64 - 1)
"""Stands for a branch end that lies in another module, or is unknown."""

WEIGHT_SCALE = 64
"""Weights are fixed point. An int64 then holds 10^17 events a row: 500 days of one CPU's cycles."""


class CountTable:
    """Named int64 columns over sorted, unique rows of uint64 keys."""

    def __init__(self, keys: ArrayLike, columns: Mapping[str, ArrayLike] | None = None) -> None:
        """Take keys of shape (n, k) in any order, and add up the rows that share a key."""
        rows = np.asarray(keys, dtype=np.uint64)
        order = np.lexsort(rows.T[::-1])
        rows = rows[order]
        is_first = np.ones(len(rows), dtype=bool)
        is_first[1:] = (rows[1:] != rows[:-1]).any(axis=1)
        firsts = np.flatnonzero(is_first)
        self.keys: NDArray[np.uint64] = rows[firsts]
        self.columns: dict[str, NDArray[np.int64]] = {
            name: np.add.reduceat(np.asarray(values, dtype=np.int64)[order], firsts)
            for name, values in sorted((columns or {}).items())
        }

    @classmethod
    def empty(cls, key_width: int) -> Self:
        """A table without rows."""
        return cls(np.empty((0, key_width), dtype=np.uint64))

    @classmethod
    def sum(cls, tables: Iterable[CountTable]) -> CountTable:
        """Add one or more tables in a single sort."""
        tables = list(tables)
        if len(filled := [table for table in tables if len(table)]) <= 1:
            return (filled or tables)[0]
        names = {name for table in tables for name in table.columns}
        return cls(
            np.concatenate([table.keys for table in tables]),
            {name: np.concatenate([table[name] for table in tables]) for name in names},
        )

    def __getitem__(self, name: str) -> NDArray[np.int64]:
        """A column; one that is absent reads as zeros."""
        return self.columns[name] if name in self.columns else np.zeros(len(self), dtype=np.int64)

    def __len__(self) -> int:
        return len(self.keys)

    def __add__(self, other: CountTable) -> CountTable:
        return CountTable.sum([self, other])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, CountTable)
            and np.array_equal(self.keys, other.keys)
            and all(np.array_equal(self[n], other[n]) for n in {*self.columns, *other.columns})
        )

    def __repr__(self) -> str:
        return f"CountTable({self.keys!r}, {self.columns!r})"


class SampleKind(enum.Enum):
    """What one sample tells about the code that ran."""

    BRANCH_STACK = "branch stack"  # the last taken branches, with straight-line code between them
    SPE = "spe"  # one operation
    IP = "ip"  # one address


class Unit(enum.Enum):
    """What an event counts."""

    TAKEN_BRANCHES = "branches"  # also events that count every branch, taken or not
    INSTRUCTIONS = "instructions"
    CYCLES = "cycles"
    NANOSECONDS = "nanoseconds"
    OTHER = "other"


@dataclass(frozen=True)
class Event:
    """One logical event. Counts of different events are never added."""

    name: str
    kind: SampleKind
    unit: Unit
    branches_only: bool = False
    """SPE with the branch filter: instructions other than branches are never sampled."""


@dataclass(frozen=True)
class Module:
    """One file with executable mappings."""

    path: str
    build_id: bytes | None = None
    """Older recordings pad or cut it to 20 bytes, so compare with `has_build_id`."""
    inode: tuple[int, int, int, int] | None = None
    """Device major and minor, inode and generation; set only when there is no build id."""
    anchor_symbol: str | None = None
    """For the kernel, the symbol that offsets count from in place of a file's start."""
    is_copy: bool = False
    """Anonymous memory in the place of the file's code, as when that is moved to huge pages.

    It may as well be JIT code where an unloaded library was, so its addresses need checking.
    """

    @property
    def is_kernel(self) -> bool:
        """Whether this is the kernel image."""
        return self.anchor_symbol is not None

    def has_build_id(self, build_id: bytes) -> bool:
        """Whether the recorded id is this one, as far as a recording can hold it."""
        recorded = self.build_id
        return recorded is not None and recorded.ljust(20, b"\0") == build_id[:20].ljust(20, b"\0")


class KeyShape(NamedTuple):
    width: int
    offsets: int
    """How many of the keys, from the first, are places in the file."""


TABLES = {
    "addresses": KeyShape(1, 1),
    "branches": KeyShape(2, 2),
    "callers": KeyShape(2, 2),
    "ranges": KeyShape(2, 2),
    "directions": KeyShape(2, 1),
    "targets": KeyShape(2, 2),
    "values": KeyShape(3, 1),
}
"""Those of `AddressCounts`, in the order that files hold them."""
PROBE_TABLES = "directions", "targets", "values"


@dataclass(frozen=True)
class AddressCounts:
    """The samples of one event in one module, by file offset.

    In every table `samples` is a raw count. `weight / WEIGHT_SCALE` is the sum of the periods in
    `addresses` and `callers`, and for SPE. For branch stacks each period is shared among the
    ranges, or branches, of a full stack, which estimates executions if the event counts branches.
    """

    samples: int = 0
    """Samples at an address in here, or the stacks that its branches would fill, if more."""
    mappings: frozenset[tuple[int, int]] = frozenset()
    """The (file offset, length) of each executable mapping."""
    ranges: CountTable = field(default_factory=lambda: CountTable.empty(2))
    """Straight-line code by (first, last) instruction, both included."""
    branches: CountTable = field(default_factory=lambda: CountTable.empty(2))
    """Taken branches by (source, target), of which one may be OUTSIDE; also `mispredicted`."""
    addresses: CountTable = field(default_factory=lambda: CountTable.empty(1))
    """Sampled instructions; for SPE also `not_taken`, with its `_weight` and `_mispredicted`."""
    callers: CountTable = field(default_factory=lambda: CountTable.empty(2))
    """(Sampled instruction, possible return address); true only at an entry or a return.

    For branch stacks, (target or OUTSIDE, source) of what may be a branch through a retpoline.
    """
    directions: CountTable = field(default_factory=lambda: CountTable.empty(2))
    """Probed conditional jumps, by instruction and by the bit length of a burst's hits.

    It has `bursts`, `switches` of direction within them, and the `taken_weight` of the `weight`.
    """
    targets: CountTable = field(default_factory=lambda: CountTable.empty(2))
    """Probed indirect calls and jumps by (source, target or OUTSIDE)."""
    values: CountTable = field(default_factory=lambda: CountTable.empty(3))
    """Probed values by instruction, `ValueKind` and number."""

    @classmethod
    def sum(cls, parts: Sequence[AddressCounts]) -> Self:
        """Add one or more counts at once."""
        return cls(
            sum(part.samples for part in parts),
            frozenset().union(*(part.mappings for part in parts)),
            **{name: CountTable.sum(getattr(part, name) for part in parts) for name in TABLES},
        )

    @property
    def hits(self) -> int:
        """Of breakpoint probes. One gives a sample to each histogram of its site."""
        is_first = np.isin(self.values.keys[:, 1], (ValueKind.SIZE, ValueKind.DIVISOR))
        parts = (
            self.directions["samples"],
            self.targets["samples"],
            self.values["samples"][is_first],
        )
        return int(np.concatenate(parts).sum())

    def __add__(self, other: AddressCounts) -> AddressCounts:
        return AddressCounts.sum([self, other])


def rare_cycle(hits: ArrayLike, taken: ArrayLike, switches: ArrayLike) -> NDArray[np.float64]:
    """The hits from one time that a probed jump goes its rarer way to the next; inf if it has not.

    It is 1 if that way comes in runs. Those are phases, which many short bursts measure best.
    """
    rare = np.minimum(taken, np.subtract(hits, taken))
    with np.errstate(divide="ignore"):
        return np.where(rare > np.multiply(switches, 1.5), 1.0, np.divide(hits, rare))


@dataclass(frozen=True)
class RecordingCounts:
    """Everything counted in one or more recordings."""

    modules: dict[tuple[Module, Event], AddressCounts] = field(default_factory=dict)
    samples: Counter[Event] = field(default_factory=Counter)
    """Samples of the selected processes, wherever they fell."""
    lost: int = 0
    """Records that the kernel dropped."""
    unmapped: int = 0
    """Samples at an address with no known mapping."""
    anonymous: int = 0
    """Samples in memory that is no file: JIT code, the vDSO."""
    throttled: int = 0
    """Times that the kernel paused sampling because it took too long."""
    warnings: list[str] = field(default_factory=list)
    unreadable: int = 0
    """Recordings that were skipped."""
    cpu_ns: int = 0
    """The CPU time of the sampled tasks, where it was measured."""
    missed_ns: int = 0
    """The part of `cpu_ns` that could not be sampled, as its tasks ended within a period."""
    left_running: int = 0
    """Processes that went on, unsampled, after the command that started them had ended."""

    @property
    def missed_time_share(self) -> float:
        """The share of the CPU time that could not be sampled."""
        return min(self.missed_ns / self.cpu_ns, 1.0) if self.cpu_ns else 0.0

    @property
    def missed_share(self) -> float:
        """How much of the program's work may be absent. A daemon's may all be yet to come."""
        return 1.0 if self.left_running else self.missed_time_share

    def describe_losses(self) -> str:
        """The samples that no profile could use, in brackets."""
        throttled = f"; throttled {self.throttled:,} times" if self.throttled else ""
        share = self.missed_time_share
        missed = f"; up to {share:.0%} of the CPU time missed" * (share > NOTABLE_MISSED_SHARE)
        return f"({self.lost:,} lost, {self.unmapped:,} unmapped{throttled}{missed})"

    @classmethod
    def sum(cls, parts: Sequence[RecordingCounts]) -> Self:
        """Add any number of counts at once. The result does not depend on how they are grouped."""
        by_module = defaultdict(list)
        samples: Counter[Event] = Counter()
        for part in parts:
            samples += part.samples
            for key, counts in part.modules.items():
                by_module[key].append(counts)
        return cls(
            {key: AddressCounts.sum(each) for key, each in by_module.items()},
            samples,
            sum(part.lost for part in parts),
            sum(part.unmapped for part in parts),
            sum(part.anonymous for part in parts),
            sum(part.throttled for part in parts),
            list(dict.fromkeys(warning for part in parts for warning in part.warnings)),
            sum(part.unreadable for part in parts),
            sum(part.cpu_ns for part in parts),
            sum(part.missed_ns for part in parts),
            sum(part.left_running for part in parts),
        )

    def __add__(self, other: RecordingCounts) -> RecordingCounts:
        return RecordingCounts.sum([self, other])


SAMPLES_PER_BRANCH_STACK = 10
"""What a branch stack is worth, in samples of one address."""
LEAST_SAMPLES = 100
MIN_SAMPLES = {
    SampleKind.IP: LEAST_SAMPLES,
    SampleKind.SPE: LEAST_SAMPLES,
    SampleKind.BRANCH_STACK: LEAST_SAMPLES // SAMPLES_PER_BRANCH_STACK,
}
"""With fewer samples, a profile is mostly chance."""
GOOD_SAMPLES = 5_000
"""With fewer samples, code that matters may look cold."""
NOTABLE_MISSED_SHARE = 0.01
"""The user is told if more of the CPU time than this could not be sampled."""


def choose_event(samples: Counter[Event], name: str | None = None) -> Event:
    """Of the events with these samples, the named one, or the one that says most about counts."""
    if name is not None:
        known = ", ".join(sorted({event.name for event in samples}))
        exact = [event for event in samples if event.name == name]
        chosen = exact or [
            e for e in samples if name in (e.name.partition(":")[0], *e.name.split("/"))
        ]
        if not chosen:
            raise AutofdoError(f"no event named {name} has samples here; choose one of: {known}")
        samples = Counter({event: samples[event] for event in chosen})
    return max(samples, key=lambda event: (*_worth(event, samples[event]), event.name))


def _worth(event: Event, samples: int) -> tuple[bool, int]:
    """Cache misses and the like come last. Otherwise weigh samples by how much each one tells."""
    if event.kind is SampleKind.BRANCH_STACK:
        return True, samples * (1000 if event.unit is Unit.TAKEN_BRANCHES else 100)
    is_exact = event.kind is SampleKind.SPE or event.unit is Unit.INSTRUCTIONS
    return event.unit is not Unit.OTHER, samples * (10 if is_exact else 1)


def module_samples(counts: RecordingCounts, event: str | None = None) -> Counter[Module]:
    """The samples of the best event, or the named one, by module."""
    if not counts.modules:
        return Counter()
    chosen = choose_event(+counts.samples or Counter(e for _, e in counts.modules), event)
    return +Counter({m: each.samples for (m, e), each in counts.modules.items() if e == chosen})
