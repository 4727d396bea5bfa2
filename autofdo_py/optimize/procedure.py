"""The steps of an optimisation in order, and which binaries are left in place after each."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from autofdo_py.conversion.converter import Conversion, Converter
from autofdo_py.conversion.output import WrittenProfile, check_output, write_profiles
from autofdo_py.errors import AutofdoError
from autofdo_py.optimize import DEFAULT_SAMPLES, DEFAULT_TIME_LIMIT, building, measuring
from autofdo_py.optimize.measuring import Comparison
from autofdo_py.optimize.shell import ShellCommand
from autofdo_py.optimize.snapshot import Snapshot
from autofdo_py.output_files import OutputError, is_folder
from autofdo_py.paths import StrPath
from autofdo_py.ratios import LEAST_ROUNDS


@dataclass(frozen=True)
class Optimization:
    """A profile, and what it did to the program's speed."""

    conversion: Conversion
    profile: WrittenProfile
    elapsed: Comparison
    cpu: Comparison

    @property
    def is_faster(self) -> bool:
        """Whether the whole interval of elapsed time is a gain."""
        return self.elapsed.interval[0] > 0

    @property
    def is_slower(self) -> bool:
        """Whether it is all a loss, in which case the baseline is left in place."""
        return self.elapsed.interval[1] < 0


def optimize_program(
    build: str,
    run: str,
    binaries: Sequence[StrPath],
    *,
    benchmark: str | None = None,
    output: StrPath = "fbdata.afdo",
    source: str = "auto",
    samples: int = DEFAULT_SAMPLES,
    time_limit: float = DEFAULT_TIME_LIMIT,
    rounds: int | None = None,
    announce: Callable[[str], None] = lambda _: None,
) -> Optimization:
    """Build, sample `run`, rebuild with the profile, and time `benchmark` (or `run`) with both.

    The commands are for the shell. Whatever goes wrong, the last binaries known to work are put
    back: those from before the call until the baseline has run, and then the baseline.
    """
    paths = list(dict.fromkeys(map(Path, binaries)))
    _check_request(paths, output, rounds)
    frequency = measuring.training_frequency(source)
    with _scratch_folder() as scratch:
        flag = building.profile_flag(Path(output), scratch)
        to_leave = Snapshot(paths, scratch)
        try:
            announce(f"building with {building.compiler_flags()['CFLAGS']}")
            building.build(ShellCommand(build, "the build"), paths)
            building.check_baseline(paths, flag)
            baseline = Snapshot(paths, scratch)

            announce(f"profiling, for {samples:,} samples or {time_limit:g} s")
            training = ShellCommand(run, "the profiled run")
            counts = measuring.collect_samples(
                training, paths, source, frequency, samples, time_limit
            )
            to_leave = baseline
            conversion = Converter(paths).convert(counts)
            (profile,) = write_profiles(conversion, output)
            for note in conversion.notes:
                announce(note)

            announce(f"rebuilding with {flag}")
            building.build(ShellCommand(build, "the build with the profile"), paths, flag)
            for note in building.check_optimized(baseline, flag):
                announce(note)
            optimized = Snapshot(paths, scratch)
            baseline.date_like(optimized)

            announce("timing both builds in alternation")
            times = measuring.compare(benchmark or run, baseline, optimized, rounds)
            result = Optimization(conversion, profile, *times)
            to_leave = baseline if result.is_slower else optimized
        finally:
            to_leave.install()
    return result


def _check_request(binaries: list[Path], output: StrPath, rounds: int | None) -> None:
    if not binaries:
        raise AutofdoError("name at least one binary that the build makes")
    if rounds is not None and rounds < LEAST_ROUNDS:
        raise AutofdoError(f"a confidence interval needs at least {LEAST_ROUNDS} rounds")
    check_output(output)
    if is_folder(output) or (Path(output).exists() and not Path(output).is_file()):
        raise OutputError(f"the build reads one profile, so {output} must be a regular file")


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="autofdo-") as folder:
            yield Path(folder)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise AutofdoError(f"cannot copy or replace the binaries: {error}") from error
