"""Decoded machine instructions, as columns."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Lines = list[tuple[int, int, str, str]]
"""Instructions as text: the address, size, mnemonic and operands of each."""


class Listing(Lines):
    """Those of a function, in which to look for where a register was set."""

    def steps_back(self, at: int, mnemonic: str, register: str) -> int:
        """How far it is to the last such instruction with this first operand, or else `len(self)`.

        The search wraps around, since loops hoist the load of an address to anywhere.
        """
        at %= len(self)
        if not (found := self._by_destination.get((mnemonic, register))):
            return len(self)
        return (at - found[bisect_left(found, at) - 1]) % len(self) or len(self)

    @cached_property
    def _by_destination(self) -> dict[tuple[str, str], list[int]]:
        found = defaultdict(list)
        for at, (_, _, mnemonic, operands) in enumerate(self):
            found[mnemonic, operands.partition(",")[0]].append(at)
        return found


class Kind(IntEnum):
    """What an instruction does, as far as control flow and its cost in time depend on it."""

    PLAIN = 0
    NOP = 1
    LOAD = 2
    STORE = 3
    STACK = 4  # saves or restores registers, or reads memory that is surely cached
    ARITHMETIC = 5  # multiplies, or computes in floating point
    SLOW = 6  # divides, takes a root, locks, repeats or enters the kernel
    # From here on control may go elsewhere ...
    CALL = 7
    INDIRECT_CALL = 8
    CONDITIONAL = 9
    # ... and from here on it never goes straight to the next instruction.
    JUMP = 10
    INDIRECT_JUMP = 11
    RETURN = 12
    TRAP = 13


@dataclass(frozen=True)
class Instructions:
    """The instructions of whole functions, by rising ELF address."""

    address: NDArray[np.int64]
    size: NDArray[np.uint8]
    kind: NDArray[np.uint8]
    target: NDArray[np.int64]  # of a direct call or jump
    function: NDArray[np.int32]  # index in the program's functions

    def __len__(self) -> int:
        return len(self.address)

    @classmethod
    def join(cls, parts: Sequence["Instructions"]) -> "Instructions":
        """Put the instructions of different functions into one table."""
        columns = [np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)]
        order = np.argsort(columns[0], kind="stable")
        return cls(*(column[order] for column in columns))

    def index_of(self, addresses: NDArray[np.int64]) -> NDArray[np.intp]:
        """The instruction that starts at each address, or -1."""
        if not len(self):
            return np.full(len(addresses), -1)
        index = np.searchsorted(self.address, addresses).clip(max=len(self) - 1)
        return np.where(self.address[index] == addresses, index, -1)

    def are(self, *kinds: Kind) -> NDArray[np.bool_]:
        """Whether each instruction is of one of these kinds."""
        wanted = np.zeros(len(Kind), np.bool_)
        wanted[list(kinds)] = True
        return wanted.take(self.kind)

    @property
    def starts_function(self) -> NDArray[np.bool_]:
        starts: NDArray[np.bool_] = np.diff(self.function, prepend=-1) != 0
        return starts
