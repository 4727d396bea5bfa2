"""Profiling a program, building it again with the profile, and finding hot code that went cold."""

import enum
import functools
from dataclasses import dataclass
from pathlib import Path

import autofdo_py as afdo
from autofdo_py.backends.gcda import GCDA_RELEASES
from tests.support.tools import GCC_RELEASES, gcc, pmusim, run
from tests.support.truth import Truth, draw_timer_samples

from .blocks import DUMP_FLAG, Block, JudgeError, block_shares, label_blocks
from .generator import Program

HOT_SHARE = 0.01
"""A block with this share of the executed instructions must be optimised for speed."""
SIMULATED_WORK = 20
BRANCH_PERIOD = 2003
TIMER_SECONDS = 0.3
DRAWN_SAMPLES = 1500
LINK_FLAGS = "-Wl,--build-id,--as-needed"


class Kind(enum.StrEnum):
    """Where a profile's samples come from."""

    STACKS = "stacks"  # branch stacks, simulated by pmusim
    DRAWN = "drawn"  # timer samples, drawn from exact counts
    TIMER = "timer"  # the real timer, whose samples differ from run to run
    INSTRUMENTED = "instrumented"  # exact edge counts: a control, for GCC's own mistakes
    NONE = "none"  # no profile: a control, which shows what GCC's own guesses make cold


@dataclass(frozen=True)
class Finding:
    """A hot block that GCC optimised for size."""

    block: Block
    share: float

    def __str__(self) -> str:
        block = self.block
        lines = ",".join(map(str, sorted(block.lines))) or "unknown"
        return (
            f"{block.function}, block {block.number}, lines {lines}: "
            f"{self.share:.1%} of the run, but {block.coldness} (count {block.count})"
        )


def releases_of(via: str) -> range:
    """Those that can take a route."""
    return GCDA_RELEASES if via == "gcda" else GCC_RELEASES


def release_for(seed: int, via: str = "afdo") -> int:
    """Consecutive seeds meet each release in turn."""
    releases = releases_of(via)
    return releases[seed % len(releases)]


class Trial:
    """One program built by one release. All its files go to `folder`."""

    def __init__(
        self, program: Program, release: int, folder: Path, seed: int = 0, via: str = "afdo"
    ) -> None:
        self._folder = folder = folder.absolute()
        self._seed, self._release, self._via = seed, release, via
        self._source = folder / program.name
        self._source.write_text(program.text)
        self._compiler = gcc(release, program.driver), *program.flags, "-g"
        self.binary = folder / "profiled"
        run(*self._compiler, self._source, LINK_FLAGS, "-o", self.binary)

    def findings(self, kind: Kind) -> list[Finding]:
        """Judge the profile that this kind of sample gives."""
        if kind is Kind.INSTRUMENTED:
            return self.judge(self._instrumented_profile())
        return self.judge(None if kind is Kind.NONE else self.profile(kind))

    def profile(self, kind: Kind) -> Path:
        """Convert samples with the default settings."""
        conversion = afdo.Converter([self.binary], jobs=1).convert(self._samples(kind))
        (written,) = afdo.write_profiles(conversion, self._folder / f"{kind}.afdo")
        return written.path

    def judge(self, profile: Path | None) -> list[Finding]:
        """Build with a profile, and return the hot blocks that are cold, the hottest first."""
        binary = self._folder / (profile.stem if profile else Kind.NONE)
        assembly, dump = binary.with_suffix(".s"), binary.with_suffix(".rtl")
        flags = self._flags_for(profile.absolute()) if profile else []
        # GCC 10 misreads a dump's path that has a hyphen, so it gets a bare name.
        flags += ["-S", "-dA", f"{DUMP_FLAG}=dump"]
        said = run(*self._compiler, *flags, self._source, "-o", assembly, cwd=self._folder).stderr
        if "autofdo-py: " in said:
            raise JudgeError(said.strip())
        (self._folder / "dump").replace(dump)
        labelled, blocks = label_blocks(assembly.read_text(), dump.read_text(), self._source)
        assembly.write_text(labelled)
        run(self._compiler[0], assembly, LINK_FLAGS, "-o", binary)
        _, truth = _simulate(binary)
        shares = block_shares(binary, len(blocks), truth.instructions)
        found = [
            Finding(block, share)
            for block, share in zip(blocks, shares, strict=True)
            if block.coldness and share >= HOT_SHARE
        ]
        return sorted(found, key=lambda finding: -finding.share)

    def _flags_for(self, profile: Path) -> list[str]:
        if profile.suffix == ".gcda":
            return ["-fprofile-use", "-Werror=missing-profile"]  # it lies beside the output
        if self._via == "gcda":
            return afdo.build_flags(profile, self._release, "gcda").words
        return [f"-fauto-profile={profile}"]

    def _instrumented_profile(self) -> Path:
        """The ids of static functions depend on the output's name, which `judge` uses too."""
        assembly = self._folder / f"{Kind.INSTRUMENTED}.s"
        counting = *self._compiler, "-fprofile-generate"
        run(*counting, "-S", self._source, "-o", assembly, cwd=self._folder)
        run(*counting, assembly, "-o", self._folder / "counting")
        run(self._folder / "counting", SIMULATED_WORK)
        return assembly.with_suffix(".gcda")

    @functools.cached_property
    def _simulated(self) -> tuple[Path, Truth]:
        return _simulate(self.binary)

    def _samples(self, kind: Kind) -> afdo.RecordingCounts:
        if kind is Kind.TIMER:
            return _sample_for_real(self.binary)
        recording, truth = self._simulated
        if kind is Kind.STACKS:
            return afdo.read_recordings([recording], jobs=1)
        return draw_timer_samples(self.binary, truth, DRAWN_SAMPLES, self._seed)


def _simulate(binary: Path) -> tuple[Path, Truth]:
    recording, truth = binary.with_suffix(".data"), binary.with_suffix(".truth")
    pmusim(recording, binary, SIMULATED_WORK, options=["--period", BRANCH_PERIOD, "--truth", truth])
    return recording, Truth.read(truth)


def _sample_for_real(binary: Path) -> afdo.RecordingCounts:
    """Time a short run, and sample one that is scaled to last TIMER_SECONDS."""
    work, seconds = 5 * SIMULATED_WORK, 0.0
    with binary.with_suffix(".out").open("w") as output:
        while seconds < TIMER_SECONDS / 2:
            if work >= 1 << 31:
                raise JudgeError(f"{binary.name} ends too soon, whatever its argument")
            ran = afdo.sample_command([str(binary), str(work)], source="timer", stdout=output)
            if ran.exit_status:
                raise JudgeError(f"{binary.name} {work} gave status {ran.exit_status}")
            seconds = ran.cpu_seconds
            work = round(work * TIMER_SECONDS / seconds)
    afdo.write_counts(ran.counts, binary.with_suffix(".counts"))
    return ran.counts
