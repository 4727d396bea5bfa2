"""From samples of any kind to the data addresses that they point to."""

from collections import Counter

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autofdo_py.aggregate.attribution import SpeAttribution
from autofdo_py.memprof.collect.clues import ClueFinder, Clues, Role
from autofdo_py.memprof.collect.code_places import CodePlaces
from autofdo_py.memprof.collect.log import Records
from autofdo_py.memprof.collect.matching import expand
from autofdo_py.memprof.fields import AccessSource
from perfparse.abi import Field
from perfparse.attrs import Attr
from perfparse.auxtrace import spe_batches
from perfparse.chunks import Words
from perfparse.header import Header
from perfparse.ordering import Step
from perfparse.samples import Samples
from perfparse.sideband import context_switches
from pmu.accesses import USER_REGISTERS

TOUCH = np.dtype(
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
UNTAGGED = (1 << 56) - 1
UNSEEN_SAMPLES = 3
"""With no sample seen, a rate of more than this many is ruled out at 95%."""

# A timer measures time: an access takes about 1 ns from the nearest cache, and 10 from far off.
_LIKELY_ACCESSES_PER_NS, _MOST_ACCESSES_PER_NS = 0.1, 1.0
# Vectors move more words in that time. At the edge of a page, it rather went to a fault.
_WIDE_PACE, _PACE_AT_EDGE = 4, 0.25
_BYTES_PER_ACCESS = 8
_PAGE, _PAGE_EDGE = 4096, 128
_LOWEST_HEAP_ADDRESS = 1 << 16


class AccessReader:
    """Turns the samples that are about data into TOUCH records."""

    def __init__(self, places: CodePlaces, machine: str) -> None:
        self.sources = AccessSource(0)
        self._places = places
        self._attribution = SpeAttribution(places.processes)
        self._finder = ClueFinder(machine)
        mask = USER_REGISTERS[machine]
        self._registers = [number for number in range(mask.bit_length()) if mask >> number & 1]
        self._clues: dict[int, NDArray[np.int64]] = {}
        self._blind_loads: dict[int, int] = {}
        self._samples_at: Counter[int] = Counter()
        self._samples_seen = 0
        self.resolution = 0.0
        """The most accesses that a sample of ordinary code stands for."""

    def read(self, header: Header, step: Step) -> list[Records]:
        """Call it once the step's changes to mappings are known."""
        for attr in header.attrs:
            if source := _source_of(header, attr):
                self.sources |= source
                per_event = _MOST_ACCESSES_PER_NS if source is AccessSource.REGISTERS else 1
                self.resolution = max(self.resolution, attr.sample_period * per_event)
        touches = self._from_spe(header, step) if AccessSource.SPE in self.sources else []
        for samples, times in step.samples:
            source = _source_of(header, samples.attr)
            if source is AccessSource.PEBS:
                addresses = samples.data_addresses()
                touches.append(self._exact(samples.pids(), times, addresses, samples.periods()))
            elif source is AccessSource.REGISTERS:
                touches.append(self._from_registers(samples, times))
        return touches

    def from_transfers(self, events: Records) -> Records:
        """The accesses that system calls made."""
        accesses = events["size"] / _BYTES_PER_ACCESS
        return self._exact(events["pid"], events["time"], events["address"], accesses)

    def untraced_accesses(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """The most that one instruction may have made, unseen, to blocks of each weight.

        Samples after a load that overwrote its address say nothing, but those before it do.
        """
        counted = self._samples_at
        pairs = [(counted[after], counted[load]) for after, load in self._blind_loads.items()]
        after, before = np.array([(0, 0), *pairs]).T
        unexplained = after * UNSEEN_SAMPLES / np.maximum(before, UNSEEN_SAMPLES)
        samples: NDArray[np.float64] = np.minimum(weights * unexplained.max(), after.max())
        return samples * self.resolution

    def _from_spe(self, header: Header, step: Step) -> list[Records]:
        self._attribution.add_switches(context_switches(step.chunk, header))
        touches = []
        for batch in spe_batches(step.aux.payloads):
            addresses = batch.records.data_address[batch.rows]
            if (kept := addresses != 0).any():
                batch = batch._replace(rows=batch.rows[kept], pieces=batch.pieces[kept])
                owners = self._attribution.pids_and_times(batch, step.aux, header.time_conversion)
                touches.append(self._exact(*owners, addresses[kept], self.resolution))
        return touches

    def _exact(self, pids: Words, times: Words, addresses: Words, accesses: ArrayLike) -> Records:
        touches = self._new_touches(pids, times)
        touches["role"], touches["address"] = Role.TOUCHED, addresses & UNTAGGED
        touches["likely"] = touches["at_most"] = accesses
        return touches

    def _from_registers(self, samples: Samples, times: Words) -> Records:
        pids = samples.pids()
        places = self._places.locate(pids, times, samples.ips()[:, None])[:, 0]
        distinct, inverse, repeats = np.unique(places, return_inverse=True, return_counts=True)
        self._samples_at.update(dict(zip(distinct.tolist(), repeats.tolist(), strict=True)))
        tables = [self._clues_at(place) for place in distinct.tolist()]
        ends = np.cumsum(sizes := np.array([len(table) for table in tables]))
        rows, clues = expand((ends - sizes)[inverse], ends[inverse])
        base, index, scale, offset, roles, is_wide = np.concatenate(tables)[clues].T

        values = [*map(samples.user_register, self._registers), np.zeros_like(times)]
        registers = np.array(values).view(np.int64)
        addresses = registers[base, rows] + registers[index, rows] * scale + offset & UNTAGGED
        kept = addresses >= _LOWEST_HEAP_ADDRESS
        touches: Records = self._new_touches(pids, times)[rows[kept]]
        touches["role"], touches["address"] = roles[kept], addresses[kept]
        is_at_edge = (touches["address"] + _PAGE_EDGE) % _PAGE < 2 * _PAGE_EDGE
        pace = np.select([is_at_edge, is_wide[kept] != 0], [_PACE_AT_EDGE, _WIDE_PACE], 1)
        touches["likely"] = pace * samples.attr.sample_period * _LIKELY_ACCESSES_PER_NS
        touches["at_most"] = pace * self.resolution
        return touches

    def _clues_at(self, place: int) -> NDArray[np.int64]:
        """A row for each address to work out: its operand's four numbers, role and width."""
        if place not in self._clues:
            path, offset = self._places.describe(place)
            clues = self._finder.at(path, offset) if path else self._finder.for_unknown_code
            if self._places.is_harmless(place):
                clues = Clues({})
            if clues.blind_load is not None:
                self._blind_loads[place] = place - offset + clues.blind_load
            rows = [(*operand, role, clues.is_wide) for operand, role in clues.addresses.items()]
            self._clues[place] = np.array(rows, np.int64).reshape(-1, 6)
        return self._clues[place]

    def _new_touches(self, pids: Words, times: Words) -> Records:
        touches = np.zeros(len(pids), TOUCH)
        touches["pid"], touches["time"] = pids, times
        touches["sample"] = np.arange(len(pids)) + self._samples_seen
        self._samples_seen += len(pids)
        return touches


def _source_of(header: Header, attr: Attr) -> AccessSource | None:
    if header.is_spe(attr):
        return AccessSource.SPE
    if attr.sample_type & Field.ADDR:
        return AccessSource.PEBS
    # A sample of code records one register at most.
    return AccessSource.REGISTERS if attr.sample_regs_user.bit_count() > 1 else None
