"""Aligning the lines of two versions of a function, as one aligns two sequences.

Lines are alike if their statements are in the same columns and call the same functions. Each
change of the distance by which lines have moved costs a little, so runs of lines stay together.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from autofdo_py.profile.stale.fingerprints import Line, Lines, plain_name

COLUMN, STEP, CALL = 1.0, 0.6, 2.0
"""The weights of a line's features. A step is the change of indent from the statement before."""
ANY_PAIR = 0.05
"""Lines that have nothing in common are still paired if that breaks no run."""
BLANK_COST, EDIT_COST = 0.15, 0.9
"""Of a new run after only comments or blank lines, and after statements that came or went."""
ALIKE = 0.45
"""Two lines that share this much of their features are taken for the same."""
LEAST_GAIN = 1.5
"""Lines that fit better elsewhere by less than this may do so by chance."""
BAND = 1000
"""A line is sought among this many on each side, which keeps huge functions to linear time."""

INDENT_WIDTHS = 1, 2, 3, 4, 8
"""In columns, of which a tab is one."""

Features = dict[Hashable, float]
_EMPTY = Line()


class Pair(NamedTuple):
    old: int
    new: int
    is_alike: bool = True


class Reindent(NamedTuple):
    """A change of indentation: of its width, and then of all lines alike."""

    factor: float = 1
    shift: float = 0

    def of(self, indent: int) -> int:
        return round(self.factor * indent + self.shift)

    def shifts(self, lines: Lines) -> dict[int, int]:
        """By how many columns each line moves. One without a statement continues the last."""
        shifts, shift = {}, round(self.shift) * (self.factor == 1)
        for at, line in sorted(lines.items()):
            if line.markers:
                shift = self.of(line.indent) - line.indent
            shifts[at] = shift
        return shifts


class Alignment(NamedTuple):
    pairs: list[Pair]
    """Of offsets, which rise on both sides."""
    likeness: float
    """From 0 to 1: how much of the old lines is in the new ones."""
    score: float = 0
    """The same as a weight of features, which says how unlikely it is to be chance."""
    reindent: Reindent = Reindent()


def align(old: Lines, new: Lines, starts_in_place: bool = False) -> Alignment:
    """`old` is from a profile. Either side may lack lines and columns that were optimised away.

    So a function whose name is on the same line as before is unchanged until something shows an
    edit: a statement in another column, most statements gone, or lines that fit much better
    further up or down.
    """
    unchanged = Alignment([Pair(at, at) for at in sorted(old)], 1)
    found, absent, contradicted = _compare_in_place(old, new)
    if not (absent or contradicted) and (found or starts_in_place):
        return unchanged
    best, in_place = search(old, new)
    is_gone = absent > found + 1 and _body_indent(old) > 0  # without markers, it may well be there
    is_edited = contradicted or is_gone or best.score > in_place + LEAST_GAIN
    return unchanged if starts_in_place and not is_edited else best


def search(old: Lines, new: Lines) -> tuple[Alignment, float]:
    """The best alignment, and the score of leaving every line where it is."""
    if not (old and new):
        return Alignment([], 0), 0
    guesses = Reindent(), Reindent(shift=_body_indent(new) - _body_indent(old))
    tried = {reindent: _align(old, new, reindent) for reindent in dict.fromkeys(guesses)}

    def best() -> Alignment:
        return max((alignment for alignment, _ in tried.values()), key=lambda each: each.score)

    if (fitted := _fitted_reindent(old, new, best())) not in tried:
        tried[fitted] = _align(old, new, fitted)
    return best(), max(unmoved for _, unmoved in tried.values())


def _fitted_reindent(old: Lines, new: Lines, alignment: Alignment) -> Reindent:
    """The one that explains the indents of most paired statements, if it explains most of them."""
    paired = ((old[pair.old], new[pair.new]) for pair in alignment.pairs if pair.old > 0)
    indents = Counter((a.indent, b.indent) for a, b in paired if a.markers and b.markers)
    kept = sum(n for (a, b), n in indents.items() if alignment.reindent.of(a) == b)
    votes = Counter({alignment.reindent: max(kept + 1, indents.total() // 2)})
    if kept + 1 < indents.total():
        factors = dict.fromkeys(b / a for a, b in itertools.product(INDENT_WIDTHS, repeat=2))
        for factor, ((a, b), n) in itertools.product(factors, indents.items()):
            if (reindent := Reindent(factor, round(b - factor * a, 3))) != alignment.reindent:
                votes[reindent] += n
    return votes.most_common(1)[0][0]


def _compare_in_place(old: Lines, new: Lines) -> tuple[int, int, int]:
    """Count the old statements that are there, that are absent, and that others have replaced.

    The name and the braces of a function have rows in a line table, but are no statements.
    """
    brace = min((at for at, line in old.items() if at > 0 and line.markers), default=0)
    found = absent = contradicted = 0
    for at, line in old.items():
        now = new.get(at, _EMPTY)
        for column in line.markers or line.branches:
            if column in now.markers or column in now.code:
                found += at != 0
            elif at == 0 or (at == brace and not now.markers):
                continue
            elif line.markers and now.markers and not line.markers & now.markers:
                contradicted += 1
            else:
                absent += 1
    last = max(old, default=0)
    if last > 0 and (now := new.get(last, _EMPTY)).markers:  # this may be the closing brace
        contradicted += old[last].indent < min(_body_indent(old), *now.columns)
    return found, absent, contradicted


def _body_indent(lines: Lines) -> int:
    """A brace in the first column is no part of the body."""
    columns = (min(line.markers) for at, line in lines.items() if at > 0 and line.markers)
    return min((column for column in columns if column > 1), default=0)


def _features(lines: Lines, reindent: Reindent, is_old: bool) -> Iterator[Features]:
    """Columns count from the line's first statement, so most features outlast a new indent."""
    before = None
    for at, shift in reindent.shifts(lines).items():
        line, features = lines[at], Features()
        columns, first = {column + shift for column in line.columns}, line.indent + shift
        if line.markers:
            features["indent", first] = COLUMN
            features |= {("after", column - first): COLUMN for column in columns - {first}}
            if before is not None:
                features["step", first - before] = STEP
            before = first
        if not (line.markers and is_old):
            features |= {("column", column): COLUMN for column in columns}
        yield features


def _callees(line: Line) -> set[Hashable]:
    return {("call", plain_name(name)) for name, _ in line.calls}


def _align(old: Lines, new: Lines, reindent: Reindent) -> tuple[Alignment, float]:
    old_offsets, offsets = sorted(old), np.array(sorted(new))
    having = defaultdict(list)
    for index, features in enumerate(_features(new, Reindent(), is_old=False)):
        for feature in (*features, *_callees(new[offsets[index]])):
            having[feature].append(index)
    where = {feature: np.array(indices) for feature, indices in having.items()}

    # A cell is a pair of lines, and holds the best score of an alignment that ends with that pair.
    # Each of these three gives the best cell so far that a next pair may follow, and its score.
    size, lowest = len(offsets), int(offsets[0]) - old_offsets[-1]
    shifts = np.arange(lowest, offsets[-1] - old_offsets[0] + 1)
    by_shift, by_shift_cell = np.where(shifts == 0, 0, -np.inf), np.full(len(shifts), -1)
    adjacent, adjacent_cell = np.full(size + 1, -np.inf), np.full(size + 1, -1)
    anywhere, anywhere_cell = np.zeros(size + 1), np.full(size + 1, -1)
    adjacent[0] = 0
    rows, possible, unmoved = [], 0.0, 0.0
    for row, features in enumerate(_features(old, reindent, is_old=True)):
        middle = row * size // len(old_offsets)
        start, end = max(middle - BAND, 0), min(middle + BAND, size)
        # A missing call is not held against a line, since either build may have inlined it away.
        weight, shared = sum(features.values()), np.zeros(size)
        for feature, each in (
            features | dict.fromkeys(_callees(old[old_offsets[row]]), CALL)
        ).items():
            if feature in where:
                shared[where[feature]] += each
        shift = offsets[start:end] - old_offsets[row] - lowest
        ways = by_shift[shift], adjacent[start:end] - BLANK_COST, anywhere[start:end] - EDIT_COST
        cells = by_shift_cell[shift], adjacent_cell[start:end], anywhere_cell[start:end]
        way = np.argmax(ways, axis=0)
        score = np.choose(way, ways) + shared[start:end] + ANY_PAIR
        rows.append((start, np.choose(way, cells), shared[start:end] >= ALIKE * weight))
        possible += weight + ANY_PAIR
        if old_offsets[row] in new:
            unmoved += shared[offsets.searchsorted(old_offsets[row])] + ANY_PAIR

        cell = row * size + np.arange(start, end)
        by_shift[shift], by_shift_cell[shift] = score, cell
        adjacent[start], adjacent[start + 1 : end + 1] = -np.inf, score
        adjacent_cell[start + 1 : end + 1] = cell
        running = np.maximum.accumulate(score)
        best = cell[np.maximum.accumulate(np.arange(len(score)) * (score >= running))]
        padded = np.arange(size - start).clip(max=len(score) - 1)
        better = start + 1 + np.flatnonzero(running[padded] > anywhere[start + 1 :])
        anywhere[better] = running[padded[better - start - 1]]
        anywhere_cell[better] = best[padded[better - start - 1]]

    pairs, last = [], int(anywhere_cell[-1])
    while last >= 0:
        row, index = divmod(last, size)
        start, previous, is_alike = rows[row]
        pairs.append(Pair(old_offsets[row], int(offsets[index]), bool(is_alike[index - start])))
        last = int(previous[index - start])
    total = float(anywhere[-1])
    return Alignment(pairs[::-1], min(total / possible, 1), total, reindent), unmoved
