"""Rewriting a measured profile so that one GCC release makes the most of it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from autofdo_py.backends.afdo import rules
from autofdo_py.backends.afdo.cold_counts import least_hot, with_floors
from autofdo_py.backends.afdo.format import AfdoFile
from autofdo_py.backends.afdo.releases import DIALECTS, Dialect
from autofdo_py.backends.afdo.steering import is_crowded, line_counts, stays_inlined
from autofdo_py.profile.columns import Column, Flags
from autofdo_py.profile.model import Function, SourceProfile
from autofdo_py.profile.names import listed, standalone_name
from autofdo_py.profile.tables import STANDS_ALONE, ProfileTables, empty_bodies
from autofdo_py.profile.trees import tables_of, with_tables
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import base_name

CROWDED_SHARE = 0.001  # of all counts; less than this may be lost to a crowded line
_NAMES_SHOWN = 3


class NothingHotError(AutofdoError):
    """GCC would find nothing to optimise for speed in the profile."""


class Adapted(NamedTuple):
    file: AfdoFile
    notes: list[str]
    """What the release cannot use, for the user to read."""


def adapt(measured: SourceProfile, release: int, without: Collection[rules.Rule] = ()) -> Adapted:
    """Return GCC's part of the file for `release`. The measured profile is left as it is."""
    dialect = replace(DIALECTS[release], rules=DIALECTS[release].rules.difference(without))
    rewriter = _Rewriter(measured, dialect)
    records, threshold = rewriter.records(), rewriter.threshold
    notes = rewriter.notes(release)
    if records.counts.count.max(initial=0) < threshold:
        cause = "; ".join(notes) or "no line ran more than once; record a longer run"
        raise NothingHotError(f"nothing in the profile would be hot: {cause}")
    result = SourceProfile(unobserved=set(measured.unobserved), definitions=measured.definitions)
    result = with_floors(with_tables(result, records), dialect, threshold)
    return Adapted(
        AfdoFile(dialect.file_version, result, threshold * dialect.reads_hot_threshold), notes
    )


class _Origin(NamedTuple):
    """One of the functions that share a record."""

    record: Function
    file: str
    line: int


class _Rewriter:
    """Makes the records that GCC looks up.

    A record is the sum of its parts: the bodies of its name, and the inlined calls that are copied.
    """

    def __init__(self, measured: SourceProfile, dialect: Dialect) -> None:
        self._versioned = measured.versioned
        self._measured = tables_of(measured)
        self._dialect = dialect
        self._rules = dialect.rules
        self.threshold = least_hot(self._measured.counts.count.astype(np.float64))
        self._starred = measured.asm_labels if rules.STAR_ASM_LABELS in self._rules else set()
        definitions = measured.definitions
        self._dotted = {d.name for d in definitions if d.path.endswith(".go")}
        """Go's names have dots of their own, and would all be cut to the package's name."""
        if dialect.reads_whole_names:
            self._dotted.clear()
        self._paths: dict[str, str] = {}
        for name, path, _ in definitions:
            self._paths[name] = max(path, self._paths.get(name, ""))
        self._withheld: set[str] = set()
        self._crowded: set[Function] = set()

    def records(self) -> ProfileTables:
        measured = self._measured
        totals = measured.reduced_counts(np.add)
        stays = stays_inlined(measured, self._dialect)
        is_body = measured.instances.caller == STANDS_ALONE
        is_listed = (measured.instances.head > 0) & (rules.LIST_CALLERS in self._rules)
        is_copied = (totals >= self.threshold) & (~stays | (rules.COPY_INLINED in self._rules))
        is_part = np.where(is_body, (totals > 0) | is_listed, is_copied)
        is_readable = [name not in self._dotted for name, _ in measured.functions]
        tops = np.flatnonzero(
            is_part & np.array(is_readable, np.bool_)[measured.instances.function]
        )
        # The callees of what has no counts are cold without any too, and they are most of C++.
        is_cut = ~is_body & (totals[measured.instances.caller] == 0)
        is_cut &= rules.CUT_COLD_COUNTS in self._rules
        origins = self._origins(tops)
        if rules.WITHHOLD_CROWDED in self._rules:
            crowded = is_crowded(measured, self._dialect.line_mask, CROWDED_SHARE * measured.total)
            holds_crowded = measured.with_inlined(np.add, 1 * (crowded & ~is_cut))[tops]
            self._crowded = {origins[part].record for part in np.flatnonzero(holds_crowded)}

        distinct = sorted(dict.fromkeys(origins))
        number = dict(zip(distinct, range(len(distinct)), strict=True))
        parts = self._parts(tops, stays & ~is_cut, is_body[tops])
        parts = parts.with_bodies_as(
            [each.record for each in origins], map(number.__getitem__, origins)
        )
        return self._choose(ProfileTables.sum(parts))

    def _origins(self, tops: Column) -> list[_Origin]:
        instances, dialect = self._measured.instances, self._dialect
        places = list(
            zip(instances.function[tops].tolist(), instances.line[tops].tolist(), strict=True)
        )
        origins = {}
        for number, line in set(places):
            name, file = self._measured.functions[number]
            told_file = base_name(file) if dialect.tells_files_apart else ""
            origins[number, line] = _Origin(
                Function(self._name(standalone_name(name)), told_file),
                file or base_name(self._paths.get(name, "")),
                # `operator()` is all that DWARF calls each inlined lambda of a file.
                line * name.startswith("operator"),
            )
        return [origins[place] for place in places]

    def _parts(self, tops: Column, stays: Flags, is_body: Flags) -> ProfileTables:
        """These instances as the release wants them, in their order."""
        measured, dialect = self._measured, self._dialect
        instances, targets = measured.instances, measured.targets
        targets = targets.take(measured.is_target(targets) & (rules.NO_TARGETS not in self._rules))
        named, target = np.unique(targets.function, return_inverse=True)
        rewritten = ProfileTables(
            [Function(self._name(name)) for name, _ in measured.functions]
            + [Function(dialect.name_read(name)) for name, _ in measured.functions_at(named)],
            replace(
                instances,
                position=instances.position & dialect.call_mask,
                line=0 * instances.line,
                is_unseen=0 * instances.line,
            ),
            line_counts(measured, dialect, self.threshold),
            targets=replace(
                targets,
                position=targets.position & dialect.line_mask,
                function=len(measured.functions) + target,
            ),
        )
        parts = ProfileTables.join([rewritten]).copies(tops, stays)
        # Two calls on a line share one record, each of which GCC gives all of its counts.
        parts = parts.summed(np.maximum)
        if rules.OMIT_UNENTERED in self._rules:
            is_unentered = parts.instances.head <= 1
            is_unentered[: len(tops)] &= is_body
            is_unentered = parts.with_callers(np.logical_and, is_unentered)[parts.counts.instance]
            parts = replace(
                parts, counts=parts.counts.take((parts.counts.count > 0) | ~is_unentered)
            )
        return parts

    def _choose(self, by_origin: ProfileTables) -> ProfileTables:
        """Leave out the namesakes and crowded functions that would mislead, and add up the rest."""
        records = by_origin.bodies
        largest = by_origin.reduced_counts(np.maximum)[: len(records)].tolist()
        chosen, unknown = defaultdict(list), {}
        for row, record in enumerate(records):
            chosen[record].append(row)
        for record, rows in chosen.items() if rules.WITHHOLD_NAMESAKES in self._rules else ():
            busiest = max(rows, key=largest.__getitem__)
            if sum(largest[row] >= self.threshold for row in rows) > 1:
                self._withheld.add(record.name)
                unknown[record] = largest[busiest]
                rows.clear()
            else:
                rows[:] = [busiest]
        # If all that is hot is crowded, rough counts do better than none.
        plain = [
            row for record, rows in chosen.items() if record not in self._crowded for row in rows
        ]
        if not any(largest[row] >= self.threshold for row in plain):
            self._crowded.clear()
            plain = [row for rows in chosen.values() for row in rows]
        kept = by_origin.copies(np.array(plain, np.int64))
        kept.instances.position[: len(plain)] = 0
        if unknown and rules.LIST_UNKNOWN in self._rules:
            return ProfileTables.sum(kept, empty_bodies(unknown))
        return kept.summed()

    def notes(self, release: int) -> list[str]:
        """Call this after `records`."""
        is_hot = self._measured.reduced_counts(np.maximum) >= self.threshold
        hot = {name for name, _ in compress(self._measured.bodies, is_hot)}
        versioned = self._versioned if self._dialect.loses_versioned_functions else set()
        problems = {
            "cannot tell apart the functions that are called {}, so -fauto-profile gives them "
            "no counts; use `autofdo-py flags`, or -o FOLDER/ if they are in different "
            "binaries": self._withheld,
            "has one count for several busy branches on a line of {}, so -fauto-profile gives "
            "them no counts; use `autofdo-py flags`": {record.name for record in self._crowded},
            "cuts names at the first dot, so Go functions such as {} get no counts; "
            "GCC 16 reads whole names": hot & self._dotted,
            "drops the counts of functions with the symver attribute, which {} may have; "
            "add -fprofile-partial-training, or it optimises them for size": hot & versioned,
        }
        return [
            f"warning: GCC {release} {problem.format(listed(sorted(names), _NAMES_SHOWN))}"
            for problem, names in problems.items()
            if names
        ]

    def _name(self, name: str) -> str:
        return "*" * (name in self._starred) + self._dialect.name_read(name)
