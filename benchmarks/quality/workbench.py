"""Builds, recordings and exact counts of the suite's programs, each made once and then cached.

bench = Workbench()
program, gcc = PROGRAMS["sqlite"], find_compiler(16)
profiled = bench.training_build(program, gcc)
...  # make `profile` from profiled.binary and bench.timer_recording(profiled)
print(bench.proxy(bench.build(program, gcc, profile=profile)))
"""

import json
import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from elftools.elf.elffile import ELFFile

from . import building
from .building import Build
from .cache import Cache, fingerprint
from .commands import ROOT, run, run_timed
from .compiler import Compiler
from .programs import Program, Workload

DEFAULT_CACHE = ROOT / "build/bench"
PMUSIM = ROOT / "tests/pmusim/pmusim.py"
LBR_PERIOD = 5003  # taken branches
TIMER_PERIOD_NS = 100_000
TIMER_SAMPLES = 20_000
PROBED_SECONDS = 15
RECORDINGS = "lbr", "timer", "probes"


@dataclass(frozen=True)
class Proxy:
    """Noise-free stand-ins for the time of the timing input, and what that run printed."""

    instructions: int
    taken_branches: int
    output: str


class Workbench:
    """The cached steps that every variant and experiment is made of."""

    def __init__(self, cache: Path = DEFAULT_CACHE) -> None:
        self.cache = Cache(cache)
        self._inputs: dict[Callable[[], str], Path] = {}

    def build(
        self,
        program: Program,
        compiler: Compiler,
        flags: Sequence[str] = (),
        profile: Path | None = None,
    ) -> Build:
        """Build with -O2, the flags, and an AutoFDO profile or a folder of .gcda files.

        The cache sees the contents of `profile`, but not of a file that a flag names.
        """
        return building.build(self.cache, program, compiler, flags, profile)

    def training_build(self, program: Program, compiler: Compiler) -> Build:
        """The build that gets profiled, which is also the -O2 baseline."""
        return self.build(program, compiler, ["-g"])

    def arguments(self, workload: Workload) -> list[str]:
        """The driver's command line arguments for a workload."""
        generate = workload.generate
        if generate not in self._inputs:
            self._inputs[generate] = self.cache.store("inputs/input", "input", generate().encode())
        return [str(self._inputs[generate]), str(workload.rounds)]

    def lbr_recording(self, build: Build) -> Path:
        """A simulated recording of the training run's branch stacks."""
        command = self._training_command(build)

        def fill(folder: Path) -> None:
            _simulate(command, LBR_PERIOD, folder)

        return (
            self.cache.entry(_name(build, "lbr"), fingerprint(command, LBR_PERIOD), fill)
            / "perf.data"
        )

    def truth(self, build: Build) -> Path:
        """The exact instruction and branch counts of one training run, in pmusim's format."""
        return self.lbr_recording(build).with_name("truth.tsv")

    def timer_recording(self, build: Build) -> Path:
        """A real recording of as many training runs as give about TIMER_SAMPLES samples."""
        command = self._training_command(build)

        def fill(folder: Path) -> None:
            seconds = min(run_timed(*command)[1] for _ in range(2))
            runs = max(1, round(TIMER_SAMPLES * TIMER_PERIOD_NS / 1e9 / seconds))
            record = ["perf", "record", "--no-buildid-cache", "-e", "cpu-clock:u"]
            repeat = ["sh", "-ec", '"$@"; ' * runs, "sh", *command]
            run(*record, "-c", TIMER_PERIOD_NS, "-o", folder / "perf.data", "--", *repeat)

        key = fingerprint(command, TIMER_PERIOD_NS, TIMER_SAMPLES)
        return self.cache.entry(_name(build, "timer"), key, fill) / "perf.data"

    def probed_recording(self, build: Build) -> Path:
        """A counts file from `run` with its defaults, of training runs for PROBED_SECONDS."""
        command = self._training_command(build)

        def fill(folder: Path) -> None:
            repeat = ["timeout", PROBED_SECONDS, "sh", "-ec", 'while :; do "$@"; done', "sh"]
            sample = [sys.executable, "-m", "autofdo_py", "run", "--counts", folder / "counts"]
            run(*sample, "--", "sh", "-c", '"$@"; [ $? = 124 ]', "sh", *repeat, *command, cwd=ROOT)

        prober = sorted(ROOT.glob("autofdo_py/samples/probes/*.py"))
        key = fingerprint(command, PROBED_SECONDS, *prober)
        return self.cache.entry(_name(build, "probes"), key, fill) / "counts"

    def recording(self, build: Build, kind: str) -> Path:
        """Of one of the RECORDINGS."""
        recorders = self.lbr_recording, self.timer_recording, self.probed_recording
        return recorders[RECORDINGS.index(kind)](build)

    def gcda(
        self, program: Program, compiler: Compiler, flags: Sequence[str] = ("-fprofile-generate",)
    ) -> Path:
        """The folder of .gcda files from an instrumented training run, and any notes for gcov."""
        build = self.build(program, compiler, flags)
        command = self._training_command(build)

        def fill(folder: Path) -> None:
            strip = str(len(build.folder.parts) - 1)
            run(
                *command, env={**os.environ, "GCOV_PREFIX": str(folder), "GCOV_PREFIX_STRIP": strip}
            )
            for notes in build.folder.glob("*.gcno"):
                shutil.copy(notes, folder)

        return self.cache.entry(_name(build, "gcda"), fingerprint(command), fill)

    def proxy(self, build: Build) -> Proxy:
        """Count what one round of the timing input executes, in the C and C++ libraries too."""
        one_round = replace(build.program.timing, rounds=1)
        command = [str(build.static_binary), *self.arguments(one_round)]

        def fill(folder: Path) -> None:
            output = _simulate(command, 10**9, folder)
            totals: Counter[str] = Counter()
            for line in (folder / "truth.tsv").read_text().splitlines()[1:]:
                kind, *_, count = line.split("\t")
                totals[kind] += int(count)
            (folder / "proxy.json").write_text(
                json.dumps([totals["insn"], totals["branch"], output])
            )

        folder = self.cache.entry(_name(build, "proxy"), fingerprint(command), fill)
        return Proxy(*json.loads((folder / "proxy.json").read_text()))

    def _training_command(self, build: Build) -> list[str]:
        return [str(build.binary), *self.arguments(build.program.training)]


def code_size(build: Build) -> int:
    """The bytes of machine code in the plain layout."""
    with build.binary.open("rb") as file:
        return sum(s["sh_size"] for s in ELFFile(file).iter_sections() if s.name == ".text")


def _name(build: Build, kind: str) -> str:
    return f"{build.program.name}/gcc{build.compiler.release}/{kind}"


def _simulate(command: Sequence[str], period: int, folder: Path) -> str:
    options = ["--period", period, "--truth", folder / "truth.tsv", "-o", folder / "perf.data"]
    return run(sys.executable, PMUSIM, *options, "--", *command)
