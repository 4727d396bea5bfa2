"""From stacks of places in files to stacks of frames in the source."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, dropwhile, groupby

import numpy as np

from autofdo_py.binary.elf import NO_ADDRESS
from autofdo_py.binary.errors import BinaryError, NoDebugInfoError
from autofdo_py.binary.program import Program, open_program
from autofdo_py.matching.selection import is_system_file
from autofdo_py.memprof.collect.code_places import OFFSET_BITS
from autofdo_py.memprof.model import Stack
from autofdo_py.memprof.symbolize import symbolize
from autofdo_py.memprof.tail_calls import restore_tail_calls
from autofdo_py.samples.counts import Module
from autofdo_py.samples.modules import MappedFile, identify
from autofdo_py.support.paths import StrPath

_Run = tuple[int, ...]
"""Places that follow each other in a stack and lie in one file."""

_OPERATOR_NEW = ("_Znw", "_Zna")


class ContextNamer:
    """Keeps the frames in the given binaries, or else in all that are not the system's."""

    def __init__(
        self, binaries: Sequence[StrPath], debug_dirs: Sequence[StrPath], shim: StrPath
    ) -> None:
        self._binaries, self._debug_dirs = binaries, debug_dirs
        self._shim = os.path.realpath(shim)
        self.names: dict[int, str] = {}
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
        allocators = {guid for guid, name in self.names.items() if name.startswith(_OPERATOR_NEW)}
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
        undescribed = []
        for file, each in runs.items():
            try:
                if program := self._open(modules[file], named):
                    frames |= self._symbolize(program, list(each))
                    self.programs.append(program)
                    if program.symbol_address("malloc") is not None:
                        path = program.code.path
                        self.notes.append(f"{path} has its own malloc, whose blocks may be missing")
            except NoDebugInfoError:
                undescribed.append(modules[file].path)
            except BinaryError as error:
                self.notes.append(f"left out of the memory profile: {error}")
        if undescribed:
            others = f" and {len(undescribed) - 1} more" * (len(undescribed) > 1)
            self.notes.append(f"left out the frames in {undescribed[0]}{others}, built without -g")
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
        symbols = symbolize(program, [*set(chain.from_iterable(calls)) - {NO_ADDRESS}])
        self.names |= symbols.names
        self.notes += symbols.notes
        return dict(zip(runs, map(symbols.stack, calls), strict=True))


def _by_file(key: bytes) -> Iterable[tuple[int, Iterable[int]]]:
    return groupby(memoryview(key).cast("q"), lambda place: place >> OFFSET_BITS)


def _is_module(program: Program, module: Module) -> bool:
    if module.build_id:
        return module.has_build_id(program.code.build_id or b"")
    return os.path.realpath(program.code.path) == module.path
