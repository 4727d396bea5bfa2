"""Giving each DWARF scope its linkage name and its place in the profile's tree."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from autofdo_py.binary.debug_info import DebugInfo
from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.source_map import Scope, SourceMap
from autofdo_py.binary.symbols import Functions
from autofdo_py.profile.model import (
    COLUMN_SHIFT,
    LINE_SHIFT,
    MAX_COLUMN,
    Definition,
    Function,
    Instance,
    Position,
    SourceProfile,
)
from autofdo_py.profile.names import C_SUFFIXES, original_name, standalone_name, symbol_name
from autofdo_py.profile.unit_code import UnitCode

_UNIT_SUFFIXES = ".c", ".cc", ".cpp", ".cxx", ".C"


class Placement:
    """A unit's profile, still without counts, and columns by scope that lead into it.

    A static function goes by the base name of its file or, if it is `ambiguous`, by the whole path.
    """

    def __init__(
        self, unit: UnitCode, functions: Functions, ambiguous: Collection[Definition]
    ) -> None:
        self.profile = SourceProfile()
        self.instances: list[Instance] = []
        self.is_entered: list[bool] = []
        """False for the split-off rest of a function, whose entries its head has counted."""
        self.outlined: dict[int, tuple[Instance, Position, Function]] = {}
        """By scope, the inlined calls whose counts go to the callee's own body."""

        scopes, files = unit.source.scopes, unit.source.files
        names = ScopeNames(scopes, functions)
        split_heads = _heads_of_split_functions(unit, functions)
        source = unit.source
        offsets = source.column("call_line") - unit.decl_line[source.column("parent")] & 0xFFFF
        calls = source.column("call_column").clip(max=MAX_COLUMN) << COLUMN_SHIFT
        calls |= offsets << LINE_SHIFT | unit.producer.line_block(
            source.column("call_discriminator")
        )
        defined = set()
        for index, (scope, call) in enumerate(zip(scopes, calls.tolist(), strict=True)):
            name = names.name(index)
            file = "" if scope.external else files[scope.decl_file]
            if not (ambiguous and (standalone_name(name), file, scope.decl_line) in ambiguous):
                file = file.rpartition("/")[2]
            is_rest = scope.parent >= 0 and is_inlined_rest(scope, scopes[scope.parent])
            if is_rest:
                instance = self.instances[scope.parent]
            elif scope.parent < 0 or index in split_heads:
                instance = self.profile.body(function := _function(standalone_name(name), file))
                is_rest = names.is_part(index)
                if scope.parent >= 0:
                    self.outlined[index] = self.instances[scope.parent], call, function
            else:
                instance = self.instances[scope.parent].callee(call, _function(name, file))
            instance.line = max(instance.line, scope.decl_line)
            self.instances.append(instance)
            if _has_asm_label(scope, files[scope.decl_file]):
                self.profile.asm_labels.add(name)
            defined.add((name, scope.decl_file, scope.decl_line))
            self.is_entered.append(not is_rest)
        self.profile.definitions = {
            Definition(standalone_name(name), files[file], line)
            for name, file, line in defined
            if file and 0 < line < 1 << 32
        }
        self.profile.versioned = names.versioned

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


def ambiguous_definitions(units: Iterable[SourceProfile]) -> set[Definition]:
    """Those of different functions that share their name and the base name of their file."""
    found: dict[tuple[str, str], set[Definition]] = defaultdict(set)
    for each in set[Definition]().union(*(unit.definitions for unit in units)):
        found[each.name, each.path.rpartition("/")[2]].add(each)
    return {
        each for same in found.values() if len(same) > 1 and not _is_one_file(same) for each in same
    }


def _is_one_file(definitions: Collection[Definition]) -> bool:
    """Whether definitions of one name, in files of one base name, are all in the same file.

    A header may be reached by several paths, through links or as an installed copy.
    """
    paths = {each.path for each in definitions}
    if len(paths) > 1 and min(paths).endswith(_UNIT_SUFFIXES):
        return False
    lines = [{each.line for each in definitions if each.path == path} for path in paths]
    return bool(set.intersection(*lines))


class ScopeNames:
    """The function that each scope of a unit belongs to, by its name before any cloning."""

    def __init__(self, scopes: list[Scope], functions: Functions) -> None:
        self._scopes = scopes
        self._symbols = _symbols_of_subprograms(scopes, functions)
        self._names = {
            i: symbol_name(aliases, _dwarf_name(scopes[i])) for i, aliases in self._symbols.items()
        }
        # GCC gives a static C++ function no linkage name, but its symbol has one.
        self._by_declaration = {_declaration(scopes[i]): name for i, name in self._names.items()}

    def name(self, index: int) -> str:
        scope = self._scopes[index]
        return self._names.get(index) or original_name(
            scope.linkage_name or self._by_declaration.get(_declaration(scope), scope.name)
        )

    @property
    def versioned(self) -> set[str]:
        """The subprograms that also have a symbol such as `api@@V1`."""
        return {self._names[i] for i, aliases in self._symbols.items() if "@" in "".join(aliases)}

    def is_part(self, index: int) -> bool:
        """Whether a scope is the split-off rest of a function."""
        return any(".part." in alias for alias in self._symbols.get(index, ()))


def _symbols_of_subprograms(scopes: list[Scope], functions: Functions) -> dict[int, list[str]]:
    roots = [index for index, scope in enumerate(scopes) if scope.parent < 0]
    found = functions.index_at([scopes[index].entry_address for index in roots]).tolist()
    return {i: functions.names(each) for i, each in zip(roots, found, strict=True) if each >= 0}


def is_inlined_rest(scope: Scope, parent: Scope) -> bool:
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
    for callee in set(callees[leaving].tolist()):
        whole, is_part, _ = functions.names(callee)[0].partition(".part.")
        for index in scopes[leaving & (callees == callee)].tolist() if is_part else ():
            if _is_named(whole, unit.source.scopes[index]):
                heads.add(index)
    return heads


def _has_asm_label(scope: Scope, path: str) -> bool:
    """In C and C++, only a label gives a linkage name that is not mangled, or under LTO
    the suffix of a clone."""
    name = scope.linkage_name
    is_plain = name[:2] not in ("", "_Z") and not name.startswith(f"{scope.name}.")
    return is_plain and PurePath(path).suffix.lower() in C_SUFFIXES


def _is_named(symbol: str, scope: Scope) -> bool:
    mangled = not scope.linkage_name and symbol.startswith("_Z")
    own = standalone_name(_dwarf_name(scope))
    return f"{len(own)}{own}" in symbol if mangled else original_name(symbol) == own


_function = functools.lru_cache(maxsize=4096)(Function)


def _dwarf_name(scope: Scope) -> str:
    return original_name(scope.linkage_name or scope.name)


def _declaration(scope: Scope) -> tuple[str, int, int]:
    return scope.name, scope.decl_file, scope.decl_line


def with_local_linkage_names(source: SourceMap, debug_info: DebugInfo, unit: int) -> SourceMap:
    """Rebuild their linkage names, or the `run` of one local class would get that of another's.

    Rebuilding is slow, and GCC finds a function by its plain name if no other has it.
    """
    by_name: dict[str, dict[tuple[int, int], Scope]] = defaultdict(dict)
    for scope in source.scopes:
        if scope.parent >= 0 and not (scope.linkage_name or scope.external):
            by_name[scope.name][scope.decl_file, scope.decl_line] = scope
    clashing = [scope for each in by_name.values() if len(each) > 1 for scope in each.values()]
    if not clashing:
        return source
    rebuilt = dict(zip(map(_key, clashing), debug_info.rebuilt_names(unit, clashing), strict=True))
    scopes = [
        scope._replace(linkage_name=name) if (name := rebuilt.get(_key(scope))) else scope
        for scope in source.scopes
    ]
    return replace(source, scopes=scopes)


def _key(scope: Scope) -> tuple[str, str, int, int]:
    return scope.name, scope.linkage_name, scope.decl_file, scope.decl_line
