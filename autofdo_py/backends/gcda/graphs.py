"""GCC's control-flow graph of each function, with the source position of every statement.

The arcs come from the notes file. The statements come from the dump of the `profile` pass, which
has the same block numbers. That is text and no stable interface, so every function is checked.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from autofdo_py.backends.gcda.format import EXIT, FunctionNotes, UnknownGraphError

_PLACE = r"\[[^\n]*?:(\d+):(\d+)(?: discrim (\d+))?\]"
_HEADER = re.compile(r"^;; Function .* \((\S+), funcdef_no=", re.MULTILINE)
_BODY = re.compile(r"^\d+ instrumentation edges\n.*?^\{\n(.*?)^\}\n", re.MULTILINE | re.DOTALL)
_LINE = re.compile(
    rf"^(?:;;   basic block (\d+),"
    rf"|;;    succ:(.*(?:\n;;     .*)*)"
    rf"|  {_PLACE} (.*))",
    re.MULTILINE,
)
_SUCCESSOR = re.compile(r"  (\d+|EXIT) \[(?:([\d.]+)%|(always)|never)")
_CALL = re.compile(
    r"(?:.*? =(?:\{v\})? )?(OBJ_TYPE_REF\(.*?->\w+\)|[\w*$][\w.$]*(?:\(D\)|\(ab\))*) \("
)
_NOT_CALLS = {"if", "switch"}
_SSA_NAME = re.compile(r"OBJ_TYPE_REF.*|.*_\d+(\(D\)|\(ab\))*")
_REMAINDER = re.compile(r"(\S+) = \S+ % \S+;")
_BLOCK_OR_REMAINDER = re.compile(r"^;;   basic block (\d+),|(\S+) = \S+ % \S+;$", re.MULTILINE)
_COMPUTED_GOTO = re.compile(rf"^  (?:{_PLACE} )?goto [^<]", re.MULTILINE)
_VALUE_SITE = re.compile(r"^Stmt (.*)", re.MULTILINE)

Place = tuple[int, int]
"""A line and a column."""


class Statement(NamedTuple):
    block: int
    discriminator: int


class Call(NamedTuple):
    block: int
    place: Place
    callee: str
    """Empty for an indirect call."""


def _by_place() -> dict[Place, set[Statement]]:
    return defaultdict(set)


@dataclass(eq=False)
class Graph:
    """One function, after early inlining. Statements do not say which call they were inlined at."""

    notes: FunctionNotes
    markers: dict[Place, set[Statement]] = field(default_factory=_by_place)
    branches: dict[Place, set[Statement]] = field(default_factory=_by_place)
    """Calls, conditions and switches."""
    statements: dict[Place, set[Statement]] = field(default_factory=_by_place)
    """All but the markers."""
    marked: dict[int, list[Place]] = field(default_factory=partial(defaultdict, list))
    """The places of each block's markers, in order."""
    calls: list[Call] = field(default_factory=list)
    """In the order of their value counters."""
    guesses: dict[tuple[int, int], float] = field(default_factory=dict)
    """GCC's own probability for each arc."""
    value_sites: list[str] = field(default_factory=list)
    """The statement of each histogram that GCC would read."""
    remainders: list[int] = field(default_factory=list)
    """The block of each unsigned remainder that has histograms, in their order."""
    has_computed_goto: bool = False

    @staticmethod
    def is_indirect_call(value_site: str) -> bool:
        return bool((call := _CALL.match(value_site)) and _SSA_NAME.fullmatch(call[1]))


def read_graphs(functions: list[FunctionNotes], dump: str) -> list[Graph]:
    """Leave out the functions whose dump does not agree with their notes, such as thunks."""
    parts = _HEADER.split(dump)
    texts: dict[str, str] = {}
    for name, text in zip(parts[1::2], parts[2::2], strict=True):
        texts.setdefault(name.removeprefix("*"), text)
    found = (
        _read_graph(each, texts.get(each.linkage_name.removeprefix("*"), "")) for each in functions
    )
    graphs = [graph for graph in found if graph]
    if 2 * sum(bool(graph.statements) for graph in graphs) < sum(
        each.blocks > 3 for each in functions
    ):
        raise UnknownGraphError("GCC's dump of the profile pass does not agree with its notes")
    return graphs


def _read_graph(notes: FunctionNotes, text: str) -> Graph | None:
    if not (body := _BODY.search(text)):
        return None
    graph = Graph(notes, value_sites=_VALUE_SITE.findall(text, body.end()))
    called = (_CALL.match(site) for site in graph.value_sites)
    pointers = {_pointer(call[1]) for call in called if call and _SSA_NAME.fullmatch(call[1])}
    block, blocks = 0, set()
    for number, successors, line, column, discriminator, code in _LINE.findall(body[1]):
        if number:
            blocks.add(block := int(number))
        elif not line:
            for to, percent, always in _SUCCESSOR.findall(successors):
                chance = float(percent or 100 * bool(always)) / 100
                graph.guesses[block, EXIT if to == "EXIT" else int(to)] = chance
        else:
            place, statement = (int(line), int(column)), Statement(block, int(discriminator or 0))
            if code.startswith("# DEBUG"):
                if code.startswith(("BEGIN_STMT", "INLINE_ENTRY"), 8):
                    graph.markers[place].add(statement)
                    graph.marked[block].append(place)
            elif not code.startswith(("//", "goto")) and "{CLOBBER" not in code:
                graph.statements[place].add(statement)
                if call := _CALL.match(code):
                    graph.branches[place].add(statement)
                    if call[1] not in _NOT_CALLS:
                        graph.calls.append(
                            Call(block, place, "" if _pointer(call[1]) in pointers else call[1])
                        )
    graph.has_computed_goto = bool(_COMPUTED_GOTO.search(body[1]))
    graph.remainders = _remainder_blocks(graph.value_sites, body[1])
    return graph if blocks == set(range(2, notes.blocks)) else None


def _pointer(callee: str) -> str:
    """After the `;` of a virtual call, GCC prints the class in one place and not in another."""
    return callee.partition(";")[0]


def _remainder_blocks(value_sites: list[str], body: str) -> list[int]:
    """An unsigned remainder has three histograms, and a signed one has one."""
    results = [found[1] for found in map(_REMAINDER.fullmatch, value_sites) if found]
    block, blocks = 0, {}
    for number, result in _BLOCK_OR_REMAINDER.findall(body) if results else ():
        blocks[result] = block = int(number or block)
    return [blocks.get(result, 0) for result, sites in Counter(results).items() if sites == 3]
