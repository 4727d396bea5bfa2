"""The profile of one unit: its statements, branches, calls and values, each at its instance."""

import numpy as np

from autofdo_py.binary.disassembly import is_cold_part
from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.intervals import is_among
from autofdo_py.binary.symbols import Functions
from autofdo_py.flow.basic_blocks import ExecutedBlocks
from autofdo_py.flow.branch_stacks import Outcomes
from autofdo_py.profile.columns import Column, Flags, Groups, rows_with, whole
from autofdo_py.profile.model import OTHER_TARGETS, Function
from autofdo_py.profile.names import symbol_name
from autofdo_py.profile.observations import observe_lines
from autofdo_py.profile.placement import Placement
from autofdo_py.profile.statement_counts import (
    count_splits,
    count_statements,
    without_entries_of_parts,
)
from autofdo_py.profile.tables import NO_TARGET, Calls, Counts, ProfileTables, Values
from autofdo_py.profile.unit_code import Indices, UnitCode


def unit_tables(
    unit: UnitCode,
    placement: Placement,
    blocks: ExecutedBlocks,
    functions: Functions,
    outcomes: Outcomes,
) -> ProfileTables:
    """They are neither joined nor summed."""
    observations = observe_lines(unit, blocks)
    telling = without_entries_of_parts(unit, observations, placement.is_entered)
    statements = count_statements(unit, blocks, telling, placement.owner)
    entries = np.zeros(len(statements.entries))
    np.maximum.at(entries, placement.owner, statements.entries * placement.is_entered)
    heads, is_seen = whole(entries), _seen_scopes(unit)
    targets, calls = _calls(unit, placement, functions)
    outlined = [
        (*call, heads[scope] * is_seen[scope])
        for scope, call in placement.outlined.items()
        if heads[scope]
    ]
    owners = placement.instance[statements.owner]
    return ProfileTables(
        list(placement.functions),
        placement.instances(heads, is_seen),
        Counts(owners, statements.position, whole(statements.count), statements.traits),
        count_splits(unit, blocks, observations, placement, outcomes),
        targets,
        Calls.join([calls, Calls.of_rows(outlined)]),
        _values(unit, placement),
    )


def _seen_scopes(unit: UnitCode) -> Flags:
    """The scopes in which some code is known to have run."""
    if (ran := unit.executions.is_seen) is None:
        return np.ones(len(unit.source.scopes), np.bool_)
    entry = unit.executions.code.index_of(unit.source.column("entry_address"))
    is_seen: Flags = (entry >= 0) & ran[entry]
    is_seen[unit.scope[ran[unit.index]]] = True
    parent = unit.source.column("parent")
    while not is_seen[callers := parent[is_seen & (parent >= 0)]].all():
        is_seen[callers] = True
    return is_seen


def _calls(unit: UnitCode, placement: Placement, functions: Functions) -> tuple[Calls, Calls]:
    """The targets of indirect calls, and the direct calls.

    A direct call in the column of an indirect one counts among its targets, as promoted.
    """
    branches = np.flatnonzero((unit.kind >= Kind.CALL) & (unit.kind <= Kind.INDIRECT_JUMP))
    kind, row, scope = unit.kind[branches], unit.row[branches], unit.scope[branches]
    expression = (scope << 32 | unit.locations(row, scope)) << 10 | unit.column[row] & 1023
    is_direct = ~is_among(expression, expression[kind == Kind.INDIRECT_CALL])
    # A promoted tail call is a jump. A call beside an indirect jump just shares a macro with it.
    by_jump = is_among(expression, expression[kind == Kind.INDIRECT_JUMP])
    is_direct &= (kind == Kind.CALL) | ~by_jump
    return (
        _targets(unit, placement, functions, branches[~is_direct]),
        _direct_calls(unit, placement, functions, branches[is_direct]),
    )


def _targets(
    unit: UnitCode, placement: Placement, functions: Functions, branches: Indices
) -> Calls:
    calls = unit.executions.calls
    rows, branch = rows_with(calls.site, unit.index[branches])
    counts = whole(calls.count[rows])
    seen = np.flatnonzero(counts)
    names = [
        symbol_name(functions.names(callee)) if callee >= 0 else OTHER_TARGETS
        for callee in calls.callee[rows[seen]].tolist()
    ]
    sites = branches[unit.kind[branches] == Kind.INDIRECT_CALL]
    callees = [*map(Function, names), *[NO_TARGET] * len(sites)]
    return Calls(
        *_places(unit, placement, np.append(branches[branch[seen]], sites)),
        np.array([placement.functions[callee] for callee in callees], np.int64),
        np.append(counts[seen], 0 * sites),
    )


def _direct_calls(
    unit: UnitCode, placement: Placement, functions: Functions, branches: Indices
) -> Calls:
    code, sites, kind = unit.executions.code, unit.index[branches], unit.kind[branches]
    callees, counts = functions.index_at(code.target[sites]), unit.executions.count[sites]
    enters = (callees >= 0) & (functions.starts[callees] == code.target[sites])
    is_tail_call = (kind == Kind.JUMP) & (callees != code.function[sites])
    kept = enters & (counts > 0.5) & ((kind == Kind.CALL) | is_tail_call)
    if unit.executions.is_seen is not None:
        counts = counts * unit.executions.is_seen[sites]
    bodies = {function.name: function for function in placement.bodies}
    same, described = Groups(callees[kept]), []
    for aliases in map(functions.names, callees[kept][same.first].tolist()):
        function = bodies.get(name := symbol_name(aliases)) or Function(name)
        split_from = placement.bodies.get(function, -1) if ".part." in aliases[0] else -1
        described.append((placement.functions[function], split_from, is_cold_part(aliases)))
    number, head, is_cold = np.array(described, np.int64).reshape(-1, 3)[same.of_row].T
    calls = Calls(*_places(unit, placement, branches[kept]), number, whole(counts[kept]))
    # A jump to the function's own cold part, or a call of its own split-off rest, leaves nothing.
    return calls.take((calls.instance != head) & (is_cold == 0))


def _values(unit: UnitCode, placement: Placement) -> Values:
    if not (values := unit.executions.values):
        return Values.of_rows()
    own = np.flatnonzero(is_among(values.site, unit.index) & (whole(values.count) > 0))
    instance, position = _places(unit, placement, unit.index.searchsorted(values.site[own]))
    kind, number = values.kind[own].astype(np.int64), values.number[own].astype(np.int64)
    return Values(instance, position, kind, number, whole(values.count[own]))


def _places(unit: UnitCode, placement: Placement, at: Indices) -> tuple[Column, Column]:
    """The instance and position of some of the unit's instructions."""
    return placement.instance[unit.scope[at]], unit.positions(unit.row[at], unit.scope[at])
