"""Today's source, as the debug information of a build shows it. No code is decoded."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.program import Program
from autofdo_py.profile.attribution import names_at
from autofdo_py.profile.columns import Groups
from autofdo_py.profile.model import SourceProfile
from autofdo_py.profile.names import body_names, original_name, symbol_name
from autofdo_py.profile.placement import ScopeNames, is_inlined_rest, with_local_linkage_names
from autofdo_py.profile.stale.matching import MatchedProfile, match_profile
from autofdo_py.profile.stale.source import (
    CODE,
    INLINED,
    MARKER,
    Body,
    Declaration,
    Part,
    Source,
    Statement,
)
from autofdo_py.support.workers import default_jobs


class Builds:
    """Some binaries of one version of the source, which need not have run, to match profiles to."""

    def __init__(self, *programs: Program, jobs: int | None = None) -> None:
        self._programs = programs
        units = [part for each in programs for part in _units(each)]
        self._source = Source(units, jobs=jobs or default_jobs())

    def match(self, profile: SourceProfile, has_run: bool = False) -> MatchedProfile:
        """Any function without counts may be new and hot, unless samples of these builds tell."""
        matched = match_profile(profile, self._source)
        unknown = matched.profile.unobserved | {function.name for function, _ in matched.rewritten}
        if not has_run:
            unknown = unknown.union(*(names_at(p, p.described_starts()) for p in self._programs))
        return replace(matched, profile=replace(matched.profile, unobserved=unknown))


def _units(program: Program) -> Iterator[Part]:
    functions, disassembler = program.functions, Disassembler(program)
    units = program.debug_info.units_at(functions.starts)
    members = defaultdict(list)
    for index in np.flatnonzero(units >= 0).tolist():
        members[int(units[index])].append(index)
    for unit, own in sorted(members.items()):
        names = {original_name(name) for index in own for name in functions.names(index)}
        yield Part(names, functools.partial(_bodies, disassembler, unit, functions.starts[own]))


def _bodies(disassembler: Disassembler, unit: int, starts: NDArray[np.int64]) -> Iterator[Body]:
    program = disassembler.program
    source = program.debug_info.read_unit(unit, starts)
    if not (source.scopes and len(source.rows)):
        return
    source = with_local_linkage_names(source, program.debug_info, unit)
    scopes, rows, functions = source.scopes, source.rows, program.functions
    names, paths = ScopeNames(scopes, functions), list(map(os.path.normpath, source.files))
    roots: list[int] = []
    declarations = defaultdict(list)
    statements: dict[int, list[tuple[str, int, int, int, str]]] = defaultdict(list)
    for index, scope in enumerate(scopes):
        roots.append(root := index if scope.parent < 0 else roots[scope.parent])
        own = Declaration(
            names.name(index), paths[scope.decl_file], scope.decl_line, scope.external
        )
        declarations[root].append(own)
        if scope.parent < 0:
            # Of identical functions that were folded into one, DWARF describes only the first.
            symbol = int(functions.index_at([scope.entry_address])[0])
            twins = body_names(functions.names(symbol)) - {own.name} if symbol >= 0 else ()
            declarations[root] += [Declaration(name, *own[1:3], True) for name in sorted(twins)]
        elif not is_inlined_rest(scope, scopes[scope.parent]):
            call = paths[scope.call_file], scope.call_line, scope.call_column
            statements[root].append(Statement(*call, CODE | INLINED, own.name))

    scope_of_row = source.scope_at(rows.address)
    kind = MARKER * rows.is_stmt | CODE * (rows.end > rows.address)
    known = np.flatnonzero((scope_of_row >= 0) & (rows.line > 0) & (kind > 0))
    keys = np.array(roots)[scope_of_row], rows.file, rows.line, rows.column
    places = Groups(*(key[known] for key in keys))
    hosts, files, lines, columns = (key[known[places.first]].tolist() for key in keys)
    kinds = places.reduce(np.bitwise_or, kind[known]).tolist()
    for root, file, line, column, bits in zip(hosts, files, lines, columns, kinds, strict=True):
        statements[root].append((paths[file], line, column, bits, ""))
    sites, callees = disassembler.possible_calls(functions.index_at(starts))
    for row, scope, callee in zip(
        source.row_at(sites).tolist(),
        source.scope_at(sites).tolist(),
        callees.tolist(),
        strict=True,
    ):
        if min(row, scope) >= 0:
            call = paths[rows.file[row]], int(rows.line[row]), int(rows.column[row])
            statements[roots[scope]].append(
                Statement(*call, CODE, symbol_name(functions.names(callee)))
            )
    for root, declared in declarations.items():
        yield Body(declared, statements[root])
