"""What is known of a function's text without its source: the columns and calls on each line.

A profile shows this for the source that was measured, and debug information or GCC's own
control-flow graphs show it for today's.
"""

import functools
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from autofdo_py.profile.model import (
    COLUMN_SHIFT,
    Function,
    Instance,
    Position,
    SourceProfile,
    Trait,
    unpack,
)
from autofdo_py.profile.names import demangled, standalone_name
from autofdo_py.support.paths import base_name

_OPERATOR = re.compile(r"\boperator(?:\(\)|\[\]|<=>|<<?=?|[-+*/%^&|~!=>,]+| \w+)")
_BRACKETED = re.compile(r"<[^<>]*>|\([^()]*\)|\[abi:\w+\]")


@dataclass(slots=True)
class Line:
    """Columns, by what is in them."""

    markers: set[int] = field(default_factory=set)
    """The starts of statements."""
    code: set[int] = field(default_factory=set)
    # Most lines have none of the rest, and share these empty sets.
    branches: frozenset[int] = frozenset()
    """Those of `code` that are known to be calls or conditions."""
    calls: frozenset[tuple[str, int]] = frozenset()
    """The name of each direct callee, and the column of its call."""
    inlined: frozenset[tuple[str, int]] = frozenset()
    """Those of `calls` that today's build has inlined."""

    @property
    def columns(self) -> set[int]:
        return self.markers | self.code

    @property
    def indent(self) -> int:
        return min(self.markers or self.code, default=0)


Lines = dict[int, Line]
"""By their offset from the line of the function's name."""


@dataclass(eq=False)
class Fingerprint:
    """One function. The instantiations of a template can share their lines."""

    function: Function
    path: str
    """Empty if it is not known, and at times only a base name."""
    line: int
    lines: Lines
    instances: list[Instance] = field(default_factory=list)
    """Today's source has none."""
    stands_alone: bool = False
    """Whether any of them is not inlined."""

    @functools.cached_property
    def total(self) -> int:
        """The function's own counts."""
        return sum([sum(each.counts.values()) for each in self.instances])

    @functools.cached_property
    def counts(self) -> Counter[int]:
        """The same by line."""
        counts = Counter[int]()
        for each in self.instances:
            for at, count in each.counts.items():
                counts[unpack(at)[0]] += count
        return counts

    @functools.cached_property
    def inlined(self) -> set[str]:
        """The names of the functions that were inlined into it."""
        return {standalone_name(f.name) for each in self.instances for _, f in each.inlined}

    @functools.cached_property
    def file(self) -> str:
        return base_name(self.path)

    @property
    def callees(self) -> set[str]:
        return {name for line in self.lines.values() for name, _ in line.calls}


Key = tuple[Function, int]
"""A function and its line, since all that DWARF calls a lambda is `operator()`."""


def key_of(function: Function, line: int) -> Key:
    return Function(standalone_name(function.name), function.file), line


@functools.lru_cache(maxsize=1 << 14)
def plain_name(name: str) -> str:
    """Without scopes, arguments and types. DWARF has no more for some inlined C++ functions."""
    if name.isidentifier() and not name.startswith("_Z"):
        return name
    text, removed = demangled(name), 1
    if operators := _OPERATOR.findall(text):  # the last, since a lambda can be in an operator
        return str(operators[-1])
    while removed:
        text, removed = _BRACKETED.subn("", text)
    return re.split(r"::| ", text.removesuffix(" const").strip(" &"))[-1]


def measured_fingerprints(profile: SourceProfile) -> dict[Key, Fingerprint]:
    """Of every function that the profile has, standing alone or inlined."""
    paths = {(name, line): path for name, path, line in sorted(profile.definitions)}
    instances = defaultdict(list)
    pending = list(profile.functions.items())
    for function, instance in pending:  # which grows meanwhile
        instances[function, instance.line].append(instance)
        if instance.inlined:
            pending += [(callee, inlined) for (_, callee), inlined in instance.inlined.items()]
    found: dict[Key, Fingerprint] = {}
    for (function, line), own in instances.items():
        key = key_of(function, line)
        path = function.file or paths.get((key[0].name, line), "")
        fingerprint = found.setdefault(key, Fingerprint(key[0], path, line, {}))
        fingerprint.instances += own
        fingerprint.stands_alone |= profile.functions.get(function) is own[0]
    for fingerprint in found.values():
        fingerprint.lines = _lines_of(fingerprint.instances)
    return found


def _lines_of(instances: list[Instance]) -> Lines:
    traits: set[tuple[Position, int]] = set()
    marked: set[Position] = set()
    calls: set[tuple[Position, Function]] = set()
    for each in instances:
        marked |= each.counts.keys() - each.traits.keys()
        traits.update(each.traits.items())
        calls.update(each.inlined, each.calls)
    lines: Lines = defaultdict(Line)
    for at, bits in (*traits, *((at, 0) for at in marked)):
        offset, column = _place(at)
        line = lines[offset]
        (line.code if bits & (Trait.BRANCH | Trait.INSTRUCTION) else line.markers).add(column)
        if bits & Trait.BRANCH:
            line.branches |= {column}
    for at, callee in calls:
        offset, column = _place(at)
        lines[offset].calls |= {(standalone_name(callee.name), column)}
        lines[offset].code.add(column)
    return dict(lines)


def _place(position: Position) -> tuple[int, int]:
    return unpack(position)[0], position >> COLUMN_SHIFT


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

    def __init__(self, parts: list[Part], unit_files: Collection[str] | None = None) -> None:
        self.is_unit = unit_files is not None
        self.unit_files = unit_files or ()
        self.files: set[str] = set()
        self.by_name: dict[str, list[Fingerprint]] = defaultdict(list)
        self._unread = parts
        self._lines: dict[tuple[str, int], Lines] = {}
        self._declared: set[Declaration] = set()

    def __iter__(self) -> Iterator[Fingerprint]:
        return (each for namesakes in self.by_name.values() for each in namesakes)

    def read(self, is_wanted: Callable[[str], bool]) -> None:
        """Read the parts that have a function with a wanted name."""
        parts, self._unread = self._unread, []
        for part in parts:
            if any(map(is_wanted, part.names)):
                for body in part.read():
                    self._add(body)
            else:
                self._unread.append(part)

    def _add(self, body: Body) -> None:
        """Give each statement to the function declared last before it, wherever its code went."""
        starts: dict[str, set[int]] = defaultdict(set)
        outer_starts: dict[str, set[int]] = defaultdict(set)
        for declaration in body.declarations:
            self._declare(declaration)
            starts[declaration.path].add(declaration.line)
            if not is_local(declaration.name):
                outer_starts[declaration.path].add(declaration.line)
        every, outer = ({path: sorted(s) for path, s in d.items()} for d in (starts, outer_starts))
        host = body.declarations[0]

        @functools.cache
        def lines_at(path: str, number: int) -> list[Line]:
            found: list[Line] = []
            for sorted_starts in every.get(path, ()), outer.get(path, ()):
                if after := bisect_right(sorted_starts, number):
                    line = self._line(path, sorted_starts[after - 1], number)
                    found += [line] * (not found or found[0] is not line)
            # A line that no function precedes came into the body by `#include` or `#line`.
            return found or [self._line(host.path, host.line, number)]

        for path, number, column, kind, callee in body.statements:
            for line in lines_at(path, number):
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

    def _line(self, path: str, start: int, number: int) -> Line:
        lines = self._lines[path, start]
        return lines.get(number - start) or lines.setdefault(number - start, Line())

    def _declare(self, declaration: Declaration) -> None:
        if declaration not in self._declared:
            self._declared.add(declaration)
            name, path, line, is_external = declaration
            self.files.add(file := base_name(path))
            function = Function(standalone_name(name), "" if is_external else file)
            lines = self._lines.setdefault((path, line), {})
            self.by_name[function.name].append(Fingerprint(function, path, line, lines))


def is_local(name: str) -> bool:
    """A lambda or a member of a local class, after which the text of the outer function goes on."""
    return name.startswith(("_ZZ", "operator()"))
