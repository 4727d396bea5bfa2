"""Tables of measurements relative to -O2, as Markdown and as JSON."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from autofdo_py.ratios import Ratio

from .programs import Program
from .variants import BASELINE, INSTRUMENTED

Value = TypeVar("Value")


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
        """The tuned programs and their mean, the held-out ones and theirs, and the mean of all."""
        tuned = [self._program_row(p) for p in self.values if not p.held_out]
        held_out = [self._program_row(p) for p in self.values if p.held_out]
        rows = []
        for name, group in (("tuned", tuned), ("held out", held_out)):
            if group:
                rows += [*group, self._mean_row(name, group)]
        if tuned and held_out:
            rows.append(self._mean_row("all", tuned + held_out))
        return rows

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
        means = {v: Ratio.mean([row.ratios[v] for row in rows]) for v in self.variants}
        shares = None
        if INSTRUMENTED in means and means[INSTRUMENTED].change * self.gain_sign > 0:
            shares = {v: mean.change / means[INSTRUMENTED].change for v, mean in means.items()}
        return Row(f"mean, {name}", means, shares=shares)


def markdown_table(title: str, lines: Sequence[Sequence[str]]) -> str:
    """A table under its title. The first line is its head, and the first column has names."""
    lines = [lines[0], ["---", *["---:"] * (len(lines[0]) - 1)], *lines[1:]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = (" | ".join(map(str.ljust, line, widths)) for line in lines)
    return f"### {title}\n\n" + "".join(f"| {line} |\n" for line in text)


def _cell(row: Row, variant: str) -> str:
    if variant in row.crashed:
        return "0 (GCC crashed)"
    ratio = row.ratios[variant]
    if ratio.interval is None:
        return f"{ratio.change:+.1%}"
    low, high = ratio.interval
    return f"{ratio.change:+.1%} ({100 * low:+.1f}, {100 * high:+.1f})"
