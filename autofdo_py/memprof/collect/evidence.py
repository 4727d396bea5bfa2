"""Sums over the blocks of each context, and the accesses to them."""

import numpy as np
from numpy.typing import ArrayLike

from autofdo_py.memprof.collect.clues import Role
from autofdo_py.memprof.collect.log import Records
from autofdo_py.memprof.collect.matching import Numbers

BLOCK = np.dtype(
    [
        *((name, "i8") for name in ("address", "size", "born", "died", "context")),
        ("weight", "f8"),
    ]
)

# Lifetimes are in seconds. Unless it says otherwise, a block counts as all that it stands for.
_COLUMNS = {
    "count": np.add,
    "size": np.add,
    "lifetime": np.add,
    "min_size": np.fmin,
    "max_size": np.fmax,
    "min_lifetime": np.fmin,
    "max_lifetime": np.fmax,
    "byte_seconds": np.add,
    "weighted_byte_seconds": np.add,  # weighted twice, for the mean weight
    "sampled_blocks": np.add,  # unweighted, as are the next three
    "sampled_byte_seconds": np.add,
    "access_samples": np.add,
    "pointer_samples": np.add,
    "likely_accesses": np.add,
    "possible_accesses": np.add,
    "nearby_accesses": np.add,  # to unsampled memory around the blocks, unweighted
}
_EMPTY = np.array(
    tuple(0 if combine is np.add else np.nan for combine in _COLUMNS.values()),
    [(name, "f8") for name in _COLUMNS],
)


class Evidence:
    """A row of sums for each context."""

    def __init__(self) -> None:
        self.rows: Records = _EMPTY.repeat(0)

    def add_blocks(self, blocks: Records) -> None:
        """Count blocks that have died."""
        size, weight = blocks["size"].astype(float), blocks["weight"]
        lifetime = np.maximum(blocks["died"] - blocks["born"], 0) / 1e9
        self._add(
            blocks["context"],
            count=weight,
            size=size * weight,
            lifetime=lifetime * weight,
            min_size=size,
            max_size=size,
            min_lifetime=lifetime,
            max_lifetime=lifetime,
            byte_seconds=size * lifetime * weight,
            weighted_byte_seconds=size * lifetime * weight**2,
            sampled_blocks=np.ones_like(size),
            sampled_byte_seconds=size * lifetime,
        )

    def add_touches(self, blocks: Records, touches: Records) -> None:
        """Count touches, each beside the block that holds it."""
        blocks, touches = _once_for_each_context(blocks, touches)
        is_sure = touches["role"] != Role.SUSPECTED
        self._add(
            blocks["context"],
            access_samples=touches["role"] == Role.TOUCHED,
            pointer_samples=touches["role"] == Role.CHASED,
            likely_accesses=touches["likely"] * blocks["weight"] * is_sure,
            possible_accesses=touches["at_most"] * blocks["weight"],
        )

    def add_nearby(self, blocks: Records, touches: Records) -> None:
        """Count touches that may have been to the unsampled fellows of these blocks."""
        blocks, touches = _once_for_each_context(blocks, touches)
        self._add(blocks["context"], nearby_accesses=touches["at_most"])

    def regrouped(self, groups: Numbers) -> Records:
        """The sums with each context put into the group of this number."""
        whole = Evidence()
        rows = self.rows[: len(groups)]
        whole._add(groups[: len(rows)], **{name: rows[name] for name in _COLUMNS})
        return whole.rows

    def _add(self, contexts: Numbers, **columns: ArrayLike) -> None:
        if (missing := contexts.max(initial=-1) + 1 - len(self.rows)) > 0:
            self.rows = np.append(self.rows, _EMPTY.repeat(max(missing, len(self.rows) // 2)))
        contexts = np.ascontiguousarray(contexts)
        for name, values in columns.items():
            _COLUMNS[name].at(self.rows[name], contexts, np.asarray(values, float))


def _once_for_each_context(blocks: Records, touches: Records) -> tuple[Records, Records]:
    """Keep the most telling of the addresses that one sample has in one context."""
    order = np.lexsort((touches["role"], blocks["context"], touches["sample"]))
    samples, contexts = touches["sample"][order], blocks["context"][order]
    firsts = order[(np.diff(samples, prepend=-1) != 0) | (np.diff(contexts, prepend=-1) != 0)]
    return blocks.take(firsts), touches.take(firsts)
