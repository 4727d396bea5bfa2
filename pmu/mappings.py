"""The executable mappings of a running process, and the files behind them."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from perfparse.program_headers import BUILD_ID_BYTES, ProgramHeaders

_EXECUTABLE_LINE = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) ..x. ([0-9a-f]+) ([0-9a-f]+):([0-9a-f]+) (\d+) *(.*)$", re.MULTILINE
)


class Mapping(NamedTuple):
    """One line of /proc/PID/maps."""

    start: int
    end: int
    file_offset: int
    major: int
    minor: int
    inode: int
    name: bytes


def threads_of(pid: int) -> list[int]:
    """Return the ids of a process's threads; none if it has ended."""
    try:
        return sorted(map(int, os.listdir(f"/proc/{pid}/task")))  # noqa: PTH208
    except OSError:
        return []


def process_mappings(pid: int) -> tuple[int, list[Mapping]]:
    """Return a thread and its mappings. A main thread that ends before the others shows none."""
    for tid in threads_of(pid):
        if mappings := executable_mappings(tid):
            return tid, mappings
    return pid, []


def executable_mappings(tid: int) -> list[Mapping]:
    """Return none for a kernel thread, and for a task that has ended or that we may not see."""
    try:
        text = Path(f"/proc/{tid}/maps").read_bytes()
    except OSError:
        return []
    mappings = []
    for *numbers, inode, name in _EXECUTABLE_LINE.findall(text):
        start, end, offset, major, minor = (int(number, 16) for number in numbers)
        unescaped = name.replace(rb"\012", b"\n")
        mappings.append(Mapping(start, end, offset, major, minor, int(inode), unescaped))
    return mappings


def open_mapped_file(tid: int, mapping: Mapping) -> BinaryIO | None:
    """Open the very file that is mapped, though it be deleted, replaced or in a container."""
    # Only privileged users may follow map_files.
    for place in (
        f"map_files/{mapping.start:x}-{mapping.end:x}",
        f"root/{os.fsdecode(mapping.name)}",
        "exe",
    ):
        with suppress(OSError):
            # O_PATH opens nothing yet: a device or a FIFO could be waiting at that name.
            handle = os.open(f"/proc/{tid}/{place}", os.O_PATH)
            try:
                status = os.fstat(handle)
                if stat.S_ISREG(status.st_mode) and status.st_ino == mapping.inode:
                    # Without O_NONBLOCK, the owner of a lease on the file could make us wait.
                    fd = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
                    return os.fdopen(fd, "rb")
            finally:
                os.close(handle)
    return None


def mapped_build_id(tid: int, mapping: Mapping) -> bytes | None:
    """Return the build id that the kernel would report. Only headers and notes are read."""
    with suppress(OSError):
        if file := open_mapped_file(tid, mapping):
            with file:
                build_id = ProgramHeaders(file.fileno()).build_id()
            return build_id if build_id and len(build_id) <= BUILD_ID_BYTES else None
    return None
