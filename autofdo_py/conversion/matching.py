"""Deciding which of a recording's modules are a given binary."""

import fcntl
import operator
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path, PurePath

from autofdo_py.aggregate.counts import Event, Module, RecordingCounts
from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import BinaryError
from autofdo_py.conversion.fit import proof_of_fit
from autofdo_py.conversion.identity import identity_of, is_code_hash
from autofdo_py.errors import AutofdoError
from autofdo_py.flow.samples import PlacedCounts

MIN_PROOF = 8
"""Distinct addresses that must fit where the name or the inode speaks against the binary."""

_FS_IOC_GETVERSION = 0x80087601


class MismatchError(AutofdoError):
    """The recording is of another build of the binary."""


class NamesakeError(MismatchError):
    """What was recorded has the binary's name, but ran from another folder."""


@dataclass(frozen=True)
class Match:
    """A binary, and what a recording has of it."""

    disassembler: Disassembler
    modules: set[Module]
    notes: list[str]
    """What was left out or taken on trust, for the user to read."""

    @property
    def path(self) -> str:
        return self.disassembler.program.code.path

    def place(self, counts: RecordingCounts, event: Event) -> tuple[PlacedCounts, int] | None:
        """One event's counts at the binary's addresses, and their number of samples."""
        parts = {m: c for (m, e), c in counts.modules.items() if e == event and m in self.modules}
        if not parts:
            return None
        total = reduce(operator.add, parts.values())
        return PlacedCounts.of(total, next(iter(parts)), self.disassembler.program), total.samples


def match_binary(counts: RecordingCounts, disassembler: Disassembler) -> Match:
    """Find the modules that are this binary. It is an error if there are only namesakes."""
    elf = disassembler.program.code
    modules = {module for module, _ in counts.modules}
    identity = elf.build_id
    if not identity and any(is_code_hash(module.build_id) for module in modules):
        identity = identity_of(elf.path)
    by_id = {m for m in modules if identity and m.has_build_id(identity)}
    unidentified = {module for module in modules if module.build_id is None}
    real_path = os.path.realpath(elf.path)
    paths = {real_path, *(module.path for module in by_id)}
    names = {PurePath(path).name.removesuffix(".unstripped") for path in (real_path, elf.path)}
    is_kernel = elf.code_segments[0].address < 0
    at_path = {module for module in modules if module.path in paths}
    named = {m for m in modules if PurePath(m.path).name in names or (m.is_kernel and is_kernel)}
    named |= at_path
    unproven = set()

    def fits(module: Module) -> bool:
        parts = (each for (m, _), each in counts.modules.items() if m == module)
        proof = proof_of_fit(reduce(operator.add, parts), module, disassembler)
        if proof is None:
            return False
        if proof >= MIN_PROOF or _is_copy_of_recorded_file(module, elf):
            return True
        unproven.add(module)
        return module in named and not _is_on_recorded_device(module, elf.path)

    def fitting(candidates: Iterable[Module]) -> set[Module]:
        return set(filter(fits, unidentified.intersection(candidates)))

    found = by_id | fitting(m for m in modules if m in at_path or _has_inode(m, elf.path))
    # A file elsewhere is taken only when nothing better identifies the binary.
    if not found and not at_path:
        found = fitting(named) or fitting(modules - named)
        _refuse_several(elf, found)
    if named and not found:
        problem = _another_build(elf, min(at_path or named, key=repr))
        raise MismatchError(problem) if at_path else NamesakeError(problem)
    notes = [
        f"left out the samples of another build that also ran as {path}"
        for path in sorted({module.path for module in at_path - found})
    ] + [
        f"took {path} for {elf.path} by name and size alone; "
        "perf record --buildid-mmap makes that certain"
        for path in sorted({module.path for module in unproven & found})
    ]
    return Match(disassembler, found, notes)


def _refuse_several(elf: ElfFile, found: set[Module]) -> None:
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
