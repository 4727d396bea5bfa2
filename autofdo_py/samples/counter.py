"""The one loop that counts, for files and for live buffers alike."""

from collections import Counter
from collections.abc import Container, Iterable

import numpy as np

from autofdo_py.samples.address_tables import NO_RANGE, Tables
from autofdo_py.samples.events import spe_event
from autofdo_py.samples.hash_table import Values
from autofdo_py.samples.processes import Processes
from autofdo_py.samples.spe_tasks import SpeAttribution
from autofdo_py.samples.totals import ARM64_LINK_REGISTER, RawCounts, reads_link_register
from perfparse.abi import Field, Record
from perfparse.auxtrace import AuxData, spe_batches
from perfparse.chunks import Words
from perfparse.header import Header
from perfparse.ordering import Step
from perfparse.samples import BranchStacks, Samples
from perfparse.sideband import Losses, context_switches, losses

MAX_PERIOD = 1 << 36
"""Longer periods, of over 20 seconds of cycles, count as this long, so that sums cannot wrap."""

_ARM64_USER_ADDRESS = np.uint64((1 << 48) - 1)  # above it may be a pointer authentication code
_RETPOLINE_MOV_BYTES = (3, 4)  # in 32-bit and in 64-bit code
_RETPOLINE_CALL_REACH = 16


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
        self._tables = Tables()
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
