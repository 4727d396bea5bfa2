"""The steps of an optimisation in order, and which binaries are left in place after each."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autofdo_py.backends.afdo.profile_file import read_profile
from autofdo_py.backends.build_flags import FlagsError, build_flags
from autofdo_py.backends.gcda import GCDA_RELEASES
from autofdo_py.backends.interface import Conversion
from autofdo_py.binary.program import open_program
from autofdo_py.optimize import (
    DEFAULT_SAMPLES,
    DEFAULT_TIME_LIMIT,
    TRAINING_OVERHEAD,
    compiling,
    runs,
)
from autofdo_py.optimize.libraries import Binaries
from autofdo_py.optimize.runs import LEAST_ROUNDS, Comparison
from autofdo_py.optimize.sampling import check_sampling, collect_samples, try_benchmark
from autofdo_py.optimize.shell import CommandFailedError, ShellCommand, unwinding_on_signals
from autofdo_py.optimize.snapshot import Snapshot
from autofdo_py.pipeline import Converter, WrittenProfile, check_output, write_profiles
from autofdo_py.profile.producer import release_that_built
from autofdo_py.samples.live import SamplingError
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.output_files import OutputError, has_contents, is_folder, replace_files
from autofdo_py.support.paths import StrPath


@dataclass(frozen=True)
class Optimization:
    """A profile, and what it did to the program's speed."""

    conversion: Conversion | None
    """None if the profile was given."""
    profile: WrittenProfile
    """Its path is not the output if it made the program slower, and an older profile is there."""
    elapsed: Comparison
    cpu: Comparison
    via: str
    """The route of the fastest optimised build, `afdo` or `gcda`, whose times those are."""
    routes: dict[str, Comparison]
    """The elapsed times of each route that gave a build."""
    flags: dict[str, list[str]]
    """What GCC recorded for most source files: of the `baseline`, and of each route's build."""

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
    profile: StrPath | None = None,
    output: StrPath = "fbdata.afdo",
    source: str = "auto",
    samples: int = DEFAULT_SAMPLES,
    time_limit: float = DEFAULT_TIME_LIMIT,
    overhead: float = TRAINING_OVERHEAD,
    probes: bool = True,
    rounds: int | None = None,
    announce: Callable[[str], None] = lambda _: None,
) -> Optimization:
    """Build, sample `run`, rebuild by each route, and time `benchmark` (or `run`) with all.

    With `profile`, that file is measured in place of a new one, and no profile is written.
    The commands are for the shell. Whatever goes wrong, the last binaries known to work are put
    back: those from before the call until the baseline has run, and then the baseline. A profile
    already at `output` is replaced only if an optimised build is left in place. In the main
    thread, a signal such as SIGTERM ends the commands, restores the binaries and raises SystemExit.
    """
    paths = list(dict.fromkeys(map(Path, binaries)))
    _check_request(paths, rounds)
    given = None if profile is None else _given_profile(Path(profile))
    sampling = {"source": source, "overhead": overhead, "probes": probes}
    if not given:
        _check_output(output)
        check_sampling(sampling)
    with unwinding_on_signals(), _scratch_folder() as scratch:
        trial = _TrialProfile(given.path if given else Path(output))
        flag = compiling.profile_flag(trial.path, scratch)
        to_leave, found = Snapshot(paths, scratch), Binaries(paths, announce)
        try:
            announce("building the baseline")
            with found.being_built(scratch):
                compiling.build(ShellCommand(build, "the build"), paths)
            compiling.check_baseline(paths, {flag, compiling.profile_flag(trial.output, scratch)})
            if recorded := compiling.usual_flags(paths):
                announce(f"GCC recorded these flags: {' '.join(recorded)}")

            if given:
                _try_benchmark(benchmark or run, found, source, announce)
                to_leave = Snapshot(found.all, scratch)
                conversion, written = None, replace(given, built_by=_release_of(paths))
                (flag,) = build_flags(given.path, written.built_by, "afdo").words
            else:
                announce(f"profiling, for {samples:,} samples or {time_limit:g} s")
                train = ShellCommand(run, "the profiled run")
                counts = collect_samples(train, found, sampling, samples, time_limit)
                to_leave = Snapshot(found.all, scratch)
                conversion = Converter(found.all).convert(counts)
                written = trial.write(conversion)
                for note in conversion.notes:
                    announce(note)
                if benchmark:
                    _try_benchmark(benchmark, found, source, announce)

            to_leave = baseline = Snapshot(found.all, scratch)
            optimized = _rebuild(build, paths, baseline, written, flag, scratch, announce)
            for snapshot in (baseline, *optimized.values()):
                snapshot.take_current_dates()
            flags = {"baseline": recorded}
            flags |= {via: compiling.usual_flags(s.copies.values()) for via, s in optimized.items()}

            announce(f"timing the {1 + len(optimized)} builds in alternation")
            times = runs.compare(benchmark or run, baseline, optimized, rounds)
            routes = {via: elapsed for via, (elapsed, _) in times.items()}
            best = max(routes, key=lambda via: routes[via].speed_up.change)
            result = Optimization(conversion, written, *times[best], best, routes, flags)
            if not result.is_slower:
                trial.accept()
                result = replace(result, profile=replace(written, path=trial.output))
                to_leave = optimized[best]
            to_leave.install()
        except BaseException:
            to_leave.install()
            raise
        finally:
            if trial.is_pending:
                announce(f"kept the old {output}; the new profile is in {trial.path}")
    return result


def _given_profile(path: Path) -> WrittenProfile:
    """Describe the file, and so refuse a bad one before anything is built."""
    if path.exists() and not path.is_file():
        raise AutofdoError(f"each route reads the profile, so {path} must be a regular file")
    file = read_profile(path)
    functions = len((file.measured or file.profile).counted)
    if not functions:
        raise AutofdoError(f"{path} has no counts; record the program while it does its work")
    return WrittenProfile(
        path, file.metadata.gcc if file.metadata else None, None, [], functions, []
    )


def _release_of(binaries: list[Path]) -> int:
    if release := next(filter(None, map(release_that_built, map(open_program, binaries))), None):
        return release
    raise compiling.BuildError(f"GCC did not build {', '.join(map(str, binaries))}")


def _try_benchmark(
    line: str, binaries: Binaries, source: str, announce: Callable[[str], None]
) -> None:
    try:
        try_benchmark(ShellCommand(line, "the timed run of the baseline"), binaries, source)
    except SamplingError as error:  # timing a given profile needs no samples
        announce(f"cannot see which copies of the binaries run: {error}")


def _rebuild(
    line: str,
    named: list[Path],
    baseline: Snapshot,
    profile: WrittenProfile,
    afdo_flag: str,
    scratch: Path,
    announce: Callable[[str], None],
) -> dict[str, Snapshot]:
    """Build by each route. One that fails is left out; if all do, the first error is raised."""
    binaries = list(baseline.copies)
    built: dict[str, Snapshot] = {}
    errors: dict[str, AutofdoError] = {}
    afdo_build = ShellCommand(line, "the afdo build")
    try:
        announce(f"rebuilding by the afdo route, with {afdo_flag}")
        compiling.build(afdo_build, named, afdo_flag)
        for note in compiling.check_afdo_build(named, baseline, afdo_flag):
            announce(note)
        built["afdo"] = Snapshot(binaries, scratch)
    except AutofdoError as error:
        errors["afdo"] = error
    if profile.built_by in GCDA_RELEASES:
        try:
            words = build_flags(profile.path, profile.built_by, "gcda").words
            announce(f"rebuilding by the gcda route, with {' '.join(words)}")
            compiling.build(ShellCommand(line, "the gcda build"), named, *words)
            compiling.check_gcda_build(baseline, afdo_flag)
            built["gcda"] = Snapshot(binaries, scratch)
        except AutofdoError as error:
            errors["gcda"] = error
    if not built:
        raise errors["afdo"]
    for via, cause in errors.items():
        announce(f"left out the {via} route: {_explain(cause)}")
        if via == "gcda" and not isinstance(cause, FlagsError):
            # That build may have deleted files that a run needs, and configure or CMake would
            # remember its flags.
            announce("repeating the afdo build, to leave its files in place")
            afdo_build.run(compiling.compiler_flags(afdo_flag))
    return built


def _explain(error: AutofdoError) -> str:
    """The message, with the compiler's first complaint, since the output will not be shown."""
    output = error.output if isinstance(error, CommandFailedError) else []
    return next((f"{error} ({line})" for line in output if "error:" in line), str(error))


class _TrialProfile:
    """The new profile, which waits beside an older one until it has been seen to do no harm."""

    def __init__(self, output: Path) -> None:
        self.output = output
        real = output.resolve()
        self.path = real.with_name(f".{real.name}.trial") if has_contents(output) else output
        self.is_pending = False

    def write(self, conversion: Conversion) -> WrittenProfile:
        is_beside = self.path != self.output
        if is_beside:
            self.path.unlink(missing_ok=True)  # it may be the link that `accept` has left
        (written,) = write_profiles(conversion, self.path)
        self.is_pending = is_beside
        return written

    def accept(self) -> None:
        if self.is_pending:
            replace_files({self.output: self.path.read_bytes()})
            self.is_pending = False
            # A profile that is newer than the binary would seem to have changed since the build.
            written = self.path.stat()
            with suppress(PermissionError):  # only its owner can date a file
                os.utime(self.output, ns=(written.st_atime_ns, written.st_mtime_ns))
            # CMake and configure remember the flag, so later builds still read this path.
            self.path.unlink()
            with suppress(OSError):  # not every file system has links
                self.path.symlink_to(self.output.resolve().name)


def _check_request(binaries: list[Path], rounds: int | None) -> None:
    if not binaries:
        raise AutofdoError("name at least one binary that the build makes")
    if rounds is not None and rounds < LEAST_ROUNDS:
        raise AutofdoError(f"a confidence interval needs at least {LEAST_ROUNDS} rounds")


def _check_output(output: StrPath) -> None:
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
