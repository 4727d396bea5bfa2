"""Working out data addresses from the registers and the stack in timer samples."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autofdo_py.memprof.collect.clues import ClueFinder, Clues, Role
from autofdo_py.memprof.collect.code_places import CodePlaces
from autofdo_py.memprof.collect.matching import Numbers, expand
from autofdo_py.samples.totals import ARM64_LINK_REGISTER, reads_link_register
from perfparse.chunks import Words
from perfparse.samples import Samples
from pmu.accesses import STACK_WORDS, USER_REGISTERS

UNTAGGED = (1 << 48) - 1
UNSEEN_SAMPLES = 3
"""With no sample seen, a rate of more than this many is ruled out at 95%."""

# Vectors move more words in the same time. At the edge of a page, the time rather went to a fault.
_WIDE_PACE, _PACE_AT_EDGE = 4, 0.25
_PAGE, _PAGE_EDGE = 4096, 128
_LOWEST_HEAP_ADDRESS = 1 << 16


class Addresses(NamedTuple):
    """Any number of rows for each sample."""

    samples: Numbers
    addresses: Numbers
    roles: Numbers
    paces: NDArray[np.float64]
    """Accesses in a given time, as a multiple of those in ordinary code."""


class RegisterReader:
    """Decodes the code at each sampled place once."""

    def __init__(self, places: CodePlaces, machine: str) -> None:
        self._places = places
        self._finder = ClueFinder(machine)
        mask = USER_REGISTERS[machine]
        self._numbers = [number for number in range(mask.bit_length()) if mask >> number & 1]
        self._tables: dict[int, Numbers] = {}
        self._outside_loops: set[int] = set()
        self._blind_loads: dict[int, int] = {}
        self._samples_at: Counter[int] = Counter()
        self._earlier_values = np.empty(0, np.int64)

    def read(self, samples: Samples, times: Words) -> Addresses:
        registers = np.array([*map(samples.user_register, self._numbers), np.zeros_like(times)])
        stack = np.array([samples.user_stack_word(index) for index in range(STACK_WORDS)])
        link = [registers[ARM64_LINK_REGISTER]] if reads_link_register(samples.attr) else []
        code = np.array([samples.ips(), *link, *stack]).T & np.uint64(UNTAGGED)
        decoded = self._decoded(self._places.locate(samples.pids(), times, code), registers)
        moving = self._moving(np.concatenate([registers, stack]))
        rows, addresses, roles, is_wide = np.concatenate([decoded, moving], axis=1)
        is_at_edge = (addresses + _PAGE_EDGE) % _PAGE < 2 * _PAGE_EDGE
        paces = np.select([is_at_edge, is_wide != 0], [_PACE_AT_EDGE, _WIDE_PACE], 1)
        return Addresses(rows, addresses, roles, paces)

    def untraced_samples(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """The most that one instruction may have had, unseen, in blocks of each weight.

        Samples after a load that overwrote its address say nothing, but those before it do.
        """
        counted = self._samples_at
        pairs = [(counted[after], counted[load]) for after, load in self._blind_loads.items()]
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
        is_brief = np.array([place in self._outside_loops for place in own.tolist()])
        if len(rows := np.flatnonzero(is_brief & (callers != 0))):
            found.append(self._evaluated(-callers[rows], rows, registers))
        return np.concatenate(found, axis=1)

    def _evaluated(self, places: Numbers, samples: Numbers, registers: Words) -> Numbers:
        distinct, inverse = np.unique(places, return_inverse=True)
        tables = [self._table(place) for place in distinct.tolist()]
        ends = np.cumsum(sizes := np.array([len(table) for table in tables]))
        owners, clues = expand((ends - sizes)[inverse], ends[inverse])
        base, scaled, scale, offset, roles, is_wide = np.concatenate(tables)[clues].T
        rows, values = samples[owners], registers.view(np.int64)
        addresses = values[base, rows] + values[scaled, rows] * scale + offset & UNTAGGED
        columns = np.array([rows, addresses, roles, is_wide])
        return columns.compress(addresses >= _LOWEST_HEAP_ADDRESS, axis=1)

    def _moving(self, words: Words) -> Numbers:
        """A pointer that differs in every sample is in use somewhere; a stale one stays put."""
        values = words.view(np.int64).T.ravel() & UNTAGGED
        distinct, firsts = np.unique(values, return_index=True)
        lasts = len(values) - 1 - np.unique(values[::-1], return_index=True)[1]
        rows = firsts // len(words)
        kept = (rows == lasts // len(words)) & (distinct >= _LOWEST_HEAP_ADDRESS)
        kept &= ~np.isin(distinct, self._earlier_values, assume_unique=True)
        self._earlier_values = distinct
        roles = np.full_like(rows, Role.SUSPECTED)
        return np.array([rows, distinct, roles, np.zeros_like(rows)]).compress(kept, axis=1)

    def _table(self, place: int) -> Numbers:
        """A row for each address to work out. A negative place is that of a return address."""
        if place not in self._tables:
            clues = self._clues(place)
            rows = [(*operand, role, clues.is_wide) for operand, role in clues.addresses.items()]
            self._tables[place] = np.array(rows, np.int64).reshape(-1, 6)
        return self._tables[place]

    def _clues(self, place: int) -> Clues:
        path, offset = self._places.describe(abs(place))
        if self._places.is_harmless(abs(place)):
            return Clues({})
        if place < 0:
            return self._finder.around_call(path, offset)
        clues = self._finder.at(path, offset) if path else self._finder.for_unknown_code
        if clues.blind_load is not None:
            self._blind_loads[place] = place - offset + clues.blind_load
        if not clues.is_in_loop:
            self._outside_loops.add(place)
        return clues
