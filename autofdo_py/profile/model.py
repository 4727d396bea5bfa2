"""The source profile: executions by function, inline stack and line."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")

LINE_SHIFT = 16
DISCRIMINATOR_MASK = (1 << LINE_SHIFT) - 1
OTHER_TARGETS = "<other>"
"""Stands for callees in other modules, so that the known ones get their true share."""

Location = int
"""As GCC packs it: the line's offset from the function's name, then a discriminator."""


def unpack(location: Location) -> tuple[int, int]:
    """Return the signed line offset and the discriminator."""
    return ((location >> LINE_SHIFT) ^ 0x8000) - 0x8000, location & DISCRIMINATOR_MASK


class Function(NamedTuple):
    """What tells one function from another."""

    name: str
    """The linkage name where one is known, without the suffixes of clones."""
    file: str = ""
    """For a static function, the base name of the file that defines it."""


@dataclass(slots=True)
class Instance:
    """One function's body, standing alone or inlined at one call."""

    head: int = 0
    """Entries. Files store it only for bodies that stand alone."""
    counts: dict[Location, int] = field(default_factory=dict)
    """A count of 0 is code that was not seen to run; of an absent location nothing is known."""
    corrections: dict[Location, int] = field(default_factory=dict)
    """To add to some counts for the GCC that built the binary, which would misapply true ones."""
    targets: dict[Location, dict[str, int]] = field(default_factory=dict)
    """For each indirect call, its executions by callee."""
    inlined: dict[tuple[Location, Function], "Instance"] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # Workers send these by the hundred thousand, and the default is three times as slow.
        return Instance, (self.head, self.counts, self.corrections, self.targets, self.inlined)

    def add(self, other: "Instance") -> None:
        """Add another instance's counts to this one, sharing nothing with it."""
        self.add_own(other)
        for call, callee in other.inlined.items():
            self.callee(*call).add(callee)

    def add_own(self, other: "Instance") -> None:
        """Like `add`, leaving out what is inlined into it."""
        self.head += other.head
        _add_counts(self.counts, other.counts)
        _add_counts(self.corrections, other.corrections)
        for location, callees in other.targets.items():
            _add_counts(self.targets.setdefault(location, {}), callees)

    def add_target(self, location: Location, name: str, count: int) -> None:
        callees = self.targets.setdefault(location, {})
        callees[name] = callees.get(name, 0) + count

    def callee(self, location: Location, function: Function) -> "Instance":
        """The instance inlined at a call, which is made if it is new."""
        if (location, function) not in self.inlined:
            self.inlined[location, function] = Instance()
        return self.inlined[location, function]

    def walk(self) -> Iterator["Instance"]:
        """This instance and all that are inlined into it, however deeply."""
        pending = [self]
        while pending:
            instance = pending.pop()
            yield instance
            pending += instance.inlined.values()

    @property
    def total(self) -> int:
        """The sum of all counts, inlined ones included, by which GCC judges hotness."""
        return sum(sum(instance.counts.values()) for instance in self.walk())


def _add_counts(total: dict[Key, int], more: dict[Key, int]) -> None:
    total |= {key: total.get(key, 0) + count for key, count in more.items()} if total else more


@dataclass
class SourceProfile:
    """Estimated executions for the functions of a program and its libraries."""

    functions: dict[Function, Instance] = field(default_factory=dict)
    unobserved: set[str] = field(default_factory=set)
    """Functions that may be hot even without counts, since the recording was short."""

    def body(self, function: Function) -> Instance:
        """The function's own instance, which is made if it is new."""
        if function not in self.functions:
            self.functions[function] = Instance()
        return self.functions[function]

    def absorb(self, other: "SourceProfile") -> None:
        """Add another profile, which must not be used afterwards."""
        self.unobserved |= other.unobserved
        for function, instance in other.functions.items():
            if self.functions.setdefault(function, instance) is not instance:
                self.functions[function].add(instance)

    def walk(self) -> Iterator[Instance]:
        """Every instance, inlined or not."""
        for instance in self.functions.values():
            yield from instance.walk()
