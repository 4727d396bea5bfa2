"""Looking addresses up in sorted intervals."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def interval_at(
    starts: NDArray[np.int64], ends: NDArray[np.int64], addresses: ArrayLike
) -> NDArray[np.intp]:
    """Return the last interval that starts at or before each address, or -1 if it has ended."""
    addresses = np.asarray(addresses, np.int64)
    if not len(starts):
        return np.full(addresses.shape, -1, np.intp)
    index = starts.searchsorted(addresses, "right") - 1
    return np.where(addresses < ends[index], index, -1)


def distinct(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """Like np.unique, which from NumPy 2.3 on hashes first and takes several times as long."""
    ordered = np.sort(values, axis=None)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def is_among(values: NDArray[np.integer], others: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Like np.isin, which takes several times as long on the short columns of one unit."""
    if not len(others):
        return np.zeros(len(values), np.bool_)
    ordered = np.sort(others)
    found: NDArray[np.bool_] = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return found


def all_but(values: NDArray[np.int64], others: NDArray[np.integer]) -> NDArray[np.int64]:
    """Like np.setdiff1d, which is slow for the same reasons."""
    kept = distinct(values)
    return kept.compress(~is_among(kept, others))


class IntervalMap:
    """Maps addresses to the owner of the interval that holds them.

    Where intervals overlap, the one given last wins.
    """

    def __init__(self, intervals: ArrayLike) -> None:
        """Take (start, end, owner) triples."""
        table = np.array(intervals, np.int64).reshape(-1, 3)
        self._bounds = distinct(table[:, :2])
        # Piece i lies just before bound i, so the first and last pieces belong to nobody.
        self._owners = np.full(len(self._bounds) + 1, -1, np.intp)
        table[:, :2] = self._bounds.searchsorted(table[:, :2], "right")
        for first, last, owner in zip(*table.T.tolist(), strict=True):
            self._owners[first:last] = owner

    def owner_at(self, addresses: ArrayLike) -> NDArray[np.intp]:
        """Return the owner of each address, or -1."""
        return self._owners[self._bounds.searchsorted(np.asarray(addresses, np.int64), "right")]
