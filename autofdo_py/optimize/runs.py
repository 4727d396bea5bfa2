"""Running a program: sampling one build of it, and timing several against each other."""

import math
import re
import statistics
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofdo_py.binary.elf import ElfFile
from autofdo_py.matching.selection import NoSamplesError
from autofdo_py.matching.unused_samples import where_samples_are
from autofdo_py.optimize.compiling import Snapshot, change_stamp
from autofdo_py.optimize.shell import Seconds, ShellCommand
from autofdo_py.samples.counts import Module, RecordingCounts, module_samples
from autofdo_py.samples.live import sample_command
from autofdo_py.support.errors import AutofdoError

LEAST_ROUNDS = 3

HOPELESS_SAMPLES = 2_000
"""After so many samples, none of them in the binaries, the command is taken not to run them."""
COPY_SAMPLES = 10
"""With so many samples in a copy of a binary, and none in the binary, the copy ran in its place."""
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


def check_sampling(sampling: Mapping[str, Any]) -> None:
    """Fail before anything is built if nothing can be sampled with these keywords."""
    sample_command(["/bin/sh", "-c", ""], **sampling)


def collect_samples(
    command: ShellCommand,
    binaries: Sequence[Path],
    sampling: Mapping[str, Any],
    wanted: int,
    seconds: float,
) -> RecordingCounts:
    """Repeat the command until the binaries have enough samples or the time is up."""
    paths = {str(binary.resolve()) for binary in binaries}
    counts, deadline = RecordingCounts(), time.monotonic() + seconds
    while True:
        with _unchanged_by(command, binaries):
            counts += command.sample(**sampling).counts
        samples = module_samples(counts)
        found = sum(n for module, n in samples.items() if module.path in paths)
        is_late = time.monotonic() >= deadline
        _refuse_copies(command, binaries, samples)
        if not found and (is_late or samples.total() >= HOPELESS_SAMPLES):
            names = ", ".join(map(str, binaries))
            raise NoSamplesError(f"no samples in {names}: {where_samples_are(counts)}")
        if is_late or found >= wanted:
            return counts


def try_benchmark(command: ShellCommand, binaries: Sequence[Path], source: str) -> None:
    """Sample one run of the command that will be timed, to see that it uses these very files."""
    with _unchanged_by(command, binaries):
        counts = command.sample(source=source, probes=False).counts
    _refuse_copies(command, binaries, module_samples(counts))


def _refuse_copies(
    command: ShellCommand, binaries: Sequence[Path], samples: Counter[Module]
) -> None:
    """A copy elsewhere will not do, since the timing puts each build at the binaries' own paths."""
    paths = {str(binary.resolve()) for binary in binaries}
    others = [m for m, n in samples.most_common() if n >= COPY_SAMPLES and m.path not in paths]
    for binary in binaries:
        if any(module.path == str(binary.resolve()) for module in samples):
            continue
        build_id, names = ElfFile(binary).build_id, {_stem(binary), _stem(binary.resolve())}
        for module in others:
            if _stem(Path(module.path)) in names or (build_id and module.has_build_id(build_id)):
                raise NoSamplesError(
                    f"no samples in {binary}: {command.role} used another copy, {module.path}; "
                    f"make it use {binary}, for a library with LD_LIBRARY_PATH, or have --build "
                    "update that copy and name it with -b"
                )


def _stem(path: Path) -> str:
    """The name without a library's version, which an installed copy need not share."""
    return re.sub(r"\.so(\.\d+)*$", ".so", path.name)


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
        with _unchanged_by(commands[build], list(build.copies)):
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


@contextmanager
def _unchanged_by(command: ShellCommand, binaries: Sequence[Path]) -> Iterator[None]:
    before = list(map(change_stamp, binaries))
    yield
    if list(map(change_stamp, binaries)) != before:
        raise AutofdoError(
            f"{command.role} changed the binary; give a command that runs it and builds nothing"
        )
