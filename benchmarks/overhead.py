"""Measure how much sampling and probes slow a program down: `python -m benchmarks.overhead`.

Separate runs on a virtual machine differ by more than that. So one process runs throughout, and its
work while it is attached to is compared with that just before and after. Use a quiet machine.
"""

import argparse
import math
import mmap
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pmu
from autofdo_py import sample_process
from autofdo_py.optimize.runs import Ratio
from benchmarks.quality.report import markdown_table
from tests.support.tools import run

SHAPES = {
    "one thread": ("threads", "1"),
    "64 threads": ("threads", "64"),
    "a child for each request": ("fork", "1"),
}
SECONDS_ON, SECONDS_OFF = 1.1, 0.3  # the first spans a round, in which samples are counted


class Meter:
    """Reads the program's count of jobs."""

    def __init__(self, counter: mmap.mmap) -> None:
        self._counter = counter
        self.restart()

    def restart(self, *_: object) -> None:
        self._jobs, self._time = int.from_bytes(self._counter, sys.byteorder), time.perf_counter()

    def log_rate(self) -> float:
        jobs, since = self._jobs, self._time
        self.restart()
        return math.log((self._jobs - jobs) / (self._time - since))

    def alone(self, seconds: float = SECONDS_OFF) -> float:
        self.restart()
        time.sleep(seconds)
        return self.log_rate()


@contextmanager
def metered_program(*shape: str) -> Iterator[tuple[int, Meter]]:
    """Keep the program running, and give its process id."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "jobs").open("w+b") as file:
        program = Path(folder, "overhead")
        run("gcc", "-O2", "-pthread", Path(__file__).with_suffix(".c"), "-o", program)
        file.truncate(8)
        with subprocess.Popen([program, file.name, *shape]) as process:
            try:
                yield process.pid, Meter(mmap.mmap(file.fileno(), 8))
            finally:
                process.kill()


def measure(pid: int, meter: Meter, rounds: int, overhead: float, probes: bool) -> list[str]:
    slower, hits, samples = [], 0, 0
    before = meter.alone()
    for _ in range(rounds):
        counts = sample_process(
            pid, SECONDS_ON, overhead=overhead, probes=probes, on_start=meter.restart
        )
        attached, after = meter.log_rate(), meter.alone()
        slower.append((before + after) / 2 - attached)
        hits += sum(each.hits for each in counts.modules.values())
        before, samples = after, samples + counts.samples.total()
    ratio, seconds = Ratio(tuple(slower)), rounds * SECONDS_ON
    interval = "{:+.1%} to {:+.1%}".format(*ratio.interval or (0, 0))
    return [
        f"{ratio.change:+.1%} ({interval})",
        f"{samples / seconds:,.0f}",
        f"{hits / seconds:,.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--overhead", type=float, default=pmu.DEFAULT_OVERHEAD, metavar="SHARE")
    parser.add_argument("--no-probes", dest="probes", action="store_false")
    options = parser.parse_args()
    rows = [["program", "slow-down (95% interval)", "samples a second", "hits a second"]]
    for name, shape in SHAPES.items():
        with metered_program(*shape) as (pid, meter):
            figures = measure(pid, meter, options.rounds, options.overhead, options.probes)
        rows.append([name, *figures])
    print(markdown_table(f"With a budget of {options.overhead:.0%}", rows), end="")


if __name__ == "__main__":
    main()
