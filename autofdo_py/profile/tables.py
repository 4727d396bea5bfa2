"""The functions of a source profile as tables, in which they are built, summed and encoded."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from autofdo_py.profile.columns import (
    Column,
    Flags,
    Groups,
    Table,
    reduce_by,
    rows_with,
    sizes_before,
    whole,
)
from autofdo_py.profile.model import BranchCounts, Function

STANDS_ALONE = -1
NO_TARGET = Function("")
"""The only target of an indirect call whose callees are all unknown."""

_WAYS = [name for name in BranchCounts._fields if name != "inferred"]


@dataclass(frozen=True)
class Instances(Table):
    caller: Column
    """The instance that it is inlined into, or STANDS_ALONE."""
    position: Column
    """Of that call. For a body it is 0, or else keeps it apart from others of its function."""
    function: Column
    line: Column
    head: Column
    is_unseen: Column


@dataclass(frozen=True)
class Counts(Table):
    instance: Column
    position: Column
    count: Column
    traits: Column

    def filled_from(self, *others: Self) -> Self:
        """Add the rows of other tables, at the positions that have none yet."""
        every = self.join([self, *others])
        return every.take(Groups(every.instance, every.position).first)


@dataclass(frozen=True)
class Splits(Table):
    instance: Column
    position: Column
    taken_to: Column
    falls_to: Column
    taken: Column
    not_taken: Column
    judged: Column
    mispredicted: Column
    inferred: Column
    probed: Column
    probed_taken: Column


@dataclass(frozen=True)
class Calls(Table):
    instance: Column
    position: Column
    function: Column
    count: Column


@dataclass(frozen=True)
class Values(Table):
    instance: Column
    position: Column
    kind: Column
    number: Column
    count: Column


Number = TypeVar("Number", np.bool_, np.int64, np.float64)
Owned = TypeVar("Owned", Counts, Splits, Calls, Values)


@dataclass(frozen=True)
class ProfileTables:
    """What `Instance` holds, by the number of the instance and of the function.

    `join` puts `functions` in order, and `summed` then the tables: no two rows have the same key,
    bodies come first, and then their callees, level by level. The other methods need that order.
    """

    functions: list[Function] = field(default_factory=list)
    instances: Instances = field(default_factory=Instances.of_rows)
    counts: Counts = field(default_factory=Counts.of_rows)
    splits: Splits = field(default_factory=Splits.of_rows)
    targets: Calls = field(default_factory=Calls.of_rows)
    calls: Calls = field(default_factory=Calls.of_rows)
    values: Values = field(default_factory=Values.of_rows)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """All the rows of the parts, of which there must be one."""
        functions = sorted(dict.fromkeys(chain.from_iterable(part.functions for part in parts)))
        numbers = dict(zip(functions, range(len(functions)), strict=True))
        firsts = np.cumsum([0, *(len(part.instances) for part in parts)]).tolist()
        renumbered = []
        for part, first in zip(parts, firsts, strict=False):
            number = np.fromiter(map(numbers.__getitem__, part.functions), np.int64)
            renumbered.append(part._renumbered(functions, number.take, first).tables)
        joined = [type(same[0]).join(same) for same in zip(*renumbered, strict=True)]
        return cls(functions, *joined)

    def _renumbered(
        self, functions: list[Function], number: Callable[[Column], Column], first: int
    ) -> Self:
        """With other numbers for the functions, and the instances counted from `first`."""
        instances, targets, calls = self.instances, self.targets, self.calls
        caller = instances.caller + first * (instances.caller != STANDS_ALONE)
        return type(self)(
            functions,
            replace(instances, caller=caller, function=number(instances.function)),
            replace(self.counts, instance=self.counts.instance + first),
            replace(self.splits, instance=self.splits.instance + first),
            replace(targets, instance=targets.instance + first, function=number(targets.function)),
            replace(calls, instance=calls.instance + first, function=number(calls.function)),
            replace(self.values, instance=self.values.instance + first),
        )

    @classmethod
    def sum(cls, *parts: Self) -> Self:
        return cls.join(parts).summed()

    def summed(self, combine: np.ufunc = np.add) -> Self:
        """Make one of the instances with the same inline stack. `combine` is for their counts."""
        number = np.full(len(self.instances) + 1, STANDS_ALONE)  # the last is for STANDS_ALONE
        levels: list[Instances] = []
        has_counts = np.bincount(self.counts.instance, minlength=len(self.instances)) > 0
        for rows in self.levels:
            level = self.instances.take(rows)
            caller = number[level.caller]
            same = Groups(caller + 1, level.position, level.function)
            number[rows] = sum(map(len, levels)) + same.of_row
            keys = (column[same.first] for column in (caller, level.position, level.function))
            line, head = same.reduce(np.maximum, level.line), same.reduce(combine, level.head)
            # The sum is unseen if one part is, and no part that was seen has anything in it.
            has_run = ((level.head != 0) | has_counts[rows]) & (level.is_unseen == 0)
            is_unseen = same.reduce(np.maximum, level.is_unseen)
            is_unseen[same.of_row[has_run]] = 0
            levels.append(Instances(*(*keys, line, head, is_unseen)))

        def reduced(table: Owned, **reducers: np.ufunc) -> Owned:
            return replace(table, instance=number[table.instance]).reduced(**reducers)

        return replace(
            self,
            instances=Instances.join(levels),
            counts=reduced(self.counts, count=combine, traits=np.bitwise_or),
            splits=reduced(self.splits, **dict.fromkeys(_WAYS, np.add), inferred=np.maximum),
            targets=self._without_needless_marks(reduced(self.targets, count=np.add)),
            calls=reduced(self.calls, count=np.add),
            values=reduced(self.values, count=np.add),
        )

    def _without_needless_marks(self, targets: Calls) -> Calls:
        """Drop NO_TARGET from the calls that have other targets."""
        sites = Groups(targets.instance, targets.position).of_row
        return targets.take(self.is_target(targets) | (np.bincount(sites)[sites] == 1))

    def is_target(self, targets: Calls) -> Flags:
        """By row, whether it names a callee and not NO_TARGET."""
        first_named = 1 if self.functions[:1] == [NO_TARGET] else 0  # an empty name sorts first
        return np.greater_equal(targets.function, first_named)

    @cached_property
    def levels(self) -> list[Column]:
        """The instances at each depth of inlining, in any order of the tables."""
        above = np.append(self.instances.caller, STANDS_ALONE)
        depth = (above >= 0).astype(np.int64)
        while above.max() >= 0:
            depth, above = depth + depth[above], above[above]
        ends = np.bincount(depth[:-1]).cumsum()
        return np.split(depth[:-1].argsort(kind="stable"), ends[:-1])

    @property
    def bodies(self) -> list[Function]:
        """The functions of the first instances, which are those that stand alone."""
        return self.functions_at(self.instances.function[: len(self.levels[0])])

    @property
    def counted_bodies(self) -> int:
        """How many of them are more than a name and a head."""
        owners = np.bincount(np.append(self.counts.instance, self.instances.caller) + 1)
        return int(np.count_nonzero(owners[1 : 1 + len(self.levels[0])]))

    def functions_at(self, numbers: Column) -> list[Function]:
        return list(map(self.functions.__getitem__, numbers.tolist()))

    def used_functions(self, *tables: Instances | Calls) -> Column:
        """The numbers of those in some tables, or by default in any."""
        every = np.concatenate(
            [each.function for each in tables or (self.instances, self.targets, self.calls)]
        )
        return every[Groups(every).first]

    def names_in(self, *tables: Instances | Calls) -> set[str]:
        return {function.name for function in self.functions_at(self.used_functions(*tables))}

    def with_functions(self, functions: list[Function], numbers: Column) -> Self:
        """Keep just these functions. Their old numbers rise, and include all that are used."""
        return self._renumbered(functions, numbers.searchsorted, 0)

    @property
    def tables(self) -> tuple[Table, ...]:
        return self.instances, self.counts, self.splits, self.targets, self.calls, self.values

    @property
    def total(self) -> int:
        """The sum of all counts, which may be past 2^64."""
        high, low = np.divmod(self.counts.count.view(np.uint64), 1 << 32)
        return (int(high.sum()) << 32) + int(low.sum())

    @property
    def largest_sum(self) -> float:
        """Of any column of executions. No sum of some rows can overflow while this does not."""
        columns = [self.instances.head, *(getattr(self.splits, name) for name in _WAYS)]
        columns += [each.count for each in (self.counts, self.targets, self.calls, self.values)]
        return max(float(column.view(np.uint64).sum(dtype=np.float64)) for column in columns)

    def with_inlined(self, reducer: np.ufunc, by_instance: Column) -> Column:
        """For each instance, the sum or the greatest over itself and all that it inlines."""
        reduced = by_instance.copy()
        for rows in reversed(self.levels[1:]):
            reducer.at(reduced, self.instances.caller[rows], reduced[rows])
        return reduced

    def reduced_counts(self, reducer: np.ufunc) -> Column:
        """For each instance, the sum or the greatest of its counts, inlined ones included."""
        own = reduce_by(reducer, self.counts.instance, self.counts.count, len(self.instances))
        return self.with_inlined(reducer, own)

    def with_callers(self, reducer: np.ufunc, by_instance: NDArray[Number]) -> NDArray[Number]:
        """For each instance, the result over itself and all that it is inlined into."""
        reduced = by_instance.copy()
        for rows in self.levels[1:]:
            reduced[rows] = reducer(reduced[rows], reduced[self.instances.caller[rows]])
        return reduced

    def depth_first(self, own_size: Column) -> tuple[Column, Column]:
        """Lay the instances out, each followed by its callees: the start and the whole size."""
        size, caller = self.with_inlined(np.add, own_size), self.instances.caller
        after_caller = sizes_before(caller, size) + own_size[caller] * (caller != STANDS_ALONE)
        return self.with_callers(np.add, after_caller), size

    def copies(self, tops: Column, is_kept: Flags | None = None) -> Self:
        """A body for each of these instances, with those of its callees that are to be kept.

        Their positions keep them apart, and in this order. The columns are new, and may be changed.
        """
        sources, callers = [tops], [np.full(len(tops), STANDS_ALONE)]
        while len(sources[-1]):
            rows, caller = rows_with(self.instances.caller, sources[-1])
            kept = slice(None) if is_kept is None else is_kept[rows]
            callers.append(sum(map(len, sources[:-1])) + caller[kept])
            sources.append(rows[kept])
        source = np.concatenate(sources)
        instances = replace(self.instances.take(source), caller=np.concatenate(callers))
        instances.position[: len(tops)] = np.arange(len(tops))

        def copied(table: Owned) -> Owned:
            rows, instance = rows_with(table.instance, source)
            return replace(table.take(rows), instance=instance)

        return type(self)(
            self.functions,
            instances,
            copied(self.counts),
            copied(self.splits),
            copied(self.targets),
            copied(self.calls),
            copied(self.values),
        )

    def with_bodies_as(self, functions: Sequence[Function], positions: Iterable[int] = ()) -> Self:
        """Rename the bodies, before a `join`. Those with different positions are not summed."""
        position, function = self.instances.position.copy(), self.instances.function.copy()
        position[: len(functions)] = list(positions) or 0
        function[: len(functions)] = len(self.functions) + np.arange(len(functions))
        instances = replace(self.instances, position=position, function=function)
        return replace(self, functions=[*self.functions, *functions], instances=instances)

    def scaled(self, factors: float | NDArray[np.float64]) -> Self:
        """Multiply the counts of all instances, or of each by its own factor."""
        factor = np.broadcast_to(factors, len(self.instances))

        def scale(table: Owned, *names: str) -> Owned:
            own = factor[table.instance]
            return replace(table, **{name: whole(getattr(table, name) * own) for name in names})

        return type(self)(
            self.functions,
            replace(self.instances, head=whole(self.instances.head * factor)),
            scale(self.counts, "count"),
            scale(self.splits, *_WAYS),
            scale(self.targets, "count"),
            scale(self.calls, "count"),
            scale(self.values, "count"),
        )


def empty_bodies(heads: dict[Function, int]) -> ProfileTables:
    """Functions that have entries and nothing else."""
    number = np.arange(len(heads))
    zeros, head = 0 * number, np.array(list(heads.values()), np.int64)
    return ProfileTables(
        list(heads), Instances(zeros + STANDS_ALONE, zeros, number, zeros, head, zeros)
    )


class FunctionNumbers(dict[Function, int]):
    """Gives each function the next number when it is first looked up."""

    def __missing__(self, function: Function) -> int:
        number = self[function] = len(self)
        return number
