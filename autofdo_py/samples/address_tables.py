"""Counting by runtime address, and translating each distinct key to file offsets afterwards."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from autofdo_py.samples.address_spaces import (
    COPY,
    EMPTY_SPACE,
    FIRST_FILE,
    AddressSpace,
    Places,
    Translator,
)
from autofdo_py.samples.counts import OUTSIDE, CountTable
from autofdo_py.samples.hash_table import SumTable, Values
from perfparse.chunks import Indices, Words

CONTEXT_SHIFT = 32
"""The first word of a key has the context, or after translation the attr, above this bit."""
LOW_MASK = (1 << CONTEXT_SHIFT) - 1

NO_RANGE = (1 << (CONTEXT_SHIFT - 1)) - 1
"""In place of the length of the straight-line code before a branch, when that is unknown."""

_IGNORED = np.uint64(0)
_RETPOLINE = np.uint64(1)  # the tag of such a row among the callers
_MAX_UNTRANSLATED_KEYS = 200_000
_MAX_UNTRANSLATED_REGIONS = 100_000
_TRANSLATION_BATCH = 1 << 15

Sums = Mapping[str, Values]


class AddressTables:
    """The counts of all events. `weight` is the plain sum of periods here.

    A context is a number for an attr and an address space, shifted by CONTEXT_SHIFT.
    """

    def __init__(self) -> None:
        self._kernel = EMPTY_SPACE
        self._contexts: dict[tuple[int, AddressSpace], int] = {}
        self._layers: set[AddressSpace] = set()
        self._region_count = 0
        self._edges, self._addresses, self._callers = SumTable(3), SumTable(2), SumTable(3)
        self._by_file = {
            "ranges": SumTable(3),
            "branches": SumTable(3),
            "addresses": SumTable(2),
            "callers": SumTable(3),
        }

    def prepare(self, kernel: AddressSpace) -> None:
        """Make room for the next samples. This invalidates all contexts."""
        keys = len(self._edges) + len(self._addresses) + len(self._callers)
        if (
            kernel is not self._kernel
            or keys > _MAX_UNTRANSLATED_KEYS
            or self._region_count > _MAX_UNTRANSLATED_REGIONS
        ):
            self._translate()
        self._kernel = kernel

    def contexts(
        self, attr_index: int, spaces: Sequence[AddressSpace | None], indices: Indices
    ) -> Words:
        """The context of each sample, given its index in `spaces`. A None is not counted."""
        numbers = np.full(len(spaces), _IGNORED)
        for index in np.flatnonzero(np.bincount(indices)).tolist():
            if (space := spaces[index]) is not None:
                if (attr_index, space) not in self._contexts:
                    self._contexts[attr_index, space] = len(self._contexts) + 1
                    self._note_layers(space)
                numbers[index] = self._contexts[attr_index, space]
        return (numbers << np.uint64(CONTEXT_SHIFT))[indices]

    def add_addresses(self, tags: Words, ips: Words, periods: Values) -> None:
        """Count sampled instructions.

        A tag is the context, plus 2 for a branch that was not taken, plus 1 if mispredicted.
        """
        self._addresses.add([tags, ips], samples=1, weight=periods)

    def add_callers(self, contexts: Words, ips: Words, returns: Words, periods: Values) -> None:
        """Count sampled instructions together with what may be their return address."""
        self._callers.add([contexts, ips, returns], samples=1, weight=periods)

    def add_retpolines(self, contexts: Words, sources: Words, targets: Words) -> None:
        """Count branches into retpolines, each with the place where its retpoline went."""
        self._callers.add([contexts | _RETPOLINE, targets, sources], samples=1)

    def add_edges(self, tags: Words, sources: Words, targets: Words, periods: Values) -> None:
        """Count taken branches, each with the range that led to it, under a single key.

        A tag is the context, plus twice the length of the range, plus 1 if mispredicted.
        """
        self._edges.add([tags, sources, targets], samples=1, weight=periods)

    def by_file(self) -> dict[str, CountTable]:
        """Return the translated tables. Their first key is the attr above the file's number."""
        self._translate()
        contents = {name: table.contents() for name, table in self._by_file.items()}
        return {name: CountTable(keys.T, sums) for name, (keys, sums) in contents.items()}

    def _note_layers(self, space: AddressSpace) -> None:
        for layer in (space, space.older):
            if layer and layer not in self._layers:
                self._layers.add(layer)
                self._region_count += 1 + len(layer.regions)

    def _translate(self) -> None:
        translator = Translator([space for _, space in self._contexts], self._kernel)
        attrs = np.array([attr for attr, _ in self._contexts], np.uint64) << CONTEXT_SHIFT
        for table, translate in (
            (self._edges, self._translate_edges),
            (self._addresses, self._translate_addresses),
            (self._callers, self._translate_callers),
        ):
            keys, sums = table.contents()
            wanted = np.flatnonzero(keys[0] >> CONTEXT_SHIFT != _IGNORED)
            for start in range(0, len(wanted), _TRANSLATION_BATCH):
                rows = wanted[start : start + _TRANSLATION_BATCH]
                tags, *addrs = keys.take(rows, axis=1)
                spaces = (tags >> CONTEXT_SHIFT).view(np.intp) - 1
                places = [translator.locate(spaces, each) for each in addrs]
                translate(attrs[spaces], tags & LOW_MASK, _select(sums, rows), *places)
            table.clear()
        self._contexts.clear()
        self._layers.clear()
        self._region_count = 0

    def _translate_addresses(self, attrs: Words, tags: Words, sums: Sums, *places: Places) -> None:
        (ip,) = places
        not_taken = tags.view(np.int64) >> 1
        self._by_file["addresses"].add(
            [attrs | ip.files, ip.offsets * (ip.files >= FIRST_FILE)],
            **sums,
            not_taken=sums["samples"] * not_taken,
            not_taken_weight=sums["weight"] * not_taken,
            not_taken_mispredicted=sums["samples"] * (tags == 3),
        )

    def _translate_callers(self, attrs: Words, tags: Words, sums: Sums, *places: Places) -> None:
        ip, caller = places
        crosses, files = _owners(caller, ip)
        ips, wanted = np.where(crosses, OUTSIDE, ip.offsets), ~crosses | (tags == _RETPOLINE)
        self._add("callers", attrs, files, ips, caller.offsets, sums, wanted)

    def _translate_edges(self, attrs: Words, tags: Words, sums: Sums, *places: Places) -> None:
        source, target = places
        lengths = tags >> 1
        in_mapping = (lengths != NO_RANGE) & (lengths <= source.depths)
        firsts = source.offsets - lengths
        self._add("ranges", attrs, source.files, firsts, source.offsets, sums, in_mapping)

        sums = {**sums, "mispredicted": sums["samples"] * (tags & 1).view(np.int64)}
        crosses, files = _owners(source, target)
        targets = np.where(crosses, OUTSIDE, target.offsets)
        self._add("branches", attrs, files, source.offsets, targets, sums)
        outside = np.full_like(attrs, OUTSIDE)
        self._add("branches", attrs, target.files, outside, target.offsets, sums, crosses)

    def _add(
        self,
        table: str,
        attrs: Words,
        files: Words,
        firsts: Words,
        seconds: Words,
        sums: Sums,
        wanted: NDArray[np.bool_] | bool = True,
    ) -> None:
        rows = np.flatnonzero((files >= FIRST_FILE) & wanted)
        keys = [(attrs | files)[rows], firsts[rows], seconds[rows]]
        self._by_file[table].add(keys, **_select(sums, rows))


def _owners(source: Places, target: Places) -> tuple[NDArray[np.bool_], Words]:
    """Whether each pair of addresses lies in two files, and the file that it is counted in.

    A pair with one end in a file and one in its copy goes to the copy, and is checked with that.
    """
    crosses = (source.files | COPY) != (target.files | COPY)
    return crosses, np.where(crosses, source.files, source.files | target.files)


def _select(sums: Sums, rows: Indices) -> Sums:
    return {name: column[rows] for name, column in sums.items()}
