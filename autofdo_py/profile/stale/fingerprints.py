"""What is known of a function's text without its source: the columns and calls on each line.

A profile shows this for the source that was measured. For today's, see `source`.
"""

import functools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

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


def is_local(name: str) -> bool:
    """A lambda or a member of a local class, after which the text of the outer function goes on."""
    return name.startswith(("_ZZ", "operator()"))
