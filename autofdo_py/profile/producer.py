"""Which compiler built a unit, and what its discriminators mean."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.program import Program

Integers = NDArray[np.int64]

_MOST_UNITS = 50
_PRODUCER = re.compile(r"GNU (?!AS )\S+ (\d{1,3})\.\d")
_COMMENT = re.compile(r"GCC: \(.*\) (\d{1,3})\.\d")


@dataclass(frozen=True)
class Producer:
    """The compiler of one unit."""

    gcc: int | None
    """The major release, if it is GCC."""

    @classmethod
    def of(cls, description: str) -> Self:
        """From a DW_AT_producer."""
        found = _PRODUCER.match(description)
        return cls(int(found[1]) if found else None)

    @property
    def numbers_every_block(self) -> bool:
        """Each block and call on a line has its own discriminator, in the low 8 bits."""
        return (self.gcc or 0) >= 16

    def line_block(self, discriminators: Integers) -> Integers:
        """The part that a profile holds. Before 13, GCC cannot look any of it up."""
        older_mask = 0xFFFF if (self.gcc or 0) >= 13 else 0
        return discriminators & (0xFF if self.numbers_every_block else older_mask)

    def multiplicity(self, discriminators: Integers) -> Integers:
        """How many executions in the source one execution of vectorised code stands for."""
        return (discriminators >> 8 & (0x7F if self.numbers_every_block else 0)).clip(min=1)


def optimisation_level(description: str) -> str | None:
    """Such as `-O2`, from a DW_AT_producer. GCC lists its options there unless told not to."""
    if not (Producer.of(description).gcc and " -" in description):
        return None
    return str(["-O0", *re.findall(r" (-O\w*)", description)][-1])


def newest_gcc_release(comments: Iterable[str]) -> int | None:
    """The highest release in .comment, which also names the one that built the start-up files."""
    return max((int(m[1]) for m in map(_COMMENT.match, comments) if m), default=None)


def main_producers(program: Program) -> Counter[str]:
    """The compilers and options of the largest units, weighted by their number of functions."""
    units = program.debug_info.units_at(program.functions.starts)
    largest = Counter(units[units >= 0].tolist()).most_common(_MOST_UNITS)
    producers: Counter[str] = Counter()
    for unit, functions in largest:
        producers[program.debug_info.producer(unit)] += functions
    return producers


def is_unoptimised(program: Program) -> bool:
    """Whether all the largest units that record their options were compiled at -O0."""
    return set(map(optimisation_level, main_producers(program))) - {None} == {"-O0"}


def release_that_built(program: Program) -> int | None:
    """The GCC that built most of a program, if one did."""
    if program.has_debug_info and (producers := main_producers(program)):
        return Producer.of(producers.most_common(1)[0][0]).gcc
    return newest_gcc_release(program.code.comment_producers)
