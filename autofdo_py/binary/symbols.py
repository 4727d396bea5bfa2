"""The symbol table as NumPy columns, and the functions in it."""

import os
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autofdo_py.binary.intervals import interval_at

_LAYOUTS = {
    32: np.dtype(
        [
            ("name", "<u4"),
            ("value", "<u4"),
            ("size", "<u4"),
            ("info", "u1"),
            ("other", "u1"),
            ("section", "<u2"),
        ]
    ),
    64: np.dtype(
        [
            ("name", "<u4"),
            ("info", "u1"),
            ("other", "u1"),
            ("section", "<u2"),
            ("value", "<i8"),
            ("size", "<i8"),
        ]
    ),
}
_STT_FUNC = 2


class SymbolTable:
    """The defined symbols of a file. Names are decoded only when asked for."""

    def __init__(self, table: memoryview, strings: bytes, elf_class: int) -> None:
        layout = _LAYOUTS[elf_class]
        entries = np.frombuffer(table, layout, len(table) // layout.itemsize)
        self.entries = entries[entries["section"] != 0]
        self._all_entries = entries
        self._strings = strings

    def name_at(self, offset: int) -> str:
        """Return the name that starts at this offset of the string table."""
        return os.fsdecode(self._strings[offset : self._strings.find(0, offset)])

    def address_of(self, name: str) -> int | None:
        """Return the address of the first symbol of this name."""
        for offset in self.offsets_of(name + "\0"):
            matches = self.entries["value"][self.entries["name"] == offset]
            if len(matches):
                return int(matches[0])
        return None

    def indices_of(self, names: Iterable[str]) -> NDArray[np.intp]:
        """Return the numbers by which relocations name these symbols, defined or not."""
        offsets = [offset for name in names for offset in self.offsets_of(name + "\0")]
        return np.flatnonzero(np.isin(self._all_entries["name"], offsets))

    def function_addresses(self, indices: NDArray[np.uint32]) -> NDArray[np.int64]:
        """Return the address of each numbered symbol, or 0 unless it is a function defined here."""
        entries = self._all_entries[indices]
        is_own = (entries["section"] != 0) & (entries["info"] & 0xF == _STT_FUNC)
        return np.where(is_own, entries["value"].astype(np.int64), 0)

    def offsets_of(self, prefix: str) -> Iterator[int]:
        """Yield the offsets in the string table at which a name with this prefix can start."""
        offset = -1
        # Linkers merge the tails of strings, so a name can start inside a longer one.
        while (offset := self._strings.find(os.fsencode(prefix), offset + 1)) >= 0:
            yield offset


class Functions:
    """The sized function symbols, sorted and disjoint: `starts[i] <= address < ends[i]`."""

    def __init__(self, symbols: SymbolTable) -> None:
        entries = symbols.entries
        entries = entries[(entries["info"] & 0xF == _STT_FUNC) & (entries["size"] > 0)]
        entries = entries[entries["value"].argsort(kind="stable")]
        addresses = entries["value"].astype(np.int64)
        starts, first_alias = np.unique(addresses, return_index=True)
        ends = np.maximum.reduceat(addresses + entries["size"], first_alias)
        ends[:-1] = np.minimum(ends[:-1], starts[1:])
        self.starts: NDArray[np.int64] = starts
        self.ends: NDArray[np.int64] = ends
        self._symbols = symbols
        self._name_offsets = entries["name"].copy()
        self._first_alias = np.append(first_alias, len(entries))
        self._names: dict[int, list[str]] = {}

    def __len__(self) -> int:
        return len(self.starts)

    def names(self, index: int) -> list[str]:
        """Return every name of one function, in the order of the symbol table."""
        if index not in self._names:
            offsets = self._name_offsets[self._first_alias[index] : self._first_alias[index + 1]]
            self._names[index] = list(dict.fromkeys(map(self._symbols.name_at, offsets.tolist())))
        return self._names[index]

    def named_with(self, prefix: str) -> NDArray[np.intp]:
        """Return the functions that have a name with this prefix."""
        aliases = np.flatnonzero(np.isin(self._name_offsets, [*self._symbols.offsets_of(prefix)]))
        return self._first_alias.searchsorted(aliases, "right") - 1

    def index_at(self, addresses: ArrayLike) -> NDArray[np.intp]:
        """Return the function that holds each address, or -1."""
        return interval_at(self.starts, self.ends, addresses)
