"""Today's source of one unit, as GCC's graphs show it, for matching a profile to it."""

import functools
from collections.abc import Iterator

from autofdo_py.backends.gcda.graphs import Graph
from autofdo_py.profile.stale.source import (
    BRANCH,
    CODE,
    MARKER,
    Body,
    Declaration,
    Part,
    Source,
    Statement,
    is_no_header,
)
from autofdo_py.support.paths import base_name

_INLINE_ENTRY = "# DEBUG INLINE_ENTRY "


def source_of(graphs: list[Graph]) -> Source:
    """A header's functions may be missing only because this unit does not use them."""
    own = set(filter(is_no_header, {base_name(graph.notes.path) for graph in graphs}))
    parts = [Part({each.notes.linkage_name}, functools.partial(_body, each)) for each in graphs]
    return Source(parts, own)


def _body(graph: Graph) -> Iterator[Body]:
    """A graph does not say which functions are static."""
    declarations = [Declaration(graph.notes.linkage_name, graph.notes.path, graph.notes.line, True)]
    statements: dict[Statement, None] = {}
    before = Statement(graph.notes.path, graph.notes.line, 0, 0)
    for path, (line, column), _, code in graph.marker_lines:
        marker = Statement(path, line, column, MARKER)
        if code.startswith(_INLINE_ENTRY):
            name = code.removeprefix(_INLINE_ENTRY).removeprefix("*")
            declarations.append(Declaration(name, path, line, True))
            # The call is gone, and was most likely a part of the statement before.
            statements[Statement(before.path, before.line, 0, 0, name)] = None
        else:
            before = marker
        statements[marker] = None
    places = dict.fromkeys((path, place) for path, place, _, _ in graph.code_lines)
    statements |= dict.fromkeys(Statement(path, *place, CODE) for path, place in places)
    callees = {call.place: call.callee.removeprefix("*") for call in graph.calls}
    for path, place, _, _ in graph.branch_lines:
        statements[Statement(path, *place, BRANCH, callees.get(place, ""))] = None
    yield Body(list(dict.fromkeys(declarations)), statements)
