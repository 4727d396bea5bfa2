"""Look for hot code that GCC optimises for size when it is given our profile.

Each program is built, sampled, and built again with its profile. A finding is a machine block that
has 1% or more of the executed instructions and is cold in GCC's dump. The status is 1 if there is
a finding, or a program that could not be judged.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from autofdo_py import AutofdoError
from tests.support.tools import GCC_RELEASES

from .blocks import JudgeError
from .generator import Program, generate
from .judge import SIMULATED_WORK, Kind, Trial, release_for, releases_of


@dataclass(frozen=True)
class Case:
    """One program for one release."""

    program: Program
    release: int
    seed: int
    kinds: list[Kind]
    keep: Path | None
    via: str


def seed_range(text: str) -> range:
    """`N` is the first N seeds, and `A-B` includes both ends."""
    first, dash, last = text.partition("-")
    seeds = range(int(first), int(last) + 1) if dash else range(int(first))
    if not seeds:
        raise argparse.ArgumentTypeError(f"{text} names no seed")
    return seeds


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.safety", description=__doc__)
    add = parser.add_argument
    add(
        "sources",
        nargs="*",
        type=Path,
        metavar="SOURCE",
        help="judge these files at -O2 and not generated ones. Each takes an amount of work as its "
        f"argument, and runs some tens of millions of instructions when that is {SIMULATED_WORK}",
    )
    add(
        "--seeds",
        nargs="+",
        type=seed_range,
        default=[range(500)],
        metavar="N|A-B",
        help="the first N seeds, or those from A to B (default: 500)",
    )
    add(
        "--gcc",
        nargs="+",
        type=int,
        choices=GCC_RELEASES,
        metavar="N",
        help="releases for every program (default: one for each seed, in turn; all for a SOURCE)",
    )
    add(
        "--kinds",
        nargs="+",
        type=Kind,
        choices=list(Kind),
        default=[Kind.STACKS, Kind.TIMER],
        help="simulated branch stacks, timer samples drawn from exact counts, the real timer, "
        "or as controls an instrumented run or no profile (default: stacks timer)",
    )
    add("--via", choices=("afdo", "gcda"), default="afdo", help="the route (default: afdo)")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), metavar="N", help="processes")
    add("--keep", type=Path, metavar="DIR", help="leave the files of failing programs here")
    return parser.parse_args()


def list_cases(args: argparse.Namespace) -> list[Case]:
    """The given files, or else the generated programs."""
    if args.sources:
        return [
            Case(Program(path.name, path.read_text()), release, 0, args.kinds, args.keep, args.via)
            for path in args.sources
            for release in args.gcc or releases_of(args.via)
        ]
    return [
        Case(generate(seed), release, seed, args.kinds, args.keep, args.via)
        for seeds in args.seeds
        for seed in seeds
        for release in args.gcc or [release_for(seed, args.via)]
    ]


def examine(case: Case) -> dict[Kind, list[str]]:
    """Return the findings and errors of each kind of sample."""
    problems = {}
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(case.program, case.release, Path(folder), case.seed, case.via)
        for kind in case.kinds:
            try:
                problems[kind] = [str(finding) for finding in trial.findings(kind)]
            except (AutofdoError, JudgeError, AssertionError) as error:  # the last is a tool's
                problems[kind] = [f"not judged: {error}"]
        if case.keep and any(problems.values()):
            name = f"{Path(case.program.name).stem}-gcc-{case.release}"
            shutil.copytree(folder, case.keep / name, dirs_exist_ok=True)
    return problems


def main() -> int:
    """Print each finding as it comes, and then how many programs failed."""
    args = parse_arguments()
    cases = list_cases(args)
    failed: Counter[tuple[int, Kind]] = Counter()
    unsafe = 0
    with ProcessPoolExecutor(args.jobs) as pool:
        for case, problems in zip(cases, pool.map(examine, cases), strict=True):
            unsafe += any(problems.values())
            build = f"{case.program.name} {case.program.flags[0]}, GCC {case.release}"
            for kind, lines in problems.items():
                failed[case.release, kind] += bool(lines)
                for line in lines:
                    print(f"{build}, {kind}: {line}", flush=True)
    print("\n| GCC | Programs |", *(f"Failed, {kind} |" for kind in args.kinds))
    print("|---|---|" + "---|" * len(args.kinds))
    for release, count in sorted(Counter(case.release for case in cases).items()):
        print(f"| {release} | {count} |", *(f"{failed[release, kind]} |" for kind in args.kinds))
    print(f"\n{unsafe} of {len(cases)} programs failed")
    return 1 if unsafe else 0


if __name__ == "__main__":
    sys.exit(main())
