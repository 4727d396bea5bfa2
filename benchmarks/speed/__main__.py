"""Measure the time and memory of whole commands, in alternation with other converters."""

import argparse
import compileall
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path

from benchmarks.quality.commands import ROOT, BenchmarkError, CommandError, run
from benchmarks.speed.cases import CASES, Case, peer_commands
from benchmarks.speed.inputs import Inputs, MissingInputError
from benchmarks.speed.measuring import Command, Usage, measure, proportional_size, resident_size

OURS = "autofdo-py"
COLUMNS = "case", "tool", "runs", "wall s", "CPU s", "peak MiB", "MB/s", "wall x", "CPU x", "peak x"


def parse_arguments() -> argparse.Namespace:
    """Read and check the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME",
        help=f"of {', '.join(CASES)} (default: all)")  # fmt: skip
    add("--create-gcov", type=_program, metavar="PATH", help="create_gcov from google/autofdo")
    add("--llvm-profgen", type=_program, metavar="PATH", help="llvm-profgen, which needs perf")
    add("--rounds", type=int, choices=range(1, 100), default=5, metavar="N",
        help="the most timed runs of each tool (default: %(default)s)")  # fmt: skip
    add("--seconds", type=float, default=4, metavar="S",
        help="stop repeating a tool after this long (default: %(default)s)")  # fmt: skip
    add("--cache", type=Path, default=ROOT / "build/bench/speed", metavar="DIR",
        help="for the inputs (default: build/bench/speed)")  # fmt: skip
    return parser.parse_args()


def _program(name: str) -> Path:
    if not (found := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return Path(found).absolute()


def alternate(
    commands: Mapping[str, Command], rounds: int, seconds: float
) -> dict[str, list[Usage]]:
    """Time the tools in turn. Ours keeps all CPUs busy, so its memory takes a run of its own."""
    runs: dict[str, list[Usage]] = {tool: [] for tool in commands}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        our_peak = measure(commands[OURS], folder, proportional_size).peak_bytes
        for _ in range(rounds):
            for tool in [t for t in runs if sum(each.wall_seconds for each in runs[t]) <= seconds]:
                if tool == OURS:
                    usage = measure(commands[tool], folder, None)
                    runs[tool].append(replace(usage, peak_bytes=our_peak))
                    continue
                try:
                    runs[tool].append(measure(commands[tool], folder, resident_size))
                except CommandError as error:
                    print(f"{tool} failed: {error}", file=sys.stderr)
                    del runs[tool]
    return runs


def rows(name: str, case: Case, runs: Mapping[str, Sequence[Usage]]) -> Iterator[list[str]]:
    """Medians, and for a peer their ratios to ours."""
    files = [file for path in case.recordings for file in [*path.glob("*")] or [path]]
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    medians = {
        tool: [statistics.median(values) for values in zip(*map(astuple, usages), strict=True)]
        for tool, usages in runs.items()
    }
    for tool, (wall, cpu, peak) in medians.items():
        pairs = zip(medians[tool], medians[OURS], strict=True)
        ratios = [f"{theirs / ours:.2f}" * (tool != OURS) for theirs, ours in pairs]
        rate = f"{megabytes / wall:.0f}" if megabytes > 10 else ""
        figures = f"{wall:.3f}", f"{cpu:.2f}", f"{peak / 2**20:.0f}", rate
        yield [name, tool, str(len(runs[tool])), *figures, *ratios]


def print_row(cells: Sequence[str]) -> None:
    """One line of a Markdown table."""
    name, tool, *numbers = cells
    print(f"| {name:12} | {tool:12} |", *(f"{number:>8} |" for number in numbers), flush=True)


def main() -> None:
    arguments = parse_arguments()
    inputs = Inputs(arguments.cache)
    for package in ("autofdo_py", "perfparse", "pmu"):
        compileall.compile_dir(ROOT / package, quiet=1)  # as installing does
    print_row(COLUMNS)
    print_row(["---", "---", *["---:"] * (len(COLUMNS) - 2)])
    for name in arguments.cases:
        try:
            case = CASES[name](inputs)
        except MissingInputError as error:
            print(f"skipped {name}: {error}", file=sys.stderr)
            continue
        if case.binary:
            run("cksum", case.binary)  # into the page cache; our first run reads only part of it
        peers = peer_commands(case, arguments.create_gcov, arguments.llvm_profgen)
        commands = {OURS: case.ours, **dict(peers)}
        for row in rows(name, case, alternate(commands, arguments.rounds, arguments.seconds)):
            print_row(row)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
