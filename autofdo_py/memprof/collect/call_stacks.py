"""Symbolizing the logged call stacks, and restoring the frames that tail calls removed."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, dropwhile, groupby, islice, pairwise

import numpy as np

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.elf import NO_ADDRESS
from autofdo_py.binary.errors import BinaryError, NoDebugInfoError
from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.binary.program import Program, open_program
from autofdo_py.matching.selection import is_system_file
from autofdo_py.memprof.collect.code_places import OFFSET_BITS
from autofdo_py.memprof.memory_profile import Stack
from autofdo_py.memprof.symbolize import FrameDescriptions, symbolize
from autofdo_py.samples.counts import Module
from autofdo_py.samples.mapped_files import MappedFile, identify
from autofdo_py.support.paths import StrPath

_Run = tuple[int, ...]
"""Places that follow each other in a stack and lie in one file."""

_OPERATOR_NEW = ("_Znw", "_Zna")

_MAX_TAIL_CALLS = 4
"""In a row."""
_OUTSIDE = -1
"""In place of a function: the allocator, the PLT or another module."""

Addresses = tuple[int, ...]


class StackSymbolizer:
    """Keeps the frames in the given binaries, or else in all that are not the system's."""

    def __init__(
        self, binaries: Sequence[StrPath], debug_dirs: Sequence[StrPath], shim: StrPath
    ) -> None:
        self._binaries, self._debug_dirs = binaries, debug_dirs
        self._shim = os.path.realpath(shim)
        self.known = FrameDescriptions()
        self.notes: list[str] = []
        self.programs: list[Program] = []

    def stacks(self, keys: Iterable[bytes], files: Mapping[int, MappedFile]) -> list[Stack]:
        """The stack of each key of `Join.contexts`. It is empty if no frame is kept."""
        runs: dict[int, dict[_Run, _Run]] = defaultdict(dict)
        stacks = [
            [runs[file].setdefault(run := tuple(places), run) for file, places in _by_file(key)]
            for key in keys
        ]
        frames = self._frames(runs, identify(files, {}))
        # A program's own `operator new` is the allocator, not a site.
        names = self.known.names
        allocators = {guid for guid, name in names.items() if name.startswith(_OPERATOR_NEW)}
        return [
            tuple(
                dropwhile(
                    lambda frame: frame.guid in allocators,
                    chain.from_iterable(frames.get(run, ()) for run in stack),
                )
            )
            for stack in stacks
        ]

    def _frames(
        self, runs: Mapping[int, Iterable[_Run]], modules: Mapping[int, Module]
    ) -> dict[_Run, Stack]:
        named = self._open_named([modules[file].path for file in runs])
        frames: dict[_Run, Stack] = {}
        without_debug_info = []
        for file, each in runs.items():
            try:
                if program := self._open(modules[file], named):
                    frames |= self._symbolize(program, list(each))
                    self.programs.append(program)
                    if program.symbol_address("malloc") is not None:
                        path = program.code.path
                        self.notes.append(f"{path} has its own malloc, whose blocks may be missing")
            except NoDebugInfoError:
                without_debug_info.append(modules[file].path)
            except BinaryError as error:
                self.notes.append(f"left out of the memory profile: {error}")
        if without_debug_info:
            others = f" and {len(without_debug_info) - 1} more" * (len(without_debug_info) > 1)
            self.notes.append(
                f"left out the frames in {without_debug_info[0]}{others}, built without -g"
            )
        return frames

    def _open_named(self, recorded_paths: list[str]) -> list[Program]:
        programs = []
        for path in self._binaries:
            try:
                programs.append(open_program(path, self._debug_dirs, recorded_paths))
            except BinaryError as error:
                self.notes.append(f"left out of the memory profile: {error}")
        return programs

    def _open(self, module: Module, named: list[Program]) -> Program | None:
        if self._binaries:
            return next((program for program in named if _is_module(program, module)), None)
        if is_system_file(module.path) or module.path == self._shim:
            return None
        program = open_program(module.path, self._debug_dirs)
        if not _is_module(program, module):
            raise BinaryError(f"{module.path} has changed since it ran; name a copy of it with -b")
        return program

    def _symbolize(self, program: Program, runs: list[_Run]) -> dict[_Run, Stack]:
        places = np.unique(np.fromiter(chain.from_iterable(runs), np.uint64))
        addresses = program.code.addresses_of(places % (1 << OFFSET_BITS))
        address_of = dict(zip(places.tolist(), addresses.tolist(), strict=True)).__getitem__
        _ = program.debug_info
        calls = restore_tail_calls(program, ([*map(address_of, run)] for run in runs))
        symbols = symbolize(program, [*set(chain.from_iterable(calls)) - {NO_ADDRESS}], self.known)
        self.notes += symbols.notes
        return dict(zip(runs, map(symbols.stack, calls), strict=True))


def _by_file(key: bytes) -> Iterable[tuple[int, Iterable[int]]]:
    return groupby(memoryview(key).cast("q"), lambda place: place >> OFFSET_BITS)


def _is_module(program: Program, module: Module) -> bool:
    if module.build_id:
        return module.has_build_id(program.code.build_id or b"")
    return os.path.realpath(program.code.path) == module.path


def restore_tail_calls(program: Program, stacks: Iterable[Sequence[int]]) -> list[Addresses]:
    """Add the address of each jump that is the only way from a call to the frame below it.

    At -O2, `return new T` is a tail call, and so loses the very frame that clang would hint.
    A stack holds ELF addresses inside calls, the allocator's caller first, and NO_ADDRESS for a
    frame in another module.
    """
    between = functools.cache(_TailCalls(program).between)
    return [
        tuple(
            address
            for callee, call in pairwise((NO_ADDRESS, *stack))
            for address in (*between(callee, call), call)
        )
        for stack in stacks
    ]


class _TailCalls:
    def __init__(self, program: Program) -> None:
        self._functions = program.functions
        self._disassembler = Disassembler(program)
        self._code = functools.cache(self._decode)
        self._exits = functools.cache(self._find_exits)

    def between(self, callee: int, call: int) -> Addresses:
        """The jumps that led from a call to the function that holds `callee`, last first."""
        caller, goal = self._functions.index_at([call, callee]).tolist()
        if caller == _OUTSIDE:
            return ()
        code = self._code(caller)
        at = code.address.searchsorted(call, "right") - 1
        called = int(self._functions.index_at(code.target[at]))
        if code.kind[at] != Kind.CALL or called == _OUTSIDE or self._is_same(called, goal):
            return ()
        # An indirect jump may be a `switch`, so it counts only where no direct one can be the way.
        for with_indirect in (False, True):
            if paths := list(islice(self._paths(goal, (called,), with_indirect), 2)):
                return paths[0] if len(paths) == 1 else ()
        return ()

    def _paths(
        self, goal: int, passed: tuple[int, ...], with_indirect: bool
    ) -> Iterator[Addresses]:
        """The ways from the last of the functions `passed` to the goal."""
        function = passed[-1]
        if with_indirect:
            code = self._code(function)
            yield from zip(code.address[code.are(Kind.INDIRECT_JUMP)].tolist())
        for jump, target in self._exits(function):
            # Going on in a function's cold section loses no frame.
            lost = () if self._is_same(function, target) else (jump,)
            if self._is_same(target, goal):
                yield lost
            elif target != _OUTSIDE and target not in passed and len(passed) < _MAX_TAIL_CALLS:
                for path in self._paths(goal, (*passed, target), with_indirect):
                    yield *path, *lost

    def _find_exits(self, function: int) -> list[tuple[int, int]]:
        """The direct jumps that leave a function, and the function that each goes to."""
        code = self._code(function)
        jumps = code.are(Kind.JUMP, Kind.CONDITIONAL)
        targets = self._functions.index_at(code.target[jumps]).tolist()
        pairs = zip(code.address[jumps].tolist(), targets, strict=True)
        return [(jump, target) for jump, target in pairs if target != function]

    def _is_same(self, one: int, other: int) -> bool:
        if one == other or _OUTSIDE in (one, other):
            return one == other
        first, second = (self._functions.names(f)[0].partition(".cold")[0] for f in (one, other))
        return first == second

    def _decode(self, function: int) -> Instructions:
        return self._disassembler.decode(np.array([function]))
