"""Measuring the builds of a program: their times, or the counts that stand in for times."""

import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from .building import LAYOUTS, Build
from .commands import BenchmarkError, run, run_timed
from .variants import BASELINE
from .workbench import Workbench

# Measurements of one program: variant -> value. A variant that crashed GCC is absent.
Counts = dict[str, int]
Times = dict[str, list[list[float]]]  # CPU seconds by round, then by layout


def count(bench: Workbench, builds: Mapping[str, Build]) -> tuple[Counts, Counts]:
    """Return the instructions and the taken branches that each build executes."""
    proxies = {variant: bench.proxy(build) for variant, build in builds.items()}
    for variant, proxy in proxies.items():
        _check_output(builds[variant], variant, proxy.output, proxies[BASELINE].output)
    return (
        {variant: proxy.instructions for variant, proxy in proxies.items()},
        {variant: proxy.taken_branches for variant, proxy in proxies.items()},
    )


def time(bench: Workbench, builds: Mapping[str, Build], rounds: int, cpu: int) -> Times:
    """Run every layout of every build once a round, so that drift meets them all alike."""
    baseline = builds[BASELINE]
    arguments = bench.arguments(baseline.program.timing)
    times = {variant: [[0.0] * LAYOUTS for _ in range(rounds)] for variant in builds}
    order = random.Random(0)
    with _pinned(cpu):
        expected = run(baseline.binary, *arguments)
        for round_ in range(rounds):
            for layout in range(LAYOUTS):
                for variant in order.sample(list(builds), len(builds)):
                    output, seconds = run_timed(builds[variant].layouts[layout], *arguments)
                    _check_output(builds[variant], variant, output, expected)
                    times[variant][round_][layout] = seconds
    return times


def _check_output(build: Build, variant: str, output: str, expected: str) -> None:
    if output != expected:
        raise BenchmarkError(
            f"{build.program.name} prints {output!r} as {variant} but {expected!r} as {BASELINE};"
            f" the build is in {build.folder}"
        )


@contextmanager
def _pinned(cpu: int) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {cpu})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
