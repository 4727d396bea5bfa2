"""What an edit did to one function: where its lines went, and which are new."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from autofdo_py.profile.stale.alignment import Alignment, Pair, search
from autofdo_py.profile.stale.fingerprints import Fingerprint, Line, Lines, is_local, plain_name
from autofdo_py.profile.stale.likeness import Successor, coverage, sketch

LEAST_KEPT = 0.5
"""Of a function's counts. With fewer, the rest would mislead, and the function gets none."""
MOST_EDITED_IN_A_ROW = 2
"""A longer run of lines that are unlike the new ones has been replaced, and not edited."""
LEAST_MOVED_SCORE, LEAST_MOVED_LIKENESS = 7, 0.7
"""What a block of lines needs to be recognised in another place."""
LEAST_SPLIT_COVERAGE = 0.6
"""The share of a new function that those lines must make up."""
MOST_ALIGNED = 3


@dataclass(eq=False)
class Edit:
    """All lines are offsets."""

    old: Fingerprint
    new: Fingerprint
    lines: dict[int, int] = field(default_factory=dict)
    """The new line of each old one that has been found."""
    doubtful: set[int] = field(default_factory=set)
    """The old lines that are known only by their neighbours."""
    indents: dict[int, int] = field(default_factory=dict)
    """By how many columns each old line has moved."""
    added: list[int] = field(default_factory=list)
    """The lines that certainly have new statements."""
    split_off: list["Edit"] = field(default_factory=list)
    """For each new function that has taken some of the lines."""

    @property
    def kept(self) -> int:
        """The old counts that have a place."""
        own = sum(self.old.counts[at] for at in self.lines)
        return own + sum(each.kept for each in self.split_off)

    @property
    def is_usable(self) -> bool:
        return self.is_in_place or (bool(self.lines) and self.kept >= LEAST_KEPT * self.old.total)

    @property
    def lost(self) -> Lines:
        found = set(self.lines).union(*(each.lines for each in self.split_off))
        return {at: line for at, line in self.old.lines.items() if at not in found}

    @property
    def is_in_place(self) -> bool:
        return not self.added and all(self.lines.get(at) == at for at in self.old.lines)

    def take(self, alignment: Alignment, most_edited: int = MOST_EDITED_IN_A_ROW) -> None:
        shifts = alignment.reindent.shifts(self.old.lines)
        for is_alike, group in itertools.groupby(alignment.pairs, lambda pair: pair.is_alike):
            pairs = list(group)
            for old, new, _ in pairs if is_alike or len(pairs) <= most_edited else ():
                self.lines[old], self.indents[old] = new, shifts[old]
                if not is_alike:
                    self.doubtful.add(old)

    def columns(self, at: int, name_now: Callable[[str], str]) -> dict[int, int]:
        """The new column of each one on an old line. A longer name moves all that follow it."""
        old, new = self.old.lines[at], self.new.lines.get(self.lines[at], Line())
        shifts = self.indents.get(at, 0), 0, new.indent - old.indent
        shift = max(
            shifts, key=lambda by: sum(column + by in new.markers for column in old.markers)
        )
        columns = {column: column + shift for column in old.columns}
        kinds = [(old.markers, new.markers)]
        calls = _by_callee(new.calls, str)
        kinds += [(own, calls[name]) for name, own in _by_callee(old.calls, name_now).items()]
        placed: set[int] = set()
        for ours, theirs in [*kinds, (old.branches, new.branches)]:
            left = sorted(column for column in ours - placed if columns[column] not in theirs)
            free = sorted(theirs - {columns[column] for column in (ours | placed) - {*left}})
            if len(left) == len(free):
                columns.update(zip(left, free, strict=True))
            placed |= ours
        return columns


def _by_callee(
    calls: frozenset[tuple[str, int]], name_now: Callable[[str], str]
) -> dict[str, set[int]]:
    columns = defaultdict(set)
    for name, column in calls:
        if column:
            columns[plain_name(name_now(name))].add(column)
    return columns


def find_edit(
    old: Fingerprint, found: Successor, spare: Callable[[], list[Fingerprint]], in_edited_file: bool
) -> Edit:
    """`spare` gives the functions that some of the lines may have been moved into."""
    edit = Edit(old, found.new)
    edit.take(found.alignment)
    _carry_along(edit, found.alignment.pairs)
    if edit.lines and 0 in old.lines and 0 not in edit.lines.values():
        edit.lines.setdefault(0, 0)  # the name, where the function is entered
    if in_edited_file or not edit.is_in_place:
        while _find_moved_block(edit) or _find_split_off_block(edit, spare):
            pass
        edit.added = _added_lines(edit)
    return edit


def _carry_along(edit: Edit, pairs: list[Pair]) -> None:
    """A line for which today's build has no code moves with its neighbours, if those agree."""
    paired = {old: new - old for old, new, _ in pairs if old in edit.lines}
    shifts = [0]
    runs = [list(run) for _, run in itertools.groupby(sorted(edit.old.lines), paired.__contains__)]
    for run, following in itertools.zip_longest(runs, runs[1:]):
        if run[0] in paired:
            shifts = [paired[run[-1]]]
        elif paired and {*shifts} >= {paired[at] for at in (following or [])[:1]}:
            unseen = [at for at in run if at + shifts[0] not in edit.new.lines]
            if len(unseen) <= MOST_EDITED_IN_A_ROW or (following and not shifts[0]):
                edit.lines |= {at: at + shifts[0] for at in unseen}


def _has_counts(edit: Edit, lines: Iterable[int]) -> bool:
    return any(edit.old.counts[at] for at in lines)


def _find_moved_block(edit: Edit) -> bool:
    """An alignment keeps the order, so it leaves out one of two blocks that have been swapped."""
    taken = set(edit.lines.values())
    free = {at: line for at, line in edit.new.lines.items() if at not in taken}
    order = sorted(edit.old.lines)
    lost = edit.lost
    for is_lost, run in itertools.groupby(order, lost.__contains__):
        block = {at: edit.old.lines[at] for at in run}
        if is_lost and len(block) > MOST_EDITED_IN_A_ROW and _has_counts(edit, block):
            found, _ = search(block, free)
            pairs = [pair for pair in found.pairs if pair.is_alike]
            if (
                pairs
                and found.score >= LEAST_MOVED_SCORE
                and found.likeness >= LEAST_MOVED_LIKENESS
            ):
                edit.take(found._replace(pairs=pairs))
                return True
    return False


def _find_split_off_block(edit: Edit, spare: Callable[[], list[Fingerprint]]) -> bool:
    lost = edit.lost
    if len(lost) <= MOST_EDITED_IN_A_ROW or not _has_counts(edit, lost):
        return False
    own, called = sketch(lost), edit.new.callees
    used = {edit.new, *(each.new for each in edit.split_off)}
    near = [
        new
        for new in spare()
        if new not in used and (new.file == edit.new.file or new.function.name in called)
    ]

    def promise(new: Fingerprint) -> float:
        theirs = sketch(new.lines)
        return (new.function.name in called) + len(own & theirs) / (len(theirs) + 5)

    for new in sorted(near, key=promise, reverse=True)[:MOST_ALIGNED]:
        # The call is in the place of one of the lines, and may have been taken for that.
        calling = {
            at
            for at, line in edit.new.lines.items()
            if any(name == new.function.name for name, _ in line.calls)
        }
        unsure = edit.doubtful | {old for old, at in edit.lines.items() if at in calling}
        block = lost | {at: edit.old.lines[at] for at in unsure}
        found = Successor(new, search(block, new.lines)[0])
        if found.alignment.score >= LEAST_MOVED_SCORE and coverage(found) >= LEAST_SPLIT_COVERAGE:
            part = Edit(edit.old, new)
            part.take(found.alignment, most_edited=0)
            if part.lines.keys() - unsure:
                edit.lines = {old: at for old, at in edit.lines.items() if old not in part.lines}
                edit.doubtful -= part.lines.keys()
                part.added = _added_lines(part)
                edit.split_off.append(part)
                return True
    return False


def _added_lines(edit: Edit) -> list[int]:
    """A profile also lacks the statements that were optimised away, and those are not new.

    So the statements between two found lines are new if there was no room for them, or if the
    room was taken by lines that have gone.
    """
    came_from = {new: old for old, new in edit.lines.items()} | {0: 0}
    lost = {at for at, line in edit.old.lines.items() if line.markers and at not in edit.lines}
    lines = edit.new.lines
    statements = [at for at, line in lines.items() if at > 0 and line.markers and line.code]
    order = sorted({*statements, *came_from})
    runs = [list(run) for _, run in itertools.groupby(order, came_from.__contains__)]
    added = []
    for before, run, after in zip(runs, runs[1:], [*runs[2:], None], strict=False):
        # What follows the last line of a lambda is the rest of the function around it.
        if run[0] not in came_from and (after or not is_local(edit.new.function.name)):
            end = came_from[after[0]] if after else max(edit.old.lines) + 2
            room = range(came_from[before[-1]] + 1, end)
            if len(run) > len(room) or not lost.isdisjoint(room):
                added += run
    return added
