"""What the hits at one site have shown, how much more hits would add, and what is kept of them."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from autofdo_py.samples.counts import OUTSIDE, WEIGHT_SCALE, rare_cycle
from autofdo_py.samples.probes.budget import ARMING_HITS
from autofdo_py.samples.probes.sites import Site, SiteKind
from autofdo_py.support.values import (
    MAX_ALIGNMENT,
    MAX_DIVISOR,
    MAX_EXACT_SIZE,
    OTHER_DIVISORS,
    Value,
    ValueKind,
)
from perfparse.chunks import Words

FEWEST_HITS, MOST_HITS = 12, 384
CYCLES_PER_BURST = 4
"""A branch is watched for long enough to go its rarer way about this often."""
TARGET_HITS = 20
IMAGINED_SCATTER = 0.04
"""Squared differences between bursts at a jump, imagined because a phase may be yet to come."""
VALUE_SPREAD, TARGETS_PER_DIRECTION = 0.5, 8
"""These rank other sites among jumps, where the spread between bursts is at most 0.5."""
LEAST_DIVISOR_BURSTS = 3
"""A secret can be the same throughout one burst."""

Row = tuple[tuple[int, ...], dict[str, int]]
"""Of a count table: the keys that follow the site, and the columns."""


class Tally:
    """Of one site."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.visits = 0.0
        """How often walks from samples came by, which stands for the time spent near it."""
        self.bursts = self.misses = self.hits = 0
        self.is_in_short_loop = False
        self.wanted_hits = TARGET_HITS if site.kind is SiteKind.TARGET else FEWEST_HITS
        self.outcomes: Counter[int] = Counter()
        """The hits by direction, where 1 is taken, or by target, where 0 is another file."""
        self._switches = self._longest = 0
        self._shares = self._squared_shares = 0.0
        """Sums over the bursts, of the share that was taken."""
        self._by_length: dict[int, Counter[str]] = defaultdict(Counter)
        self._values: Counter[Value] = Counter()
        self._bursts_with: Counter[Value] = Counter()

    def _hits_for_directions(self) -> int:
        """A burst that is shorter than a loop never sees it end, however often it is repeated."""
        cycle = float(rare_cycle(self.hits, self.outcomes[1], self._switches))
        if cycle == math.inf and not self.is_in_short_loop:
            return FEWEST_HITS
        return round(max(FEWEST_HITS, min(CYCLES_PER_BURST * cycle, 2 * self._longest, MOST_HITS)))

    def worth(self) -> float:
        """By how much the next burst would reduce the error of the whole profile, for its cost."""
        known = self.bursts + 0.5
        if self.site.kind is SiteKind.DIRECTION:
            scatter = self._squared_shares - self._shares**2 / max(self.bursts, 1)
            spread = math.sqrt((scatter + IMAGINED_SCATTER) / known)
        elif self.site.kind is SiteKind.TARGET:
            spread = math.sqrt(len(self.outcomes) or 1) / TARGETS_PER_DIRECTION
        else:
            spread = VALUE_SPREAD
        gain = spread * (1 / math.sqrt(known) - 1 / math.sqrt(known + 1))
        chance_of_hits = (self.bursts + 1) / (self.bursts + 1 + 2 * self.misses)
        return self.visits * gain * chance_of_hits / (self.wanted_hits + ARMING_HITS)

    def likely_outcome(self, chance: random.Random) -> int | None:
        """Draw one of those seen, if any."""
        if not self.outcomes:
            return None
        left = chance.random() * self.hits
        for outcome, hits in self.outcomes.items():
            if (left := left - hits) < 0:
                return outcome
        return None

    def add(self, operands: list[Words]) -> None:
        """Take a burst. A target is an ELF address."""
        hits = len(operands[0])
        self.bursts, self.hits = self.bursts + 1, self.hits + hits
        if self.site.is_taken:
            self._add_directions(self.site.is_taken(*operands))
        elif self.site.kind is SiteKind.TARGET:
            self.outcomes.update(operands[0].tolist())
        else:
            values_of = (
                _block_values if self.site.kind is SiteKind.BLOCK_OPERATION else _division_values
            )
            pairs = zip(*(each.tolist() for each in operands), strict=True)
            values = Counter(value for pair in pairs for value in values_of(*pair))
            self._values += values
            self._bursts_with.update(values.keys())

    def _add_directions(self, is_taken: NDArray[np.bool_]) -> None:
        """A burst mostly starts where a loop does. Weights that rise from nothing hide that."""
        hits, taken = len(is_taken), int(np.count_nonzero(is_taken))
        switches = int(np.count_nonzero(is_taken[1:] != is_taken[:-1]))
        self.outcomes.update({0: hits - taken, 1: taken})
        self._switches, self._longest = self._switches + switches, max(self._longest, hits)
        self._shares += taken / hits
        self._squared_shares += (taken / hits) ** 2
        self.wanted_hits = self._hits_for_directions()
        rising = np.arange(0.5, hits) * 4 / hits
        weights = np.minimum(np.minimum(rising, rising[::-1]), 1) * WEIGHT_SCALE
        self._by_length[hits.bit_length()].update(
            samples=hits,
            bursts=1,
            switches=switches,
            taken_weight=round(weights[is_taken].sum()),
            weight=round(weights.sum()),
        )

    def rows(self, offset_of: Callable[[int], int | None]) -> Iterator[Row]:
        """All that may be stored."""
        for length, columns in self._by_length.items():
            yield (length,), columns
        if self.site.kind is SiteKind.TARGET:
            for target, hits in self.outcomes.items():
                yield ((target and offset_of(target)) or int(OUTSIDE),), {"samples": hits}
        for value, hits in self._values.items():
            # A divisor can be a secret. One that is small and mostly the same is a table's size.
            dominates = 2 * hits > self.hits and self._bursts_with[value] >= LEAST_DIVISOR_BURSTS
            is_kept = dominates or value.kind != ValueKind.DIVISOR
            yield (value.kind, value.number if is_kept else OTHER_DIVISORS), {"samples": hits}


def _block_values(destination: int, size: int) -> Iterator[Value]:
    dropped = size.bit_length() - 3 if size > MAX_EXACT_SIZE else 0
    yield Value(ValueKind.SIZE, size >> dropped << dropped)
    yield Value(ValueKind.ALIGNMENT, math.gcd(destination, MAX_ALIGNMENT))


def _division_values(dividend: int, divisor: int) -> Iterator[Value]:
    yield Value(ValueKind.DIVISOR, divisor if divisor <= MAX_DIVISOR else OTHER_DIVISORS)
    yield Value(ValueKind.POWER_OF_TWO, int(divisor.bit_count() == 1))
    yield Value(ValueKind.QUOTIENT, min(dividend // max(divisor, 1), 2))
