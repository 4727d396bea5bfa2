"""Tables of measurements relative to -O2, as Markdown and as JSON."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from autofdo_py.optimize.runs import Ratio

from .programs import Program, ProgramSet
from .variants import BASELINE, INSTRUMENTED, NO_VALUES

Value = TypeVar("Value")


def ratio_of_times(
    baseline: Sequence[Sequence[float]], variant: Sequence[Sequence[float]]
) -> Ratio:
    """The speed-up, from times by round and layout. The layouts of a round are averaged."""
    mean = statistics.geometric_mean
    return Ratio(tuple(math.log(mean(a) / mean(b)) for a, b in zip(baseline, variant, strict=True)))


def ratio_of_counts(baseline: int, variant: int) -> Ratio:
    """The growth of an exact count, which has no interval."""
    return Ratio((math.log(variant / baseline),))


def mean_ratio(ratios: Sequence[Ratio]) -> Ratio:
    """The geometric mean over programs, round by round."""
    return Ratio(tuple(map(statistics.fmean, zip(*(r.logs for r in ratios), strict=True))))


@dataclass(frozen=True)
class Row:
    """A program, or a mean over programs."""

    name: str
    ratios: Mapping[str, Ratio]
    crashed: Sequence[str] = ()
    shares: Mapping[str, float] | None = None  # of the instrumented gain


@dataclass(frozen=True)
class Table(Generic[Value]):
    """One quantity, by program and variant. A variant without a value crashed GCC."""

    title: str
    variants: Sequence[str]
    values: Mapping[Program, Mapping[str, Value]]
    compare: Callable[[Value, Value], Ratio]
    gain_sign: int  # 1 if more is a gain, -1 if less is, 0 if neither

    def rows(self) -> list[Row]:
        """The programs of each set and their mean, and then the mean of all."""
        rows = {program: self._program_row(program) for program in self.values}
        return with_means(rows, self._mean_row)

    def markdown(self) -> str:
        """The table under its title."""
        variants = [variant for variant in self.variants if variant != BASELINE]
        lines = [["program", *variants]]
        for row in self.rows():
            lines.append([row.name, *(_cell(row, variant) for variant in variants)])
            if row.shares:
                shares = (f"{row.shares[variant]:.0%}" for variant in variants)
                lines.append(["share of instrumented", *shares])
        return markdown_table(self.title, lines)

    def as_json(self) -> dict[str, object]:
        """The rows, and the measurements behind them."""
        rows = [
            {
                "name": row.name,
                "change": {variant: ratio.change for variant, ratio in row.ratios.items()},
                "interval": {variant: ratio.interval for variant, ratio in row.ratios.items()},
                "crashed_gcc": row.crashed,
                "share_of_instrumented": row.shares,
            }
            for row in self.rows()
        ]
        measured = {program.name: values for program, values in self.values.items()}
        return {"title": self.title, "rows": rows, "measured": measured}

    def _program_row(self, program: Program) -> Row:
        values = self.values[program]
        baseline = values[BASELINE]
        # Whoever meets a crash is left with the -O2 build, and so gains nothing.
        ratios = {v: self.compare(baseline, values.get(v, baseline)) for v in self.variants}
        return Row(program.name, ratios, [v for v in self.variants if v not in values])

    def _mean_row(self, name: str, rows: Sequence[Row]) -> Row:
        means = {v: mean_ratio([row.ratios[v] for row in rows]) for v in self.variants}
        shares = None
        if INSTRUMENTED in means and means[INSTRUMENTED].change * self.gain_sign > 0:
            shares = {v: mean.change / means[INSTRUMENTED].change for v, mean in means.items()}
        return Row(name, means, shares=shares)


@dataclass(frozen=True)
class OverlapRow:
    """Overlaps with exact counts, and further columns of which no mean is taken."""

    name: str
    overlaps: Sequence[float]
    notes: Sequence[str]


def geometric_mean(overlaps: Sequence[float]) -> float:
    """Unlike that of `statistics`, it takes a zero."""
    return math.prod(overlaps) ** (1 / len(overlaps))


def overlap_markdown(title: str, head: Sequence[str], rows: Mapping[Program, OverlapRow]) -> str:
    """A table of overlaps, with their geometric means."""

    def mean(name: str, group: Sequence[OverlapRow]) -> OverlapRow:
        columns = zip(*(row.overlaps for row in group), strict=True)
        return OverlapRow(name, list(map(geometric_mean, columns)), [""] * len(group[0].notes))

    lines = [
        [row.name, *(f"{overlap:.3f}" for overlap in row.overlaps), *row.notes]
        for row in with_means(rows, mean)
    ]
    return markdown_table(title, [head, *lines])


def build_time_markdown(
    variants: Sequence[str], seconds: Mapping[Program, Mapping[str, float | None]]
) -> str:
    """CPU time by program and variant, also as a multiple of that with plain -fprofile-use."""
    lines = [["program", *variants]]
    for program, times in seconds.items():
        plain = times.get(INSTRUMENTED) or times.get(NO_VALUES)
        cells = (
            f"{time:.1f} s" + (f" ({time / plain:.2f})" if plain else "") if time else "unknown"
            for time in map(times.get, variants)
        )
        lines.append([program.name, *cells])
    return markdown_table("Build time", lines)


def with_means(
    rows: Mapping[Program, Value], mean: Callable[[str, Sequence[Value]], Value]
) -> list[Value]:
    """Group rows by set, each before its named mean. Several sets end with the mean of all."""
    result = []
    for each in ProgramSet:
        if group := [row for program, row in rows.items() if program.set is each]:
            result += [*group, mean(f"mean, {each.value}", group)]
    if len({program.set for program in rows}) > 1:
        result.append(mean("mean, all", list(rows.values())))
    return result


def markdown_table(title: str, lines: Sequence[Sequence[str]]) -> str:
    """A table under its title. The first line is its head, and the first column has names."""
    lines = [lines[0], ["---", *["---:"] * (len(lines[0]) - 1)], *lines[1:]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = (" | ".join(map(str.ljust, line, widths)) for line in lines)
    return f"### {title}\n\n" + "".join(f"| {line} |\n" for line in text)


def _cell(row: Row, variant: str) -> str:
    if variant in row.crashed:
        return "0 (crashed)"
    ratio = row.ratios[variant]
    if ratio.interval is None:
        return f"{ratio.change:+.1%}"
    low, high = ratio.interval
    return f"{ratio.change:+.1%} ({100 * low:+.1f}, {100 * high:+.1f})"
