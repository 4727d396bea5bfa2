"""Build changed source with a fresh profile, a matched old one and an unmatched old one.

Run as `python -m benchmarks.stale`. Branch stacks are simulated.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autofdo_py import compare_profiles, merge_profiles
from autofdo_py.optimize.runs import LEAST_ROUNDS, Ratio
from benchmarks.quality import measuring, profiles
from benchmarks.quality.arc_counts import function_counts
from benchmarks.quality.building import Build
from benchmarks.quality.cache import fingerprint
from benchmarks.quality.commands import ROOT, exiting_on_error
from benchmarks.quality.compiler import Compiler, find_compiler
from benchmarks.quality.edges import RECORDINGS, sampled_profile
from benchmarks.quality.programs import PROGRAMS
from benchmarks.quality.report import markdown_table, mean_ratio, ratio_of_times
from benchmarks.quality.variants import BASELINE
from benchmarks.quality.workbench import DEFAULT_CACHE, Workbench

from . import unmatched
from .cases import RELEASES, Case, commented_and_renamed

ROUTES = "gcda", "afdo"
AGES = "fresh", "matched", "unmatched"
EDITS = "comments", "releases"


@dataclass(frozen=True)
class Trial:
    """One case, with a profile of each version."""

    bench: Workbench
    compiler: Compiler
    case: Case
    old: Path
    fresh: Path

    @property
    def baseline(self) -> Build:
        return self.bench.training_build(self.case.new, self.compiler)

    def matched(self) -> Path:
        """What `merge OLD -b NEW` writes."""
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, profiles.FILE_NAME)
            merge_profiles([self.old], output, binaries=[self.baseline.binary])
            return self.bench.cache.store("profiles/matched", output.name, output.read_bytes())

    def builds(self) -> Iterator[tuple[str, Build]]:
        """The baseline, and each variant."""
        bench, compiler, program = self.bench, self.compiler, self.case.new
        yield BASELINE, self.baseline
        for age, profile in zip(AGES, (self.fresh, self.matched(), self.old), strict=True):
            yield f"afdo {age}", bench.build(program, compiler, profile=profile)
        fresh, old = (profiles.gcda_flags(each, compiler) for each in (self.fresh, self.old))
        matching = fingerprint(*sorted(ROOT.glob("autofdo_py/profile/stale/*.py")))
        flags = fresh, [*old, f"-DMATCHED_BY_{matching}"], self._without_matching(old)
        for age, words in zip(AGES, flags, strict=True):
            yield f"gcda {age}", bench.build(program, compiler, words)

    def _without_matching(self, flags: list[str]) -> list[str]:
        """The same flags, with a copy of their wrapper script that starts `unmatched`."""
        at = flags.index("-wrapper") + 1
        shell, script = flags[at].split(",")

        def fill(folder: Path) -> None:
            shutil.copytree(Path(script).parent, folder, dirs_exist_ok=True)
            text = Path(script).read_text().replace(unmatched.wrapper.__name__, unmatched.__name__)
            (folder / "wrapper").write_text(text)

        key = fingerprint(script, Path(unmatched.__file__))
        folder = self.bench.cache.entry("profiles/unmatched", key, fill)
        return [*flags[:at], f"{shell},{folder / 'wrapper'}", *flags[at + 1 :]]

    def overlaps(self) -> list[float]:
        """With the fresh profile: of fitted edges and then of lines, matched and unmatched."""
        fresh, matched = self._edge_shares(self.fresh), self._edge_shares(self.old)
        with unmatched.without_matching:
            plain = self._edge_shares(self.old)
        edges = [
            sum(np.minimum(fresh[name], each[name]).sum() for name in fresh.keys() & each.keys())
            for each in (matched, plain)
        ]
        return edges + [compare_profiles(self.fresh, p).overlap for p in (self.matched(), self.old)]

    def _edge_shares(self, profile: Path) -> dict[tuple[int, ...], np.ndarray]:
        functions = function_counts(self.bench, self.case.new, self.compiler, profile)
        total = sum(each.fitted.sum() for each in functions) or 1
        return {each.graph.notes.checksums: each.fitted / total for each in functions}


def trials(args: argparse.Namespace, edit: str) -> Iterator[Trial]:
    """One for each program."""
    bench, compiler = Workbench(args.cache), find_compiler(args.gcc)
    for name in args.programs:
        case = RELEASES[name]
        if edit == "comments":
            profile = sampled_profile(bench, PROGRAMS[name], compiler, args.samples)
            case = commented_and_renamed(bench, PROGRAMS[name], profile)
        old, fresh = (
            sampled_profile(bench, p, compiler, args.samples) for p in (case.old, case.new)
        )
        yield Trial(bench, compiler, case, old, fresh)


def overlap_table(edit: str, overlaps: Mapping[str, Sequence[float]]) -> str:
    """Noise-free, so this is what to steer by."""
    head = [edit, *(f"{what} {age}" for what in ("edges", "lines") for age in AGES[1:])]
    means = list(map(statistics.fmean, zip(*overlaps.values(), strict=True)))
    rows = [
        [title, *(f"{n:.3f}" for n in row)] for title, row in {**overlaps, "mean": means}.items()
    ]
    return markdown_table("Overlap with a fresh profile", [head, *rows])


def speed_table(edit: str, times: Mapping[str, measuring.Times]) -> str:
    """Each build's speed-up over -O2, and the share of the fresh profile's that is kept."""
    variants = [f"{route} {age}" for route in ROUTES for age in AGES]
    ratios = {
        title: {v: ratio_of_times(each[BASELINE], each[v]) for v in variants}
        for title, each in times.items()
    }
    means = {v: mean_ratio([row[v] for row in ratios.values()]) for v in variants}
    rows = [[title, *map(_cell, row.values())] for title, row in {**ratios, "mean": means}.items()]
    kept = [means[v].change / means[f"{v.split()[0]} fresh"].change for v in variants]
    rows.append(["share of fresh", *(f"{share:.0%}" for share in kept)])
    return markdown_table("Speed-up, with 95% intervals", [[edit, *variants], *rows])


def _cell(ratio: Ratio) -> str:
    low, high = ratio.interval or (0, 0)
    return f"{ratio.change:+.1%} ±{(high - low) * 50:.1f}"


def parse_arguments() -> argparse.Namespace:
    """Read and check the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stale", description=__doc__)
    add = parser.add_argument
    add("--gcc", default="12", metavar="N|PATH", help="the compiler (default: %(default)s)")
    add("--programs", nargs="+", choices=RELEASES, default=list(RELEASES))
    add("--edits", nargs="+", choices=EDITS, default=EDITS)
    add("--samples", choices=RECORDINGS, default="lbr")
    add("--overlap", action="store_true", help="compare with fresh counts instead of timing")
    add("--build-only", action="store_true", help="fill the cache and measure nothing")
    add("--rounds", type=int, default=5, metavar="N", help="of timing (default: %(default)s)")
    add("--cache", type=Path, default=DEFAULT_CACHE, metavar="DIR", help="default: build/bench")
    args = parser.parse_args()
    if args.rounds < LEAST_ROUNDS:
        parser.error(f"an interval needs at least {LEAST_ROUNDS} rounds")
    return args


def benchmark(args: argparse.Namespace) -> None:
    """Print a table for each kind of edit."""
    for edit in args.edits:
        if args.overlap:
            print(overlap_table(edit, {t.case.title: t.overlaps() for t in trials(args, edit)}))
            continue
        times = {}
        for trial in trials(args, edit):
            builds = dict(trial.builds())
            print(trial.case.title, "is built", file=sys.stderr)
            if not args.build_only:
                cpu = max(os.sched_getaffinity(0))
                times[trial.case.title] = measuring.time(trial.bench, builds, args.rounds, cpu)
        if times:
            print(speed_table(edit, times))


if __name__ == "__main__":
    with exiting_on_error():
        benchmark(parse_arguments())
