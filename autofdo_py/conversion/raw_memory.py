"""Symbolizing clang's raw memory profiles with the binaries that wrote them."""

from collections.abc import Iterable
from itertools import chain
from pathlib import PurePath

from autofdo_py.binary.program import Program
from autofdo_py.formats.memory.llvm_raw import Dump
from autofdo_py.memprof.model import MemoryProfile, MemoryProfileError, Stack
from autofdo_py.memprof.symbolize import Symbols, symbolize

# The profiler's own `malloc` and `operator new` are linked into the program.
_RUNTIME_FILES = {"memprof_interceptors.cpp", "memprof_malloc_linux.cpp", "memprof_new_delete.cpp"}


class RawSymbolizer:
    """Looks each address up once, however many dumps hold it."""

    def __init__(self, programs: Iterable[Program]) -> None:
        self._programs = {program.code.build_id: program for program in programs}
        self._frames: dict[bytes, dict[int, Stack]] = {}
        """By build id and ELF address; empty for a frame that is left out."""

    def add(self, dump: Dump, memory: MemoryProfile) -> int:
        """Add a dump's contexts, and return how many had no frame in the binaries' source."""
        addresses = set(chain.from_iterable(each.runtime_addresses for each in dump.contexts))
        frames: dict[int, Stack] = dict.fromkeys(addresses, ())
        segments = [each for each in dump.segments if each.build_id in self._programs]
        if not segments:
            raise MemoryProfileError(self._mismatch(dump))
        for start, end, load_bias, build_id in segments:
            if not load_bias <= start <= end < 1 << 63:
                raise MemoryProfileError("its list of modules is damaged; run the program again")
            inside = [address - load_bias for address in addresses if start <= address < end]
            known = self._frames.setdefault(build_id, {})
            new = [address for address in inside if address not in known]
            symbols = symbolize(self._programs[build_id], new)
            known.update((address, _program_frames(symbols, address)) for address in new)
            frames.update((address + load_bias, known[address]) for address in inside)
            used = {frame.guid for address in new for frame in known[address]}
            memory.names.update((guid, symbols.names[guid]) for guid in used)
        unplaced = 0
        for runtime_addresses, statistics, histogram in dump.contexts:
            if stack := tuple(chain.from_iterable(map(frames.__getitem__, runtime_addresses))):
                memory.add_context(stack, statistics, histogram)
            else:
                unplaced += 1
        return unplaced

    def _mismatch(self, dump: Dump) -> str:
        # The program itself is listed first.
        build_id = dump.segments[0].build_id.hex() if dump.segments else ""
        if not build_id:
            return "the program that wrote it has no build id; link it with -Wl,--build-id"
        if not self._programs:
            return f"a raw profile needs its program, of build id {build_id}; name it with -b"
        paths = " or ".join(program.code.path for program in self._programs.values())
        return f"it was written by build id {build_id}, not by {paths}; name that build with -b"


def _program_frames(symbols: Symbols, address: int) -> Stack:
    is_runtime = PurePath(symbols.files.get(address, "")).name in _RUNTIME_FILES
    return () if is_runtime else symbols.frames.get(address, ())
