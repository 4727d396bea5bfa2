"""From raw sums to address counts.

Modules, events and the depth of a full stack are only known when the recording ends. Rounding
the weights then, and only once, also makes them independent of how the work was divided.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from autofdo_py.samples.address_spaces import ANONYMOUS, COPY, FIRST_FILE, UNMAPPED
from autofdo_py.samples.address_tables import CONTEXT_SHIFT, LOW_MASK
from autofdo_py.samples.counts import (
    WEIGHT_SCALE,
    AddressCounts,
    CountTable,
    Event,
    Module,
    RecordingCounts,
)
from autofdo_py.samples.events import logical_events
from autofdo_py.samples.modules import MappedFile, identify
from perfparse.abi import Field
from perfparse.attrs import Attr
from perfparse.errors import damaged
from perfparse.header import Header
from perfparse.sideband import Losses

ARM64_LINK_REGISTER = 30

_SKIPPED = {
    "guest": "{} samples in virtual machines were left out; to use them, record inside the guest",
    "samples": "{} samples belong to no known event and were left out",
    "trace": "the recording's hardware trace was left out; "
    "perf inject --itrace=i1000il --strip turns it into branch stacks",
}


def reads_link_register(attr: Attr) -> bool:
    """Whether the samples hold the register that is LR if the machine is AArch64."""
    has_registers = attr.sample_type & Field.REGS_USER
    return bool(has_registers and attr.sample_regs_user >> ARM64_LINK_REGISTER & 1)


@dataclass(frozen=True)
class RawCounts:
    """One worker's share of a recording. All workers have the same header and files."""

    header: Header
    files: dict[int, MappedFile]
    tables: dict[str, CountTable]
    stack_depths: Counter[int]
    """The deepest branch stack of each attr."""
    losses: Losses
    skipped: Counter[str]

    def __add__(self, other: RawCounts) -> RawCounts:
        return replace(
            self,
            tables={name: table + other.tables[name] for name, table in self.tables.items()},
            stack_depths=self.stack_depths | other.stack_depths,
            losses=self.losses.plus(other.losses),
            skipped=self.skipped + other.skipped,
        )

    def finish(self, warnings: list[str]) -> RecordingCounts:
        """Name the modules and events, and turn sums of periods into weights."""
        depths = [self.stack_depths[index] for index in range(len(self.header.attrs))]
        events = logical_events(self.header, depths)
        samples: Counter[Event] = Counter()
        in_no_file: Counter[int] = Counter()
        parts: dict[tuple[int, int], dict[str, CountTable]] = defaultdict(dict)
        for name, table in self.tables.items():
            for attr_index, file, part in _split(table):
                if name == "addresses":
                    samples[events[attr_index]] += int(part["samples"].sum())
                if file < FIRST_FILE:
                    in_no_file[file] += int(part["samples"].sum())
                elif name != "callers" or self._callers_are_real(attr_index):
                    parts[attr_index, file][name] = part
        return RecordingCounts(
            self._by_module(parts, events),
            samples,
            self.losses.lost,
            in_no_file[UNMAPPED],
            in_no_file[ANONYMOUS],
            self.losses.throttles,
            warnings + [_SKIPPED[what].format(n) for what, n in sorted((+self.skipped).items())],
        )

    def _callers_are_real(self, attr_index: int) -> bool:
        """Whether the machine keeps return addresses where they were looked for."""
        from_register = reads_link_register(self.header.attrs[attr_index])
        machines = ("aarch64", "arm64") if from_register else ("x86_64",)
        return self.header.architecture in (*machines, None)

    def _by_module(
        self, parts: dict[tuple[int, int], dict[str, CountTable]], events: list[Event]
    ) -> dict[tuple[Module, Event], AddressCounts]:
        modules = identify(self.files, self.header.build_ids)
        total: dict[tuple[Module, Event], AddressCounts] = {}
        for (attr_index, file), tables in sorted(parts.items()):
            depth = max(self.stack_depths[attr_index], 1)
            shares = {"ranges": depth - 1, "branches": depth}
            counts = AddressCounts(
                _samples_touching(tables, depth),
                frozenset(self.files[file & ~COPY].extents),
                **{name: _weighted(table, shares.get(name, 1)) for name, table in tables.items()},
            )
            key = replace(modules[file & ~COPY], is_copy=file >= COPY), events[attr_index]
            total[key] = total[key] + counts if key in total else counts
        return total


def _split(table: CountTable) -> Iterator[tuple[int, int, CountTable]]:
    """Yield the rows of each attr and file, without that first key."""
    owners, firsts = np.unique(table.keys[:, 0], return_index=True)
    for owner, first, after in zip(
        owners.tolist(), firsts, [*firsts[1:], len(table)], strict=False
    ):
        columns = {name: column[first:after] for name, column in table.columns.items()}
        part = CountTable(table.keys[first:after, 1:], columns)
        yield owner >> CONTEXT_SHIFT, owner & LOW_MASK, part


def _samples_touching(tables: dict[str, CountTable], depth: int) -> int:
    totals = Counter({name: int(table["samples"].sum()) for name, table in tables.items()})
    return max(totals["addresses"], -(-totals["branches"] // depth))


def _weighted(table: CountTable, shares: int) -> CountTable:
    """Scale the table's sums of periods, in place, giving each row one share of its sample's."""
    for name in table.columns.keys() & {"weight", "not_taken_weight"}:
        periods = table[name]
        if (periods.view(np.uint64) >= 2**62 // WEIGHT_SCALE).any():
            raise damaged("its periods add up to more than 2^56 events at one address")
        table.columns[name] = (periods * WEIGHT_SCALE + shares // 2) // shares
    return table
