"""GCC's control-flow graph of each function, with the source position of every statement.

The arcs come from the notes file. The statements come from the dump of the `profile` pass, which
has the same block numbers. That is text and no stable interface, so every function is checked.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from autofdo_py.backends.gcda.format import EXIT, FunctionNotes, UnknownGraphError
from autofdo_py.backends.gcda.renumbering import BLOCK, renumbered

# A dump has up to a hundred megabytes. Patterns that start with a literal, and so with a newline
# in place of `^`, search it several times as fast.
_PLACE = r"\[((?:[^:\n]*+:)+?)(\d+):(\d+)(?: discrim (\d+))?\]"
_ANY_PLACE = re.compile(rf"{_PLACE} ")
_HEADER = re.compile(r"\n;; Function .* \((\S+), funcdef_no=")
_LINE = re.compile(rf"\n(?:;;   basic block (\d+),|  {_PLACE} (.*))")
_STATEMENT = re.compile(rf"\n  {_PLACE} ")
_SUCCESSORS = re.compile(r"\n;;   (?:basic block (\d+),| succ:(.*(?:\n;;     .*)*))")
_SUCCESSOR = re.compile(r"  (\d+|EXIT) \[(?:([\d.]+)%|(always)|never)")
_CALL = re.compile(
    r"(?:.*? =(?:\{v\})? )?(OBJ_TYPE_REF\(.*?->\w+\)|[\w*$][\w.$]*(?:\(D\)|\(ab\))*) \("
)
_NOT_CALLS = {"if", "switch"}
_SSA_NAME = re.compile(r"OBJ_TYPE_REF.*|.*_\d+(\(D\)|\(ab\))*")
_COMPUTED_GOTO = re.compile(rf"\n  (?:{_PLACE} )?goto [^<]")
_VALUE_SITE = re.compile(r"\nStmt (.*)")
_MARKERS = "# DEBUG BEGIN_STMT", "# DEBUG INLINE_ENTRY"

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


class Operation(NamedTuple):
    """A division by a variable, or a call of memcpy or its kin with a variable size."""

    block: int
    place: Place
    is_block_operation: bool
    is_unsigned_remainder: bool


class _Line(NamedTuple):
    path: str
    place: Place
    statement: Statement
    code: str


@dataclass(eq=False)
class Graph:
    """One function, after early inlining. Statements do not say which call they were inlined at.

    Most functions of a unit have no samples, so each part is parsed when it is first used.
    """

    notes: FunctionNotes
    body: str = field(default="", repr=False)
    """The text of the blocks."""
    value_sites: list[str] = field(default_factory=list)
    """The statement of each histogram that GCC would read."""

    @cached_property
    def markers(self) -> dict[Place, set[Statement]]:
        return _by_place(self.marker_lines)

    @cached_property
    def marked(self) -> dict[int, list[Place]]:
        """The places of each block's markers, in order."""
        marked = defaultdict(list)
        for _, place, (block, _), _ in self.marker_lines:
            marked[block].append(place)
        return marked

    @cached_property
    def statements(self) -> dict[Place, set[Statement]]:
        """All but the markers."""
        return _by_place(self.code_lines)

    @cached_property
    def branches(self) -> dict[Place, set[Statement]]:
        """Calls, conditions and switches."""
        return _by_place(self.branch_lines)

    @cached_property
    def calls(self) -> list[Call]:
        """In the order of their value counters."""
        pointers = set(self.called_pointers)
        return [
            Call(block, place, "" if _pointer(callee) in pointers else callee)
            for _, place, (block, _), callee in self.branch_lines
            if callee not in _NOT_CALLS
        ]

    @cached_property
    def guesses(self) -> dict[tuple[int, int], float]:
        """GCC's own probability for each arc."""
        block, guesses = 0, {}
        for number, successors in _SUCCESSORS.findall(self.body):
            block = int(number or block)
            for to, percent, always in _SUCCESSOR.findall(successors):
                chance = float(percent or 100 * bool(always)) / 100
                guesses[block, EXIT if to == "EXIT" else int(to)] = chance
        return guesses

    @cached_property
    def operations(self) -> list[Operation]:
        """In the order of their value counters."""
        sites = [site for site in self.value_sites if not _called_pointer(site)]
        unplaced = _Line("", (0, 0), Statement(0, 0), "")
        lines: dict[str, deque[_Line]] = defaultdict(deque)
        for line in self.code_lines if sites else ():
            lines[_ANY_PLACE.sub("", line.code)].append(line)
        operations = []
        for text, repeats in groupby(sites):
            # A block operation has three histograms, as has a remainder if it is unsigned.
            histograms, is_call = len(list(repeats)), bool(_CALL.match(text))
            for _ in range(histograms // 3 if is_call else 1):
                _, place, (block, _), _ = lines[text].popleft() if lines[text] else unplaced
                operations.append(Operation(block, place, is_call, not is_call and histograms == 3))
        return operations

    @cached_property
    def has_computed_goto(self) -> bool:
        return bool(_COMPUTED_GOTO.search(self.body))

    @cached_property
    def called_pointers(self) -> list[str]:
        """One for each histogram of an indirect call's targets."""
        return list(filter(None, map(_called_pointer, self.value_sites)))

    @cached_property
    def _lines(self) -> list[_Line]:
        """Those that have a place."""
        block, lines = 0, []
        for number, path, line, column, discriminator, code in _LINE.findall(self.body):
            if number:
                block = int(number)
            else:
                statement = Statement(block, int(discriminator or 0))
                lines.append(_Line(path[:-1], (int(line), int(column)), statement, code))
        return lines

    @cached_property
    def marker_lines(self) -> list[_Line]:
        return [line for line in self._lines if line.code.startswith(_MARKERS)]

    @cached_property
    def code_lines(self) -> list[_Line]:
        return [
            line
            for line in self._lines
            if not line.code.startswith(("# DEBUG", "//", "goto")) and "{CLOBBER" not in line.code
        ]

    @cached_property
    def branch_lines(self) -> list[_Line]:
        """The code of each is cut down to the callee, `if` or `switch`."""
        return [
            _Line(path, place, statement, call[1])
            for path, place, statement, code in self.code_lines
            if " (" in code and (call := _CALL.match(code))
        ]


def read_graphs(functions: list[FunctionNotes], dump: str, earlier_dump: str = "") -> list[Graph]:
    """Leave out the functions whose dump does not agree with their notes, such as thunks.

    GCC 10's dump has no statements. They come from `earlier_dump`, that of the pass before.
    """
    texts, earlier_texts, graphs = _texts_by_name(dump), _texts_by_name(earlier_dump), []
    for notes in functions:
        name = notes.linkage_name
        rest = texts.get(name, "").partition(" instrumentation edges")[2]
        if earlier_dump:
            body = renumbered(_split_body(earlier_texts.get(name, ""))[0], notes)
        else:
            body, rest = _split_body(rest)
        if body.count(BLOCK) == notes.blocks - 2 and f"{BLOCK}{notes.blocks - 1}," in body:
            graphs.append(Graph(notes, body, _VALUE_SITE.findall(rest)))
    readable = sum(bool(_STATEMENT.search(graph.body)) for graph in graphs)
    if 2 * readable < sum(each.blocks > 3 for each in functions):
        raise UnknownGraphError("GCC's dump of the profile pass does not agree with its notes")
    return graphs


def _texts_by_name(dump: str) -> dict[str, str]:
    # What follows the symbol table is every function once more, as the pass has left it.
    parts = _HEADER.split(dump.partition("\nSymbol table:\n")[0])
    texts: dict[str, str] = {}
    for name, text in zip(parts[1::2], parts[2::2], strict=True):
        texts.setdefault(name.removeprefix("*"), text)
    return texts


def _split_body(text: str) -> tuple[str, str]:
    """What lies between a function's braces, and what follows them."""
    body, _, rest = text.partition("\n{\n")[2].partition("\n}\n")
    return f"\n{body}", f"\n{rest}"


def _by_place(lines: Iterable[_Line]) -> dict[Place, set[Statement]]:
    found = defaultdict(set)
    for _, place, statement, _ in lines:
        found[place].add(statement)
    return found


def _called_pointer(value_site: str) -> str | None:
    """None unless the statement is an indirect call."""
    call = _CALL.match(value_site)
    return _pointer(call[1]) if call and _SSA_NAME.fullmatch(call[1]) else None


def _pointer(callee: str) -> str:
    """After the `;` of a virtual call, GCC prints the class in one place and not in another."""
    return callee.partition(";")[0]
