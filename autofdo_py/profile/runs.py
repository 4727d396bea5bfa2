"""Grouping the rows of sorted columns."""

import numpy as np
from numpy.typing import NDArray


class Runs:
    """The stretches of rows over which none of the given columns changes."""

    def __init__(self, *columns: NDArray[np.generic]) -> None:
        self.is_first = np.zeros(len(columns[0]), np.bool_)
        self.is_first[:1] = True
        for column in columns:
            self.is_first[1:] |= column[1:] != column[:-1]
        self.first = np.flatnonzero(self.is_first)
        self.last = np.flatnonzero(np.roll(self.is_first, -1))
        self.of_row = np.cumsum(self.is_first) - 1


def latest(flags: NDArray[np.bool_]) -> NDArray[np.intp]:
    """For each row, the last one at or before it whose flag is set, or -1."""
    return np.maximum.accumulate(np.where(flags, np.arange(len(flags)), -1))
