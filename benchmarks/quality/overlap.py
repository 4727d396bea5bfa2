"""Print how close the estimated instruction counts come to the exact ones.

Run as `python -m benchmarks.quality.overlap`. With the AArch64 cross compiler as --gcc, nothing can
run for real, so the timer samples are drawn from the exact counts.
"""

import argparse
import statistics
import time
from collections.abc import Sequence

from autofdo_py.binary.elf import ElfFile
from tests.support.truth import Sampled, Truth

from .compiler import Compiler, find_compiler
from .programs import PROGRAMS, Program
from .report import markdown_table
from .workbench import TIMER_SAMPLES, Workbench


def overlap_table(bench: Workbench, compiler: Compiler, programs: Sequence[Program]) -> str:
    """Raw timer samples, the flow inferred from them, and branch stacks, by program."""
    lines = [
        ["program", "raw timer samples", "ours-timer", "ours-lbr", "instructions", "inference"]
    ]
    overlaps = []
    for program in programs:
        build = bench.training_build(program, compiler)
        truth = Truth.read(bench.truth(build))
        if ElfFile(build.binary).machine == "aarch64":
            timer = Sampled.drawn(build.binary, truth, TIMER_SAMPLES)
        else:
            timer = Sampled.recorded(build.binary, bench.timer_recording(build))
        stacks = Sampled.recorded(build.binary, bench.lbr_recording(build))
        overlaps.append([timer.raw_overlap(truth), timer.overlap(truth), stacks.overlap(truth)])
        start = time.perf_counter()
        size = len(timer.executions().code)
        cost = [f"{size:,}", f"{time.perf_counter() - start:.2f} s"]
        name = program.name + " (held out)" * program.held_out
        lines.append([name, *(f"{value:.3f}" for value in overlaps[-1]), *cost])
    means = map(statistics.geometric_mean, zip(*overlaps, strict=True))
    lines.append(["mean", *(f"{value:.3f}" for value in means), "", ""])
    return markdown_table("Overlap with exact instruction counts", lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gcc", default="16", help="a release, or the path of a gcc")
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    arguments = parser.parse_args()
    programs = [PROGRAMS[name] for name in arguments.programs]
    print(overlap_table(Workbench(), find_compiler(arguments.gcc), programs), end="")


if __name__ == "__main__":
    main()
