"""The executable mappings of running processes, from /proc, and the files behind them.

The kernel reports only what is mapped after sampling starts. Like perf, `describe_processes`
synthesizes the records for what was there before.
"""

import mmap
import os
import re
import stat
import struct
from bisect import bisect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from perfparse.abi import SAMPLE_ID, Misc, Record
from perfparse.program_headers import BUILD_ID_BYTES, ProgramHeaders
from perfparse.sideband import DELETED
from pmu.perf_event import EventAttr

_LINE = rb"^([0-9a-f]+)-([0-9a-f]+) %s ([0-9a-f]+) ([0-9a-f]+):([0-9a-f]+) (\d+) *(.*)$"
_EXECUTABLE_LINE = re.compile(_LINE % b"..x.", re.MULTILINE)
_DATA_LINE = re.compile(_LINE % b"r.-p", re.MULTILINE)
_ANONYMOUS = re.compile(rb"$|\[anon|.* \(deleted\)$")

_REMOTE_FILE_SYSTEMS = rb"(nfs|cifs|smb|fuse|9p|virtiofs|ceph|afs|lustre|gpfs|beegfs)"

_PATH_MAX = 4096


class Mapping(NamedTuple):
    """One line of /proc/PID/maps."""

    start: int
    end: int
    file_offset: int
    major: int
    minor: int
    inode: int
    name: bytes

    @property
    def path(self) -> str:
        """Where the file is, or was until it was deleted."""
        return os.fsdecode(self.name).removesuffix(DELETED)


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


def executable_mappings(tid: int, with_copied: bool = True) -> list[Mapping]:
    """Return none for a kernel thread, and for a task that has ended or that we may not see.

    If all of a file's code was moved to huge pages, the mapping that it had is listed before those.
    Finding it means reading files, which `with_copied=False` avoids.
    """
    try:
        text = Path(f"/proc/{tid}/maps").read_bytes()
    except OSError:
        return []
    code = _parse(_EXECUTABLE_LINE, text)
    if anonymous := [each for each in code if with_copied and _ANONYMOUS.match(each.name)]:
        with_code = {each.inode for each in code}
        data = [each for each in _parse(_DATA_LINE, text) if each.inode]
        for copy in anonymous:
            after = bisect(data, copy)
            beside = [m for m in data[max(after - 1, 0) : after + 1] if m.inode not in with_code]
            if original := next((m for each in beside for m in _code_in(copy, tid, each)), None):
                code.insert(0, original)
    return code


def _parse(line: re.Pattern[bytes], text: bytes) -> list[Mapping]:
    mappings = []
    for *numbers, inode, name in line.findall(text):
        start, end, offset, major, minor = (int(number, 16) for number in numbers)
        unescaped = name.replace(rb"\012", b"\n")
        mappings.append(Mapping(start, end, offset, major, minor, int(inode), unescaped))
    return mappings


def _code_in(copy: Mapping, tid: int, data: Mapping) -> Iterator[Mapping]:
    """The mapping of a file's code that `copy` replaced, going by where the file's data is."""
    with suppress(OSError):
        if not (file := open_mapped_file(tid, data)):
            return
        with file:
            segments = ProgramHeaders(file.fileno()).segments
        page = -mmap.PAGESIZE
        for anchor in (each for each in segments if each.file_offset & page == data.file_offset):
            bias = data.start - (anchor.address & page)
            for _, _, offset, address, size in (each for each in segments if each.is_code):
                start, end = bias + (address & page), bias - (-(address + size) & page)
                if copy.start <= start < end <= copy.end:
                    yield data._replace(start=start, end=end, file_offset=offset & page)


def is_mapped(tid: int, mapping: Mapping) -> bool:
    """Whether a mapping of a file is still there. This is far quicker than listing them again."""
    try:
        name = os.readlink(b"/proc/%d/map_files/%x-%x" % (tid, mapping.start, mapping.end))  # noqa: PTH115
    except OSError:
        return False
    return name == mapping.name


def may_stall(tid: int, mapping: Mapping) -> bool:
    """Whether a file is served over a network or by a program, either of which may not answer."""
    device = rb"^\d+ \d+ %d:%d .* - " % (mapping.major, mapping.minor)
    try:
        mounts = Path(f"/proc/{tid}/mountinfo").read_bytes()
    except OSError:
        return True
    return bool(re.search(device + _REMOTE_FILE_SYSTEMS, mounts, re.MULTILINE))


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


def describe_processes(pids: Iterable[int], attr: EventAttr) -> bytes:
    """Return COMM and MMAP2 records, of time 0, as the event with this attr would write them.

    Call it once sampling is on, so that no change falls in between. A process that has ended, or
    that we may not see, is left out.
    """
    synthesizer = _Synthesizer(attr)
    return b"".join(record for pid in pids for record in synthesizer.records_of(pid))


class _Synthesizer:
    def __init__(self, attr: EventAttr) -> None:
        self._trailer = bytes(8 * (attr.sample_type & sum(SAMPLE_ID)).bit_count())
        self._build_ids: dict[tuple[int, int, int, bytes], bytes | None] = {}

    def records_of(self, pid: int) -> list[bytes]:
        tid, mappings = process_mappings(pid)
        try:
            name = Path(f"/proc/{pid}/comm").read_bytes().removesuffix(b"\n")
        except OSError:
            return []
        if not mappings:
            return []
        return [
            self._comm(pid, pid, name),
            *(self._comm(pid, other, name) for other in threads_of(pid) if other != pid),
            *(self._mmap2(pid, tid, mapping) for mapping in mappings),
        ]

    def _comm(self, pid: int, tid: int, name: bytes) -> bytes:
        misc = Misc.COMM_EXEC if tid == pid else 0
        return self._record(Record.COMM, misc, struct.pack("=II", pid, tid), name)

    def _mmap2(self, pid: int, tid: int, mapping: Mapping) -> bytes:
        start, end, file_offset, major, minor, inode, name = mapping
        key = major, minor, inode, name
        if inode and not self._build_ids.get(key):
            self._build_ids[key] = mapped_build_id(tid, mapping)
        if build_id := self._build_ids.get(key):
            misc, identity = (
                Misc.MMAP_BUILD_ID.value,
                struct.pack("=B3x20s", len(build_id), build_id),
            )
        else:
            misc, identity = 0, struct.pack("=IIQ8x", major, minor, inode)
        fields = struct.pack("=IIQQQ", pid, tid, start, end - start, file_offset) + identity
        fields += struct.pack("=II", mmap.PROT_READ | mmap.PROT_EXEC, mmap.MAP_PRIVATE)
        return self._record(Record.MMAP2, Misc.USER | misc, fields, name or b"//anon")

    def _record(self, kind: int, misc: int, fields: bytes, name: bytes) -> bytes:
        name = name[:_PATH_MAX]
        body = fields + name + bytes(8 - len(name) % 8) + self._trailer
        return struct.pack("=IHH", kind, misc, 8 + len(body)) + body
