"""The source profile: executions by function, inline stack and line."""

import operator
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


InlineStack = tuple[tuple[Function, Location], ...]
"""Outermost first: each function, and the place in it where the next is inlined."""


class Definition(NamedTuple):
    """Where line offsets count from."""

    name: str
    """The function's name when it stands alone."""
    path: str
    line: int


class BranchSite(NamedTuple):
    """A conditional branch, at the last location of its stack."""

    stack: InlineStack
    column: int


class BranchCounts(NamedTuple):
    """Executions of the machine instruction, which may test the opposite of the source."""

    taken: int
    not_taken: int
    judged: int = 0
    """The executions for which the hardware tells whether it had predicted them."""
    mispredicted: int = 0
    inferred: bool = False
    """At least part of the counts was fitted to the control-flow graph, and not observed."""

    def plus(self, other: "BranchCounts") -> "BranchCounts":
        sums = map(operator.add, self[:-1], other[:-1])
        return BranchCounts._make((*sums, self.inferred or other.inferred))

    def scaled(self, factor: float) -> "BranchCounts":
        return BranchCounts._make((*(round(count * factor) for count in self[:-1]), self.inferred))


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

    def absorb(self, other: "Instance") -> None:
        """Like `add`, but quicker, for an instance that is not used afterwards."""
        self.add_own(other)
        for call, callee in other.inlined.items():
            if (own := self.inlined.setdefault(call, callee)) is not callee:
                own.absorb(callee)

    def add_own(self, other: "Instance") -> None:
        """Like `add`, leaving out what is inlined into it."""
        self.head += other.head
        _add_counts(self.counts, other.counts)
        if other.corrections:
            _add_counts(self.corrections, other.corrections)
        for location, callees in other.targets.items():
            _add_counts(self.targets.setdefault(location, {}), callees)

    def add_target(self, location: Location, name: str, count: int) -> None:
        callees = self.targets.setdefault(location, {})
        callees[name] = callees.get(name, 0) + count

    def scale_own(self, factor: float) -> None:
        """Multiply the counts, leaving out what is inlined."""
        self.head = round(self.head * factor)
        # Scale the corrected counts, so that one that is exactly 0 stays so.
        corrected = {at: self.counts[at] + n for at, n in self.corrections.items()}
        self.counts = {at: round(n * factor) for at, n in self.counts.items()}
        self.corrections = {at: round(n * factor) - self.counts[at] for at, n in corrected.items()}
        for callees in self.targets.values():
            callees.update({name: round(n * factor) for name, n in callees.items()})

    def callee(self, location: Location, function: Function) -> "Instance":
        """The instance inlined at a call, which is made if it is new."""
        if (location, function) not in self.inlined:
            self.inlined[location, function] = Instance()
        return self.inlined[location, function]

    def walk(self) -> list["Instance"]:
        """This instance and all that are inlined into it, however deeply."""
        return _with_inlined([self])

    @property
    def total(self) -> int:
        """The sum of all counts, inlined ones included, by which GCC judges hotness."""
        return _total(self.walk())


def _with_inlined(instances: list[Instance]) -> list[Instance]:
    for instance in instances:  # which grows meanwhile
        if instance.inlined:
            instances += instance.inlined.values()
    return instances


def _total(instances: list[Instance]) -> int:
    return sum([sum(instance.counts.values()) for instance in instances])


def _add_counts(total: dict[Key, int], more: dict[Key, int]) -> None:
    total |= {key: total.get(key, 0) + count for key, count in more.items()} if total else more


@dataclass
class SourceProfile:
    """Estimated executions for the functions of a program and its libraries."""

    functions: dict[Function, Instance] = field(default_factory=dict)
    unobserved: set[str] = field(default_factory=set)
    """Functions that may be hot even without counts, for want of samples or of DWARF."""
    definitions: set[Definition] = field(default_factory=set)
    branches: dict[BranchSite, BranchCounts] = field(default_factory=dict)

    @property
    def total(self) -> int:
        """The sum of all counts."""
        return _total(self.walk())

    @property
    def counted(self) -> dict[Function, Instance]:
        """The functions, less those that a file names only to keep them from being cold."""
        return {f: body for f, body in self.functions.items() if body.counts or body.inlined}

    def body(self, function: Function) -> Instance:
        """The function's own instance, which is made if it is new."""
        if function not in self.functions:
            self.functions[function] = Instance()
        return self.functions[function]

    def absorb(self, other: "SourceProfile") -> None:
        """Add another profile, which must not be used afterwards."""
        self.unobserved |= other.unobserved
        self.add_extensions(other)
        for function, instance in other.functions.items():
            self.add_function(function, instance)

    def add_function(self, function: Function, body: Instance) -> None:
        """Add one body, which must not be used afterwards."""
        if self.functions.setdefault(function, body) is not body:
            self.functions[function].absorb(body)

    def add_extensions(self, other: "SourceProfile") -> None:
        """Add the parts of another profile that GCC does not read."""
        self.definitions |= other.definitions
        for site, counts in other.branches.items():
            self.add_branch(site, counts)

    def add_branch(self, site: BranchSite, counts: BranchCounts) -> None:
        self.branches[site] = self.branches[site].plus(counts) if site in self.branches else counts

    def walk(self) -> list[Instance]:
        """Every instance, inlined or not."""
        return _with_inlined(list(self.functions.values()))
