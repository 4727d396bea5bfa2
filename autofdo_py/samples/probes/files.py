"""The files that probed processes have mapped, with all that is known of their sites."""

import os
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pmu
from autofdo_py.binary.instructions import Kind
from autofdo_py.samples.counts import AddressCounts, CountTable, Module
from autofdo_py.samples.probes.code import Code
from autofdo_py.samples.probes.sites import Site, SiteKind
from autofdo_py.samples.probes.tally import Tally
from perfparse.chunks import Words
from perfparse.program_headers import ProgramHeaders

WALK_STRETCHES = 24
_MOST_FILES, _MOST_PROCESSES = 256, 1024
# Hardly anyone rebuilds these, and every program spends time in them.
_RUNTIME = re.compile(rb"/(usr/)?lib\w*/(.*/)?(lib(c|m|pthread|gcc_s|stdc\+\+)[.-]|ld-)[^/]*")
_TABLES = {SiteKind.DIRECTION: "directions", SiteKind.TARGET: "targets"}


class ProbedFile:
    """One file, however many processes run it."""

    def __init__(self, fd: int, module: Module, code: Code) -> None:
        self._fd = fd
        self._status = os.fstat(fd)
        self.code = code
        self.module = module
        self._tallies: dict[Site, Tally] = {}

    def walk(self, address: int, chance: random.Random, may_guess: bool) -> Iterator[Tally]:
        """Imagine how a thread goes on from a sample, and yield the sites that it meets.

        Their visits are counted. It stops at a branch that is yet to be probed, as what follows may
        never run. If it has to guess the way, what follows counts for less.
        """
        weight, returns, met = 1.0, [], set()
        for _ in range(WALK_STRETCHES):
            kind, address, target, site = self.code.stretch_from(address)
            outcome = None
            if site:
                tally = self._tallies.get(site) or self._tallies.setdefault(site, Tally(site))
                tally.visits += weight
                tally.is_in_short_loop |= site in met
                met.add(site)
                yield tally
                outcome = tally.likely_outcome(chance)
            if kind is Kind.CONDITIONAL:
                if outcome is None and site and not may_guess:
                    return
                if outcome is None:
                    outcome, weight = chance.getrandbits(1), weight / 2
                address = target if outcome else address
            elif kind in (Kind.CALL, Kind.INDIRECT_CALL) and (callee := target or outcome):
                returns.append(address)
                address = callee
            elif kind in (Kind.JUMP, Kind.INDIRECT_JUMP) and (label := target or outcome):
                address = label
            elif kind is Kind.RETURN and returns:
                address = returns.pop()
            elif kind >= Kind.JUMP:
                return

    def has_changed(self) -> bool:
        """Whether it was overwritten in place, so that its sites may be other instructions now."""
        try:
            now = os.fstat(self._fd)
        except OSError:
            return True
        return (now.st_mtime_ns, now.st_size) != (self._status.st_mtime_ns, self._status.st_size)

    def is_of(self, module: Module) -> bool:
        """Whether samples in the module are in this file."""
        if module.path != self.module.path:
            return False
        if module.build_id:
            return module.has_build_id(self.module.build_id or b"")
        return module.inode is not None and module.inode[2] == self._status.st_ino

    def counts(self) -> AddressCounts:
        """What the probes have found."""
        keys, columns = defaultdict(list), defaultdict[str, Any](lambda: defaultdict(list))
        for site, tally in self._tallies.items():
            table = _TABLES.get(site.kind, "values")
            for later_keys, row in tally.rows(self.code.offset_of):
                keys[table].append((self.code.offset_of(site.address) or 0, *later_keys))
                for name, count in row.items():
                    columns[table][name].append(count)
        tables = {table: CountTable(keys[table], columns[table]) for table in keys}
        return AddressCounts(0, frozenset(), **tables)


class Place(NamedTuple):
    """Where a thread was sampled."""

    pid: int
    tid: int
    mapping: pmu.Mapping
    file: ProbedFile
    address: int
    """In the file."""
    bias: int
    """The runtime address less the ELF address."""

    def is_still_mapped(self) -> bool:
        """After an exec or a dlclose, an address may hold another instruction."""
        return pmu.is_mapped(self.tid, self.mapping)


class ProbedFiles:
    """Finds the file at an address of a process. `cleanup` closes them."""

    def __init__(
        self, machine: str, is_wanted: Callable[[Module], bool], may_wait: bool, cleanup: ExitStack
    ) -> None:
        self._machine = machine
        self._is_wanted = is_wanted
        self._may_wait = may_wait
        self._cleanup = cleanup
        self._files: dict[tuple[int, int, int, bytes], ProbedFile | None] = {}
        self._overwritten: list[ProbedFile] = []
        self._mappings: dict[int, list[pmu.Mapping]] = {}

    def __iter__(self) -> Iterator[ProbedFile]:
        return filter(None, [*self._files.values(), *self._overwritten])

    def place(self, pid: int, tid: int, address: int) -> Place | None:
        """None unless it is in a file that is wanted."""
        mapping = _containing(self._mappings.get(pid, []), address)
        if not mapping or (mapping.inode and not pmu.is_mapped(tid, mapping)):
            if len(self._mappings) >= _MOST_PROCESSES:
                self._mappings.clear()
            self._mappings[pid] = pmu.executable_mappings(tid, with_copied=False)
            mapping = _containing(self._mappings[pid], address)
        if not mapping or not mapping.inode or not (file := self._file(tid, mapping)):
            return None
        linked = file.code.address_of(address - mapping.start + mapping.file_offset)
        return None if linked is None else Place(pid, tid, mapping, file, linked, address - linked)

    def is_code(self, place: Place, addresses: Words) -> NDArray[np.bool_]:
        """Whether each address is in a mapping that the process can execute."""
        spans = [each[:2] for each in self._mappings.get(place.pid) or [place.mapping]]
        starts, ends = np.array(spans, np.uint64).T
        inside: NDArray[np.bool_] = (addresses[:, None] - starts < ends - starts).any(axis=1)
        return inside

    def is_wanted_process(self, pid: int) -> bool:
        """Whether it maps a file that has been wanted, as far as `place` has seen."""
        return any(self._files.get(each[3:]) for each in self._mappings.get(pid, []))

    def _file(self, tid: int, mapping: pmu.Mapping) -> ProbedFile | None:
        key = mapping.major, mapping.minor, mapping.inode, mapping.name
        if (known := self._files.get(key)) and known.has_changed():
            del self._files[key]
            if known.module.build_id:  # by its inode, it would be taken for the new file
                self._overwritten.append(known)
        if key not in self._files:
            is_barred = _RUNTIME.fullmatch(mapping.name) or sum(1 for _ in self) >= _MOST_FILES
            if is_barred or (not self._may_wait and pmu.may_stall(tid, mapping)):
                self._files[key] = None
            elif opened := pmu.open_mapped_file(tid, mapping):  # else the process may have ended
                self._files[key] = None
                with ExitStack() as undo, suppress(OSError, ValueError, IndexError):
                    headers = ProgramHeaders(fd := undo.enter_context(opened).fileno())
                    module = Module(mapping.path, headers.build_id())
                    if self._is_wanted(module):
                        self._files[key] = ProbedFile(fd, module, Code(headers, self._machine))
                        self._cleanup.push(undo.pop_all())
        return self._files.get(key)


def _containing(mappings: list[pmu.Mapping], address: int) -> pmu.Mapping | None:
    return next((each for each in mappings if each.start <= address < each.end), None)
