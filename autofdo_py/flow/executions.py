"""The result of this package."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Instructions, Kind


@dataclass(frozen=True)
class Calls:
    """Calls and tail calls, by instruction and callee."""

    site: NDArray[np.intp]
    callee: NDArray[np.intp]  # index in the program's functions; -1 in another module
    count: NDArray[np.float64]


@dataclass(frozen=True)
class Executions:
    """Estimated executions, with one entry per instruction of `code`."""

    code: Instructions
    count: NDArray[np.float64]
    fallen_into: NDArray[np.float64]
    """The part of `count` that came straight from the instruction before."""
    entries: NDArray[np.float64]
    """At a function's first instruction, the part of `count` that came from a caller."""
    calls: Calls


def is_entry(
    code: Instructions, source: NDArray[np.intp], target: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Whether each branch (-1 for an end outside `code`) enters a function and is not a loop."""
    calls = code.are(Kind.CALL, Kind.INDIRECT_CALL)[source]
    from_elsewhere = (source < 0) | calls | (code.function[source] != code.function[target])
    return (target >= 0) & code.starts_function[target] & from_elsewhere
