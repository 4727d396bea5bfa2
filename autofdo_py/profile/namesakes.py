"""Telling apart inlined C++ functions to which GCC's DWARF gives the same plain name."""

from collections import defaultdict
from dataclasses import replace

from autofdo_py.binary.debug_info import DebugInfo
from autofdo_py.binary.source_map import Scope, SourceMap


def name_namesakes(source: SourceMap, debug_info: DebugInfo, unit: int) -> SourceMap:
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
