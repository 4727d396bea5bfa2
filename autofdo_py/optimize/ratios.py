"""Geometric means of paired ratios, with confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

LEAST_ROUNDS = 3


@dataclass(frozen=True)
class Ratio:
    """A ratio between a variant and the baseline, as its logarithm in each round."""

    logs: tuple[float, ...]

    @classmethod
    def of_times(
        cls, baseline: Sequence[Sequence[float]], variant: Sequence[Sequence[float]]
    ) -> "Ratio":
        """The speed-up, from times by round and layout. The layouts of a round are averaged."""
        mean = statistics.geometric_mean
        return cls(
            tuple(math.log(mean(a) / mean(b)) for a, b in zip(baseline, variant, strict=True))
        )

    @classmethod
    def of_counts(cls, baseline: int, variant: int) -> "Ratio":
        """The growth of an exact count."""
        return cls((math.log(variant / baseline),))

    @classmethod
    def mean(cls, ratios: Sequence["Ratio"]) -> "Ratio":
        """The geometric mean over programs, round by round."""
        return cls(tuple(map(statistics.fmean, zip(*(r.logs for r in ratios), strict=True))))

    @property
    def change(self) -> float:
        """The ratio less one: 0.05 is 5% more."""
        return math.expm1(statistics.fmean(self.logs))

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `change`, or None for an exact count.

        It covers the noise between rounds, for these programs in these layouts.
        """
        if len(self.logs) < LEAST_ROUNDS:
            return None
        middle = statistics.fmean(self.logs)
        error = statistics.stdev(self.logs) / math.sqrt(len(self.logs))
        reach = student_t_975(len(self.logs) - 1) * error
        return math.expm1(middle - reach), math.expm1(middle + reach)


def student_t_975(freedom: int) -> float:
    """The 97.5% point of Student's t, by its Cornish-Fisher series: within 1% from 2 degrees up."""
    z = statistics.NormalDist().inv_cdf(0.975)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return math.fsum(term / freedom**power for power, term in enumerate(terms))
