"""Machine blocks, as far as placing source lines on them needs."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Kind
from autofdo_py.flow.executions import Executions


@dataclass(frozen=True)
class Blocks:
    """The stretches of instructions that always ran together."""

    of_instruction: NDArray[np.intp]
    is_join: NDArray[np.bool_]
    """By instruction: several direct ways lead to it."""
    may_head_loop: NDArray[np.bool_]
    """By instruction: it is a join, and one of those ways comes from further on."""
    start: NDArray[np.int64]
    """By block, as are the rest; an address."""
    end: NDArray[np.int64]

    @classmethod
    def of(cls, executions: Executions) -> Self:
        code = executions.code
        jumps = np.flatnonzero(code.are(Kind.JUMP, Kind.CONDITIONAL))
        labels = code.index_of(code.target[jumps])
        ways_back = np.bincount(labels[(labels >= 0) & (labels <= jumps)], minlength=len(code))
        before_padding = np.maximum.accumulate(np.arange(len(code)) * (code.kind != Kind.NOP))
        falls_in = np.roll(code.kind[before_padding] < Kind.JUMP, 1) | code.starts_function
        ways_in = np.bincount(labels[labels >= 0], minlength=len(code)) + falls_in

        is_first = code.starts_function | np.roll(code.kind >= Kind.CONDITIONAL, 1) | (ways_in > 1)
        is_first |= executions.fallen_into != executions.count
        is_last = np.roll(is_first, -1)
        return cls(
            of_instruction=np.cumsum(is_first) - 1,
            is_join=ways_in > 1,
            may_head_loop=(ways_in > 1) & (ways_back > 0),
            start=code.address[is_first],
            end=code.address[is_last] + code.size[is_last],
        )
