"""Rewriting a measured profile for today's source.

`pairing` finds each function's successor, `alignment` and `edits` find its lines there, and the
counts are moved here. Those that have no place are left out, so that their code is unknown.
"""

import functools
from collections import Counter
from dataclasses import dataclass, replace
from enum import Enum

from autofdo_py.profile.model import (
    BY_TABLE,
    COLUMN_SHIFT,
    NOWHERE,
    Definition,
    Function,
    Instance,
    Position,
    SourceProfile,
    Split,
    add_branch,
    pack,
    unpack,
)
from autofdo_py.profile.names import standalone_name
from autofdo_py.profile.stale.edits import Edit, find_edit
from autofdo_py.profile.stale.fingerprints import Fingerprint, Key, key_of, measured_fingerprints
from autofdo_py.profile.stale.likeness import is_same_name
from autofdo_py.profile.stale.new_code import guess_counts
from autofdo_py.profile.stale.pairing import Pairing
from autofdo_py.profile.stale.source import Source

HOT_SHARE_OF_LARGEST = 1e-3
"""GCC's own threshold is a ten-thousandth of the largest count."""
MOST_GUESSED_DEPTH = 3


class Fate(Enum):
    """What has become of a measured function."""

    UNCHANGED = "unchanged"
    CHANGED = "changed"
    RENAMED = "renamed"
    REWRITTEN = "rewritten"
    """Its name is there, but too little of its text."""
    MISSING = "missing"
    ELSEWHERE = "elsewhere"
    """Its whole source file is absent, as is that of another binary's function."""


@dataclass(frozen=True)
class FunctionMatch:
    """The counts are the function's own, in all its instances, without what is inlined into it."""

    function: Function
    fate: Fate
    successor: Function | None
    """Today's function that has its counts."""
    total: int
    matched: int
    """The part of `total` that has a place in today's source."""
    in_place: int
    """The part that GCC finds unaided: names and line offsets are as they were, callers' too."""


@dataclass(frozen=True)
class MatchedProfile:
    """`profile` may be the given one, or share parts with it."""

    profile: SourceProfile
    functions: list[FunctionMatch]
    """Those that have counts, the busiest first."""
    rewritten: set[Key]
    """The functions whose counts must not be used. A unit's profile still holds them, since they
    show how much of each caller's work is unknown."""

    @property
    def total(self) -> int:
        return sum(each.total for each in self.functions)

    @property
    def matched_share(self) -> float:
        return sum(each.matched for each in self.functions) / max(self.total, 1)


def match_profile(profile: SourceProfile, source: Source, largest: int = 0) -> MatchedProfile:
    """The profile is left as it is. If it is a part of one, `largest` is the whole's top count."""
    return _Matcher(profile, source, largest).match()


class _Matcher:
    def __init__(self, profile: SourceProfile, source: Source, largest: int) -> None:
        self._profile, self._source, self._largest = profile, source, largest
        self._measured = measured_fingerprints(profile)
        pairing = Pairing(self._measured.values(), source)

        @functools.cache
        def spare() -> list[Fingerprint]:
            if source.is_unit:
                source.read(bool)
            return pairing.unclaimed()

        self._successors = pairing.successors
        self._expected = pairing.expected()
        edits = (
            find_edit(old, found, spare, old.file in pairing.edited_files)
            for old, found in pairing.successors.items()
        )
        self._edits = {edit.old: edit for edit in edits if edit.is_usable}
        self._renamed = {
            old.function.name: edit.new.function
            for old, edit in self._edits.items()
            if not is_same_name(old, edit.new)
        }
        self._result = replace(profile, functions={}, branches={})
        self._matched: Counter[Fingerprint] = Counter()
        self._in_place: Counter[Fingerprint] = Counter()
        self._columns = functools.cache(lambda edit, at: edit.columns(at, self._name_now))

    def match(self) -> MatchedProfile:
        if all(map(self._is_as_it_was, self._successors)):
            self._result = self._profile
            self._matched.update({old: old.total for old in self._edits})
            self._in_place = self._matched
        else:
            for function, body in self._profile.functions.items():
                self._add_standalone(function, body, is_in_place=True)
            self._annotate()
        functions = [self._describe(old) for old in self._measured.values() if old.total]
        functions.sort(key=lambda each: (-each.total, each.function))
        rewritten = {(old.function, old.line) for old in self._successors.keys() - self._edits}
        return MatchedProfile(self._result, functions, rewritten)

    def _is_as_it_was(self, old: Fingerprint) -> bool:
        new = self._successors[old].new
        is_same_file = (old.file or new.file) == new.file
        if is_same_file and new.function.name != old.function.name and old not in self._expected:
            return True  # a plain name can be that of several functions in a header
        if self._source.is_unit and old not in self._edits and old.file != new.file:
            return True  # a static function can have the name of an external one elsewhere
        is_there = is_same_file and old.line == new.line
        return is_there and (self._fate(old) is Fate.UNCHANGED or not old.total)

    def _fate(self, old: Fingerprint) -> Fate:
        if edit := self._edits.get(old):
            if not is_same_name(old, edit.new):
                return Fate.RENAMED
            return Fate.UNCHANGED if edit.is_in_place else Fate.CHANGED
        if old in self._successors:
            return Fate.REWRITTEN
        return Fate.MISSING if old in self._expected else Fate.ELSEWHERE

    def _describe(self, old: Fingerprint) -> FunctionMatch:
        edit = self._edits.get(old)
        successor = self._function_now(old.function, edit) if edit else None
        counts = old.total, self._matched[old], self._in_place[old]
        return FunctionMatch(old.function, self._fate(old), successor, *counts)

    def _name_now(self, name: str) -> str:
        renamed = self._renamed.get(standalone_name(name))
        return renamed.name if renamed else name

    def _function_now(self, function: Function, edit: Edit) -> Function:
        """An unchanged name stays as measured, since today's source may give only a plain one."""
        name = function.name if is_same_name(edit.old, edit.new) else edit.new.function.name
        has_moved = function.file and edit.old.file != edit.new.file
        return Function(name, edit.new.file if has_moved else function.file)

    def _annotate(self) -> None:
        result, profile = self._result, self._profile
        edits = [part for edit in self._edits.values() for part in (edit, *edit.split_off)]
        moved = {(edit.old.function.name, edit.old.line) for edit in edits}
        result.definitions = {d for d in profile.definitions if (d.name, d.line) not in moved}
        for edit in edits:
            is_successor = self._edits[edit.old] is edit
            now = self._function_now(edit.old.function, edit) if is_successor else edit.new.function
            result.definitions.add(Definition(now.name, edit.new.path, edit.new.line))
        result.unobserved = set(map(self._name_now, profile.unobserved))
        result.units = profile.units | {e.new.file for e in edits if e.new.file != e.old.file}

    def _add_standalone(self, function: Function, body: Instance, is_in_place: bool) -> None:
        if moved := self._move(function, body, is_in_place):
            self._result.add_function(*moved)

    def _move(
        self, function: Function, instance: Instance, is_in_place: bool
    ) -> tuple[Function, Instance] | None:
        """Return today's function and a new instance for it, unless it is to have none."""
        old = self._measured[key_of(function, instance.line)]
        if edit := self._edits.get(old):
            now = self._function_now(function, edit)
            is_in_place &= now.name == function.name
        elif self._source.is_unit or self._fate(old) is Fate.ELSEWHERE:
            edit, now = Edit(old, old, {at: at for at in old.lines}), function
        else:
            for (_, callee), inlined in instance.inlined.items():
                self._add_standalone(callee, inlined, is_in_place=False)
            return None

        result = self._moved_part(instance, edit, is_in_place)
        result.head = instance.head
        for part in edit.split_off:
            self._add_split_off(result, edit, part, self._moved_part(instance, part, False))
        lost = edit.lost
        for at, count in instance.counts.items():
            offset = unpack(at)[0]
            if old in self._edits and offset not in lost:
                self._matched[old] += count
                self._in_place[old] += count * (is_in_place and edit.lines.get(offset) == offset)
        for (at, callee), inlined in instance.inlined.items():
            if unpack(at)[0] in lost:
                self._add_moved_call(result, edit, callee, inlined)
        if edit.added and instance.total:
            self._guess(result, edit.new, edit.added)
        return now, result

    def _moved_part(self, instance: Instance, edit: Edit, is_in_place: bool) -> Instance:
        """All of an instance that is on the lines which the edit has found."""

        def move(position: Position) -> Position:
            offset, discriminator = unpack(position)
            if position >= BY_TABLE or offset not in edit.lines:
                return BY_TABLE if position == BY_TABLE else NOWHERE
            column = position >> COLUMN_SHIFT
            column = self._columns(edit, offset).get(column, column)
            return pack(edit.lines[offset], column, discriminator)

        result = Instance(line=edit.new.line, is_unseen=instance.is_unseen)
        for at, count in instance.counts.items():
            # An edited line that never ran may now be one that does.
            if (to := move(at)) != NOWHERE and (count or unpack(at)[0] not in edit.doubtful):
                result.counts[to] = max(count, result.counts.get(to, 0))
                if at in instance.traits:
                    result.traits[to] = instance.traits[at]
        for split, counts in instance.splits.items():
            if (moved := Split._make(map(move, split))).position != NOWHERE:
                add_branch(result.splits, moved, counts)
        for at, targets in instance.targets.items():
            if (to := move(at)) != NOWHERE:
                result.targets.setdefault(to, {})
                for name, count in targets.items():
                    result.add_target(to, self._name_now(name), count)
        for at, values in instance.values.items():
            if (to := move(at)) != NOWHERE:
                result.values[to] = dict(values)
        for (at, callee), count in instance.calls.items():
            if (to := move(at)) != NOWHERE:
                result.add_call(to, callee._replace(name=self._name_now(callee.name)), count)
        for (at, callee), inlined in instance.inlined.items():
            if (to := move(at)) != NOWHERE:
                stays = is_in_place and unpack(at) == unpack(to)
                if found := self._move(callee, inlined, stays):
                    result.callee(to, found[0]).absorb(found[1])
        return result

    def _add_split_off(self, caller: Instance, edit: Edit, part: Edit, body: Instance) -> None:
        first = min(body.counts, key=lambda at: (unpack(at)[0], at), default=None)
        body.head = 0 if first is None else body.counts[first]
        if part.added and body.total:
            self._guess(body, part.new, part.added)
        self._add_call(caller, edit, part.new.function, body)

    def _add_moved_call(
        self, caller: Instance, edit: Edit, function: Function, instance: Instance
    ) -> None:
        if moved := self._move(function, instance, False):
            self._add_call(caller, edit, *moved)

    def _add_call(self, caller: Instance, edit: Edit, function: Function, body: Instance) -> None:
        """Inline it at a call that has no counts yet. Failing that, it stands alone.

        On the gcda route any call will do, since its counts are then given to the callee's graph.
        """
        name, taken = standalone_name(function.name), set(edit.lines.values())
        for at in sorted(edit.new.lines, key=lambda at: (at in taken, at)):
            line = edit.new.lines[at]
            for callee, column in sorted(line.calls if self._source.is_unit else line.inlined):
                call = pack(at, column), function
                if callee == name and call not in caller.inlined and call not in caller.calls:
                    caller.inlined[call] = body
                    return
        self._result.add_function(function, body)

    @functools.cached_property
    def _hot_count(self) -> int:
        largest = self._largest or max(body.largest for body in self._profile.functions.values())
        return round(HOT_SHARE_OF_LARGEST * largest) + 2

    def _guess(
        self, instance: Instance, new: Fingerprint, added: list[int], depth: int = 0
    ) -> None:
        """GCC looks up the counts of inlined code under its call, so new calls get some too."""
        guesses = guess_counts(instance, new.lines, set(added), self._hot_count)
        if self._source.is_unit or depth >= MOST_GUESSED_DEPTH:
            return  # a unit's graphs show the flow through its inlined code
        counted = {unpack(at)[0] for at, _ in instance.inlined}
        for at, count in guesses.items():
            for name, column in (
                sorted(new.lines[at].inlined) if count and at not in counted else ()
            ):
                callee = self._source.by_name[name][0]
                inlined = instance.callee(pack(at, column), callee.function)
                inlined.head, inlined.line = count, callee.line
                self._guess(inlined, callee, list(callee.lines), depth + 1)
