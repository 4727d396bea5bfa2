"""Building the source profile of one program from its executions and its DWARF."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.program import Program
from autofdo_py.binary.source_map import Scope, SourceMap
from autofdo_py.flow.executions import Executions
from autofdo_py.profile.line_counts import X, Blocks, LineCounter, instructions_in
from autofdo_py.profile.model import LINE_SHIFT, OTHER_TARGETS, Function, Instance, SourceProfile
from autofdo_py.profile.names import original_name, standalone_name, symbol_name
from autofdo_py.profile.producer import gcc_release, unpack_discriminators
from autofdo_py.workers import map_in_workers

INSTRUCTIONS_PER_WORKER = 50_000  # less is done sooner than a worker starts


@dataclass
class BuiltProfile:
    """A profile, and how many executed instructions it has from each GCC release."""

    profile: SourceProfile = field(default_factory=SourceProfile)
    executed_by_release: Counter[int | None] = field(default_factory=Counter)

    def absorb(self, other: "BuiltProfile") -> None:
        self.profile.absorb(other.profile)
        self.executed_by_release.update(other.executed_by_release)


def build_profile(program: Program, executions: Executions, jobs: int = 1) -> BuiltProfile:
    """Read the units that hold executed code, and no others."""
    code = executions.code
    starts = code.address[code.starts_function]
    units = program.debug_info.units_at(starts)
    blocks = Blocks.of(executions)

    def build_unit(unit: int) -> BuiltProfile:
        source = program.debug_info.read_unit(unit, starts[units == unit])
        if not (source.scopes and len(source.rows)):
            return BuiltProfile()
        return _UnitBuilder(program, executions, source).build(blocks)

    built = BuiltProfile()
    jobs = min(jobs, len(code) // INSTRUCTIONS_PER_WORKER)
    for part in map_in_workers(build_unit, np.unique(units[units >= 0]).tolist(), jobs):
        built.absorb(part)
    return built


class _UnitBuilder:
    def __init__(self, program: Program, executions: Executions, source: SourceMap) -> None:
        self._functions = program.functions
        self._executions = executions
        self._source = source
        self._release = gcc_release(source.producer)
        self._instructions = instructions_in(source, executions)
        self._profile = SourceProfile()

    def build(self, blocks: Blocks) -> BuiltProfile:
        counter = LineCounter(self._source, self._release, self._executions, blocks)
        instances, is_continuation = self._place_scopes()
        # Each clone is counted by itself, and then they add up.
        numbers: dict[tuple[int, int], int] = {}
        roots: list[int] = []
        for index, scope in enumerate(self._source.scopes):
            roots.append(index if scope.parent < 0 else roots[scope.parent])
        instance_of_scope = np.array(
            [numbers.setdefault((id(i), roots[s]), s) for s, i in enumerate(instances)]
        )
        owners, locations, counts, entries = counter.count(instance_of_scope)
        bounds = owners.searchsorted(np.arange(len(instances) + 1)).tolist()
        pairs = list(zip(locations.tolist(), _whole(counts), strict=True))
        heads = _whole(self._entries(entries))
        for index, instance in enumerate(instances):
            head = 0 if is_continuation[index] else heads[index]
            instance.add_own(Instance(head, dict(pairs[bounds[index] : bounds[index + 1]])))
        self._add_call_targets(counter, instances)
        executed = int(self._executions.count[self._instructions].sum())
        return BuiltProfile(self._profile, Counter({self._release: executed}))

    def _place_scopes(self) -> tuple[list[Instance], list[bool]]:
        """Give each scope its instance, and say whether it is the rest of a split function."""
        scopes = self._source.scopes
        calls = np.array([scope.call_discriminator for scope in scopes])
        call_blocks = unpack_discriminators(calls, self._release)[0].tolist()
        symbols = self._root_symbols()
        # GCC gives a static C++ function no linkage name, but its symbol has one.
        names = {
            _declaration(scopes[index]): symbol_name(aliases, _described_name(scopes[index]))
            for index, aliases in symbols.items()
        }
        heads_of_split = self._heads_of_split_functions()
        instances: list[Instance] = []
        is_continuation = []
        for index, scope in enumerate(scopes):
            if index in symbols:
                name = symbol_name(symbols[index], _described_name(scope))
            else:
                name = original_name(
                    scope.linkage_name or names.get(_declaration(scope), scope.name)
                )
            function = Function(name, "" if scope.external else self._file_name(scope.decl_file))
            continues = self._is_inlined_rest(scope)
            if continues:
                instance = instances[scope.parent]
            elif scope.parent < 0 or index in heads_of_split:
                instance = self._profile.body(function._replace(name=standalone_name(name)))
                continues = any(".part." in alias for alias in symbols.get(index, ()))
            else:
                offset = scope.call_line - scopes[scope.parent].decl_line & 0xFFFF
                location = offset << LINE_SHIFT | call_blocks[index]
                instance = instances[scope.parent].callee(location, function)
            instances.append(instance)
            is_continuation.append(continues)
        return instances, is_continuation

    def _root_symbols(self) -> dict[int, list[str]]:
        roots = [(i, s.entry_address) for i, s in enumerate(self._source.scopes) if s.parent < 0]
        functions = self._functions.index_at([address for _, address in roots]).tolist()
        return {
            index: self._functions.names(function)
            for (index, _), function in zip(roots, functions, strict=True)
            if function >= 0
        }

    def _is_inlined_rest(self, scope: Scope) -> bool:
        """GCC can split off the rest of a function and later inline it back, as if recursively."""
        parent = self._source.scopes[scope.parent]
        return (
            scope.parent >= 0
            and _declaration(scope) == _declaration(parent)
            and scope.call_line in (0, parent.decl_line)
        )

    def _heads_of_split_functions(self) -> set[int]:
        """Inlined scopes that call their own `.part` clone.

        With a profile GCC splits later. It would inline the whole function here and find counts for
        only its head, so these counts go to the function's own body.
        """
        code, source = self._executions.code, self._source
        calls = self._instructions[np.isin(code.kind[self._instructions], (Kind.CALL, Kind.JUMP))]
        callees = self._functions.index_at(code.target[calls])
        leaving = (callees >= 0) & (callees != code.function[calls])
        calls, callees = calls[leaving], callees[leaving]
        heads = set()
        for callee in np.unique(callees).tolist():
            whole, is_part, _ = self._functions.names(callee)[0].partition(".part.")
            if not is_part or "nosplit" in X:
                continue
            for index in source.scope_at(code.address[calls[callees == callee]]).tolist():
                scope = source.scopes[index]
                if index >= 0 and (scope.linkage_name or scope.name) in whole:
                    heads.add(index)
        return heads

    def _entries(self, by_marker: NDArray[np.float64]) -> NDArray[np.float64]:
        scopes, executions = self._source.scopes, self._executions
        first = executions.code.index_of(np.array([scope.entry_address for scope in scopes]))
        is_root = np.array([scope.parent < 0 for scope in scopes])
        return np.where(is_root, executions.entries[first] * (first >= 0), by_marker)

    def _add_call_targets(self, counter: LineCounter, instances: list[Instance]) -> None:
        """Direct calls count only beside an indirect one, of which they are the promoted part."""
        source, code, calls = self._source, self._executions.code, self._executions.calls
        mine = np.flatnonzero(np.isin(calls.site, self._instructions))
        kinds = code.kind[self._instructions]
        indirect = self._instructions[(kinds == Kind.INDIRECT_CALL) | (kinds == Kind.INDIRECT_JUMP)]
        addresses = code.address[np.concatenate([calls.site[mine], indirect])]
        rows, scopes = source.row_at(addresses), source.scope_at(addresses)
        locations = counter.locations(rows, scopes)
        places = (scopes << 32 | locations) * 1024 + source.rows.column[rows] % 1024
        wanted = np.isin(places, places[len(mine) :]) & (rows >= 0) & (scopes >= 0)
        for index in np.flatnonzero(wanted[: len(mine)]).tolist():
            callee = calls.callee[mine[index]]
            name = symbol_name(self._functions.names(callee)) if callee >= 0 else OTHER_TARGETS
            count = max(1, round(calls.count[mine[index]]))
            instances[scopes[index]].add_target(int(locations[index]), name, count)

    def _file_name(self, file: int) -> str:
        return _base_name(self._source.files[file])


@functools.lru_cache(maxsize=1024)
def _base_name(path: str) -> str:
    return PurePath(path).name


def _described_name(scope: Scope) -> str:
    return original_name(scope.linkage_name or scope.name)


def _declaration(scope: Scope) -> tuple[str, int, int]:
    return scope.name, scope.decl_file, scope.decl_line


def _whole(counts: NDArray[np.float64]) -> list[int]:
    whole: list[int] = np.rint(counts).astype(np.int64).tolist()
    return whole
