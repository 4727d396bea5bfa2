"""From the addresses of calls to frames, named and numbered as a compiler would look them up."""

import functools
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from autofdo_py.binary.elf import signed
from autofdo_py.binary.intervals import distinct
from autofdo_py.binary.program import Program
from autofdo_py.memprof.context_table import ContextTable, Integers, runs_of
from autofdo_py.memprof.formats.llvm_reader import Dump, Segment
from autofdo_py.memprof.memory_profile import (
    Frame,
    MemoryProfile,
    MemoryProfileError,
    SourceLine,
    Stack,
)
from autofdo_py.profile.names import guid, original_name, standalone_name
from autofdo_py.profile.placement import ScopeNames, is_inlined_rest
from autofdo_py.profile.producer import Producer

_U32 = 0xFFFFFFFF
# The profiler's own `malloc` and `operator new` are linked into the program.
_RUNTIME_FILES = "memprof_interceptors.cpp", "memprof_malloc_linux.cpp", "memprof_new_delete.cpp"


@dataclass
class FrameDescriptions:
    """The names and source lines of frames, from any number of programs."""

    names: dict[int, str] = field(default_factory=dict)
    """By GUID."""
    lines: dict[tuple[int, int], set[SourceLine]] = field(default_factory=dict)
    """By GUID and line offset. Static functions that share a name share these too."""

    def about(self, frames: Collection[Frame]) -> MemoryProfile:
        """A profile with no contexts. A frame that could be on several lines gets none."""
        lines = {frame[:2]: self.lines[frame[:2]] for frame in frames}
        return MemoryProfile(
            names={frame.guid: self.names[frame.guid] for frame in frames},
            source_lines={key: min(each) for key, each in lines.items() if len(each) == 1},
        )


@dataclass
class Symbols:
    """What some addresses of one program stand for."""

    known: FrameDescriptions
    frames: dict[int, Stack] = field(default_factory=dict)
    """By ELF address, innermost first. An address without debug information is absent."""
    files: dict[int, str] = field(default_factory=dict)
    """The source file of the innermost frame, by ELF address."""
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


def symbolize(
    program: Program, addresses: ArrayLike, known: FrameDescriptions | None = None
) -> Symbols:
    """Look each address up once. An address lies inside its call: a return address less one."""
    symbols = Symbols(known or FrameDescriptions())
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
                file = symbols.files[address] = source.files[source.rows.file[row]]
                symbols.frames[address] = tuple(self._frames(path, file, line, column))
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

    def _frames(self, path: list[int], file: str, line: int, column: int) -> Iterator[Frame]:
        for index in path:
            scope = self._source.scopes[index]
            offset = line - scope.decl_line & _U32
            lines = self._symbols.known.lines.setdefault((self._guids[index], offset), set())
            if file and line:
                lines.add(SourceLine(os.path.normpath(file), line))
            yield Frame(self._guids[index], offset, column * (not self._is_gcc), scope.parent >= 0)
            file = self._source.files[scope.call_file]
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
            self._symbols.known.names[self._guids[index]] = name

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


class RawSymbolizer:
    """Symbolizes clang's raw profiles. Each address is looked up once, however many hold it."""

    def __init__(self, programs: Iterable[Program]) -> None:
        self._programs = {program.code.build_id: program for program in programs}
        self._frames: dict[bytes, dict[int, Stack]] = {}
        """By build id and ELF address; empty for a call that is left out."""
        self._known = FrameDescriptions()

    def table(self, dump: Dump) -> ContextTable:
        """The contexts, with the frames that lie in the source of one of the binaries."""
        calls, call_numbers = self._number_calls(dump)
        sizes = np.fromiter(map(len, calls), np.int32)
        frames = list(chain.from_iterable(calls))
        starts, lengths = (sizes.cumsum(dtype=np.int32) - sizes)[call_numbers], sizes[call_numbers]
        stacks = runs_of(np.arange(len(frames), dtype=np.int32), starts, lengths)
        frames_before = np.zeros(len(lengths) + 1, np.int32)
        lengths.cumsum(out=frames_before[1:])
        ends = frames_before[dump.depths.cumsum()].astype(np.intp)
        return ContextTable(
            frames,
            stacks,
            np.diff(ends, prepend=0),
            dump.columns,
            [frozenset(dump.columns)],
            np.zeros(len(ends), np.intp),
            dump.histograms,
            self._known.about(frames),
        )

    def _number_calls(self, dump: Dump) -> tuple[list[Stack], Integers]:
        """The frames of each distinct call, and which of them each address of the dump is."""
        segments = [each for each in dump.segments if each.build_id in self._programs]
        if not segments:
            raise MemoryProfileError(self._mismatch(dump))
        calls: list[Stack] = [()]
        numbers = []
        for segment in segments:
            size = segment.end - segment.start
            program = self._programs[segment.build_id]
            if not (0 <= size <= program.code.loaded_size and segment.start < 1 << 63):
                raise MemoryProfileError("its list of modules is damaged; run the program again")
            # A slot for each byte of code is much faster than sorting; the last is for elsewhere.
            offsets = dump.runtime_addresses - np.uint64(segment.start)
            slots = np.minimum(offsets, size, out=offsets).view(np.intp)
            is_used = np.zeros(size + 1, np.bool_)
            is_used[slots] = True
            used = np.flatnonzero(is_used[:size])
            number_of_slot = np.zeros(size + 1, np.int32)
            number_of_slot[used] = len(calls) + np.arange(len(used))
            numbers.append(number_of_slot[slots])
            calls += self._calls(segment, used.tolist())
        return calls, functools.reduce(np.maximum, numbers)

    def _calls(self, segment: Segment, offsets: list[int]) -> list[Stack]:
        addresses = [signed(segment.start + offset - segment.load_bias) for offset in offsets]
        known = self._frames.setdefault(segment.build_id, {})
        new = [address for address in addresses if address not in known]
        symbols = symbolize(self._programs[segment.build_id], new, self._known)
        for address in new:
            is_runtime = symbols.files.get(address, "").rpartition(os.sep)[2] in _RUNTIME_FILES
            known[address] = () if is_runtime else symbols.frames.get(address, ())
        return [known[address] for address in addresses]

    def _mismatch(self, dump: Dump) -> str:
        # The program itself is listed first.
        build_id = dump.segments[0].build_id.hex() if dump.segments else ""
        if not build_id:
            return "the program that wrote it has no build id; link it with -Wl,--build-id"
        if not self._programs:
            return f"a raw profile needs its program, of build id {build_id}; name it with -b"
        paths = " or ".join(program.code.path for program in self._programs.values())
        return f"it was written by build id {build_id}, not by {paths}; name that build with -b"
