"""Between the two forms of a profile's functions: tables, and trees of `Instance` objects.

A large program has some 200,000 instances. As objects they take several times the time and memory,
so those are made only for a reader that asks for `SourceProfile.functions`.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, compress, pairwise, repeat
from typing import NamedTuple

import numpy as np

from autofdo_py.profile.columns import Table
from autofdo_py.profile.model import (
    BranchCounts,
    Function,
    Instance,
    SourceProfile,
    Split,
    unbuilt_functions,
    with_unbuilt_functions,
)
from autofdo_py.profile.tables import (
    NO_TARGET,
    STANDS_ALONE,
    Calls,
    Counts,
    FunctionNumbers,
    Instances,
    ProfileTables,
    Splits,
    Values,
)
from autofdo_py.support.values import Value


class _Tabulated(NamedTuple):
    tables: ProfileTables

    def total(self) -> int:
        return self.tables.total

    def build(self) -> dict[Function, Instance]:
        return trees_of(self.tables)


def with_tables(profile: SourceProfile, tables: ProfileTables) -> SourceProfile:
    """A profile with these functions, which must be summed. It shares all else with `profile`."""
    return with_unbuilt_functions(profile, _Tabulated(tables))


def trees_of(tables: ProfileTables) -> dict[Function, Instance]:
    return dict(zip(tables.bodies, instance_objects(tables), strict=False))


def instance_objects(tables: ProfileTables) -> list[Instance]:
    """The instances, each with its callees."""
    functions = tables.functions
    _, positions, counts, traits = _lists(tables.counts)
    bounds = tables.counts.instance.searchsorted(np.arange(len(tables.instances) + 1)).tolist()
    _, calls, numbers, lines, heads, unseen = _lists(tables.instances)
    instances = []
    for line, head, is_unseen, (start, end) in zip(
        lines, heads, unseen, pairwise(bounds), strict=True
    ):
        own, bits = positions[start:end], traits[start:end]
        instance = Instance(head, dict(zip(own, counts[start:end], strict=True)))
        instance.line, instance.is_unseen = line, bool(is_unseen)
        instance.traits.update(compress(zip(own, bits, strict=True), bits))
        instances.append(instance)
    callers = tables.instances.caller.tolist()
    for caller, at, number, instance in zip(callers, calls, numbers, instances, strict=True):
        if caller != STANDS_ALONE:
            instances[caller].inlined[at, functions[number]] = instance
    for row, at, number, count in _rows(tables.targets):
        callees = instances[row].targets.setdefault(at, {})
        if name := functions[number].name:
            callees[name] = count
    for row, at, taken_to, falls_to, *ways, inferred, probed, probed_taken in _rows(tables.splits):
        counted = BranchCounts._make((*ways, bool(inferred), probed, probed_taken))
        instances[row].splits[Split(at, taken_to, falls_to)] = counted
    for row, at, kind, number, count in _rows(tables.values):
        instances[row].values.setdefault(at, {})[Value(kind, number)] = count
    for row, at, number, count in _rows(tables.calls):
        instances[row].calls[at, functions[number]] = count
    return instances


def _lists(table: Table) -> list[list[int]]:
    return [column.view(np.uint64).tolist() for column in table.columns]


def _rows(table: Table) -> Iterator[tuple[int, ...]]:
    return zip(*_lists(table), strict=True)


def tables_of(profile: SourceProfile) -> ProfileTables:
    """The profile's functions, in order. That costs nothing unless they have been made trees."""
    if isinstance(unbuilt := unbuilt_functions(profile), _Tabulated):
        return unbuilt.tables
    number = FunctionNumbers()
    found = [(0, (0, function), body) for function, body in profile.functions.items()]
    own: list[int] = []
    counts: list[int] = []
    splits: list[int] = []
    targets, calls, values = [], [], []
    for row, (caller, (position, function), each) in enumerate(found):  # which grows meanwhile
        own += caller, position, number[function], each.line, each.head, each.is_unseen
        found += zip(repeat(row + 1), each.inlined, each.inlined.values())
        traits = map(each.traits.get, each.counts, repeat(0))
        counts += chain.from_iterable(zip(repeat(row), each.counts, each.counts.values(), traits))
        for split, ways in each.splits.items():
            splits += row, *split, *ways
        for at, callees in each.targets.items():
            for name, count in callees.items() or [(NO_TARGET.name, 0)]:
                targets.append((row, at, number[Function(name)], count))
        for (at, callee), count in each.calls.items():
            calls.append((row, at, number[callee], count))
        for at, seen in each.values.items():
            values += [(row, at, *value, count) for value, count in seen.items()]
    instances = Instances.of_rows(own)
    tables = ProfileTables(
        list(number),
        replace(instances, caller=instances.caller - 1),
        Counts.of_rows(counts),
        Splits.of_rows(splits),
        Calls.of_rows(targets),
        Calls.of_rows(calls),
        Values.of_rows(values),
    )
    return ProfileTables.sum(tables)
