"""Giving each DWARF scope its linkage name and its place in the profile's tree."""

import functools
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from pathlib import PurePath

import numpy as np

from autofdo_py.binary.debug_info import DebugInfo
from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.source_map import Scope, SourceMap
from autofdo_py.binary.symbols import Functions
from autofdo_py.profile.columns import Column, Flags, Groups, reduce_by
from autofdo_py.profile.model import (
    COLUMN_SHIFT,
    LINE_SHIFT,
    MAX_COLUMN,
    Definition,
    Function,
    Position,
    SourceProfile,
)
from autofdo_py.profile.names import C_SUFFIXES, original_name, standalone_name, symbol_name
from autofdo_py.profile.tables import STANDS_ALONE, FunctionNumbers, Instances
from autofdo_py.profile.unit_code import UnitCode

_DECLARATION = attrgetter("name", "linkage_name", "decl_file", "decl_line", "external")


class Placement:
    """A unit's instances, still without counts, and columns by scope that lead to them.

    Static functions have the whole paths of their files.
    """

    def __init__(self, unit: UnitCode, functions: Functions) -> None:
        self._source = source = unit.source
        self._names = ScopeNames(source.scopes, functions)
        self.annotations = SourceProfile(versioned=self._names.versioned)
        self.functions = FunctionNumbers()
        self.bodies: dict[Function, int] = {}
        """The instance of each function that stands alone."""
        self.is_entered: list[bool] = []
        """False for the split-off rest of a function, whose entries its head has counted."""
        self.outlined: dict[int, tuple[int, Position, int]] = {}
        """By scope, the caller, position and function of each inlined call whose counts go to the
        callee's own body."""

        scopes, split_heads = source.scopes, _heads_of_split_functions(unit, functions)
        declared = functools.cache(self._declare)
        first_alike: dict[tuple[object, ...], int] = {}
        stacks: dict[tuple[int, Position, int], int] = {}
        instances: list[int] = []
        clones: list[int] = []
        for index, (scope, call) in enumerate(zip(scopes, _call_positions(unit), strict=True)):
            parent = scope.parent
            stands_alone = parent < 0 or index in split_heads
            is_rest = parent >= 0 and is_inlined_rest(scope, scopes[parent])
            # Inlined calls are named by their declaration alone, and subprograms by their symbol.
            alike = index if parent < 0 else first_alike.setdefault(_DECLARATION(scope), index)
            function = declared(alike)
            if is_rest:
                instance = instances[parent]
            elif stands_alone:
                function = Function(standalone_name(function.name), function.file)
                number = self.functions[function]
                instance = stacks.setdefault((STANDS_ALONE, 0, number), len(stacks))
                self.bodies[function] = instance
                is_rest = self._names.is_part(index)
                if parent >= 0:
                    self.outlined[index] = instances[parent], call, number
            else:
                stack = instances[parent], call, self.functions[function]
                instance = stacks.setdefault(stack, len(stacks))
            instances.append(instance)
            clones.append(index if stands_alone else clones[parent])
            self.is_entered.append(not is_rest)

        self.instance: Column = np.array(instances)
        same = Groups(self.instance, np.array(clones))
        self.owner = same.first[same.of_row]
        """The first scope with the same instance in the same clone; clones are counted apart."""
        self._stacks = np.fromiter(chain.from_iterable(stacks), np.int64).reshape(-1, 3).T

    def instances(self, entries: Column, is_seen: Flags) -> Instances:
        """The instances, given how often each scope was entered, and which are known to run."""
        caller, position, function = self._stacks
        line = reduce_by(np.maximum, self.instance, self._source.column("decl_line"), len(caller))
        head = reduce_by(np.add, self.instance, entries, len(caller))
        is_unseen = np.ones(len(caller), np.int64)
        is_unseen[self.instance[is_seen]] = 0
        return Instances(caller, position, function, line, head, is_unseen)

    def _declare(self, index: int) -> Function:
        """The function of a scope. Its definition and label are noted."""
        scope, name = self._source.scopes[index], self._names.name(index)
        path = self._source.files[scope.decl_file]
        if _has_asm_label(scope, path):
            self.annotations.asm_labels.add(name)
        if scope.decl_file and 0 < scope.decl_line < 1 << 32:
            self.annotations.definitions.add(
                Definition(standalone_name(name), path, scope.decl_line)
            )
        return Function(name, "" if scope.external else path)


def _call_positions(unit: UnitCode) -> list[Position]:
    source = unit.source
    offsets = source.column("call_line") - unit.decl_line[source.column("parent")] & 0xFFFF
    calls = source.column("call_column").clip(max=MAX_COLUMN) << COLUMN_SHIFT
    calls |= offsets << LINE_SHIFT | unit.producer.line_block(source.column("call_discriminator"))
    positions: list[Position] = calls.tolist()
    return positions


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
