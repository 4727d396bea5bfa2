"""The source profile: executions by function, inline stack, line and column.

The same tree holds the part of a file that GCC reads, whose positions have no column.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from autofdo_py.support.values import Value

Key = TypeVar("Key")

LINE_SHIFT, COLUMN_SHIFT = 16, 32
DISCRIMINATOR_MASK = (1 << LINE_SHIFT) - 1
LOCATION_MASK = (1 << COLUMN_SHIFT) - 1
LINE_MASK = LOCATION_MASK & ~DISCRIMINATOR_MASK
MAX_COLUMN = 0xFFFF
OTHER_TARGETS = "<other>"
"""Stands for callees in other modules, so that the known ones get their true share."""

Location = int
"""As GCC packs it: the line's offset from the function's name, then a discriminator."""
Position = int
"""A location, and above it a column, which is 0 if unknown."""
NOWHERE: Position = (1 << 48) - 1
BY_TABLE: Position = NOWHERE - 1


def pack(offset: int, column: int, discriminator: int = 0) -> Position:
    column = min(max(column, 0), MAX_COLUMN)
    return column << COLUMN_SHIFT | (offset & 0xFFFF) << LINE_SHIFT | discriminator


def unpack(position: Position) -> tuple[int, int]:
    """Return the signed line offset and the discriminator."""
    return ((position >> LINE_SHIFT & 0xFFFF) ^ 0x8000) - 0x8000, position & DISCRIMINATOR_MASK


def busiest_by_line(counts: dict[Position, int], mask: int = LINE_MASK) -> dict[Location, int]:
    """The statements of a line are its parts and not its copies, so they do not add up."""
    return {at & mask: counts[at] for at in sorted(counts, key=counts.__getitem__)}


class Trait:
    """Bits that say what a count was read from. With none, it was a statement marker."""

    BRANCH = 1
    """A call or a conditional jump, which cannot leave its path."""
    INSTRUCTION = 2
    """Any other instruction, since the line has nothing better."""
    MOVED = 4
    """That instruction lies in the basic block of another line, so it may be hoisted or sunk."""
    IF_CONVERTED = 8
    """That instruction ran whenever the line before did. The line itself may have run less."""
    PARTIAL = 16
    """Copies of the marker lie where their executions cannot be counted, so there may be more."""
    NO_CODE = 32
    """The marker has no instruction beside it. Other copies may be gone without a trace."""
    LOADS = 64
    """The if-converted line loads from memory."""
    GUESSED = 128
    """The statement is newer than the samples, and its count is a guess from its neighbours."""

    BOUND = MOVED | IF_CONVERTED | PARTIAL
    """With any of these, the count only bounds the executions."""


class Function(NamedTuple):
    """What tells one function from another."""

    name: str
    """The linkage name where one is known, without the suffixes of clones."""
    file: str = ""
    """For a static function, the base name of the file that defines it. Namesakes that this does
    not tell apart, as in `a/util.c` and `b/util.c` or in two binaries, have the whole path."""


InlineStack = tuple[tuple[Function, Location], ...]
"""Outermost first: each function, and the place in it where the next is inlined."""


class Definition(NamedTuple):
    """Where line offsets count from."""

    name: str
    """The function's name when it stands alone."""
    path: str
    line: int


class Split(NamedTuple):
    """A conditional jump, and the first statement of the same function on each way out of it.

    Copies of one condition can test opposite things, which their destinations tell apart.
    A jump through a table has one split for each destination, which falls to `BY_TABLE`.
    """

    position: Position
    taken_to: Position = NOWHERE
    falls_to: Position = NOWHERE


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
    probed: int = 0
    """The inferred executions of the jumps whose direction breakpoint probes measured."""
    probed_taken: int = 0
    """The part of those that was taken, going by the probes alone."""

    def plus(self, other: "BranchCounts") -> "BranchCounts":
        sums = BranchCounts._make(map(operator.add, self, other))
        return sums._replace(inferred=bool(sums.inferred))

    def scaled(self, factor: float) -> "BranchCounts":
        scaled = BranchCounts._make([round(count * factor) for count in self])
        return scaled._replace(inferred=self.inferred)


def add_branch(branches: dict[Key, BranchCounts], key: Key, counts: BranchCounts) -> None:
    branches[key] = branches[key].plus(counts) if key in branches else counts


@dataclass(slots=True)
class Instance:
    """One function's body, standing alone or inlined at one call."""

    head: int = 0
    """Entries. GCC's part of a file has it only for bodies that stand alone."""
    counts: dict[Position, int] = field(default_factory=dict)
    """A count of 0 is code that was not seen to run; of an absent position nothing is known."""
    targets: dict[Position, dict[str, int]] = field(default_factory=dict)
    """For each indirect call, its executions by callee."""
    inlined: dict[tuple[Position, Function], "Instance"] = field(default_factory=dict)
    traits: dict[Position, int] = field(default_factory=dict)
    """The `Trait` bits of the counts that have any."""
    splits: dict[Split, BranchCounts] = field(default_factory=dict)
    line: int = 0
    """The line that offsets count from, if it is known. Of a sum, the greatest."""
    values: dict[Position, dict[Value, int]] = field(default_factory=dict)
    """For each probed division, memcpy, memmove or memset, its executions by value."""
    calls: dict[tuple[Position, Function], int] = field(default_factory=dict)
    """The executions of direct calls and tail calls that stay in the binary and are not inlined.

    A call has 0 if the fitted flow passes through it, but nothing shows that it ran.
    """
    is_unseen: bool = False
    """Nothing shows that this code ran, so its counts are only what the fitted flow left there."""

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
        if other.head or other.counts:
            self.is_unseen = other.is_unseen and (self.is_unseen or not (self.head or self.counts))
        self.head += other.head
        _add_counts(self.counts, other.counts)
        self.traits |= {at: self.traits.get(at, 0) | bits for at, bits in other.traits.items()}
        self.line = max(self.line, other.line)
        _add_counts(self.calls, other.calls)
        for position, callees in other.targets.items():
            _add_counts(self.targets.setdefault(position, {}), callees)
        for position, values in other.values.items():
            _add_counts(self.values.setdefault(position, {}), values)
        for split, counts in other.splits.items():
            add_branch(self.splits, split, counts)

    def add_target(self, position: Position, name: str, count: int) -> None:
        callees = self.targets.setdefault(position, {})
        callees[name] = callees.get(name, 0) + count

    def add_call(self, position: Position, callee: Function, count: int) -> None:
        self.calls[position, callee] = self.calls.get((position, callee), 0) + count

    def scale_own(self, factor: float) -> None:
        """Multiply the counts, leaving out what is inlined."""
        self.head = round(self.head * factor)
        self.counts = {at: round(n * factor) for at, n in self.counts.items()}
        self.calls = {call: round(n * factor) for call, n in self.calls.items()}
        for callees in self.targets.values():
            callees.update({name: round(n * factor) for name, n in callees.items()})
        for values in self.values.values():
            values.update({value: round(n * factor) for value, n in values.items()})
        self.splits = {split: counts.scaled(factor) for split, counts in self.splits.items()}

    def callee(self, position: Position, function: Function) -> "Instance":
        """The instance inlined at a call, which is made if it is new."""
        if (found := self.inlined.get(call := (position, function))) is None:
            found = self.inlined[call] = Instance()
        return found

    def line_counts(self) -> tuple[dict[Location, int], set[Location]]:
        """How often each line ran, and the lines whose busiest statement has only a bound.

        A line counts as never run only on the word of a marker that has code beside it.
        """
        lines: dict[Location, int] = {}
        bounded: set[Location] = set()
        for at, count in sorted(self.counts.items(), key=operator.itemgetter(1)):
            traits = self.traits.get(at, 0)
            if traits & Trait.PARTIAL or (count and traits & Trait.BOUND):
                bounded.add(at & LINE_MASK)
                lines.pop(at & LINE_MASK, None)
            elif count or not traits:
                lines[at & LINE_MASK] = count
        return lines, bounded

    def walk(self) -> list["Instance"]:
        """This instance and all that are inlined into it, however deeply."""
        return _with_inlined([self])

    @property
    def total(self) -> int:
        """The sum of all counts, inlined ones included."""
        return _total(self.walk())

    @property
    def largest(self) -> int:
        """The largest count, inlined ones included."""
        return max(max(each.counts.values(), default=0) for each in self.walk())


def _with_inlined(instances: list[Instance]) -> list[Instance]:
    for instance in instances:  # which grows meanwhile
        if instance.inlined:
            instances += instance.inlined.values()
    return instances


def _total(instances: list[Instance]) -> int:
    return sum([sum(instance.counts.values()) for instance in instances])


def _add_counts(total: dict[Key, int], more: dict[Key, int]) -> None:
    total |= {key: total.get(key, 0) + count for key, count in more.items()} if total else more


class UnbuiltFunctions(Protocol):
    """Functions in a compact form, from which their instances can be made."""

    def total(self) -> int: ...
    def build(self) -> dict[Function, Instance]: ...


@dataclass
class SourceProfile:
    """Estimated executions for the functions of a program and its libraries."""

    functions: dict[Function, Instance] = field(default_factory=dict)
    unobserved: set[str] = field(default_factory=set)
    """Functions that may be hot even without counts, for want of samples or of DWARF."""
    definitions: set[Definition] = field(default_factory=set)
    branches: dict[BranchSite, BranchCounts] = field(default_factory=dict)
    """The branches section of a file. Measured profiles have `Instance.splits` instead."""
    asm_labels: set[str] = field(default_factory=set)
    """The linkage names that the source gave with `asm("name")`."""
    versioned: set[str] = field(default_factory=set)
    """The functions that have a symbol version of their own, such as `api@@V1`."""
    units: set[str] = field(default_factory=set)
    """The base names of the sources whose compilation gave the code that ran."""

    if not TYPE_CHECKING:  # or every misspelt attribute would pass

        def __getattr__(self, name: str) -> dict[Function, Instance]:
            if name != "functions":
                raise AttributeError(f"SourceProfile has no attribute {name!r}")
            # In this order, neither another thread nor an interrupt finds both forms missing.
            if unbuilt := unbuilt_functions(self):
                vars(self).setdefault("functions", unbuilt.build())
                vars(self).pop("_unbuilt", None)
            return self.functions

    @property
    def total(self) -> int:
        """The sum of all counts."""
        return unbuilt.total() if (unbuilt := unbuilt_functions(self)) else _total(self.walk())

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
        self.add_annotations(other)
        for function, instance in other.functions.items():
            self.add_function(function, instance)

    def add_function(self, function: Function, body: Instance) -> None:
        """Add one body, which must not be used afterwards."""
        if self.functions.setdefault(function, body) is not body:
            self.functions[function].absorb(body)

    def add_annotations(self, other: "SourceProfile") -> None:
        """Add all of another profile but its functions."""
        self.unobserved |= other.unobserved
        self.definitions |= other.definitions
        self.asm_labels |= other.asm_labels
        self.versioned |= other.versioned
        self.units |= other.units
        for site, counts in other.branches.items():
            add_branch(self.branches, site, counts)

    def scale(self, factor: float) -> None:
        for instance in self.walk():
            instance.scale_own(factor)
        self.branches = {site: counts.scaled(factor) for site, counts in self.branches.items()}

    def walk(self) -> list[Instance]:
        """Every instance, inlined or not."""
        return _with_inlined(list(self.functions.values()))

    def branches_by_site(self) -> dict[BranchSite, BranchCounts]:
        """The splits of all instances, with the copies of each branch added up."""
        branches: dict[BranchSite, BranchCounts] = {}
        for function, body in self.functions.items():
            for site, counts in _sites((), function, body):
                add_branch(branches, site, counts)
        return branches


def with_unbuilt_functions(profile: SourceProfile, unbuilt: UnbuiltFunctions) -> SourceProfile:
    """The profile with other functions, whose instances are made when first asked for."""
    result = replace(profile, functions={})
    del result.functions
    vars(result)["_unbuilt"] = unbuilt
    return result


def unbuilt_functions(profile: SourceProfile) -> UnbuiltFunctions | None:
    """None once there are instances, since those may have been changed."""
    unbuilt: UnbuiltFunctions | None = vars(profile).get("_unbuilt")
    return None if "functions" in vars(profile) else unbuilt


def _sites(
    callers: InlineStack, function: Function, instance: Instance
) -> Iterator[tuple[BranchSite, BranchCounts]]:
    for (at, _, falls_to), counts in instance.splits.items():
        if falls_to != BY_TABLE:
            yield BranchSite((*callers, (function, at & LOCATION_MASK)), at >> COLUMN_SHIFT), counts
    for (at, callee), inlined in instance.inlined.items():
        yield from _sites((*callers, (function, at & LOCATION_MASK)), callee, inlined)


def without_columns(instance: Instance, line_mask: int, call_mask: int) -> Instance:
    """A copy of the counts and targets, with their positions cut by the masks."""
    result = Instance(instance.head, busiest_by_line(instance.counts, line_mask))
    for position, callees in instance.targets.items():
        for name, count in callees.items():
            result.add_target(position & line_mask, name, count)
    for (position, function), callee in instance.inlined.items():
        folded = without_columns(callee, line_mask, call_mask)
        if (
            earlier := result.inlined.setdefault((position & call_mask, function), folded)
        ) is not folded:
            earlier.absorb(folded)
    return result
