"""Telling the mapped files apart, and finding their build ids."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from autofdo_py.samples.address_spaces import (
    ANONYMOUS,
    COPY,
    FIRST_FILE,
    UNMAPPED,
    AddressSpace,
    Region,
)
from autofdo_py.samples.counts import Module
from perfparse.abi import NO_TASK
from perfparse.sideband import DELETED, Inode, Mmap

KERNEL_PATH = "[kernel.kallsyms]"
MEMFD_PREFIX = "/memfd:"

_ADDRESS_MASK = 2**64 - 1
_NOT_A_FILE = re.compile(rb"$|\[|//anon|/dev/zero|/anon_hugepage|/SYSV")
# Anonymous memory, and the files that only serve to obtain huge pages.
_MAY_HOLD_COPY = re.compile(
    rb"$|\[anon|//anon|/dev/zero|/SYSV|/memfd:|.*huge(page|tlb).*\(deleted\)$"
)
_MAX_MEMFD_EXTENTS = 8
"""A program has a few code segments. A memfd that is mapped in more pieces is a JIT's heap."""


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

    def regions(self, mmap: Mmap, space: AddressSpace) -> list[Region]:
        """What a mapping record puts into an address space; nothing if its length is 0."""
        if copy := _copy_in_place(mmap, space):
            return [copy]
        start, end, file, shift = region = self._region(mmap)
        if start >= end:
            return []
        # /proc lists mappings by address, so a copy of the start of the code precedes the rest.
        if file >= FIRST_FILE and mmap.pid != NO_TASK:
            first, _, before, _ = space.region_at(start - 1)
            if before == ANONYMOUS and start - first <= mmap.file_offset:
                return [(first, start, file | COPY, shift), region]
        return [region]

    def _region(self, mmap: Mmap) -> Region:
        pid, start, length, file_offset, executable, name, build_id, inode = mmap
        end = min(start + length, _ADDRESS_MASK)
        if not executable:
            return start, end, UNMAPPED, 0
        if pid == NO_TASK and name.startswith(os.fsencode(KERNEL_PATH)):
            # The offset is the address of the symbol after the name, or 0 if that was hidden.
            # Old kernels' mappings start at 0, so that they would cover user space too.
            start, file_offset = file_offset or start or end, 0
            length = max(end - start, 0)
        elif pid == NO_TASK:
            file_offset = 0
        if (number := self._numbers.get((name, build_id, inode))) is None:
            if pid != NO_TASK and not build_id and _NOT_A_FILE.match(name):
                return start, end, ANONYMOUS, 0
            number = self._numbers[name, build_id, inode] = FIRST_FILE + len(self.files)
            self.files[number] = MappedFile(os.fsdecode(name), build_id, inode)
        file = self.files[number]
        is_heap = len(file.extents) >= _MAX_MEMFD_EXTENTS and file.name.startswith(MEMFD_PREFIX)
        if is_heap and not build_id and (file_offset, length) not in file.extents:
            return start, end, ANONYMOUS, 0
        file.extents.add((file_offset, length))
        return start, end, number, (file_offset - start) & _ADDRESS_MASK


def _copy_in_place(mmap: Mmap, space: AddressSpace) -> Region | None:
    """The region for anonymous memory that replaces a file's code, or follows a part of it.

    Programs move their code to huge pages by mapping those at the same addresses. The memory may be
    mapped as data first. If the move preceded the recording, only the rest of the code shows it.
    """
    if mmap.pid == NO_TASK or mmap.build_id or not _MAY_HOLD_COPY.match(mmap.name):
        return None
    if mmap.name.startswith(os.fsencode(MEMFD_PREFIX)) and mmap.file_offset:
        return None  # a segment of a program that the memfd holds
    start, end = mmap.start, min(mmap.start + mmap.length, _ADDRESS_MASK)
    original = space.first_file_in(start, end)
    if not original and mmap.executable:
        before = space.region_at(start - 1)
        original = before if FIRST_FILE <= before[2] < COPY else None
    return (start, end, original[2] | COPY, original[3]) if original and start < end else None


def identify(
    files: Mapping[int, MappedFile], build_ids: Mapping[str, set[bytes]]
) -> dict[int, Module]:
    """Name the module of each file, with the help of the recording's table of build ids."""
    inodes = _complete_inodes(files)
    # perf reads the ids when it ends, so one is true only of the file that had the path by then:
    # the last to appear, unless that was deleted.
    deleted = {inodes[n][2:] for n in inodes if files[n].name.endswith(DELETED)}
    appearances = dict.fromkeys((_path(files[n]), inode[2:]) for n, inode in inodes.items())
    last_at_path = dict(appearances.keys())
    modules = {}
    for number, file in files.items():
        path, inode = _path(file), inodes.get(number)
        listed = build_ids.get(path, set())
        is_current = not inode or (inode[2:] == last_at_path[path] and inode[2:] not in deleted)
        if file.name.endswith(DELETED) or not is_current or len(listed) != 1:
            listed = set()
        build_id = file.build_id or min(listed, default=None)
        modules[number] = Module(path, build_id, None if build_id else inode, _anchor(file))
    return modules


def _complete_inodes(files: Mapping[int, MappedFile]) -> dict[int, Inode]:
    """Mappings that were read from /proc lack the generation; another of the file may have it."""
    known = [(number, _path(file), file.inode) for number, file in files.items() if file.inode]
    generations = {(path, inode[2]): inode[3] for _, path, inode in reversed(known) if inode[3]}
    return {
        number: (*inode[:3], inode[3] or generations.get((path, inode[2]), 0))
        for number, path, inode in known
    }


def _anchor(file: MappedFile) -> str | None:
    if not file.name.startswith(KERNEL_PATH):
        return None
    return file.name.removeprefix(KERNEL_PATH) or "_text"


def _path(file: MappedFile) -> str:
    return KERNEL_PATH if _anchor(file) else file.name.removesuffix(DELETED)
