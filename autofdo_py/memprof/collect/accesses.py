"""From samples of any kind to the data addresses that they point to."""

import numpy as np
from numpy.typing import ArrayLike

from autofdo_py.memprof.collect.clues import Role
from autofdo_py.memprof.collect.code_places import CodePlaces
from autofdo_py.memprof.collect.log import Records
from autofdo_py.memprof.collect.registers import UNTAGGED, RegisterReader
from autofdo_py.memprof.fields import AccessSource
from autofdo_py.samples.spe_tasks import SpeAttribution
from perfparse.abi import Field
from perfparse.attrs import Attr
from perfparse.auxtrace import spe_batches
from perfparse.chunks import Words
from perfparse.header import Header
from perfparse.ordering import Step
from perfparse.samples import Samples
from perfparse.sideband import context_switches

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

# A timer measures time: an access takes about 1 ns from the nearest cache, and 10 from far off.
_LIKELY_ACCESSES_PER_NS, _MOST_ACCESSES_PER_NS = 0.1, 1.0
_BYTES_PER_ACCESS = 8


class AccessReader:
    """Turns the samples that are about data into TOUCH records."""

    def __init__(self, places: CodePlaces, machine: str) -> None:
        self.sources = AccessSource(0)
        self._attribution = SpeAttribution(places.processes)
        self.registers = RegisterReader(places, machine)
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
        found = self.registers.read(samples, times)
        touches = self._new_touches(samples.pids(), times).take(found.samples)
        touches["role"], touches["address"] = found.roles, found.addresses
        touches["likely"] = found.paces * samples.attr.sample_period * _LIKELY_ACCESSES_PER_NS
        touches["at_most"] = found.paces * self.resolution
        return touches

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
