"""Attributing the executions of one program to its source, through its DWARF."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.disassembly import is_cold_part
from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.intervals import is_among
from autofdo_py.binary.program import Program
from autofdo_py.binary.symbols import Functions
from autofdo_py.flow.basic_blocks import ExecutedBlocks
from autofdo_py.flow.branch_stacks import Outcomes
from autofdo_py.flow.executions import Executions, add_by
from autofdo_py.profile.model import OTHER_TARGETS, Definition, Function, Instance, SourceProfile
from autofdo_py.profile.names import body_names, symbol_name, thunk_target
from autofdo_py.profile.observations import observe_lines
from autofdo_py.profile.placement import Placement, ambiguous_definitions, with_local_linkage_names
from autofdo_py.profile.statement_counts import (
    add_splits,
    count_statements,
    without_entries_of_parts,
)
from autofdo_py.profile.unit_code import Indices, UnitCode
from autofdo_py.support.values import Value
from autofdo_py.support.workers import map_in_workers

INSTRUCTIONS_PER_WORKER = 50_000  # fewer are done sooner than a worker starts
MAX_MISSED_SHARE = 0.01
"""If more of the execution may be in functions without samples, that does not make them cold."""


@dataclass
class BuiltProfile:
    """A profile, and how many executed instructions it has from each GCC release."""

    profile: SourceProfile = field(default_factory=SourceProfile)
    executed_by_release: Counter[int | None] = field(default_factory=Counter)


def build_profile(
    program: Program, executions: Executions, outcomes: Outcomes, jobs: int = 1
) -> BuiltProfile:
    """Read the units that hold executed code, and no others."""
    code = executions.code
    starts = code.address[code.starts_function]
    units = program.debug_info.units_at(starts)
    blocks = ExecutedBlocks.of(executions)
    ran = add_by(np.cumsum(code.starts_function) - 1, executions.count) >= 1

    def build_unit(number: int, ambiguous: Collection[Definition] = ()) -> BuiltProfile:
        source = program.debug_info.read_unit(number, starts[units == number])
        part = BuiltProfile()
        if source.scopes and len(source.rows):
            source = with_local_linkage_names(source, program.debug_info, number)
            unit = UnitCode(source, executions)
            part = _build_unit(unit, blocks, program.functions, outcomes, ambiguous)
        part.profile.units = {PurePath(source.name).name}
        own = starts[ran & (units == number)]
        part.profile.unobserved = names_at(program, own[source.scope_at(own) < 0])
        return part

    # Code that ran is not cold for lacking DWARF, as does a method that is inlined into its thunk.
    built = BuiltProfile(SourceProfile(unobserved=names_at(program, starts[ran & (units < 0)])))
    jobs = min(jobs, len(code) // INSTRUCTIONS_PER_WORKER)
    numbers = np.unique(units[units >= 0]).tolist()
    parts = dict(zip(numbers, map_in_workers(build_unit, numbers, jobs), strict=True))
    # Only now is it known which base names are not enough. That is rare, so just build those again.
    if ambiguous := ambiguous_definitions(part.profile for part in parts.values()):
        again = [n for n in numbers if parts[n].profile.definitions & ambiguous]
        rebuilt = map_in_workers(partial(build_unit, ambiguous=ambiguous), again, jobs)
        parts.update(zip(again, rebuilt, strict=True))
    for part in parts.values():
        built.profile.absorb(part.profile)
        built.executed_by_release.update(part.executed_by_release)
    if executions.missed_share > MAX_MISSED_SHARE:
        built.profile.unobserved |= names_at(program, program.described_starts())
    return built


def names_at(program: Program, starts: NDArray[np.int64]) -> set[str]:
    """The names under which GCC looks up the functions at some addresses."""
    aliases = map(program.functions.names, program.functions.index_at(starts).tolist())
    return {thunk_target(symbol_name(names)) for names in aliases if not is_cold_part(names)}


def _build_unit(
    unit: UnitCode,
    blocks: ExecutedBlocks,
    functions: Functions,
    outcomes: Outcomes,
    ambiguous: Collection[Definition],
) -> BuiltProfile:
    placement, observations = Placement(unit, functions, ambiguous), observe_lines(unit, blocks)
    telling = without_entries_of_parts(unit, observations, placement.is_entered)
    statements = count_statements(unit, blocks, telling, placement.owner)
    positions, counts = statements.position.tolist(), _whole(statements.count)
    traits = statements.traits.tolist()
    entries = np.zeros(len(statements.entries))
    np.maximum.at(entries, placement.owner, statements.entries * placement.is_entered)
    heads = _whole(entries)
    bounds = statements.owner.searchsorted(np.arange(len(heads) + 1)).tolist()
    for instance, head, start, end in zip(
        placement.instances, heads, bounds, bounds[1:], strict=False
    ):
        if head or start < end:
            own, bits = positions[start:end], traits[start:end]
            counted = dict(zip(own, counts[start:end], strict=True))
            instance.add_counts(head, counted, dict(compress(zip(own, bits, strict=True), bits)))
    _add_calls(unit, placement, functions)
    is_seen = _mark_unseen(unit, placement)
    for scope, (caller, at, callee) in placement.outlined.items():
        if heads[scope]:
            caller.add_call(at, callee, heads[scope] if is_seen[scope] else 0)
    _add_values(unit, placement)
    add_splits(unit, blocks, observations, placement, outcomes)
    executed = int(unit.executions.count[unit.index].sum())
    return BuiltProfile(placement.profile, Counter({unit.producer.gcc: executed}))


def _mark_unseen(unit: UnitCode, placement: Placement) -> NDArray[np.bool_]:
    """Mark the instances in which no code is known to have run. Return the scopes with some."""
    if (ran := unit.executions.is_seen) is None:
        return np.ones(len(placement.instances), np.bool_)
    entry = unit.executions.code.index_of(unit.source.column("entry_address"))
    is_seen: NDArray[np.bool_] = (entry >= 0) & ran[entry]
    is_seen[unit.scope[ran[unit.index]]] = True
    parent = unit.source.column("parent")
    while not is_seen[callers := parent[is_seen & (parent >= 0)]].all():
        is_seen[callers] = True
    # Clones share an instance, so those that were seen have the last word.
    for scope in np.argsort(is_seen).tolist():
        placement.instances[scope].is_unseen = not is_seen[scope]
    return is_seen


def _add_calls(unit: UnitCode, placement: Placement, functions: Functions) -> None:
    """A direct call in the column of an indirect one counts among its targets, as promoted."""
    calls, instances = unit.executions.calls, placement.instances
    branches = np.flatnonzero((unit.kind >= Kind.CALL) & (unit.kind <= Kind.INDIRECT_JUMP))
    kind, row, scope = unit.kind[branches], unit.row[branches], unit.scope[branches]
    position = unit.positions(row, scope)
    expression = (scope << 32 | unit.locations(row, scope)) << 10 | unit.column[row] & 1023
    is_indirect = (kind == Kind.INDIRECT_CALL) | (kind == Kind.INDIRECT_JUMP)
    is_direct = ~is_among(expression, expression[is_indirect])
    _add_direct_calls(unit, placement, functions, branches[is_direct])
    wanted = np.flatnonzero(~is_direct)
    sites = unit.index[branches[wanted]]
    firsts, ends = calls.site.searchsorted(sites), calls.site.searchsorted(sites, "right")
    for branch, first, end in zip(wanted.tolist(), firsts.tolist(), ends.tolist(), strict=True):
        instance, at = instances[scope[branch]], int(position[branch])
        if kind[branch] == Kind.INDIRECT_CALL:
            instance.targets.setdefault(at, {})
        for callee, count in zip(
            calls.callee[first:end], _whole(calls.count[first:end]), strict=True
        ):
            if count:
                name = symbol_name(functions.names(callee)) if callee >= 0 else OTHER_TARGETS
                instance.add_target(at, name, count)


def _add_direct_calls(
    unit: UnitCode, placement: Placement, functions: Functions, branches: Indices
) -> None:
    code, sites, kind = unit.executions.code, unit.index[branches], unit.kind[branches]
    callees, counts = functions.index_at(code.target[sites]), unit.executions.count[sites]
    enters = (callees >= 0) & (functions.starts[callees] == code.target[sites])
    is_tail_call = (kind == Kind.JUMP) & (callees != code.function[sites])
    kept = enters & (counts > 0.5) & ((kind == Kind.CALL) | is_tail_call)
    if unit.executions.is_seen is not None:
        counts = counts * unit.executions.is_seen[sites]
    bodies = {function.name: function for function in placement.profile.functions}
    scopes = unit.scope[branches[kept]]
    positions = unit.positions(unit.row[branches[kept]], scopes).tolist()
    for scope, at, callee, count in zip(
        scopes.tolist(), positions, callees[kept].tolist(), _whole(counts[kept]), strict=True
    ):
        caller, aliases = placement.instances[scope], functions.names(callee)
        function = Function(name := symbol_name(aliases))
        function = bodies.get(name, function)
        is_own_rest = ".part." in aliases[0] and placement.profile.functions.get(function) is caller
        if not (is_own_rest or is_cold_part(aliases)):
            caller.add_call(at, function, count)


def _add_values(unit: UnitCode, placement: Placement) -> None:
    if not (values := unit.executions.values):
        return
    own = np.flatnonzero(np.isin(values.site, unit.index))
    at = unit.index.searchsorted(values.site[own])
    positions = unit.positions(unit.row[at], unit.scope[at]).tolist()
    bars = map(Value, values.kind[own].tolist(), values.number[own].tolist())
    for scope, position, bar, count in zip(
        unit.scope[at].tolist(), positions, bars, _whole(values.count[own]), strict=True
    ):
        if count:
            histograms = placement.instances[scope].values.setdefault(position, {})
            histograms[bar] = histograms.get(bar, 0) + count


def _whole(counts: NDArray[np.float64]) -> list[int]:
    whole: list[int] = np.rint(counts).astype(np.int64).tolist()
    return whole


def share_with_identical_code(
    profile: SourceProfile, program: Program, functions: Iterable[int]
) -> None:
    """Give each other function at the address of one of these an even share of its counts.

    Samples cannot tell which was called, and GCC would take those without counts for cold. The one
    that DWARF describes keeps all of its own, since the others may be mere aliases after all.
    """
    by_name = {function.name: function for function in profile.functions}
    groups = {frozenset(body_names(program.functions.names(index))) for index in functions}
    for names in sorted(sorted(group) for group in groups if len(group) > 1):
        counted = [by_name[name] for name in names if name in by_name]
        if len(counted) != 1:
            continue
        folded = [n for n in names if n not in by_name and program.debug_info.may_describe(n)]
        share = Instance()
        share.add(profile.functions[counted[0]])
        for instance in share.walk():
            instance.scale_own(1 / (len(folded) + 1))
            instance.is_unseen, instance.calls = True, dict.fromkeys(instance.calls, 0)
        for name in folded:
            profile.body(Function(name)).add(share)
