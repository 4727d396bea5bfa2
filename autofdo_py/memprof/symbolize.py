"""From the addresses of calls to frames, named and numbered as a compiler would look them up."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from autofdo_py.binary.intervals import distinct
from autofdo_py.binary.program import Program
from autofdo_py.binary.source_map import Scope, SourceMap
from autofdo_py.memprof.model import Frame, Stack
from autofdo_py.profile.names import guid, original_name, standalone_name
from autofdo_py.profile.placement import ScopeNames, is_inlined_rest
from autofdo_py.profile.producer import Producer

_U32 = 0xFFFFFFFF


@dataclass
class Symbols:
    """What some addresses of one program stand for."""

    frames: dict[int, Stack] = field(default_factory=dict)
    """By ELF address, innermost first. An address without debug information is absent."""
    files: dict[int, str] = field(default_factory=dict)
    """The source file of the innermost frame, by ELF address."""
    names: dict[int, str] = field(default_factory=dict)
    """By GUID."""
    unmangled: set[str] = field(default_factory=set)
    """Inlined C++ functions whose linkage name is lost, so that no compiler will match them."""
    in_parts: set[int] = field(default_factory=set)
    """The addresses in the rest of a function that GCC split off as a `.part` clone."""

    def stack(self, addresses: Iterable[int]) -> Stack:
        """Join the frames of calls, leaf first, leaving out unknown ones. It may be empty."""
        stack: list[Frame] = []
        is_part = False
        for address in addresses:
            frames = self.frames.get(address, ())
            # The source has no call from a function's head to its rest.
            if is_part and frames and frames[0].guid == stack[-1].guid:
                stack[-1] = stack[-1]._replace(is_inline=frames[0].is_inline)
                frames = frames[1:]
            stack += frames
            is_part = address in self.in_parts
        return tuple(stack)

    @property
    def notes(self) -> list[str]:
        """What the user should know of."""
        if not self.unmangled:
            return []
        return [
            f"the debug information has no linkage name for {len(self.unmangled):,} inlined "
            f"functions, such as {min(self.unmangled)}; clang will not match their frames"
        ]


def symbolize(program: Program, addresses: ArrayLike) -> Symbols:
    """Look each address up once. An address lies inside its call: a return address less one."""
    symbols = Symbols()
    wanted = distinct(np.asarray(addresses, np.int64))
    units = program.debug_info.units_at(wanted)
    for unit in sorted(set(units.tolist()) - {-1}):
        inside = wanted[units == unit]
        source = program.debug_info.read_unit(unit, inside)
        _UnitFrames(program, source, symbols).add(inside.tolist())
    return symbols


class _UnitFrames:
    def __init__(self, program: Program, source: SourceMap, symbols: Symbols) -> None:
        self._source = source
        self._symbols = symbols
        self._is_gcc = Producer.of(source.producer).gcc is not None
        self._gcc_names = ScopeNames(source.scopes, program.functions)
        self._callers: dict[int, tuple[int, Stack]] = {}

    def add(self, addresses: list[int]) -> None:
        source = self._source
        scopes, rows = source.scope_at(addresses).tolist(), source.row_at(addresses).tolist()
        for address, scope, row in zip(addresses, scopes, rows, strict=True):
            if scope < 0 or row < 0:
                continue
            line, column = int(source.rows.line[row]), int(source.rows.column[row])
            self._symbols.frames[address] = self._frames(scope, line, column)
            self._symbols.files[address] = source.files[source.rows.file[row]]
            while source.scopes[scope].parent >= 0:
                scope = source.scopes[scope].parent
            if self._gcc_names.is_part(scope):
                self._symbols.in_parts.add(address)

    def _frames(self, index: int, line: int, column: int) -> Stack:
        """The frames of a call at this place in a scope."""
        scopes = self._source.scopes
        scope = scopes[index]
        if self._is_gcc and scope.parent >= 0 and is_inlined_rest(scope, scopes[scope.parent]):
            return self._frames(scope.parent, line, column)
        if index not in self._callers:
            name = self._name(index, scope)
            self._symbols.names[guid(name)] = name
            call = scope.parent, scope.call_line, scope.call_column
            self._callers[index] = guid(name), self._frames(*call) if scope.parent >= 0 else ()
        function, callers = self._callers[index]
        offset = line - scope.decl_line & _U32
        return Frame(function, offset, 0 if self._is_gcc else column, bool(callers)), *callers

    def _name(self, index: int, scope: Scope) -> str:
        if not self._is_gcc:
            return original_name(scope.linkage_name or scope.name)
        name = standalone_name(self._gcc_names.name(index))
        is_cxx = self._source.producer.startswith("GNU C++")
        if is_cxx and scope.parent >= 0 and not scope.external and not name.startswith("_Z"):
            self._symbols.unmangled.add(name)
        return name
