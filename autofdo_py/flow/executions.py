"""Estimated execution counts per instruction, jump and call site."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autofdo_py.binary.instructions import Instructions, Kind

Floats = NDArray[np.float64]


def add_by(index: NDArray[np.integer], values: ArrayLike, length: int = 0) -> Floats:
    """The sum of the values at each index."""
    return np.bincount(index, np.asarray(values), length).astype(np.float64, copy=False)


@dataclass(frozen=True)
class Calls:
    """Calls and tail calls, sorted by instruction."""

    site: NDArray[np.intp]
    callee: NDArray[np.intp]  # index in the program's functions; -1 if unknown or elsewhere
    count: NDArray[np.float64]

    @classmethod
    def sorted(
        cls, site: NDArray[np.intp], callee: NDArray[np.intp], count: NDArray[np.float64]
    ) -> "Calls":
        order = np.argsort(site, kind="stable")
        return cls(site[order], callee[order], count[order])

    def filled_from(self, other: "Calls") -> "Calls":
        """With the other's calls at the sites that have none here."""
        new = ~np.isin(other.site, self.site)
        return Calls.sorted(
            np.append(self.site, other.site[new]),
            np.append(self.callee, other.callee[new]),
            np.append(self.count, other.count[new]),
        )


@dataclass(frozen=True)
class Jumps:
    """The edges that jumps took within the code, those through tables too."""

    source: NDArray[np.intp]  # an instruction
    target: NDArray[np.intp]
    count: Floats


@dataclass(frozen=True)
class Values:
    """The executions of probed instructions by `Value`, sorted by instruction."""

    site: NDArray[np.intp]
    kind: NDArray[np.uint64]
    number: NDArray[np.uint64]
    count: Floats


@dataclass(frozen=True)
class Executions:
    """Estimated executions, with one entry per instruction of `code`."""

    code: Instructions
    count: NDArray[np.float64]
    fallen_through: NDArray[np.float64]
    """The part of `count` that came straight from the instruction before."""
    entries: NDArray[np.float64]
    """At a function's first instruction, the part of `count` that came from a caller."""
    calls: Calls
    jumps: Jumps
    missed_share: float = 0.0
    """About how much of the execution was in functions that have no samples."""
    inferred: bool = False
    """The counts were fitted to the control-flow graph."""
    values: Values | None = None
    is_seen: NDArray[np.bool_] | None = None
    """Of fitted counts, those of the instructions that are known to have run at all."""


def is_entry(
    code: Instructions, source: NDArray[np.intp], target: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Whether each branch (-1 for an end outside `code`) enters a function and is not a loop."""
    calls = code.are(Kind.CALL, Kind.INDIRECT_CALL)[source]
    from_elsewhere = (source < 0) | calls | (code.function[source] != code.function[target])
    enters: NDArray[np.bool_] = (target >= 0) & code.starts_function[target] & from_elsewhere
    return enters
