"""Where each function's statements stand, by which two builds show whether it was edited."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import PurePath

import numpy as np

from autofdo_py.binary.program import Program
from autofdo_py.binary.source_map import LINE_BITS, Scope, SourceMap
from autofdo_py.profile.model import Function
from autofdo_py.profile.names import body_names, original_name, standalone_name

Outline = set[tuple[int, int]]
"""The line, counted from the function's name, and the column of each statement."""


class Outlines:
    """The outlines of some of a build's functions, and of all that is inlined into them."""

    def __init__(self, program: Program, names: Collection[str]) -> None:
        self._outlines: dict[Function, Outline] = defaultdict(set)
        functions = program.functions
        wanted = [i for i in range(len(functions)) if any(n in names for n in _names(program, i))]
        starts = functions.starts[wanted]
        units = program.debug_info.units_at(starts)
        for unit in set(units.tolist()) - {-1}:
            self._add(program, program.debug_info.read_unit(unit, starts[units == unit]))

    def of(self, function: Function) -> Outline | None:
        """None if the function is not among them."""
        return self._outlines.get(Function(standalone_name(function.name), function.file))

    def agree_on(self, function: Function, other: "Outlines") -> bool:
        """Whether both have the function, with its statements in the same places.

        One may have fewer, since each build optimises different ones away. An edit moves some,
        or, if it only adds to a run of like statements, at least the last.
        """
        ours, theirs = self.of(function), other.of(function)
        if not (ours and theirs):
            return ours is not None and ours == theirs
        return max(ours) == max(theirs) and (ours <= theirs or theirs <= ours)

    def _add(self, program: Program, source: SourceMap) -> None:
        statements = _statements_by_declaration(source)
        for scope in source.scopes:
            for function in _known_as(scope, source, program):
                self._outlines[function] |= statements[scope.declared_at]


def _names(program: Program, index: int) -> set[str]:
    return set(map(standalone_name, body_names(program.functions.names(index))))


def _known_as(scope: Scope, source: SourceMap, program: Program) -> Iterator[Function]:
    """Every key that a profile may have for a scope's function, or for those folded into it."""
    file = "" if scope.external else PurePath(source.files[scope.decl_file]).name
    yield Function(standalone_name(original_name(scope.linkage_name or scope.name)), file)
    if scope.parent < 0 and (index := program.functions.index_at([scope.entry_address])[0]) >= 0:
        names = _names(program, int(index))
        yield from (Function(name, file) for name in names)
        yield from (Function(name) for name in names if len(names) > 1)


def _is_local(scope: Scope) -> bool:
    """A lambda or a member of a local class, after which the text of the outer function goes on."""
    mangled = scope.linkage_name
    return mangled.startswith("_ZZ") if mangled else scope.name.startswith("operator()")


def _statements_by_declaration(source: SourceMap) -> dict[int, Outline]:
    """Give each statement to the function declared last before it, wherever its code has gone."""
    rows = source.rows
    marked = rows.is_stmt & (rows.line > 0)
    places, columns = rows.place[marked], rows.column[marked]
    statements: dict[int, Outline] = defaultdict(set)
    every = {scope.declared_at for scope in source.scopes}
    outer = {scope.declared_at for scope in source.scopes if not _is_local(scope)}
    for declarations in {frozenset(every), frozenset(outer)}:
        starts = np.array([-1, *sorted(declarations)])
        owners = starts[starts.searchsorted(places, "right") - 1]
        found = np.stack([owners, places - owners, columns], axis=1)
        # The line of the name has a mark only where the function is inlined.
        in_body = (owners >> LINE_BITS == places >> LINE_BITS) & (places > owners)
        for owner, line, column in found[in_body].tolist():
            statements[owner].add((line, column))
    return statements
