"""Finding the blocks that hold addresses, where one address is many blocks in turn."""

import numpy as np
from numpy.typing import NDArray

from perfparse.chunks import Indices

Numbers = NDArray[np.int64]
Spans = tuple[Numbers, Numbers]
"""Starts, and ends that lie just outside."""


def expand(starts: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """Return the number of each range, repeated, beside each of its members."""
    sizes = np.maximum(ends - starts, 0)
    owners = np.arange(len(sizes)).repeat(sizes)
    return owners, np.arange(len(owners)) + (starts + sizes - np.cumsum(sizes))[owners]


def points_in_boxes(
    addresses: Numbers, times: Numbers, extents: Spans, lives: Spans
) -> tuple[Indices, Indices]:
    """Return the box and the point of each pair in which the one holds the other.

    Each box is searched along the axis that has fewer candidates: a short life has few samples,
    and a long one leaves few other blocks room at its address.
    """
    axes = (addresses, extents), (times, lives)
    orders = [values.argsort() for values, _ in axes]
    bounds = [
        values[order].searchsorted(spans)
        for (values, spans), order in zip(axes, orders, strict=True)
    ]
    by_time = bounds[1][1] - bounds[1][0] < bounds[0][1] - bounds[0][0]
    first, after = np.where(by_time, bounds[1] + len(addresses), bounds[0])
    boxes, candidates = expand(first, after)
    points = np.concatenate(orders)[candidates]
    for values, (starts, ends) in axes:
        inside = (starts[boxes] <= values[points]) & (values[points] < ends[boxes])
        boxes, points = boxes[inside], points[inside]
    return boxes, points
