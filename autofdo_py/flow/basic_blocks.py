"""Dividing machine code into basic blocks."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.flow.executions import Executions


class BasicBlocks:
    """A block starts with a function, after a jump or a return, and at each of the `leaders`."""

    def __init__(self, code: Instructions, leaders: NDArray[np.bool_]) -> None:
        is_first = leaders | code.starts_function | np.roll(code.kind >= Kind.CONDITIONAL, 1)
        self.of_instruction: NDArray[np.intp] = np.cumsum(is_first) - 1
        self.first = np.flatnonzero(is_first)
        """By block, as are the rest; an instruction."""
        self.last = np.flatnonzero(np.roll(is_first, -1))
        self.start = code.address[self.first]
        self.end = code.address[self.last] + code.size[self.last]

    def __len__(self) -> int:
        return len(self.first)


class ExecutedBlocks(BasicBlocks):
    """The stretches of instructions that always ran together, with their joins."""

    is_join: NDArray[np.bool_]
    """By instruction: several direct ways lead to it."""
    may_head_loop: NDArray[np.bool_]
    """By instruction: it is a join, and one of those ways comes from further on."""
    path: NDArray[np.intp]
    """By instruction: a number that only changes where control cannot fall through."""

    @classmethod
    def of(cls, executions: Executions) -> Self:
        code = executions.code
        jumps = np.flatnonzero(code.are(Kind.JUMP, Kind.CONDITIONAL))
        labels = code.index_of(code.target[jumps])
        ways_back = np.bincount(labels[(labels >= 0) & (labels <= jumps)], minlength=len(code))
        before_padding = np.maximum.accumulate(np.arange(len(code)) * (code.kind != Kind.NOP))
        falls_in = np.roll(code.kind[before_padding] < Kind.JUMP, 1) | code.starts_function
        is_join = np.bincount(labels[labels >= 0], minlength=len(code)) + falls_in > 1
        blocks = cls(code, is_join | (executions.fallen_through != executions.count))
        blocks.is_join, blocks.may_head_loop = is_join, is_join & (ways_back > 0)
        blocks.path = np.cumsum(np.roll(code.kind >= Kind.JUMP, 1))
        return blocks
