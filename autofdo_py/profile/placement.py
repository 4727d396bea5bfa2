"""Giving each DWARF scope its place in the profile's tree."""

import functools
from pathlib import PurePath

import numpy as np

from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.source_map import Scope
from autofdo_py.binary.symbols import Functions
from autofdo_py.profile.model import LINE_SHIFT, Function, Instance, SourceProfile
from autofdo_py.profile.names import original_name, standalone_name, symbol_name
from autofdo_py.profile.unit_code import UnitCode


class Placement:
    """A unit's profile, still without counts, and columns by scope that lead into it."""

    def __init__(self, unit: UnitCode, functions: Functions) -> None:
        self.profile = SourceProfile()
        self.instances: list[Instance] = []
        self.is_entered: list[bool] = []
        """False for the split-off rest of a function, whose entries its head has counted."""

        scopes, files = unit.source.scopes, unit.source.files
        symbols = _symbols_of_subprograms(scopes, functions)
        names = {i: symbol_name(aliases, _dwarf_name(scopes[i])) for i, aliases in symbols.items()}
        # GCC gives a static C++ function no linkage name, but its symbol has one.
        by_declaration = {_declaration(scopes[index]): name for index, name in names.items()}
        split_heads = _heads_of_split_functions(unit, functions)
        call_blocks = unit.producer.line_block(np.array([s.call_discriminator for s in scopes]))
        for index, (scope, call_block) in enumerate(zip(scopes, call_blocks.tolist(), strict=True)):
            name = names.get(index) or original_name(
                scope.linkage_name or by_declaration.get(_declaration(scope), scope.name)
            )
            file = "" if scope.external else files[scope.decl_file]
            is_rest = scope.parent >= 0 and _is_inlined_rest(scope, scopes[scope.parent])
            if is_rest:
                instance = self.instances[scope.parent]
            elif scope.parent < 0 or index in split_heads:
                instance = self.profile.body(_function(standalone_name(name), file))
                is_rest = any(".part." in alias for alias in symbols.get(index, ()))
            else:
                offset = scope.call_line - scopes[scope.parent].decl_line & 0xFFFF
                call = offset << LINE_SHIFT | call_block
                instance = self.instances[scope.parent].callee(call, _function(name, file))
            self.instances.append(instance)
            self.is_entered.append(not is_rest)

        clones: list[int] = []
        for index, scope in enumerate(scopes):
            clones.append(
                index if scope.parent < 0 or index in split_heads else clones[scope.parent]
            )
        firsts: dict[tuple[int, int], int] = {}
        self.owner = np.array(
            [firsts.setdefault((id(each), clones[i]), i) for i, each in enumerate(self.instances)]
        )
        """The first scope with the same instance in the same clone; clones are counted apart."""


def _symbols_of_subprograms(scopes: list[Scope], functions: Functions) -> dict[int, list[str]]:
    roots = [index for index, scope in enumerate(scopes) if scope.parent < 0]
    found = functions.index_at([scopes[index].entry_address for index in roots]).tolist()
    return {i: functions.names(each) for i, each in zip(roots, found, strict=True) if each >= 0}


def _is_inlined_rest(scope: Scope, parent: Scope) -> bool:
    """GCC can split off the rest of a function and later inline it back, as if recursively."""
    return scope.call_line in (0, parent.decl_line) and _declaration(scope) == _declaration(parent)


def _heads_of_split_functions(unit: UnitCode, functions: Functions) -> set[int]:
    """Inlined scopes that call their own `.part` clone.

    With a profile GCC splits later. It would inline the whole function here and find counts for
    only its head, so these counts go to the function's own body.
    """
    code = unit.executions.code
    direct = (unit.kind == Kind.CALL) | (unit.kind == Kind.JUMP)
    sites, scopes = unit.index[direct], unit.scope[direct]
    callees = functions.index_at(code.target[sites])
    leaving = (callees >= 0) & (callees != code.function[sites])
    heads = set()
    for callee in np.unique(callees[leaving]).tolist():
        whole, is_part, _ = functions.names(callee)[0].partition(".part.")
        for index in scopes[leaving & (callees == callee)].tolist() if is_part else ():
            if _is_named(whole, unit.source.scopes[index]):
                heads.add(index)
    return heads


def _is_named(symbol: str, scope: Scope) -> bool:
    mangled = not scope.linkage_name and symbol.startswith("_Z")
    own = standalone_name(_dwarf_name(scope))
    return f"{len(own)}{own}" in symbol if mangled else original_name(symbol) == own


@functools.lru_cache(maxsize=4096)
def _function(name: str, path: str) -> Function:
    return Function(name, PurePath(path).name)


def _dwarf_name(scope: Scope) -> str:
    return original_name(scope.linkage_name or scope.name)


def _declaration(scope: Scope) -> tuple[str, int, int]:
    return scope.name, scope.decl_file, scope.decl_line
