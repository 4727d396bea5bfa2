"""Where in the source the instructions of some functions of one unit come from."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autofdo_py.binary.intervals import IntervalMap, interval_at

LINE_BITS = 32
"""A place in the source is one number: the index of its file, and below that its line."""


class Scope(NamedTuple):
    """A concrete subprogram, or a call that was inlined into its parent."""

    parent: int
    """Index into `SourceMap.scopes`; -1 for a subprogram, even a nested one."""
    name: str
    linkage_name: str
    """Empty if there is none."""
    decl_file: int
    decl_line: int
    """The first met along the abstract origin and specification links, else that of its entry."""
    call_file: int
    call_line: int
    call_column: int
    call_discriminator: int
    """As stored, with all that a compiler packs into it."""
    entry_address: int
    """NO_ADDRESS if the scope has no address at all."""
    entry_view: int
    ranges: list[tuple[int, int]]
    """Start and end addresses in the compiler's order, empty ranges included."""
    external: bool
    position: int
    """Of its entry in the unit."""


@dataclass(frozen=True)
class LineRows:
    """Line table columns, sorted by address.

    Rows that share an address are in program order, so a row's rank among them is its view
    number. All but the last of them are empty: their `end` equals their `address`.
    """

    address: NDArray[np.int64]
    end: NDArray[np.int64]
    line: NDArray[np.int64]
    column: NDArray[np.int64]
    discriminator: NDArray[np.int64]
    file: NDArray[np.int64]
    is_stmt: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.address)

    @functools.cached_property
    def place(self) -> NDArray[np.int64]:
        return self.file << LINE_BITS | self.line


@dataclass(frozen=True)
class SourceMap:
    """The line rows and inline trees of the subprograms that were asked for."""

    producer: str
    files: list[str]
    """Distinct paths, which rows and scopes index. The first is empty and means unknown."""
    rows: LineRows
    scopes: list[Scope]
    """Parents come before their children."""
    name: str = ""
    """Of the unit: the path of its main source, or `<artificial>` for one that LTO made."""

    def column(self, name: str) -> NDArray[np.int64]:
        """One numeric field of every scope."""
        return np.fromiter(self._fields[name], np.int64, len(self.scopes))

    @functools.cached_property
    def _fields(self) -> dict[str, tuple[Any, ...]]:
        return defaultdict(tuple, zip(Scope._fields, zip(*self.scopes, strict=True), strict=False))

    @functools.cached_property
    def ranges(self) -> NDArray[np.int64]:
        """Rows of the start, the end and the scope of every range, in the order of the scopes."""
        lists = self._fields["ranges"]
        bounds = np.fromiter(chain.from_iterable(chain.from_iterable(lists)), np.int64)
        owners = np.arange(len(lists)).repeat(np.fromiter(map(len, lists), np.intp))
        return np.column_stack((bounds.reshape(-1, 2), owners))

    def scope_at(self, addresses: ArrayLike) -> NDArray[np.intp]:
        """Return the innermost scope at each address, or -1."""
        return self._innermost.owner_at(addresses)

    def row_at(self, addresses: ArrayLike) -> NDArray[np.intp]:
        """Return the last row at or before each address, or -1 if that row ends before it."""
        return interval_at(self.rows.address, self.rows.end, addresses)

    @functools.cached_property
    def _innermost(self) -> IntervalMap:
        return IntervalMap(self.ranges)
