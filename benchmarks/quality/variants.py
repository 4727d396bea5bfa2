"""The ways of building a program that the benchmark compares."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import profiles
from .building import Build, CompilerCrashError
from .compiler import Compiler
from .programs import Program
from .workbench import RECORDINGS, Workbench

BASELINE, EMPTY, INSTRUMENTED = "o2", "empty", "instrumented"
NO_VALUES = "instrumented-no-values"  # exact edge counts, but no histograms of values
CREATE_GCOV = ("create_gcov-lbr", "create_gcov-timer")
OURS = tuple(f"{route}-{kind}" for route in ("afdo", "gcda") for kind in RECORDINGS)
VARIANTS = (BASELINE, EMPTY, INSTRUMENTED, NO_VALUES, *CREATE_GCOV, *OURS)


@dataclass(frozen=True)
class Experiment:
    """What the variants of one comparison have in common."""

    bench: Workbench
    compiler: Compiler
    profiled_compiler: Compiler  # builds the binary that is sampled
    extra_flags: Sequence[str] = ()  # for the builds with our profiles
    generations: int = 1
    create_gcov: Path | None = None

    def builds(self, program: Program, variant: str) -> Iterator[tuple[str, Build | None]]:
        """Yield the variant's name and build, followed for ours by each later generation's.

        The build is None if the profile crashed GCC, or create_gcov crashed.
        """
        if variant == BASELINE:
            yield variant, self.bench.training_build(program, self.compiler)
        elif variant in OURS:
            yield from self._generations(program, variant)
        else:
            flags = ("-fno-vpt", "-fno-profile-values") if variant == NO_VALUES else ()
            try:
                profile = self._reference_profile(program, variant)
            except profiles.PeerCrashError:
                yield variant, None
            else:
                yield variant, self._build(program, flags, profile)

    def _reference_profile(self, program: Program, variant: str) -> Path:
        cache, release = self.bench.cache, self.compiler.release
        if variant == EMPTY:
            return profiles.empty(cache, release)
        if variant in (INSTRUMENTED, NO_VALUES):
            return self.bench.gcda(program, self.compiler)
        assert self.create_gcov is not None
        profiled = self.bench.training_build(program, self.profiled_compiler)
        recording = self._recording(profiled, variant)
        return profiles.create_gcov(
            cache, self.create_gcov, profiled.binary, recording, release, branches=_is_lbr(variant)
        )

    def _generations(self, program: Program, variant: str) -> Iterator[tuple[str, Build | None]]:
        build: Build | None = self.bench.training_build(program, self.profiled_compiler)
        for generation in range(1, self.generations + 1):
            if build is not None:
                recording = self._recording(build, variant)
                profile = profiles.ours(
                    self.bench.cache, build.binary, recording, self.compiler.release
                )
                # Debug information slows the compiler, and only a build to be sampled needs it.
                debug = ["-g"] if generation < self.generations else []
                flags = [*self.extra_flags, *debug]
                if variant.startswith("gcda"):
                    flags += profiles.gcda_flags(profile, self.compiler)
                build = self._build(program, flags, None if variant.startswith("gcda") else profile)
            yield variant if generation == 1 else f"{variant}-gen{generation}", build

    def _recording(self, build: Build, variant: str) -> Path:
        return self.bench.recording(build, variant.partition("-")[2])

    def _build(self, program: Program, flags: Sequence[str], profile: Path | None) -> Build | None:
        try:
            return self.bench.build(program, self.compiler, flags, profile)
        except CompilerCrashError:
            return None


def _is_lbr(variant: str) -> bool:
    return variant.endswith("-lbr")
