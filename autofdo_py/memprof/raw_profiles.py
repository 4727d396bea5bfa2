"""Symbolizing clang's raw memory profiles with the binaries that wrote them."""

import functools
import os
from collections.abc import Iterable
from itertools import chain

import numpy as np

from autofdo_py.binary.elf import signed
from autofdo_py.binary.program import Program
from autofdo_py.memprof.formats.llvm_raw import Dump, Segment
from autofdo_py.memprof.model import MemoryProfile, MemoryProfileError, Stack
from autofdo_py.memprof.symbolize import symbolize
from autofdo_py.memprof.table import ContextTable, Integers, runs_of

# The profiler's own `malloc` and `operator new` are linked into the program.
_RUNTIME_FILES = "memprof_interceptors.cpp", "memprof_malloc_linux.cpp", "memprof_new_delete.cpp"


class RawSymbolizer:
    """Looks each address up once, however many dumps hold it."""

    def __init__(self, programs: Iterable[Program]) -> None:
        self._programs = {program.code.build_id: program for program in programs}
        self._frames: dict[bytes, dict[int, Stack]] = {}
        """By build id and ELF address; empty for a call that is left out."""
        self._names: dict[int, str] = {}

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
            MemoryProfile(names={frame.guid: self._names[frame.guid] for frame in frames}),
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
        symbols = symbolize(self._programs[segment.build_id], new)
        for address in new:
            is_runtime = symbols.files.get(address, "").rpartition(os.sep)[2] in _RUNTIME_FILES
            known[address] = () if is_runtime else symbols.frames.get(address, ())
        self._names.update(symbols.names)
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
