"""Timing builds of a program against each other."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from autofdo_py.optimize.shell import Seconds, ShellCommand
from autofdo_py.optimize.snapshot import Snapshot, unchanged_by

LEAST_ROUNDS = 3
TIMING_SECONDS = 15
DEFAULT_ROUNDS = range(5, 101)


@dataclass(frozen=True)
class Ratio:
    """A ratio between a variant and the baseline, as its logarithm in each round."""

    logs: tuple[float, ...]
    candidates: int = 1
    """How many variants were timed, of which any may be picked for its result."""

    @property
    def change(self) -> float:
        """The ratio less one: 0.05 is 5% more."""
        return math.expm1(statistics.fmean(self.logs))

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `change`, or None with too few rounds to show the noise."""
        from scipy.special import stdtrit  # the inverse of Student's t distribution

        if len(self.logs) < LEAST_ROUNDS:
            return None
        middle = statistics.fmean(self.logs)
        error = statistics.stdev(self.logs) / math.sqrt(len(self.logs))
        # The candidates share the 5% (Bonferroni), so their intervals hold all at once, and
        # therefore also for the one that is picked because it did best.
        reach = stdtrit(len(self.logs) - 1, 1 - 0.025 / self.candidates) * error
        return math.expm1(middle - reach), math.expm1(middle + reach)


@dataclass(frozen=True)
class Comparison:
    """The seconds that each build took, round by round."""

    baseline: tuple[float, ...]
    optimized: tuple[float, ...]
    candidates: int = 1
    """How many optimised builds were timed in these rounds."""

    @property
    def speed_up(self) -> Ratio:
        """The baseline's time over the optimised build's."""
        pairs = zip(self.baseline, self.optimized, strict=True)
        return Ratio(tuple(math.log(a / b) for a, b in pairs), self.candidates)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `speed_up.change`."""
        return self.speed_up.interval or (-1.0, float("inf"))


def compare(
    line: str, baseline: Snapshot, optimized: Mapping[str, Snapshot], rounds: int | None
) -> dict[str, tuple[Comparison, Comparison]]:
    """Return the elapsed and CPU times of each route's build, against the same baseline runs.

    The builds take turns to go first, so drift favours none.
    """
    commands = {baseline: ShellCommand(line, "the timed run of the baseline")}
    for via, build in optimized.items():
        commands[build] = ShellCommand(line, f"the timed run of the {via} build")
    order = deque(commands)

    def run(build: Snapshot) -> Seconds:
        build.install()
        with unchanged_by(commands[build], list(build.copies)):
            return commands[build].run()

    # Fixed beforehand: stopping when the result looks good would falsify the interval.
    affordable = int(TIMING_SECONDS / sum(run(build).elapsed for build in order))
    rounds = rounds or min(max(affordable, DEFAULT_ROUNDS[0]), DEFAULT_ROUNDS[-1])
    elapsed: dict[Snapshot, tuple[float, ...]] = dict.fromkeys(order, ())
    cpu = elapsed.copy()
    for _ in range(rounds):
        for build in order:
            took = run(build)
            elapsed[build] += (took.elapsed,)
            cpu[build] += (took.cpu,)
        order.rotate(-1)
    return {
        via: (
            Comparison(elapsed[baseline], elapsed[build], len(optimized)),
            Comparison(cpu[baseline], cpu[build], len(optimized)),
        )
        for via, build in optimized.items()
    }
