"""From samples to address counts: the one loop that counts, for files and live buffers alike."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from autofdo_py.samples.address_spaces import ANONYMOUS, COPY, FIRST_FILE, UNMAPPED
from autofdo_py.samples.address_tables import CONTEXT_SHIFT, LOW_MASK, NO_RANGE, AddressTables
from autofdo_py.samples.counts import (
    WEIGHT_SCALE,
    AddressCounts,
    CountTable,
    Event,
    Module,
    RecordingCounts,
)
from autofdo_py.samples.events import logical_events, spe_event
from autofdo_py.samples.hash_table import Values
from autofdo_py.samples.mapped_files import MappedFile, identify
from autofdo_py.samples.processes import Processes, SpeAttribution
from perfparse.abi import Field, Record
from perfparse.chunks import Words
from perfparse.errors import damaged
from perfparse.header import Attr, Header
from perfparse.ordering import Step
from perfparse.sample_records import BranchStacks, Samples
from perfparse.sideband import Losses, context_switches, losses
from perfparse.spe import AuxData, spe_batches

MAX_PERIOD = 1 << 36
"""Longer periods, of over 20 seconds of cycles, count as this long, so that sums cannot wrap."""

_ARM64_USER_ADDRESS = np.uint64((1 << 48) - 1)  # above it may be a pointer authentication code
_RETPOLINE_MOV_BYTES = (3, 4)  # in 32-bit and in 64-bit code
_RETPOLINE_CALL_REACH = 16

ARM64_LINK_REGISTER = 30

_SKIPPED = {
    "guest": "{} samples in virtual machines were left out; to use them, record inside the guest",
    "samples": "{} samples belong to no known event and were left out",
    "trace": "the recording's hardware trace was left out; "
    "perf inject --itrace=i1000il --strip turns it into branch stacks",
}


class StepCounter:
    """Follows the processes through every step, and counts the samples of those it is told to."""

    def __init__(
        self,
        header: Header,
        pids: Iterable[int] = (),
        comms: Iterable[str] = (),
        uncounted_attrs: Container[int] = (),
    ) -> None:
        self._header = header
        self._uncounted_attrs = uncounted_attrs
        self._processes = Processes(pids, comms)
        self._attribution = SpeAttribution(self._processes)
        self._tables = AddressTables()
        self._stack_depths: Counter[int] = Counter()
        self._losses = Losses()
        self._skipped: Counter[str] = Counter()

    def process(self, step: Step, *, count: bool = True) -> None:
        """Apply a step's changes and, unless another worker does, count its samples."""
        self._processes.apply(step.changes)
        spe_index = self._header.spe_attr_index()
        if spe_index is not None:
            self._attribution.add_switches(context_switches(step.chunk, self._header))
        if count:
            self._losses = self._losses.plus(losses(step.chunk))
            known = sum(len(samples) for samples, _ in step.samples)
            self._skipped["samples"] += len(step.chunk.rows_of(Record.SAMPLE)) - known
            for samples, times in step.samples:
                if samples.attr_index not in self._uncounted_attrs:
                    self._count_samples(samples, times)
            if spe_index is None:
                self._skipped["trace"] += len(step.aux.payloads)
            else:
                self._count_spe(spe_index, step.aux)
        self._processes.forget_before(step.oldest_needed)

    def raw_counts(self) -> RawCounts:
        """Return all that was counted, after the last step."""
        return RawCounts(
            self._header,
            self._processes.file_table.files,
            self._tables.by_file(),
            self._stack_depths,
            self._losses,
            self._skipped,
        )

    def _contexts(self, attr_index: int, pids: Words, times: Words) -> Words:
        self._tables.prepare(self._processes.kernel)
        return self._tables.contexts(attr_index, *self._processes.spaces_at(pids, times))

    def _count_samples(self, samples: Samples, times: Words) -> None:
        contexts = self._contexts(samples.attr_index, samples.pids(), times)
        in_guest = samples.in_guest()
        self._skipped["guest"] += int(np.count_nonzero(contexts[in_guest]))
        contexts[in_guest] = 0
        ips, periods = samples.ips(), _bounded(samples.periods())
        self._tables.add_addresses(contexts, ips, periods)
        if (returns := _return_addresses(samples)) is not None:
            self._tables.add_callers(contexts, ips, returns, periods)
        for stacks in samples.branch_stacks():
            self._stack_depths |= Counter({samples.attr_index: int(stacks.depths.max())})
            retired = stacks.without_wrong_path()
            tags = _range_lengths(retired, samples.attr.has_branch_history)
            self._count_retpolines(contexts, retired, tags)
            tags += tags
            tags += retired.mispredicted()
            tags += contexts[retired.samples].repeat(retired.depths)
            weights = periods[retired.samples].repeat(retired.depths)
            self._tables.add_edges(tags, retired.sources, retired.targets, weights)

    def _count_retpolines(self, contexts: Words, stacks: BranchStacks, lengths: Words) -> None:
        """Keep the two ends of each passage through what looks like an x86 retpoline.

        All the indirect branches of a program share a few retpolines, so once single branches are
        added up, nothing tells which went where. A passage is three branches: one to the retpoline,
        its first instruction, which calls a few bytes ahead, and a return after one `mov`.
        """
        hops = np.flatnonzero(lengths[1:] == 0) + 1
        hops = hops[np.isin(lengths[hops - 1], _RETPOLINE_MOV_BYTES)]
        hops = hops[stacks.targets[hops] - stacks.sources[hops] <= _RETPOLINE_CALL_REACH]
        if len(hops):
            samples = np.cumsum(stacks.depths).searchsorted(hops, "right")
            own = contexts[stacks.samples][samples]
            self._tables.add_retpolines(own, stacks.sources[hops + 1], stacks.targets[hops - 1])

    def _count_spe(self, attr_index: int, aux: AuxData) -> None:
        attr = self._header.attrs[attr_index]
        period = np.array([attr.sample_period], np.uint64)
        for batch in spe_batches(aux.payloads):
            records = batch.records
            retired = records.retired[batch.rows]
            if spe_event(attr).branches_only:  # other filters may let loads and stores in too
                retired &= records.data_address[batch.rows] == 0
            batch = batch._replace(rows=batch.rows[retired], pieces=batch.pieces[retired])
            if not len(rows := batch.rows):
                continue
            pids, times = self._attribution.pids_and_times(batch, aux, self._header.time_conversion)
            contexts = self._contexts(attr_index, pids, times)
            periods = _bounded(period).repeat(len(rows))
            outcomes = records.not_taken[rows] * (np.uint8(2) + records.mispredicted[rows])
            self._tables.add_addresses(contexts + outcomes, records.pc[rows], periods)
            taken = np.flatnonzero(records.is_branch[rows] & ~records.not_taken[rows])
            rows = rows[taken]
            tags = contexts[taken] + 2 * NO_RANGE + records.mispredicted[rows]
            self._tables.add_edges(tags, records.pc[rows], records.target[rows], periods[taken])


def _bounded(periods: Words) -> Values:
    return np.minimum(np.maximum(periods, 1), MAX_PERIOD).astype(np.int64)


def _range_lengths(stacks: BranchStacks, is_history: bool) -> Words:
    """For each branch, the distance back to the target of the branch before it."""
    if not is_history:
        return np.full_like(stacks.sources, NO_RANGE)
    lengths = np.empty_like(stacks.sources)
    np.subtract(stacks.sources[:-1], stacks.targets[1:], out=lengths[:-1])
    lengths[np.cumsum(stacks.depths) - 1] = NO_RANGE
    # A range that runs backwards has wrapped around, so this drops it too.
    return np.minimum(lengths, NO_RANGE, out=lengths)


def _return_addresses(samples: Samples) -> Words | None:
    """Where each function would return to, if the sample were at its entry or at a return.

    A frame-pointer call chain is no help: at just those points it skips the caller.
    """
    if samples.attr.sample_type & Field.BRANCH_STACK:
        return None
    if reads_link_register(samples.attr):
        return samples.user_register(ARM64_LINK_REGISTER) & _ARM64_USER_ADDRESS
    if samples.attr.sample_type & Field.STACK_USER:
        return samples.user_stack_word(0)
    return None


def reads_link_register(attr: Attr) -> bool:
    """Whether the samples hold the register that is LR if the machine is AArch64."""
    has_registers = attr.sample_type & Field.REGS_USER
    return bool(has_registers and attr.sample_regs_user >> ARM64_LINK_REGISTER & 1)


@dataclass(frozen=True)
class RawCounts:
    """One worker's share of a recording. All workers have the same header and files.

    Modules, events and the depth of a full stack are only known when the recording ends. Rounding
    the weights then, and only once, also makes them independent of how the work was divided.
    """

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
