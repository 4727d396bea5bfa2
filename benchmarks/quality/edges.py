"""Compare the edge counts of the gcda route with those of an instrumented run.

Run as `python -m benchmarks.quality.edges [PROGRAM...]`. GCC's graphs and the profiles are cached,
so after a change to the fitting, only that is done again.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autofdo_py.backends.gcda.format import FAKE
from autofdo_py.flow.executions import Floats

from . import profiles
from .arc_counts import FunctionCounts, function_counts
from .cache import fingerprint
from .commands import ROOT, exiting_on_error
from .compiler import Compiler, find_compiler
from .losses import median_ratio
from .programs import SETS_HELP, Program, selected, selection
from .report import geometric_mean, markdown_table, with_means
from .workbench import DEFAULT_CACHE, RECORDINGS, Workbench

HOT_SHARE = 0.001


def sampled_profile(bench: Workbench, program: Program, compiler: Compiler, kind: str) -> Path:
    """Our profile from one kind of samples, converted again if the converter has changed."""
    build = bench.training_build(program, compiler)
    recording = bench.recording(build, kind)
    code = [*ROOT.glob("autofdo_py/**/*.py"), *ROOT.glob("perfparse/*.py")]
    key = fingerprint(str(recording), *sorted(file for file in code if file.parent.name != "gcda"))

    def fill(folder: Path) -> None:
        profile = profiles.ours(bench.cache, build.binary, recording, compiler.release)
        (folder / profile.name).hardlink_to(profile)

    return bench.cache.entry("profiles/converted", key, fill) / profiles.FILE_NAME


@dataclass(frozen=True)
class Branch:
    """A condition or a switch that ran."""

    place: str
    true: Floats
    """The executions of each way out."""
    expected: Floats
    """The probabilities that GCC is left with, which are its own guess if we give no count."""

    @property
    def misdirected(self) -> float:
        """Executions that GCC expects to go another way than they do."""
        return float(np.maximum(self.true - self.true.sum() * self.expected, 0).sum())


def branches(function: FunctionCounts) -> Iterator[Branch]:
    """A call that can throw also has two ways out, but is no branch."""
    graph, leaving = function.graph, defaultdict(list)
    for number, arc in enumerate(graph.notes.arcs):
        if not arc.flags & FAKE:
            leaving[arc.source].append(number)
    calls = {(call.block, call.place) for call in graph.calls}
    calling = {block for block, _ in calls}
    conditions = {
        statement.block: "{}:{}".format(*place)
        for place, statements in graph.branches.items()
        for statement in statements
        if (statement.block, place) not in calls
    }
    for block, ways in leaving.items():
        is_branch = len(ways) > 1 and (block in conditions or block not in calling)
        if is_branch and function.true[ways].any():
            weights = function.fitted[ways]
            if not weights.any():
                weights = np.array([graph.guesses.get(graph.notes.arcs[w][:2], 0) for w in ways])
            place = conditions.get(block, f"block {block}")
            yield Branch(place, function.true[ways], weights / (weights.sum() or 1))


@dataclass(frozen=True)
class Score:
    """Of a program, or of a set."""

    name: str
    overlap: float
    misdirected: float
    """The share of all branch executions."""
    uncounted: float
    """The share of the execution in functions that get no counts, and so are not cold either."""
    hot_zeros: int
    """The edges of other functions that have HOT_SHARE of the execution, but get 0."""


def score(name: str, functions: Sequence[FunctionCounts]) -> Score:
    """Sum up a program."""
    true = np.concatenate([each.true for each in functions])
    fitted = np.concatenate([each.fitted for each in functions])
    counted = np.concatenate([np.full(len(each.true), each.fitted.any()) for each in functions])
    true, fitted = true / true.sum(), fitted / (fitted.sum() or 1)
    ran = [branch for each in functions for branch in branches(each)]
    return Score(
        name,
        overlap=np.minimum(true, fitted).sum(),
        misdirected=sum(b.misdirected for b in ran) / (sum(b.true.sum() for b in ran) or 1),
        uncounted=true[~counted].sum(),
        hot_zeros=int((counted & (true >= HOT_SHARE) & (fitted == 0)).sum()),
    )


def score_table(title: str, scores: Mapping[Program, Score]) -> str:
    """A set has the geometric mean of the overlaps, the mean of the shares, and all the zeros."""

    def mean(name: str, group: Sequence[Score]) -> Score:
        return Score(
            name,
            geometric_mean([each.overlap for each in group]),
            sum(each.misdirected for each in group) / len(group),
            sum(each.uncounted for each in group) / len(group),
            sum(each.hot_zeros for each in group),
        )

    head = ["program", "overlap", "misdirected", "without counts", "hot edges at 0"]
    lines = [
        [s.name, f"{s.overlap:.3f}", f"{s.misdirected:.1%}", f"{s.uncounted:.1%}", str(s.hot_zeros)]
        for s in with_means(scores, mean)
    ]
    return markdown_table(title, [head, *lines])


def ranking(functions: Sequence[FunctionCounts], worst: int, worst_branches: int) -> Iterator[str]:
    """The functions with most error, each with its most misdirected branches.

    Errors of counts are shares of all edge executions, and those of directions of all branches'.
    """
    pairs = [pair for each in functions for pair in zip(each.true, each.fitted, strict=True)]
    scale, total = median_ratio(pairs), sum(true for true, _ in pairs)
    ran = [sorted(branches(each), key=lambda branch: -branch.misdirected) for each in functions]
    branch_total = sum(branch.true.sum() for group in ran for branch in group) or 1
    rows = [
        (
            np.abs(each.fitted / scale - each.true).sum() / total,
            sum(branch.misdirected for branch in group) / branch_total,
            each,
            group,
        )
        for each, group in zip(functions, ran, strict=True)
    ]
    yield "  miscounted misdirected"
    for miscounted, misdirected, each, group in sorted(rows, key=lambda r: -r[0] - r[1])[:worst]:
        notes, zeros = each.graph.notes, (each.true >= HOT_SHARE * total) & (each.fitted == 0)
        given = f"given {each.fitted.sum() / scale / total:.2%}"
        if zeros.any():
            given += f", {zeros.sum()} hot edges at 0"
        yield (
            f"{miscounted:12.2%}{misdirected:12.2%}  {notes.linkage_name} "
            f"({Path(notes.path).name}:{notes.line}): {each.true.sum() / total:.2%} of edges, "
            + (given if each.fitted.any() else "without counts")
        )
        for branch in group[:worst_branches]:
            chances = branch.true / branch.true.sum()
            way = np.argmax(chances - branch.expected)
            yield (
                f"{branch.misdirected / branch_total:24.2%}    {branch.place}: "
                f"{branch.true.sum() / branch_total:.2%} of branches, "
                f"{chances[way]:.0%} taken for {branch.expected[way]:.0%}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("programs", nargs="*", type=selection, help=f"{SETS_HELP} (default: tuned)")
    add("--gcc", default="16", help="a release from 11 on, or the path of a gcc")
    add("--samples", choices=RECORDINGS, default="lbr", help="default: %(default)s")
    add("--functions", type=int, default=0, help="list this many of each program, worst first")
    add("--branches", type=int, default=3, help="how many to list for each function")
    add("--cache", type=Path, default=DEFAULT_CACHE, help="default: build/bench")
    arguments = parser.parse_args()
    bench, gcc, scores = Workbench(arguments.cache), find_compiler(arguments.gcc), {}
    for program in selected(arguments.programs or [selection("tuned")]):
        profile = sampled_profile(bench, program, gcc, arguments.samples)
        functions = function_counts(bench, program, gcc, profile)
        scores[program] = score(program.name, functions)
        if arguments.functions:
            lines = ranking(functions, arguments.functions, arguments.branches)
            print(program.name, *lines, "", sep="\n", flush=True)
    print(score_table(f"Edge counts, GCC {gcc.version}, {arguments.samples}", scores), end="")


if __name__ == "__main__":
    with exiting_on_error():
        main()
