"""Many binary searches at once, each in its own part of one array."""

import numpy as np

from perfparse.chunks import Indices, Words


def last_at_or_before(values: Words, sizes: Indices, parts: Indices, wanted: Words) -> Indices:
    """For each wanted value, the index of the last one in its part that is not greater.

    `values` is sorted parts of the given sizes, end to end. Each part must start with 0.
    """
    ends = np.cumsum(sizes)
    found: Indices = (ends - sizes)[parts]
    lasts = (ends - 1)[parts]
    for bit in reversed(range(int(sizes.max(initial=1) - 1).bit_length())):
        further = np.minimum(found + (1 << bit), lasts)
        found += (further - found) * (values[further] <= wanted)
    return found
