"""Compare the line counts that `show --function` prints with gcov's exact ones.

Run as `python -m benchmarks.quality.lines`. gcov counts an unoptimised build on the same input, so
that every line still has its own code. Only lines in the program's source tree are compared.
"""

import argparse
import json
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from autofdo_py.backends.afdo.profile_file import read_profile
from autofdo_py.profile.model import Function, unpack
from autofdo_py.report.functions import Breakdown
from autofdo_py.report.sources import sole_definition

from . import building, profiles
from .commands import exiting_on_error, run
from .compiler import Compiler, find_compiler
from .programs import SELECTION_HELP, Program, selected, selection
from .report import OverlapRow, overlap_markdown
from .workbench import DEFAULT_CACHE, Workbench

HOT_SHARE = 0.001


class SourceLine(NamedTuple):
    path: Path
    number: int

    def text(self) -> str:
        """Empty past the file's end, where a count can land that belongs to an included file."""
        lines = self.path.read_bytes().splitlines()[self.number - 1 : self.number]
        return b"".join(lines).decode(errors="replace").strip()


def shown_counts(profile: Path) -> Counter[SourceLine]:
    """The counts that `show` prints beside source lines, with 0 for cold."""
    breakdown, counts = Breakdown(read_profile(profile)), Counter[SourceLine]()
    for function in breakdown.ranked:
        if start := sole_definition(breakdown.definitions(Function(function.name, function.file))):
            path = Path(start.path).resolve()
            for location, count in function.lines.items():
                counts[SourceLine(path, start.line + unpack(location)[0])] += count
    return counts


def exact_counts(bench: Workbench, program: Program, compiler: Compiler) -> Counter[SourceLine]:
    """gcov's counts for the training input, summed over objects and template instances."""
    data = sorted(bench.gcda(program, compiler, ["--coverage", "-O0"]).glob("*.gcda"))
    counts = Counter[SourceLine]()
    for document in run(compiler.gcov, "--json-format", "--stdout", *data).splitlines():
        unit = json.loads(document)
        for file in unit["files"]:
            path = Path(unit["current_working_directory"], file["file"]).resolve()
            for line in file["lines"]:
                counts[SourceLine(path, line["line_number"])] += line["count"]
    return counts


@dataclass(frozen=True)
class Comparison:
    """The counts of one program. A line that is not in `shown` has no count; one with 0 is cold."""

    exact: Mapping[SourceLine, int]
    shown: Mapping[SourceLine, int]

    @classmethod
    def within(
        cls, tree: Path, exact: Mapping[SourceLine, int], shown: Mapping[SourceLine, int]
    ) -> "Comparison":
        """Leave out the lines of system headers."""
        exact, shown = (
            {line: count for line, count in counts.items() if line.path.is_relative_to(tree)}
            for counts in (exact, shown)
        )
        return cls(exact, shown)

    @property
    def all_lines(self) -> set[SourceLine]:
        return {*self.exact, *self.shown}

    def overlap(self, lines: Collection[SourceLine]) -> float:
        """The share of the executions of these lines that both sides have in common."""
        return sum(map(min, self._shares(lines).values()))

    def hot_shown_as_cold(self) -> list[SourceLine]:
        """Busiest first."""
        return [line for line in self._hot_lines() if self.shown.get(line) == 0]

    def worst(self, limit: int) -> list[SourceLine]:
        """The lines whose counts differ most, in either direction.

        Timer samples have a scale of their own, which is taken from the typical hot line. Going by
        shares would blame the lines that are right for those that are missing.
        """
        ratios = [self.shown[at] / self.exact[at] for at in self._hot_lines() if self.shown.get(at)]
        scale = statistics.median(ratios or [1])

        def error(line: SourceLine) -> float:
            return abs(self.shown.get(line, 0) / scale - self.exact.get(line, 0))

        return sorted(sorted(self.all_lines), key=error, reverse=True)[:limit]

    def describe(self, lines: Collection[SourceLine]) -> Iterator[str]:
        """Both counts and shares of each line, with its text."""
        shares = self._shares(self.all_lines)
        yield f"{'gcov':>12}{'show':>20}"
        for line in lines:
            exact, shown = (
                f"{_count_text(counts.get(line)):>12}{share:8.2%}"
                for counts, share in zip((self.exact, self.shown), shares[line], strict=True)
            )
            yield f"{exact}{shown}  {line.path.name}:{line.number}  {line.text()}"

    def _hot_lines(self) -> list[SourceLine]:
        least = HOT_SHARE * (sum(self.exact.values()) or 1)
        return [line for line, count in Counter(self.exact).most_common() if count >= least]

    def _shares(self, lines: Collection[SourceLine]) -> dict[SourceLine, tuple[float, float]]:
        exact, shown = (
            sum(counts.get(line, 0) for line in lines) or 1 for counts in (self.exact, self.shown)
        )
        return {at: (self.exact.get(at, 0) / exact, self.shown.get(at, 0) / shown) for at in lines}


def _count_text(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def compare(bench: Workbench, program: Program, compiler: Compiler, *, timer: bool) -> Comparison:
    """Convert the training recording with this checkout, and set it beside gcov's counts."""
    build = bench.training_build(program, compiler)
    recording = (bench.timer_recording if timer else bench.lbr_recording)(build)
    profile = profiles.ours(bench.cache, build.binary, recording, compiler.release)
    tree = building.unpack(bench.cache, program)
    return Comparison.within(tree, exact_counts(bench, program, compiler), shown_counts(profile))


def report(comparisons: Mapping[Program, Comparison], worst: int) -> Iterator[str]:
    """The table of overlaps, then each program's lines that are wrongly cold or lose most."""
    rows, details = {}, []
    for program, comparison in comparisons.items():
        in_both = comparison.shown.keys() & comparison.exact.keys()
        overlaps = [
            comparison.overlap(at) for at in (comparison.all_lines, comparison.shown, in_both)
        ]
        cold = comparison.hot_shown_as_cold()
        rows[program] = OverlapRow(program.name, overlaps, [str(len(cold))])
        for title, lines in ("shown as cold", cold), ("worst lines", comparison.worst(worst)):
            if lines:
                details += [f"{program.name}: {title}", *comparison.describe(lines), ""]
    head = [
        "program",
        "all lines",
        "lines with a count",
        "lines that both count",
        "hot lines shown as cold",
    ]
    yield overlap_markdown("Overlap with gcov's line counts", head, rows)
    yield from details


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("programs", nargs="*", type=selection, metavar="PROGRAM", help=SELECTION_HELP)
    add("--gcc", default="16", help="a release, or the path of a gcc")
    add("--timer", action="store_true", help="use timer samples, not LBR")
    add("--worst", type=int, default=0, metavar="K", help="list the K lines that lose most")
    add("--cache", type=Path, default=DEFAULT_CACHE, metavar="DIR", help="default: build/bench")
    arguments = parser.parse_args()
    bench, gcc = Workbench(arguments.cache), find_compiler(arguments.gcc)
    programs = selected(arguments.programs)
    comparisons = {each: compare(bench, each, gcc, timer=arguments.timer) for each in programs}
    print(*report(comparisons, arguments.worst), sep="\n")


if __name__ == "__main__":
    with exiting_on_error():
        main()
