"""Who calls whom, whether the call was inlined, direct or through a pointer."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from autofdo_py.profile.model import Position, unpack
from autofdo_py.profile.names import demangled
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

    @property
    def total(self) -> int:
        """The counts in the code that is inlined."""
        return sum(each.total for each in self.copies)


class Caller(NamedTuple):
    call: Call | None
    """None stands for all the callers that the profile does not name."""
    calls: int
    share: float
    """Of the callee's counts. Calls that are not inlined are all taken to do equal work."""


def calls_from(breakdown: Breakdown, occurrences: Iterable[Occurrence]) -> list[Call]:
    """The calls that some copies of one function were seen to make, most frequent first."""
    calls: dict[tuple[int, CallKind, FunctionCounts | str], Call] = {}

    def call_at(at: Position, kind: CallKind, name: str, callee: FunctionCounts | None) -> Call:
        offset = unpack(at)[0]
        new = Call(occurrence.function, offset, kind, name, callee)
        return calls.setdefault((offset, kind, callee or name), new)

    for occurrence in occurrences:
        for at, copy in occurrence.callees:
            call = call_at(at, CallKind.INLINED, copy.function.name, copy.function)
            call.count += copy.instance.head
            call.copies.append(copy)
        for (at, function), count in occurrence.instance.calls.items():
            call_at(at, CallKind.DIRECT, function.name, breakdown.find(function)).count += count
        for at, targets in occurrence.instance.targets.items():
            for name, count in targets.items():
                call_at(at, CallKind.TARGET, name, breakdown.find_target(name)).count += count
    made = [call for call in calls.values() if call.count or call.total]
    return sorted(made, key=lambda call: (-call.count, -call.total, call.offset, call.name))


class CallGraph:
    def __init__(self, breakdown: Breakdown) -> None:
        self._calls_to: dict[FunctionCounts | None, list[Call]] = defaultdict(list)
        for function in breakdown.ranked:
            for call in calls_from(breakdown, function.occurrences):
                self._calls_to[call.callee].append(call)

    def callers(self, function: FunctionCounts) -> list[Caller]:
        """By falling share."""

        def share_of(copies: Iterable[Occurrence]) -> float:
            if function.own:
                return sum(sum(each.lines.values()) for each in copies) / function.own
            return min(sum(each.total for each in copies) / (function.total or 1), 1)

        calls = self._calls_to[function]
        bodies = [each for each in function.occurrences if not each.caller]
        named = sum(call.count for call in calls if not call.copies)
        entries = max(named, sum(each.instance.head for each in bodies))
        alone = share_of(bodies)
        callers = [
            Caller(call, call.count, share_of(call.copies))
            if call.copies
            else Caller(call, call.count, alone * call.count / entries)
            for call in calls
        ]
        if (unknown := alone * (1 - named / (entries or 1))) >= LEAST_UNKNOWN_SHARE:
            callers.append(Caller(None, entries - named, unknown))
        return sorted(callers, key=lambda each: -each.share)


def caller_json(caller: Caller) -> dict[str, Any]:
    call = caller.call
    return {
        "name": call and call.caller.name,
        "demangled": call and demangled(call.caller.name),
        "file": call and call.caller.file,
        "offset": call and call.offset,
        "kind": call and call.kind,
        "calls": caller.calls or None,
        "share": caller.share,
    }


def callee_json(call: Call) -> dict[str, Any]:
    return {
        "name": call.name,
        "demangled": demangled(call.name),
        "file": call.callee and call.callee.file,
        "offset": call.offset,
        "kind": call.kind,
        "calls": call.count or None,
    }
