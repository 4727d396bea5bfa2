"""The values that breakpoint probes observe, from the counts to the back ends."""

from enum import IntEnum
from typing import NamedTuple

MAX_EXACT_SIZE = 1024
MAX_ALIGNMENT = 64
MAX_DIVISOR = 1 << 16
OTHER_DIVISORS = 0


class ValueKind(IntEnum):
    """One histogram of a site. Files hold these numbers."""

    SIZE = 0
    """Bytes given to memcpy, memmove or memset. Above MAX_EXACT_SIZE, only the top three bits."""
    ALIGNMENT = 1
    """Of their destination, in bytes, up to MAX_ALIGNMENT."""
    DIVISOR = 2
    """One of at most MAX_DIVISOR that its site mostly had, or else OTHER_DIVISORS."""
    POWER_OF_TWO = 3
    """1 if the divisor was one, and otherwise 0."""
    QUOTIENT = 4
    """How often the divisor went into the dividend: 0, 1, or 2 for more."""


class Value(NamedTuple):
    """One bar of a histogram."""

    kind: int
    number: int


def histogram(values: dict[Value, int], kind: ValueKind) -> dict[int, int]:
    """The counts of one kind by number, commonest first."""
    bars = [(value.number, count) for value, count in values.items() if value.kind == kind]
    return dict(sorted(bars, key=lambda bar: (-bar[1], bar[0])))
