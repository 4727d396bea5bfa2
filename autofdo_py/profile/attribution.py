"""Attributing the executions of one program to its source, through its DWARF."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.disassembly import is_cold_part
from autofdo_py.binary.instructions import Instructions
from autofdo_py.binary.intervals import distinct
from autofdo_py.binary.program import Program
from autofdo_py.binary.source_map import SourceMap
from autofdo_py.flow.basic_blocks import ExecutedBlocks
from autofdo_py.flow.branch_stacks import Outcomes
from autofdo_py.flow.executions import Executions, add_by
from autofdo_py.profile.model import Function, SourceProfile
from autofdo_py.profile.names import body_names, symbol_name, thunk_target
from autofdo_py.profile.placement import Placement, with_local_linkage_names
from autofdo_py.profile.static_names import with_base_names
from autofdo_py.profile.tables import ProfileTables
from autofdo_py.profile.trees import tables_of, with_tables
from autofdo_py.profile.unit_code import UnitCode
from autofdo_py.profile.unit_tables import unit_tables
from autofdo_py.support.workers import map_in_workers

INSTRUCTIONS_PER_WORKER = 50_000  # fewer are done sooner than a worker starts
MAX_MISSED_SHARE = 0.01
"""If more of the execution may be in functions without samples, that does not make them cold."""


class BuiltProfile(NamedTuple):
    """A profile, and how many executed instructions it has from each GCC release."""

    profile: SourceProfile
    executed_by_release: Counter[int | None]


class DecodedUnits:
    """The units that hold some decoded functions, whose DWARF can be read before it is needed."""

    def __init__(self, program: Program, code: Instructions) -> None:
        self.program = program
        self.starts = code.address[code.starts_function]
        self.of_function = program.debug_info.units_at(self.starts)
        self.numbers: list[int] = distinct(self.of_function[self.of_function >= 0]).tolist()
        self._sources: dict[int, SourceMap] = {}

    def read_ahead(self) -> bool:
        """Read and keep one more, and say whether there was one."""
        if len(self._sources) == len(self.numbers):
            return False
        number = self.numbers[len(self._sources)]
        self._sources[number] = self.source(number)
        return True

    def source(self, number: int) -> SourceMap:
        if number in self._sources:
            return self._sources[number]
        debug_info = self.program.debug_info
        source = debug_info.read_unit(number, self.starts[self.of_function == number])
        return with_local_linkage_names(source, debug_info, number)


def build_profile(
    decoded: DecodedUnits, executions: Executions, outcomes: Outcomes, jobs: int = 1
) -> BuiltProfile:
    """Read the units that hold executed code, and no others."""
    code, program = executions.code, decoded.program
    starts, units = decoded.starts, decoded.of_function
    blocks = ExecutedBlocks.of(executions)
    ran = add_by(np.cumsum(code.starts_function) - 1, executions.count) >= 1

    def build_unit(number: int) -> tuple[ProfileTables, SourceProfile, Counter[int | None]]:
        source = decoded.source(number)
        tables, annotations, executed = ProfileTables(), SourceProfile(), Counter[int | None]()
        if source.scopes and len(source.rows):
            unit = UnitCode(source, executions)
            placement = Placement(unit, program.functions)
            tables = unit_tables(unit, placement, blocks, program.functions, outcomes)
            annotations = placement.annotations
            executed[unit.producer.gcc] = int(executions.count[unit.index].sum())
        annotations.units = {PurePath(source.name).name}
        own = starts[ran & (units == number)]
        annotations.unobserved = names_at(program, own[source.scope_at(own) < 0])
        return tables, annotations, executed

    # Code that ran is not cold for lacking DWARF, as does a method that is inlined into its thunk.
    profile = SourceProfile(unobserved=names_at(program, starts[ran & (units < 0)]))
    parts, by_release = [ProfileTables()], Counter[int | None]()
    jobs = min(jobs, len(code) // INSTRUCTIONS_PER_WORKER)
    for tables, annotations, executed in map_in_workers(build_unit, decoded.numbers, jobs):
        parts.append(tables)
        profile.add_annotations(annotations)
        by_release.update(executed)
    if executions.missed_share > MAX_MISSED_SHARE:
        profile.unobserved |= names_at(program, program.described_starts())
    tables = ProfileTables.join(parts)
    parts.clear()
    tables = replace(tables, functions=with_base_names(tables.functions, profile.definitions))
    return BuiltProfile(with_tables(profile, ProfileTables.sum(tables)), by_release)


def names_at(program: Program, starts: NDArray[np.int64]) -> set[str]:
    """The names under which GCC looks up the functions at some addresses."""
    aliases = map(program.functions.names, program.functions.index_at(starts).tolist())
    return {thunk_target(symbol_name(names)) for names in aliases if not is_cold_part(names)}


def shared_with_identical_code(
    profile: SourceProfile, program: Program, functions: Iterable[int]
) -> SourceProfile:
    """Give each other function at the address of one of these an even share of its counts.

    Samples cannot tell which was called, and GCC would take those without counts for cold. The one
    that DWARF describes keeps all of its own, since the others may be mere aliases after all.
    """
    tables = tables_of(profile)
    by_name = {function.name: row for row, function in enumerate(tables.bodies)}
    aliases = (names for names in map(program.functions.names, functions) if len(names) > 1)
    twins: list[tuple[Function, int, float]] = []
    for names in {frozenset(body_names(each)) for each in aliases}:
        counted = [by_name[name] for name in names if name in by_name]
        if len(counted) == 1:
            folded = [n for n in names if n not in by_name and program.debug_info.may_describe(n)]
            twins += [(Function(name), counted[0], 1 / (len(folded) + 1)) for name in folded]
    if not twins:
        return profile
    renamed, bodies, shares = zip(*twins, strict=True)
    copies = tables.copies(np.array(bodies))
    factors = np.append(shares, np.zeros(len(copies.instances) - len(shares)))
    copies = copies.scaled(copies.with_callers(np.add, factors))
    copies.instances.is_unseen[:], copies.calls.count[:] = 1, 0
    return with_tables(profile, ProfileTables.sum(tables, copies.with_bodies_as(renamed)))
