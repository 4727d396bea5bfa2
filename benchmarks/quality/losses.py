"""Rank functions by how far GCC's view of them under our profile is from the instrumented one.

Run as `python -m benchmarks.quality.losses PROGRAM`. Both builds dump their blocks just after
annotation. They inline differently by then, so branches are matched by source location.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from . import profiles
from .commands import exiting_on_error
from .compiler import find_compiler
from .programs import SELECTION_HELP, selected, selection
from .workbench import DEFAULT_CACHE, Workbench

_FUNCTION = re.compile(r"^(\w.*) \(.*\n\{\n((?s:.*?))^\}", re.MULTILINE)
_BLOCK = re.compile(r";;   basic block \d+, loop depth \d+(?:, count (\d+) \(([^,)]*))?")
_BRANCH = re.compile(r"  \[(?:[^\]]*/)?([^\]]*)\] (?:if \(.*? ([<>=!]=?) |switch)")
_EDGE = re.compile(r";;(?:    succ:| {10}) +\d+ \[(?:([\d.]+)%|(always)|never)[^\]]*\].*\((.*)\)")


@dataclass
class Branch:
    """All copies of one source branch in a dump."""

    function: str
    count: float = 0
    hot_count: float = 0
    ways: list[float] = field(default_factory=list)

    @property
    def probabilities(self) -> list[float]:
        return [way / (sum(self.ways) or 1) for way in self.ways]


@dataclass(frozen=True)
class Loss:
    """What went wrong at one branch, each as a share of all executed branches."""

    location: str
    function: str
    misdirected: float
    """Executions that GCC expects to go another way than they do."""
    miscounted: float
    """By how much GCC's count is too low."""
    not_hot: float
    """Executions that only the instrumented build optimises for speed."""
    detail: str


def read_branches(dumps: Iterable[Path]) -> dict[str, Branch]:
    """Collect the conditions and switches of dumps made with `-details-blocks-lineno`."""
    branches: dict[str, Branch] = {}
    for dump in dumps:
        for function, location, count, is_hot, ways in _branches_in(dump):
            branch = branches.setdefault(f"{location}/{len(ways)}", Branch(function))
            branch.count += count
            branch.hot_count += count * is_hot
            totals = branch.ways or [0.0] * len(ways)
            branch.ways = [t + way * (count or 1e-9) for t, way in zip(totals, ways, strict=True)]
    return branches


def _branches_in(dump: Path) -> Iterator[tuple[str, str, int, bool, list[float]]]:
    for signature, text in _FUNCTION.findall(dump.read_text(errors="replace")):
        function = signature.partition("<")[0].split()[-1]
        for block in re.split(r"^(?=;;   basic block )", text, flags=re.M):
            head, branch = _BLOCK.match(block), _BRANCH.search(block)
            if not head or not branch:
                continue
            edges = _EDGE.findall(block[branch.end() :])
            edges.sort(key=lambda edge: "FALSE_VALUE" in edge[2])
            ways = [float(percent or 100 * bool(always)) for percent, always, _ in edges]
            count = 0 if "estimated" in (head[2] or "") else int(head[1] or 0)
            is_hot = "maybe hot" in block.partition("\n")[0]
            yield function, f"{branch[1]} {branch[2] or 'switch'}", count, is_hot, ways


def median_ratio(pairs: Iterable[tuple[float, float]]) -> float:
    """The scale of our counts, from pairs of a true count and ours, weighted by the true one.

    With a mean, a few wrong counts would make all the others look wrong.
    """
    ratios = sorted((ours / true, true) for true, ours in pairs if true and ours)
    left = sum(weight for _, weight in ratios) / 2
    for ratio, weight in ratios:
        if (left := left - weight) < 0:
            return ratio
    return 1


def compare(truth: dict[str, Branch], ours: dict[str, Branch]) -> list[Loss]:
    """Return a loss for each branch that ran and that both dumps have."""
    shared = [key for key, branch in truth.items() if branch.count and key in ours]
    true_total = sum(truth[key].count for key in shared)
    scale = median_ratio((truth[key].count, ours[key].count) for key in shared)
    losses = []
    for key in shared:
        true, seen = truth[key], ours[key]
        share, ratio = true.count / true_total, seen.count / scale / true.count
        pairs = list(zip(true.probabilities, seen.probabilities, strict=True))
        hot_gap = true.hot_count / true.count - seen.hot_count / (seen.count or 1)
        widest = max(pairs, key=lambda pair: abs(pair[0] - pair[1]), default=(0, 0))
        losses.append(
            Loss(
                key.rpartition("/")[0],
                true.function,
                misdirected=share * sum(max(p - q, 0) for p, q in pairs),
                miscounted=share * max(1 - ratio, 0),
                not_hot=share * max(hot_gap, 0),
                detail=f"{share:.2%} of branches, count x{ratio:.2f}, "
                f"{widest[0]:.0%} taken for {widest[1]:.0%}",
            )
        )
    return losses


def report(losses: list[Loss], functions: int, branches: int) -> Iterator[str]:
    """The totals, then the worst functions, each with its worst branches."""
    by_function = defaultdict(list)
    for loss in losses:
        by_function[loss.function].append(loss)

    def harm(group: list[Loss]) -> float:
        return sum(loss.misdirected + loss.not_hot + loss.miscounted / 4 for loss in group)

    def row(group: list[Loss], name: str) -> str:
        columns = ("misdirected", "miscounted", "not_hot")
        return "".join(f"{sum(getattr(each, c) for each in group):12.2%}" for c in columns) + name

    yield " misdirected  miscounted     not hot"
    yield row(losses, "  all")
    for name, group in sorted(by_function.items(), key=lambda item: -harm(item[1]))[:functions]:
        yield row(group, f"  {name}")
        for loss in sorted(group, key=lambda loss: -harm([loss]))[:branches]:
            yield row([loss], f"    {loss.location}: {loss.detail}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", type=selection, help=SELECTION_HELP)
    parser.add_argument("--gcc", default="16", help="a release, or the path of a gcc")
    parser.add_argument("--timer", action="store_true", help="use timer samples, not LBR")
    parser.add_argument("--functions", type=int, default=10, help="how many to list")
    parser.add_argument("--branches", type=int, default=3, help="how many to list for each")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="default: build/bench")
    arguments = parser.parse_args()
    bench, gcc = Workbench(arguments.cache), find_compiler(arguments.gcc)
    for program in selected(arguments.programs):
        profiled = bench.training_build(program, gcc)
        recording = (bench.timer_recording if arguments.timer else bench.lbr_recording)(profiled)
        ours = profiles.ours(bench.cache, profiled.binary, recording, gcc.release)
        seen = []
        for dump, profile in ("profile", bench.gcda(program, gcc)), ("afdo", ours):
            build = bench.build(program, gcc, [f"-fdump-ipa-{dump}-details-blocks-lineno"], profile)
            seen.append(read_branches(build.folder.rglob(f"*i.{dump}")))
        print(f"{program.name}: dumps in {build.folder}")
        print(*report(compare(*seen), arguments.functions, arguments.branches), sep="\n")


if __name__ == "__main__":
    with exiting_on_error():
        main()
