"""From the addresses of calls to frames, named and numbered as a compiler would look them up."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from autofdo_py.binary.intervals import distinct
from autofdo_py.binary.program import Program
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
        _UnitFrames(program, unit, inside.tolist(), symbols).add()
    return symbols


class _UnitFrames:
    def __init__(self, program: Program, unit: int, addresses: list[int], symbols: Symbols) -> None:
        self._program, self._unit, self._addresses = program, unit, addresses
        self._symbols = symbols
        self._source = program.debug_info.read_unit(unit, addresses)
        self._is_gcc = Producer.of(self._source.producer).gcc is not None
        self._gcc_names = ScopeNames(self._source.scopes, program.functions)
        self._guids: dict[int, int] = {}

    def add(self) -> None:
        source, symbols = self._source, self._symbols
        paths = [list(self._outwards(scope)) for scope in source.scope_at(self._addresses).tolist()]
        self._name_scopes(sorted(set().union(*paths)))
        rows = source.row_at(self._addresses).tolist()
        for address, path, row in zip(self._addresses, paths, rows, strict=True):
            if path and row >= 0:
                line, column = int(source.rows.line[row]), int(source.rows.column[row])
                symbols.frames[address] = tuple(self._frames(path, line, column))
                symbols.files[address] = source.files[source.rows.file[row]]
                if self._gcc_names.is_part(path[-1]):
                    symbols.in_parts.add(address)

    def _outwards(self, index: int) -> Iterator[int]:
        """A scope and those that it is inlined into."""
        scopes = self._source.scopes
        while index >= 0:
            scope = scopes[index]
            is_inlined = scope.parent >= 0
            if not (self._is_gcc and is_inlined and is_inlined_rest(scope, scopes[scope.parent])):
                yield index
            index = scope.parent

    def _frames(self, path: list[int], line: int, column: int) -> Iterator[Frame]:
        for index in path:
            scope = self._source.scopes[index]
            offset = line - scope.decl_line & _U32
            yield Frame(self._guids[index], offset, column * (not self._is_gcc), scope.parent >= 0)
            line, column = scope.call_line, scope.call_column

    def _name_scopes(self, indices: list[int]) -> None:
        scopes = self._source.scopes
        if self._is_gcc:
            names = {index: standalone_name(self._gcc_names.name(index)) for index in indices}
            self._mangle_local_names(names)
        else:
            names = {i: original_name(scopes[i].linkage_name or scopes[i].name) for i in indices}
        for index, name in names.items():
            self._guids[index] = guid(name)
            self._symbols.names[self._guids[index]] = name

    def _mangle_local_names(self, names: dict[int, str]) -> None:
        """GCC records no linkage name for a function that is local to its unit, and one that is
        always inlined has no symbol either."""
        local = {
            index: scope
            for index, name in names.items()
            if (scope := self._source.scopes[index]).parent >= 0
            and not (scope.external or scope.linkage_name or name.startswith("_Z"))
        }
        rebuilt = self._program.debug_info.rebuilt_names(self._unit, list(local.values()))
        for index, name in zip(local, rebuilt, strict=True):
            if name:
                names[index] = name
            else:
                self._symbols.unmangled.add(names[index])
