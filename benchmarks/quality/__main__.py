"""Compare the speed of real programs built with -O2, instrumented PGO and AutoFDO profiles."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autofdo_py.optimize.runs import LEAST_ROUNDS

from . import measuring
from .building import Build
from .commands import exiting_on_error
from .compiler import find_compiler
from .overlap import overlap_table
from .programs import SELECTION_HELP, Program, selected, selection
from .report import Table, build_time_markdown, ratio_of_counts, ratio_of_times
from .variants import BASELINE, CREATE_GCOV, OURS, VARIANTS, Experiment
from .workbench import DEFAULT_CACHE, Workbench, code_size

Suite = Mapping[Program, Mapping[str, Build]]


def parse_arguments() -> argparse.Namespace:
    """Read and check the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("--gcc", default="16", metavar="N|PATH", help="the compiler (default: %(default)s)")
    add("--profiled-gcc", metavar="N|PATH", help="sample a binary built by this other compiler")
    add("--programs", nargs="+", type=selection, metavar="NAME", help=SELECTION_HELP)
    add(
        "--variants",
        nargs="+",
        choices=VARIANTS,
        metavar="NAME",
        help=f"of {', '.join(VARIANTS)} (default: all that can be built)",
    )
    add("--create-gcov", type=Path, metavar="PATH", help="create_gcov from google/autofdo")
    add(
        "--generations",
        type=int,
        default=1,
        metavar="N",
        help="sample each build made with our profile and rebuild, until there are N",
    )
    add(
        "--extra-flags",
        type=shlex.split,
        default=[],
        metavar="FLAGS",
        help="for the builds with our profiles, as in --extra-flags=-fprofile-partial-training",
    )
    add("--proxy", action="store_true", help="count instructions and branches instead of timing")
    add("--build-only", action="store_true", help="fill the cache, and print only build times")
    add("--rounds", type=int, default=10, metavar="N", help="of timing (default: %(default)s)")
    cpus = sorted(os.sched_getaffinity(0))
    add("--cpu", type=int, choices=cpus, default=cpus[-1], metavar="N", help="time on this CPU")
    add("--json", type=Path, metavar="FILE", help="also write the tables and all measurements")
    add("--cache", type=Path, default=DEFAULT_CACHE, metavar="DIR", help="default: build/bench")
    args = parser.parse_args()

    possible = [variant for variant in VARIANTS if args.create_gcov or variant not in CREATE_GCOV]
    args.variants = list(dict.fromkeys([BASELINE, *(args.variants or possible)]))
    if not set(args.variants) <= set(possible):
        parser.error("the create_gcov variants need --create-gcov")
    if args.create_gcov and not args.create_gcov.is_file():
        parser.error(f"--create-gcov: there is no file {args.create_gcov}")
    if args.rounds < LEAST_ROUNDS:
        parser.error(f"an interval needs at least {LEAST_ROUNDS} rounds")
    if args.generations < 1:
        parser.error("--generations must be at least 1")
    return args


def build_suite(experiment: Experiment, args: argparse.Namespace) -> tuple[list[str], Suite]:
    """Return the names of the variants, and the builds of those that did not crash GCC."""
    names: dict[str, None] = {}
    suite: dict[Program, dict[str, Build]] = {each: {} for each in selected(args.programs)}
    for program, builds in suite.items():
        for variant in args.variants:
            for name, build in experiment.builds(program, variant):
                print(program.name, name, build.folder if build else "crashed GCC", file=sys.stderr)
                names[name] = None
                if build:
                    builds[name] = build
    return list(names), suite


def measure(
    bench: Workbench, variants: list[str], suite: Suite, args: argparse.Namespace
) -> list[Table[Any]]:
    """Return the tables of times or of counts, and that of code size."""
    tables: list[Table[Any]] = []
    if args.proxy:
        counts = {program: measuring.count(bench, builds) for program, builds in suite.items()}
        for index, title in enumerate(("Instructions executed", "Taken branches")):
            values = {program: both[index] for program, both in counts.items()}
            tables.append(Table(title, variants, values, ratio_of_counts, gain_sign=-1))
    else:
        times = {
            p: measuring.time(bench, builds, args.rounds, args.cpu) for p, builds in suite.items()
        }
        title = f"Speed-up, with 95% intervals from {args.rounds} rounds"
        tables.append(Table(title, variants, times, ratio_of_times, gain_sign=1))
    sizes = {
        p: {name: code_size(build) for name, build in builds.items()} for p, builds in suite.items()
    }
    return [*tables, Table("Code size", variants, sizes, ratio_of_counts, gain_sign=0)]


def describe(experiment: Experiment) -> str:
    """The heading of the report."""
    heading = f"GCC {experiment.compiler.version}, relative to -O2"
    if experiment.profiled_compiler != experiment.compiler:
        heading += f"; samples from a build by GCC {experiment.profiled_compiler.version}"
    if experiment.extra_flags:
        heading += f"; ours with {shlex.join(experiment.extra_flags)}"
    return heading + "; LBR is simulated"


def benchmark(args: argparse.Namespace) -> None:
    """Build, measure and report."""
    experiment = Experiment(
        bench=Workbench(args.cache),
        compiler=find_compiler(args.gcc),
        profiled_compiler=find_compiler(args.profiled_gcc or args.gcc),
        extra_flags=args.extra_flags,
        generations=args.generations,
        create_gcov=args.create_gcov and args.create_gcov.absolute(),
    )
    variants, suite = build_suite(experiment, args)
    seconds = {
        p: {name: build.cpu_seconds for name, build in builds.items()}
        for p, builds in suite.items()
    }
    build_times = build_time_markdown(variants, seconds)
    if args.build_only:
        print(build_times, end="")
        return
    tables = measure(experiment.bench, variants, suite, args)
    heading = describe(experiment)
    print(f"## {heading}\n", *(table.markdown() for table in tables), sep="\n")
    print(build_times, end="")
    if set(variants) & set(OURS):
        print(
            "", overlap_table(experiment.bench, experiment.profiled_compiler, list(suite)), sep="\n"
        )
    if args.json:
        report = {
            "heading": heading,
            "tables": [table.as_json() for table in tables],
            "build_seconds": {program.name: times for program, times in seconds.items()},
        }
        args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    with exiting_on_error():
        benchmark(parse_arguments())
