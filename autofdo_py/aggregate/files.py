"""Telling the mapped files apart, and finding their build ids."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from autofdo_py.aggregate.counts import Module
from autofdo_py.aggregate.spaces import ANONYMOUS, FIRST_FILE, UNMAPPED, Region
from perfparse.abi import NO_TASK
from perfparse.sideband import Inode, Mmap

KERNEL_PATH = "[kernel.kallsyms]"

_ADDRESS_MASK = 2**64 - 1
_NOT_A_FILE = re.compile(rb"$|\[|//anon|/dev/zero|/anon_hugepage|/SYSV|/memfd:")


@dataclass
class MappedFile:
    """A file as the mapping records describe it."""

    name: str
    build_id: bytes | None
    inode: Inode | None
    extents: set[tuple[int, int]] = field(default_factory=set)


class FileTable:
    """Numbers the files in the order in which they are first mapped."""

    def __init__(self) -> None:
        self.files: dict[int, MappedFile] = {}
        self._numbers: dict[tuple[bytes, bytes | None, Inode | None], int] = {}

    def region(self, mmap: Mmap) -> Region:
        """What a mapping record puts into an address space. It may be empty."""
        pid, start, length, file_offset, executable, name, build_id, inode = mmap
        end = min(start + length, _ADDRESS_MASK)
        if not executable:
            return start, end, UNMAPPED, 0
        if pid == NO_TASK and name.startswith(KERNEL_PATH.encode()):
            # The offset is the address of the symbol after the name, or 0 if that was hidden.
            # Old kernels' mappings start at 0, so that they would cover user space too.
            start, file_offset = file_offset or start or end, 0
            length = max(end - start, 0)
        elif pid == NO_TASK:
            file_offset = 0
        elif not build_id and _NOT_A_FILE.match(name):
            return start, end, ANONYMOUS, 0
        number = self._numbers.setdefault((name, build_id, inode), FIRST_FILE + len(self.files))
        if number not in self.files:
            self.files[number] = MappedFile(os.fsdecode(name), build_id, inode)
        self.files[number].extents.add((file_offset, length))
        return start, end, number, (file_offset - start) & _ADDRESS_MASK


def identify(
    files: Mapping[int, MappedFile], build_ids: Mapping[str, set[bytes]]
) -> dict[int, Module]:
    """Name the module of each file, with the help of the recording's table of build ids."""
    inodes_by_name: dict[str, dict[Inode, None]] = defaultdict(dict)
    generations: dict[tuple[str, int], int] = {}
    for file in files.values():
        if file.inode and file.inode[3]:
            generations.setdefault((_path(file), file.inode[2]), file.inode[3])
    inodes: dict[int, Inode] = {}
    for number, file in files.items():
        if file.inode:
            # Mappings that were read from /proc come without the generation.
            generation = file.inode[3] or generations.get((_path(file), file.inode[2]), 0)
            inodes[number] = (*file.inode[:3], generation)
            inodes_by_name[file.name][inodes[number]] = None

    modules = {}
    for number, file in files.items():
        inode = inodes.get(number)
        listed = build_ids.get(_path(file) if _anchor(file) else file.name, set())
        # perf reads the ids when it ends, so one is true only of the last file that had the path.
        is_last = not inode or inode[2:] == next(reversed(inodes_by_name[file.name]))[2:]
        build_id = file.build_id or (min(listed) if len(listed) == 1 and is_last else None)
        modules[number] = Module(_path(file), build_id, None if build_id else inode, _anchor(file))
    return modules


def _anchor(file: MappedFile) -> str | None:
    if not file.name.startswith(KERNEL_PATH):
        return None
    return file.name.removeprefix(KERNEL_PATH) or "_text"


def _path(file: MappedFile) -> str:
    return KERNEL_PATH if _anchor(file) else file.name.removesuffix(" (deleted)")
