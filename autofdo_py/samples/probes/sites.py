"""The instructions that are worth a breakpoint, and how to read what they do from registers."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Kind, Lines

"""The address, size, mnemonic and operands of some instructions."""
Test = Callable[..., NDArray[np.bool_]]


class SiteKind(Enum):
    """What a hit tells, and from which operands."""

    DIRECTION = auto()  # of a conditional jump: those of its test
    TARGET = auto()  # of an indirect call or jump: the destination
    BLOCK_OPERATION = auto()  # a call of memcpy, memmove or memset: the destination and the size
    DIVISION = auto()  # the dividend and the divisor


class Operand(NamedTuple):
    """A constant plus scaled registers, or the memory at that address."""

    registers: tuple[tuple[int, int], ...] = ()
    """perf's number of each, and its factor."""
    constant: int = 0
    bits: int = 64
    in_memory: bool = False
    is_relocated: bool = False
    """The constant is an address in the file, which moves with it."""
    on_stack: bool = False
    """The constant is its distance from the stack pointer."""


def register(number: int, bits: int = 64) -> Operand:
    return Operand(((number, 1),), bits=bits)


@dataclass(eq=False)
class Site:
    """One instruction, by its ELF address."""

    kind: SiteKind
    address: int
    operands: tuple[Operand, ...]
    is_taken: Test | None = None
    lead: int = 0
    """How many bytes earlier the breakpoint goes."""

    @property
    def stack_bytes(self) -> int:
        """How much of the stack each hit must copy, in whole words."""
        ends = [each.constant + 8 for each in self.operands if each.on_stack]
        return -(-max(ends, default=0) // 8) * 8


class SiteReader(Protocol):
    """What the modules `x86_sites` and `aarch64_sites` provide."""

    BLOCK_ARGUMENTS: tuple[Operand, Operand]
    LOOK_BACK: int
    """The bytes before an instruction that can be decoded, and may be needed."""

    def classify(self, mnemonic: str, operands: str) -> tuple[Kind, int]:
        """The kind, which is SLOW for a division alone, and a direct branch's target."""

    def site_at(self, listing: Lines, at: int, kind: Kind) -> Site | None:
        """For a conditional or indirect branch or a division, unless registers cannot tell."""
