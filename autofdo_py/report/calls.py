"""Who calls whom, whether the call was inlined, direct or through a pointer."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import chain
from typing import Any, NamedTuple

from autofdo_py.profile.model import Position, busiest_by_line, unpack
from autofdo_py.profile.names import demangled, standalone_name
from autofdo_py.report.functions import Breakdown, FunctionCounts, Occurrence

LEAST_UNKNOWN_SHARE = 0.01
"""Calls and entries are estimated separately, so a smaller gap shows no missing caller."""


class CallKind(StrEnum):
    INLINED = "inlined"
    DIRECT = "direct"
    TARGET = "target"
    """One of the targets that the profile lists for an indirect call."""


@dataclass(slots=True)
class Call:
    """The calls of one kind from one line to one function."""

    caller: FunctionCounts
    offset: int
    kind: CallKind
    name: str
    callee: FunctionCounts | None
    """None if the profile has no counts for it, or cannot tell it from a namesake."""
    count: int = 0
    """How often it was made. Of an inlined call, that is not always known, and is then 0."""
    copies: list[Occurrence] = field(default_factory=list)
    """The callee's code, where it is inlined here."""
    is_seen: bool = False
    """If not, the fitted flow passes through it, but it may never have run."""

    @property
    def total(self) -> int:
        """The counts in the code that is inlined."""
        return sum(each.total for each in self.copies)


class Caller(NamedTuple):
    call: Call | None
    """None stands for all the callers that the profile does not name."""
    calls: int
    share: float | None
    """Of the callee's counts, or None if the call was not seen.

    Calls that are not inlined are all taken to do equal work.
    """


def calls_from(breakdown: Breakdown, occurrences: Iterable[Occurrence]) -> list[Call]:
    """The calls that some copies of one function make, most frequent first."""
    calls: dict[tuple[int, CallKind, FunctionCounts | str], Call] = {}

    def add(
        at: Position, kind: CallKind, name: str, callee: FunctionCounts | None, count: int
    ) -> Call:
        offset = unpack(at)[0]
        if not (call := calls.get(key := (offset, kind, callee or name))):
            call = calls[key] = Call(occurrence.function, offset, kind, name, callee)
        call.count += count
        return call

    for occurrence in occurrences:
        for at, copy in occurrence.callees:
            call = add(at, CallKind.INLINED, copy.function.name, copy.function, copy.entries)
            call.copies.append(copy)
            call.is_seen |= not copy.instance.is_unseen
        for (at, function), count in occurrence.instance.calls.items():
            call = add(at, CallKind.DIRECT, function.name, breakdown.find(function), count)
            call.is_seen |= count > 0
        for at, targets in occurrence.instance.targets.items():
            for name, count in targets.items():
                call = add(at, CallKind.TARGET, name, breakdown.find_target(name), count)
                call.is_seen |= not occurrence.instance.is_unseen
    made = [c for c in calls.values() if c.count or c.total or c.kind == CallKind.DIRECT]
    return sorted(made, key=lambda c: (not c.is_seen, -c.count, -c.total, c.offset, c.name))


def calls_by_line(occurrences: Iterable[Occurrence]) -> Counter[int]:
    """By line offset, how often the busiest call was made, if any was seen."""
    lines = Counter[int]()
    for each in occurrences:
        sites = [(at, count) for (at, _), count in each.instance.calls.items()]
        sites += [(at, copy.entries) for at, copy in each.callees if not copy.instance.is_unseen]
        if not each.instance.is_unseen:
            sites += [(at, sum(targets.values())) for at, targets in each.instance.targets.items()]
        for line, count in busiest_by_line(dict(sorted(sites))).items():
            lines[unpack(line)[0]] += count
    return +lines


class CallGraph:
    def __init__(self, breakdown: Breakdown) -> None:
        self._breakdown = breakdown
        self._calls_by_callee = functools.cache(self._group_calls)
        self._callers_by_name: dict[str, list[FunctionCounts]] = defaultdict(list)
        """Of the calls that are not inlined. Only the callers that are asked for are worked out."""
        for function in breakdown.ranked:
            for instance in (each.instance for each in function.occurrences):
                if instance.calls or instance.targets:
                    names = chain((f.name for _, f in instance.calls), *instance.targets.values())
                    for name in names:
                        self._callers_by_name[standalone_name(name)].append(function)

    def _group_calls(self, caller: FunctionCounts) -> dict[FunctionCounts | None, list[Call]]:
        calls = defaultdict(list)
        for call in calls_from(self._breakdown, caller.occurrences):
            calls[call.callee].append(call)
        return calls

    def _calls_to(self, callee: FunctionCounts) -> list[Call]:
        inliners = (each.caller for each in callee.occurrences if each.caller)
        callers = dict.fromkeys(chain(self._callers_by_name[callee.name], inliners))
        return [call for each in callers for call in self._calls_by_callee(each).get(callee, ())]

    def callers(self, function: FunctionCounts) -> list[Caller]:
        """By falling share. Calls that were not seen come last, and are part of the unknown."""

        def share_of(copies: Iterable[Occurrence]) -> float:
            if function.own:
                return sum(sum(each.lines.values()) for each in copies) / function.own
            return min(sum(each.total for each in copies) / (function.total or 1), 1)

        every = self._calls_to(function)
        calls, unseen = [c for c in every if c.is_seen], [c for c in every if not c.is_seen]
        bodies = [each for each in function.occurrences if not each.caller]
        named = sum(call.count for call in calls if not call.copies)
        entries = max(named, sum(each.entries for each in bodies))
        alone = share_of(bodies)
        callers = [
            Caller(call, call.count, share_of(call.copies))
            if call.copies
            else Caller(call, call.count, alone * call.count / entries)
            for call in calls
        ]
        copies = [copy for call in unseen for copy in call.copies]
        unknown = alone * (1 - named / (entries or 1)) + share_of(copies)
        if unknown >= LEAST_UNKNOWN_SHARE:
            callers.append(Caller(None, entries - named + sum(c.entries for c in copies), unknown))
        callers.sort(key=lambda each: -(each.share or 0))
        return callers + [Caller(call, 0, None) for call in unseen]


def caller_json(caller: Caller) -> dict[str, Any]:
    call = caller.call
    return {
        "name": call and call.caller.name,
        "demangled": call and demangled(call.caller.name),
        "file": call and call.caller.file,
        "offset": call and call.offset,
        "kind": call and call.kind,
        "calls": caller.calls or None,
        "share": caller.share or 0.0,
        "seen": caller.share is not None,
    }


def callee_json(call: Call) -> dict[str, Any]:
    return {
        "name": call.name,
        "demangled": demangled(call.name),
        "file": call.callee and call.callee.file,
        "offset": call.offset,
        "kind": call.kind,
        "calls": call.count if call.is_seen and call.count else None,
        "seen": call.is_seen,
    }
