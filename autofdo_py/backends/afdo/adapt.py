"""Rewriting a measured profile so that one GCC release makes the most of it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from autofdo_py.backends.afdo import rules
from autofdo_py.backends.afdo.cold_counts import all_counts, apply_floors, least_hot
from autofdo_py.backends.afdo.format import AfdoFile
from autofdo_py.backends.afdo.releases import DIALECTS, Dialect
from autofdo_py.backends.afdo.steering import is_crowded, line_counts
from autofdo_py.profile.model import (
    LINE_MASK,
    Function,
    Instance,
    Location,
    Position,
    SourceProfile,
    sum_of,
)
from autofdo_py.profile.names import listed, standalone_name
from autofdo_py.support.errors import AutofdoError

CALL_DISCRIMINATORS = range(4)  # 13 to 15 do not record which one an inlined call had
PROMOTED_RATIO = 1.2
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
    counts = all_counts(measured)
    threshold = least_hot(counts)
    rewriter = _Rewriter(measured, dialect, threshold, counts.sum())
    for function, body in measured.functions.items():
        rewriter.add_standalone(function, body)
    result = SourceProfile(rewriter.records(), set(measured.unobserved), measured.definitions)
    notes = rewriter.notes(release)
    if not any(body.largest >= threshold for body in result.functions.values()):
        cause = "; ".join(notes) or "no line ran more than once; record a longer run"
        raise NothingHotError(f"nothing in the profile would be hot: {cause}")
    apply_floors(result, dialect, threshold)
    return Adapted(
        AfdoFile(dialect.file_version, result, threshold * dialect.reads_hot_threshold), notes
    )


class _Rewritten(NamedTuple):
    """An instance as the release wants it, with what was measured of it and of its callees."""

    instance: Instance
    total: int
    is_crowded: bool


class _Rewriter:
    """Collects the instances that go into each record that GCC looks up.

    Releases number discriminators differently, but agree on most lines. Keeping those of another
    release does less harm than folding them, or than spreading a line's count over all of them.
    """

    def __init__(
        self, measured: SourceProfile, dialect: Dialect, threshold: int, total: float
    ) -> None:
        self._measured = measured
        self._dialect = dialect
        self._rules = dialect.rules
        self._threshold = threshold
        self._parts: dict[Function, dict[tuple[str, int], list[Instance]]] = defaultdict(dict)
        """By record, and then by definition, since several functions may have one record."""
        self._starred = measured.asm_labels if rules.STAR_ASM_LABELS in self._rules else set()
        definitions = measured.definitions
        self._dotted = {d.name for d in definitions if d.path.endswith(".go")}
        """Go's names have dots of their own, and would all be cut to the package's name."""
        if dialect.reads_whole_names:
            self._dotted.clear()
        self._files = {name: path.rpartition("/")[2] for name, path, _ in sorted(definitions)}
        self._callees: dict[str, Function] = {}
        self._withheld: set[str] = set()
        self._crowded: set[Function] = set()
        self._crowded_from = CROWDED_SHARE * total

    def add_standalone(self, function: Function, instance: Instance) -> None:
        rewritten = self._rewrite(instance, (function.name,))
        if rules.OMIT_UNENTERED in self._rules:
            _omit_unentered(rewritten.instance)
        if rewritten.total or (instance.head and rules.LIST_CALLERS in self._rules):
            self._add_part(function, instance, rewritten)

    def records(self) -> dict[Function, Instance]:
        records = {}
        for record, by_definition in self._parts.items():
            bodies = [sum_of(parts) for parts in by_definition.values()]
            if len(bodies) > 1 and rules.WITHHOLD_NAMESAKES in self._rules:
                bodies = [body for body in bodies if body.largest >= self._threshold] or bodies[:1]
                if len(bodies) > 1:
                    self._withheld.add(record.name)
                    if rules.LIST_UNKNOWN in self._rules:
                        records[record] = Instance(max(body.largest for body in bodies))
                    continue
            records[record] = sum_of(bodies)
        # If all that is hot is crowded, rough counts do better than none.
        plain = {record: body for record, body in records.items() if record not in self._crowded}
        if not any(body.largest >= self._threshold for body in plain.values()):
            self._crowded.clear()
        return plain if self._crowded else records

    def notes(self, release: int) -> list[str]:
        """Call this after `records`."""
        hot = {
            function.name
            for function, body in self._measured.functions.items()
            if function.name in self._dotted or function.name in self._measured.versioned
            if body.largest >= self._threshold
        }
        versioned = self._measured.versioned if self._dialect.loses_versioned_functions else set()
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

    def _callee(self, name: str) -> Function:
        return self._callees.get(name) or self._callees.setdefault(name, Function(self._name(name)))

    def _add_part(self, function: Function, measured: Instance, rewritten: _Rewritten) -> None:
        if function.name not in self._dotted:
            file = PurePath(function.file).name if self._dialect.tells_files_apart else ""
            record = Function(self._name(standalone_name(function.name)), file)
            # `operator()` is all that DWARF calls each inlined lambda of a file.
            line = measured.line * function.name.startswith("operator")
            definition = function.file or self._files.get(function.name, ""), line
            self._parts[record].setdefault(definition, []).append(rewritten.instance)
            if rewritten.is_crowded:
                self._crowded.add(record)

    def _rewrite(self, instance: Instance, stack: tuple[str, ...]) -> _Rewritten:
        dialect, applied = self._dialect, self._rules
        result = Instance(instance.head, line_counts(instance, dialect, self._threshold))
        total = sum(instance.counts.values())
        crowded = (
            len(instance.splits) > 1
            and rules.WITHHOLD_CROWDED in applied
            and is_crowded(instance, dialect.line_mask, self._crowded_from)
        )
        for position, callees in () if rules.NO_TARGETS in applied else instance.targets.items():
            for name, count in callees.items():
                result.add_target(position & dialect.line_mask, dialect.name_read(name), count)
        if not instance.inlined:
            return _Rewritten(result, total, crowded)
        if rules.COUNT_INLINED_CALLS in applied:
            self._count_inlined_calls(instance, result)
        if not total and rules.CUT_COLD_COUNTS in applied and not instance.total:
            # Its callees are cold without counts too, and they are most of C++.
            return _Rewritten(result, total, crowded)
        for (position, function), callee in instance.inlined.items():
            part = self._rewrite(callee, (*stack, function.name))
            total, crowded = total + part.total, crowded or part.is_crowded
            stays = self._stays_inlined(instance, position, function, stack)
            is_copied = rules.COPY_INLINED in applied or not stays
            if is_copied and part.total >= self._threshold:
                self._add_part(function, callee, part)
            if stays:
                call = position & dialect.call_mask, self._callee(function.name)
                earlier = result.inlined.get(call)
                result.inlined[call] = _busier(earlier, part.instance) if earlier else part.instance
        return _Rewritten(result, total, crowded)

    def _count_inlined_calls(self, instance: Instance, result: Instance) -> None:
        """Give a line that has no count the entries of its busiest inlined callee."""
        entries: dict[Location, int] = {}
        for (position, _), callee in instance.inlined.items():
            if callee.head >= entries.get(line := position & LINE_MASK, 0):
                entries[line] = callee.head
        for block in CALL_DISCRIMINATORS if self._dialect.line_mask != LINE_MASK else [0]:
            for line, count in entries.items():
                result.counts.setdefault(line | block, count)

    def _stays_inlined(
        self, caller: Instance, position: Position, function: Function, stack: tuple[str, ...]
    ) -> bool:
        if rules.OUTLINE_RECURSION in self._rules and function.name in stack:
            return False
        if rules.OUTLINE_CONSTRUCTORS in self._rules:
            return standalone_name(function.name) == function.name
        if not (caller.targets and rules.OUTLINE_ARGUMENTS in self._rules):
            return True
        # The `f` of `p(f(x))` runs as often as the call, and a promoted target more often.
        indirect = [
            calls for at, calls in caller.targets.items() if (at ^ position) & LINE_MASK == 0
        ]
        remaining = sum(sum(calls.values()) for calls in indirect)
        return not indirect or caller.inlined[position, function].head > PROMOTED_RATIO * remaining


def _omit_unentered(instance: Instance) -> None:
    if instance.head <= 1:
        instance.counts = {at: count for at, count in instance.counts.items() if count}
        for callee in instance.inlined.values():
            _omit_unentered(callee)


def _busier(first: Instance, second: Instance) -> Instance:
    """One record for two calls on a line, each of which GCC gives all of its counts."""
    lines = first.counts.keys() | second.counts.keys()
    result = Instance(max(first.head, second.head), inlined=first.inlined | second.inlined)
    for each in first, second:
        result.add_own(Instance(targets=each.targets))
    result.counts = {at: max(first.counts.get(at, 0), second.counts.get(at, 0)) for at in lines}
    for call in first.inlined.keys() & second.inlined.keys():
        result.inlined[call] = _busier(first.inlined[call], second.inlined[call])
    return result
