"""Turning samples into accesses to data: from PEBS, from SPE, or from a timer's registers."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autofdo_py.memprof.collect.address_candidates import AddressCandidates, CandidateFinder, Role
from autofdo_py.memprof.collect.allocation_log import Numbers, Records
from autofdo_py.memprof.collect.code_places import CodePlaces
from autofdo_py.memprof.mem_info import AccessSource
from autofdo_py.samples.aggregation import ARM64_LINK_REGISTER, reads_link_register
from autofdo_py.samples.processes import SpeAttribution
from perfparse.abi import Field
from perfparse.chunks import Indices, Words
from perfparse.header import Attr, Header
from perfparse.ordering import Step
from perfparse.sample_records import Samples
from perfparse.sideband import context_switches
from perfparse.spe import spe_batches
from pmu.sample_sources import STACK_WORDS, USER_REGISTERS

ACCESS = np.dtype(
    [
        ("pid", "u4"),
        ("role", "u1"),
        ("time", "i8"),
        ("address", "i8"),
        ("sample", "i8"),  # its number, as one sample can give many addresses
        ("likely", "f4"),  # how many accesses the sample stands for
        ("at_most", "f4"),
    ],
    align=True,
)

# A timer measures time: an access takes about 1 ns from the nearest cache, and 10 from far off.
_LIKELY_ACCESSES_PER_NS, _MOST_ACCESSES_PER_NS = 0.1, 1.0
_BYTES_PER_ACCESS = 8

ADDRESS_MASK = (1 << 48) - 1
"""Removes the tag or authentication code that AArch64 keeps in a pointer's high bits."""
UNSEEN_SAMPLES = 3
"""Where no sample was seen, an expected count above this is ruled out at 95% (rule of three)."""

# Accesses per unit of time, relative to ordinary code. Vector code moves more words, while time
# that is spent at the edge of a page probably went to a page fault.
_VECTOR_RATE, _RATE_AT_PAGE_EDGE = 4, 0.25
_PAGE, _PAGE_EDGE = 4096, 128
_LOWEST_HEAP_ADDRESS = 1 << 16


class AccessReader:
    """Turns the samples that are about data into ACCESS records."""

    def __init__(self, places: CodePlaces, machine: str) -> None:
        self.sources = AccessSource(0)
        self._attribution = SpeAttribution(places.processes)
        self.registers = RegisterReader(places, machine)
        self._samples_seen = 0
        self.accesses_per_sample = 0.0
        """The most accesses that a sample of ordinary code stands for."""

    def read(self, header: Header, step: Step) -> list[Records]:
        """Call it once the step's changes to mappings are known."""
        for attr in header.attrs:
            if source := _source_of(header, attr):
                self.sources |= source
                per_event = _MOST_ACCESSES_PER_NS if source is AccessSource.REGISTERS else 1
                self.accesses_per_sample = max(
                    self.accesses_per_sample, attr.sample_period * per_event
                )
        accesses = self._from_spe(header, step) if AccessSource.SPE in self.sources else []
        for samples, times in step.samples:
            source = _source_of(header, samples.attr)
            if source is AccessSource.PEBS:
                addresses = samples.data_addresses()
                accesses.append(
                    self._at_addresses(samples.pids(), times, addresses, samples.periods())
                )
            elif source is AccessSource.REGISTERS:
                accesses.append(self._from_registers(samples, times))
        return accesses

    def from_transfers(self, events: Records) -> Records:
        """The accesses that system calls made."""
        counts = events["size"] / _BYTES_PER_ACCESS
        return self._at_addresses(events["pid"], events["time"], events["address"], counts)

    def _from_spe(self, header: Header, step: Step) -> list[Records]:
        self._attribution.add_switches(context_switches(step.chunk, header))
        accesses = []
        for batch in spe_batches(step.aux.payloads):
            addresses = batch.records.data_address[batch.rows]
            if (kept := addresses != 0).any():
                batch = batch._replace(rows=batch.rows[kept], pieces=batch.pieces[kept])
                owners = self._attribution.pids_and_times(batch, step.aux, header.time_conversion)
                accesses.append(
                    self._at_addresses(*owners, addresses[kept], self.accesses_per_sample)
                )
        return accesses

    def _at_addresses(
        self, pids: Words, times: Words, addresses: Words, counts: ArrayLike
    ) -> Records:
        accesses = self._new_accesses(pids, times)
        accesses["role"], accesses["address"] = Role.ACCESSED, addresses & ADDRESS_MASK
        accesses["likely"] = accesses["at_most"] = counts
        return accesses

    def _from_registers(self, samples: Samples, times: Words) -> Records:
        found = self.registers.read(samples, times)
        accesses = self._new_accesses(samples.pids(), times).take(found.samples)
        accesses["role"], accesses["address"] = found.roles, found.addresses
        accesses["likely"] = found.rates * samples.attr.sample_period * _LIKELY_ACCESSES_PER_NS
        accesses["at_most"] = found.rates * self.accesses_per_sample
        return accesses

    def _new_accesses(self, pids: Words, times: Words) -> Records:
        accesses = np.zeros(len(pids), ACCESS)
        accesses["pid"], accesses["time"] = pids, times
        accesses["sample"] = np.arange(len(pids)) + self._samples_seen
        self._samples_seen += len(pids)
        return accesses


def _source_of(header: Header, attr: Attr) -> AccessSource | None:
    if header.is_spe(attr):
        return AccessSource.SPE
    if attr.sample_type & Field.ADDR:
        return AccessSource.PEBS
    # A sample of code records one register at most.
    return AccessSource.REGISTERS if attr.sample_regs_user.bit_count() > 1 else None


class _SampledAddresses(NamedTuple):
    """Any number of rows for each sample."""

    samples: Numbers
    addresses: Numbers
    roles: Numbers
    rates: NDArray[np.float64]
    """Accesses in a given time, as a multiple of those in ordinary code."""


class RegisterReader:
    """Computes data addresses from the registers and stack words in timer samples."""

    def __init__(self, places: CodePlaces, machine: str) -> None:
        self._places = places
        self._finder = CandidateFinder(machine)
        mask = USER_REGISTERS[machine]
        self._numbers = [number for number in range(mask.bit_length()) if mask >> number & 1]
        self._tables: dict[int, Numbers] = {}
        self._outside_loops: set[int] = set()
        self._untraced_loads: dict[int, int] = {}
        self._samples_at: Counter[int] = Counter()
        self._earlier_values = np.empty(0, np.int64)

    def read(self, samples: Samples, times: Words) -> _SampledAddresses:
        registers = np.array([*map(samples.user_register, self._numbers), np.zeros_like(times)])
        stack = np.array([samples.user_stack_word(index) for index in range(STACK_WORDS)])
        link = [registers[ARM64_LINK_REGISTER]] if reads_link_register(samples.attr) else []
        code = np.array([samples.ips(), *link, *stack]).T & np.uint64(ADDRESS_MASK)
        decoded = self._decoded(self._places.locate(samples.pids(), times, code), registers)
        changing = self._changing_pointers(np.concatenate([registers, stack]))
        rows, addresses, roles, is_wide = np.concatenate([decoded, changing], axis=1)
        is_at_edge = (addresses + _PAGE_EDGE) % _PAGE < 2 * _PAGE_EDGE
        rates = np.select([is_at_edge, is_wide != 0], [_RATE_AT_PAGE_EDGE, _VECTOR_RATE], 1)
        return _SampledAddresses(rows, addresses, roles, rates)

    def untraced_samples(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """Bound the samples that one untraced load may hide, for blocks of each sampling weight.

        A sample taken after a load that overwrote its address register does not show the address,
        but one taken before it does.
        """
        counted = self._samples_at
        pairs = [(counted[after], counted[load]) for after, load in self._untraced_loads.items()]
        after, before = np.array([(0, 0), *pairs]).T
        unexplained = after * UNSEEN_SAMPLES / np.maximum(before, UNSEEN_SAMPLES)
        samples: NDArray[np.float64] = np.minimum(weights * unexplained.max(), after.max())
        return samples

    def _decoded(self, places: Numbers, registers: Words) -> Numbers:
        """The addresses that the sampled code uses; outside a loop, also those of its caller's."""
        own, returns = places[:, 0], places[:, 1:]
        self._samples_at.update(own.tolist())
        found = [self._evaluated(own, np.arange(len(own)), registers)]
        callers = returns[np.arange(len(own)), (returns != 0).argmax(axis=1)]
        is_outside_loop = np.array([place in self._outside_loops for place in own.tolist()])
        if len(rows := np.flatnonzero(is_outside_loop & (callers != 0))):
            found.append(self._evaluated(-callers[rows], rows, registers))
        return np.concatenate(found, axis=1)

    def _evaluated(self, places: Numbers, samples: Numbers, registers: Words) -> Numbers:
        distinct, inverse = np.unique(places, return_inverse=True)
        tables = [self._table(place) for place in distinct.tolist()]
        ends = np.cumsum(sizes := np.array([len(table) for table in tables]))
        owners, candidates = expand((ends - sizes)[inverse], ends[inverse])
        base, scaled, scale, offset, roles, is_wide = np.concatenate(tables)[candidates].T
        rows, values = samples[owners], registers.view(np.int64)
        addresses = values[base, rows] + values[scaled, rows] * scale + offset & ADDRESS_MASK
        columns = np.array([rows, addresses, roles, is_wide])
        return columns.compress(addresses >= _LOWEST_HEAP_ADDRESS, axis=1)

    def _changing_pointers(self, words: Words) -> Numbers:
        """Values that only one sample has. A pointer in use keeps changing; a stale one recurs."""
        values = words.view(np.int64).T.ravel() & ADDRESS_MASK
        distinct, firsts = np.unique(values, return_index=True)
        lasts = len(values) - 1 - np.unique(values[::-1], return_index=True)[1]
        rows = firsts // len(words)
        kept = (rows == lasts // len(words)) & (distinct >= _LOWEST_HEAP_ADDRESS)
        kept &= ~np.isin(distinct, self._earlier_values, assume_unique=True)
        self._earlier_values = distinct
        roles = np.full_like(rows, Role.CANDIDATE)
        return np.array([rows, distinct, roles, np.zeros_like(rows)]).compress(kept, axis=1)

    def _table(self, place: int) -> Numbers:
        """A row for each address to work out. A negative place is that of a return address."""
        if place not in self._tables:
            found = self._candidates(place)
            rows = [(*operand, role, found.is_wide) for operand, role in found.addresses.items()]
            self._tables[place] = np.array(rows, np.int64).reshape(-1, 6)
        return self._tables[place]

    def _candidates(self, place: int) -> AddressCandidates:
        path, offset = self._places.describe(abs(place))
        if self._places.is_shim_or_vdso(abs(place)):
            return AddressCandidates({})
        if place < 0:
            return self._finder.around_call(path, offset)
        found = self._finder.at(path, offset) if path else self._finder.for_unknown_code
        if found.untraced_load is not None:
            self._untraced_loads[place] = place - offset + found.untraced_load
        if not found.is_in_loop:
            self._outside_loops.add(place)
        return found


def expand(starts: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """Return the number of each range, repeated, beside each of its members."""
    sizes = np.maximum(ends - starts, 0)
    owners = np.arange(len(sizes)).repeat(sizes)
    return owners, np.arange(len(owners)) + (starts + sizes - np.cumsum(sizes))[owners]
