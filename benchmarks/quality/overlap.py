"""Print how close the estimated instruction counts come to the exact ones.

Run as `python -m benchmarks.quality.overlap`. With the AArch64 cross compiler as --gcc, nothing can
run for real, so the timer samples are drawn from the exact counts.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

from autofdo_py.binary.elf import ElfFile
from tests.support.truth import Sampled, Truth

from .commands import exiting_on_error
from .compiler import Compiler, find_compiler
from .programs import SELECTION_HELP, Program, selected, selection
from .report import OverlapRow, overlap_markdown
from .workbench import DEFAULT_CACHE, TIMER_SAMPLES, Workbench


def overlap_table(bench: Workbench, compiler: Compiler, programs: Sequence[Program]) -> str:
    """Raw timer samples, the flow inferred from them, and branch stacks, by program."""
    rows = {}
    for program in programs:
        build = bench.training_build(program, compiler)
        truth = Truth.read(bench.truth(build))
        if ElfFile(build.binary).machine == "aarch64":
            timer = Sampled.drawn(build.binary, truth, TIMER_SAMPLES)
        else:
            timer = Sampled.recorded(build.binary, bench.timer_recording(build))
        stacks = Sampled.recorded(build.binary, bench.lbr_recording(build))
        overlaps = [timer.raw_overlap(truth), timer.overlap(truth), stacks.overlap(truth)]
        start = time.perf_counter()
        size = len(timer.executions().code)
        cost = [f"{size:,}", f"{time.perf_counter() - start:.2f} s"]
        rows[program] = OverlapRow(program.name, overlaps, cost)
    head = ["program", "raw timer samples", "afdo-timer", "afdo-lbr", "instructions", "inference"]
    return overlap_markdown("Overlap with exact instruction counts", head, rows)


def probe_table(bench: Workbench, compiler: Compiler, programs: Sequence[Program]) -> str:
    """What the timer samples of `run` give alone, and with its probes."""
    rows = {}
    for program in programs:
        build = bench.training_build(program, compiler)
        truth = Truth.read(bench.truth(build))
        recording = bench.probed_recording(build)
        both = (Sampled.recorded(build.binary, recording, probes=each) for each in (False, True))
        fits = [each.executions() for each in both]
        overlaps = [truth.overlap(each.code.address, each.count) for each in fits]
        rows[program] = OverlapRow(program.name, [*overlaps, *map(truth.branch_error, fits)], [])
    head = ["program", "overlap, timer", "with probes", "branch error, timer", "with probes"]
    return overlap_markdown("Instruction counts and branch probabilities", head, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gcc", default="16", help="a release, or the path of a gcc")
    parser.add_argument("--programs", nargs="+", type=selection, help=SELECTION_HELP)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="default: build/bench")
    parser.add_argument("--probes", action="store_true", help="measure what probes add")
    arguments = parser.parse_args()
    bench, gcc = Workbench(arguments.cache), find_compiler(arguments.gcc)
    table = probe_table if arguments.probes else overlap_table
    print(table(bench, gcc, selected(arguments.programs)), end="")


if __name__ == "__main__":
    with exiting_on_error():
        main()
