"""Deciding which of a recording's modules are a given binary."""

import fcntl
import os
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import BinaryError
from autofdo_py.binary.identity import identity_of, is_code_hash
from autofdo_py.binary.program import open_program
from autofdo_py.flow.placed_counts import PlacedCounts
from autofdo_py.matching.address_fit import (
    Fit,
    ends_in_place,
    fit_with_id,
    fit_without_id,
    unshifted,
)
from autofdo_py.samples.counts import AddressCounts, Event, Module, RecordingCounts
from autofdo_py.samples.mapped_files import MEMFD_PREFIX
from autofdo_py.support.errors import AutofdoError

_FS_IOC_GETVERSION = 0x80087601


class MismatchError(AutofdoError):
    """The recording is of another build of the binary."""


class SameNameError(MismatchError):
    """What was recorded has the binary's name, but ran from another folder."""


@dataclass(frozen=True)
class Match:
    """A binary, and what a recording has of it."""

    disassembler: Disassembler
    shifts: dict[Module, int]
    """Its modules, each with the distance by which its code lies later in the file."""
    notes: list[str]
    """What was left out or taken on trust, for the user to read."""

    @property
    def modules(self) -> set[Module]:
        return set(self.shifts)

    @property
    def path(self) -> str:
        return self.disassembler.program.code.path

    def place(self, counts: RecordingCounts, event: Event) -> tuple[PlacedCounts, int] | None:
        """One event's counts at the binary's addresses, and their number of samples."""
        parts = {m: c for (m, e), c in counts.modules.items() if e == event and m in self.shifts}
        if not parts:
            return None
        total = AddressCounts.sum([unshifted(each, self.shifts[m]) for m, each in parts.items()])
        return PlacedCounts.of(total, next(iter(parts)), self.disassembler.program), total.samples


def match_binary(counts: RecordingCounts, disassembler: Disassembler, option: str = "-b") -> Match:
    """Find the modules that are this binary. It is an error if only its name fits."""
    return _Matcher(counts, disassembler, option).match()


class _Matcher:
    """Weighs the build ids, paths, inodes and addresses of all modules for one binary."""

    def __init__(self, counts: RecordingCounts, disassembler: Disassembler, option: str) -> None:
        self._disassembler = disassembler
        self._option = option  # by which the user names a binary
        self._elf = elf = disassembler.program.code
        self._parts: dict[Module, list[AddressCounts]] = defaultdict(list)
        for (module, _), each in counts.modules.items():
            self._parts[module].append(each)
        modules = set(self._parts)
        identity = elf.build_id
        if not identity and any(is_code_hash(module.build_id) for module in modules):
            identity = identity_of(elf.path)
        self._by_id = {m for m in modules if identity and m.has_build_id(identity)}
        real_path = os.path.realpath(elf.path)
        paths = {real_path, *(module.path for module in self._by_id)}
        names = {PurePath(path).name.removesuffix(".unstripped") for path in (real_path, elf.path)}
        is_kernel = elf.code_segments[0].address < 0
        self._at_path = {module for module in modules if module.path in paths}
        self._named = self._at_path | {
            m
            for m in modules
            if PurePath(m.path.removeprefix(MEMFD_PREFIX)).name in names
            or (m.is_kernel and is_kernel)
        }
        self._unproven: set[Module] = set()

    def match(self) -> Match:
        elf, at_path, named = self._elf, self._at_path, self._named
        # The path of a memfd says nothing, and a program may run from a file and a memfd at once.
        memfds = {module for module in self._parts if module.path.startswith(MEMFD_PREFIX)}
        files = self._parts.keys() - memfds
        found = self._fitting(self._by_id | at_path | {m for m in files if _has_inode(m, elf.path)})
        # A file elsewhere is taken only when nothing better identifies the binary.
        if not found and not at_path:
            found = self._fitting(named - memfds) or self._fitting(files - named)
            _refuse_several(elf, found)
        found |= self._fitting(memfds - self._by_id)
        # JIT code in the place of an unloaded library is no sign that another build ran.
        others = {m for m in named if not (m.is_copy and m in self._by_id)}
        if others and not found:
            problem = self._mismatch(
                min(others & self._by_id or others & at_path or others, key=_files_first)
            )
            raise MismatchError(problem) if at_path else SameNameError(problem)
        return Match(self._disassembler, found, sorted(set(self._notes(set(found)))))

    def _fitting(self, candidates: Iterable[Module]) -> dict[Module, int]:
        return {m: shift for m in candidates if (shift := self._shift_of(m)) is not None}

    def _shift_of(self, module: Module) -> int | None:
        """None if the module is not this binary."""
        if module in self._by_id and module.is_kernel:
            return 0  # it patches its own instructions as it boots
        if module.build_id and module not in self._by_id and module not in self._named:
            return None
        counts = AddressCounts.sum(self._parts[module])
        if module in self._by_id:
            fit = fit_with_id(counts, module, self._disassembler)
        elif module.build_id and not _id_is_of_another_file(module, counts):
            return None
        else:
            fit = fit_without_id(counts, module, self._disassembler)
        return fit.shift if fit and (fit.is_proven or self._needs_no_proof(module, fit)) else None

    def _needs_no_proof(self, module: Module, fit: Fit) -> bool:
        """Whether to take a module whose addresses neither prove nor refute the match."""
        elf = self._elf
        # A library can be unloaded and leave its addresses to a JIT. An executable cannot.
        if module.is_copy and not (elf.is_executable and fit.is_close):
            return False
        if module.build_id:
            return module in self._by_id
        if _is_copy_of_recorded_file(module, elf):
            return True
        self._unproven.add(module)
        return module in self._named and not _is_on_recorded_device(module, elf.path)

    def _notes(self, found: set[Module]) -> Iterator[str]:
        for module in self._at_path - found:
            if module.is_copy or module in self._by_id:
                yield f"left out some samples: {self._mismatch(module)}"
            else:
                yield f"left out the samples of another build that also ran as {module.path}"
        for module in self._unproven & found:
            yield (
                f"took {module.path} for {self._elf.path} by name and size alone; "
                "perf record --buildid-mmap makes that certain"
            )
        for module in found - self._by_id:
            if module.build_id:
                yield (
                    f"took {module.path} for {self._elf.path} by its addresses; the build id that "
                    "perf listed is that of the file at this path outside the chroot"
                )

    def _mismatch(self, module: Module) -> str:
        """Why a module with the binary's id or name is not used, and what to do."""
        elf = self._elf
        if module.is_copy and (module in self._by_id or not module.build_id):
            return (
                f"anonymous memory took the place of {module.path}, and its samples do not prove "
                f"it a copy of the code in {elf.path}; if the program moves its code to huge "
                "pages, record branch stacks, or record with that turned off"
            )
        if module in self._by_id:
            return (
                f"{elf.path} has the build id that was recorded for {module.path}, but the samples "
                f"do not match its instructions; name the very file that ran with {self._option}: "
                "it was rewritten after linking, or it ran in a chroot and perf listed the id of "
                "the file outside, which perf record --buildid-mmap avoids"
            )
        problem = _another_build(elf, module)
        real_path = os.path.realpath(elf.path)
        if real_path == module.path:
            problem += (
                "; if it ran in a chroot or a container, "
                f"name the file in there with {self._option}"
            )
        elif module.build_id and real_path.endswith(module.path):
            problem += (
                "; for a program in a chroot, perf lists the id of the file outside, "
                "unless perf record is given --buildid-mmap"
            )
        return problem


def _files_first(module: Module) -> tuple[bool, str]:
    return module.is_copy, repr(module)


def _id_is_of_another_file(module: Module, counts: AddressCounts) -> bool:
    """Whether the file that has the module's path and build id is not what was sampled.

    perf record reads the ids when it ends, from the paths in the mapping records. The path of a
    program in a chroot is relative to that root, and may lead to another file on the host.
    """
    with suppress(AutofdoError):
        listed = open_program(module.path)
        if listed.code.build_id and module.has_build_id(listed.code.build_id):
            fit = fit_with_id(counts, module, Disassembler(listed))
            # A stripped file has no functions to check addresses in, but its size still tells.
            return not fit or not (fit.checked or ends_in_place(counts, listed.code))
    return False


def _refuse_several(elf: ElfFile, found: Iterable[Module]) -> None:
    if len(paths := sorted({module.path for module in found})) > 1:
        raise MismatchError(
            f"the recording has no build ids, and {elf.path} could be any of "
            f"{', '.join(paths)}; give it by the path it ran from"
        )


def _another_build(elf: ElfFile, module: Module) -> str:
    ours = elf.build_id.hex() if elf.build_id else "missing"
    reason = (
        f"its build id is {ours}, not {module.build_id.hex()}"
        if module.build_id
        else "there is no build id to compare, and the samples do not match its instructions"
    )
    if is_code_hash(module.build_id):
        reason = "its code differs"
    return (
        f"{elf.path} is not the build that was recorded as {module.path}: {reason}; "
        "use the binary that ran, or record again"
    )


def _is_copy_of_recorded_file(module: Module, elf: ElfFile) -> bool:
    """Whether the very file that ran is still here, and is this one or has its instructions."""
    if _has_inode(module, elf.path):
        return True
    with suppress(BinaryError):
        return _has_inode(module, module.path) and ElfFile(module.path).has_same_code(elf)
    return False


def _is_on_recorded_device(module: Module, path: str) -> bool:
    """If so, inode numbers can be compared."""
    with suppress(OSError):
        device = Path(path).stat().st_dev
        return module.inode is not None and module.inode[:2] == (os.major(device), os.minor(device))
    return False


def _has_inode(module: Module, path: str) -> bool:
    if not (module.inode and _is_on_recorded_device(module, path) and Path(path).is_file()):
        return False
    _, _, number, generation = module.inode
    if Path(path).stat().st_ino != number:
        return False
    # A linker deletes its old output, and the new one often gets the same number.
    with suppress(OSError), Path(path).open("rb") as file:
        (current,) = struct.unpack_from("I", fcntl.ioctl(file, _FS_IOC_GETVERSION, bytes(8)))
        return generation in (0, current)
    return True
