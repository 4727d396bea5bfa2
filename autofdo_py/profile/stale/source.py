"""The fingerprints of today's source, from the statements of its compiled functions."""

import functools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from autofdo_py.profile.model import Function
from autofdo_py.profile.names import standalone_name
from autofdo_py.profile.stale.fingerprints import Fingerprint, Line, Lines, is_local
from autofdo_py.support.paths import base_name
from autofdo_py.support.workers import map_in_workers

FUNCTIONS_PER_WORKER = 500  # fewer are read sooner than a worker starts

_Start = tuple[str, int]
"""The path and line of a function's name."""
_Placed = dict[_Start, dict[tuple[int, int, int, str], None]]
"""By function, the offset, column, kind and callee of its statements, in order and each once."""


class Declaration(NamedTuple):
    name: str
    path: str
    line: int
    is_external: bool


MARKER, CODE, BRANCH, INLINED = 1, 2, 4, 8
"""The bits of a statement's kind."""


class Statement(NamedTuple):
    path: str
    line: int
    column: int
    kind: int
    callee: str = ""


class Body(NamedTuple):
    """A compiled function."""

    declarations: list[Declaration]
    """Its own, and then those of all that is inlined into it."""
    statements: Iterable[tuple[str, int, int, int, str]]
    """With the fields of `Statement`."""


class Part(NamedTuple):
    """Some of today's source, which is read only if it is needed."""

    names: set[str]
    """Of the compiled functions in it."""
    read: Callable[[], Iterable[Body]]


class Source:
    """The fingerprints of today's functions, from the parts that have been read.

    It is of whole programs, or of the one unit whose functions are defined in `unit_files`.
    """

    def __init__(
        self, parts: list[Part], unit_files: Collection[str] | None = None, jobs: int = 1
    ) -> None:
        self.is_unit = unit_files is not None
        self.unit_files = unit_files or ()
        self.files: set[str] = set()
        self.by_name: dict[str, list[Fingerprint]] = defaultdict(list)
        self._unread, self._jobs = parts, jobs
        self._lines: dict[_Start, Lines] = {}
        self._declared: set[Declaration] = set()

    def __iter__(self) -> Iterator[Fingerprint]:
        return (each for namesakes in self.by_name.values() for each in namesakes)

    def read(self, is_wanted: Callable[[str], bool]) -> None:
        """Read the parts that have a function with a wanted name."""
        parts, wanted, self._unread = self._unread, list[Part](), []
        for part in parts:
            (wanted if any(map(is_wanted, part.names)) else self._unread).append(part)
        jobs = min(self._jobs, sum(len(part.names) for part in wanted) // FUNCTIONS_PER_WORKER)
        for declarations, placed in map_in_workers(_read_part, wanted, jobs):
            for declaration in declarations:
                self._declare(declaration)
            for start, statements in placed.items():
                _add_statements(self._lines[start], statements)

    def _declare(self, declaration: Declaration) -> None:
        if declaration not in self._declared:
            self._declared.add(declaration)
            name, path, line, is_external = declaration
            self.files.add(file := base_name(path))
            function = Function(standalone_name(name), "" if is_external else file)
            lines = self._lines.setdefault((path, line), {})
            self.by_name[function.name].append(Fingerprint(function, path, line, lines))


def is_no_header(file: str) -> bool:
    return "." in file and not file.rpartition(".")[2].startswith("h")


def _add_statements(lines: Lines, statements: Iterable[tuple[int, int, int, str]]) -> None:
    for offset, column, kind, callee in statements:
        line = lines.get(offset) or lines.setdefault(offset, Line())
        if kind & MARKER:
            line.markers.add(column)
        if kind & CODE:
            line.code.add(column)
        if kind & BRANCH:
            line.branches |= {column}
        if callee:
            line.calls |= (call := {(standalone_name(callee), column)})
            if kind & INLINED:
                line.inlined |= call


def _read_part(part: Part) -> tuple[list[Declaration], _Placed]:
    declarations: dict[Declaration, None] = {}
    placed: _Placed = defaultdict(dict)
    for body in part.read():
        declarations |= (declared := dict.fromkeys(body.declarations))
        owners = _owner_finder(list(declared))
        for path, line, column, kind, callee in body.statements:
            for start in owners(path, line):
                placed[start][line - start[1], column, kind, callee] = None
    return list(declarations), placed


def _owner_finder(declarations: list[Declaration]) -> Callable[[str, int], Collection[_Start]]:
    """A line is of the function declared last before it, wherever its code went.

    After a lambda, it may also be of the function around that.
    """
    every: dict[str, list[int]] = defaultdict(list)
    outer: dict[str, list[int]] = defaultdict(list)
    for name, path, line, _ in sorted(declarations, key=lambda each: each.line):
        every[path].append(line)
        if not is_local(name):
            outer[path].append(line)
    host = declarations[0]

    @functools.cache
    def owners(path: str, line: int) -> Collection[_Start]:
        found = {
            (path, starts[after - 1]): None
            for starts in (every[path], outer[path])
            if (after := bisect_right(starts, line))
        }
        # A line that no function precedes came into the body by `#include` or `#line`.
        return found or [(host.path, host.line)]

    return owners
