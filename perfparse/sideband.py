"""The records that give samples their meaning: mappings, tasks, context switches and losses."""

import struct
from typing import NamedTuple

import numpy as np

from perfparse.abi import NO_TASK, RECORD_HEADER_SIZE, Field, Misc, Record
from perfparse.chunks import Chunk, Indices, Words, require
from perfparse.errors import damaged
from perfparse.header import Header

TASK_RECORDS = (Record.MMAP, Record.MMAP2, Record.COMM, Record.FORK, Record.EXIT)
SWITCH_RECORDS = (Record.SWITCH, Record.SWITCH_CPU_WIDE, Record.ITRACE_START)
_PROT_EXEC = 4
_MMAP_DATA, _MMAP_BUILD_ID = Misc.MMAP_DATA.value, Misc.MMAP_BUILD_ID.value
_COMM_EXEC, _FORK_EXEC = Misc.COMM_EXEC.value, Misc.FORK_EXEC.value

DELETED = " (deleted)"
"""What the kernel appends to the name of a mapped file that is no longer at that path."""

Inode = tuple[int, int, int, int]
"""Device major and minor, inode number and generation."""


class Mmap(NamedTuple):
    """MMAP or MMAP2. It replaces whatever it overlaps: there is no record of an unmapping."""

    pid: int
    start: int
    length: int
    file_offset: int
    executable: bool
    name: bytes
    build_id: bytes | None
    inode: Inode | None


class Comm(NamedTuple):
    """A thread got a name, by exec or by asking for it."""

    pid: int
    tid: int
    name: bytes
    is_exec: bool


class Fork(NamedTuple):
    """A new thread, or a new process if `pid` is not `parent_pid`."""

    pid: int
    tid: int
    parent_pid: int
    inherits_mappings: bool
    """False when perf describes a process that was running before the recording."""


class Exit(NamedTuple):
    """A thread ended."""

    pid: int
    tid: int


TaskRecord = Mmap | Comm | Fork | Exit


class TaskDecoder:
    """Decodes the TASK_RECORDS of one byte order."""

    def __init__(self, byte_order: str) -> None:
        self._head = struct.Struct(byte_order + "IH2xII").unpack_from
        self._extent = struct.Struct(byte_order + "16xQQQ").unpack_from
        self._identity = struct.Struct(byte_order + "40xIIQQI4x").unpack_from
        self._thread = struct.Struct(byte_order + "16xI").unpack_from
        self._by_type = {
            Record.MMAP.value: self._mmap,
            Record.MMAP2.value: self._mmap2,
            Record.COMM.value: self._comm,
            Record.FORK.value: self._fork,
            Record.EXIT.value: self._exit,
        }

    def decode(self, record: bytes) -> TaskRecord:
        """Decode one record, given with its header."""
        try:
            kind, misc, pid, second_id = self._head(record)
            return self._by_type[kind](record, misc, pid, second_id)
        except struct.error as error:
            raise damaged("a mapping or task record is shorter than its contents") from error

    def _mmap(self, record: bytes, misc: int, pid: int, _tid: int) -> TaskRecord:
        name = record[40:].partition(b"\0")[0]
        start, length, offset = self._extent(record)
        return Mmap(pid, start, length, offset, not misc & _MMAP_DATA, name, None, None)

    def _mmap2(self, record: bytes, misc: int, pid: int, _tid: int) -> TaskRecord:
        name = record[72:].partition(b"\0")[0]
        start, length, offset = self._extent(record)
        major, minor, number, generation, protection = self._identity(record)
        executable = bool(protection & _PROT_EXEC if protection else not misc & _MMAP_DATA)
        if misc & _MMAP_BUILD_ID:
            build_id = record[44 : 44 + min(record[40], 20)]
            return Mmap(pid, start, length, offset, executable, name, build_id or None, None)
        inode = (major, minor, number, generation) if number else None
        return Mmap(pid, start, length, offset, executable, name, None, inode)

    def _comm(self, record: bytes, misc: int, pid: int, tid: int) -> TaskRecord:
        return Comm(pid, tid, record[16:].partition(b"\0")[0], bool(misc & _COMM_EXEC))

    def _fork(self, record: bytes, misc: int, pid: int, parent_pid: int) -> TaskRecord:
        return Fork(pid, self._thread(record)[0], parent_pid, not misc & _FORK_EXEC)

    def _exit(self, record: bytes, _misc: int, pid: int, _parent_pid: int) -> TaskRecord:
        return Exit(pid, self._thread(record)[0])


def host_rows(chunk: Chunk, *types: Record) -> Indices:
    """The records of these types, without those that describe a virtual machine."""
    rows = chunk.rows_of(*types)
    return rows[chunk.misc(rows) & Misc.CPUMODE_MASK.value < Misc.GUEST_KERNEL.value]


def trailer_column(
    chunk: Chunk, header: Header, rows: Indices, field: Field, default: int, code: str = "u8"
) -> Words:
    """One field of the sample_id that ends the kernel's records other than samples."""
    values = np.full(len(rows), default, np.uint64)
    if not len(rows) or not header.attrs:
        return values
    ends = chunk.ends[rows]
    room = ends - chunk.starts[rows] - RECORD_HEADER_SIZE
    groups: list[tuple[int | None, Indices]] = [(0, np.arange(len(rows)))]
    if len(header.attrs) > 1 and Field.IDENTIFIER in header.attrs[0].trailer_fields():
        groups = list(header.group_by_attr(chunk.read(ends - 8)))
    for attr_index, group in groups:
        fields = header.attrs[attr_index or 0].trailer_fields()
        if field in fields:
            distance = 8 * (len(fields) - fields.index(field))
            require(room[group] >= distance)
            values[group] = chunk.read(ends[group] - distance, code)
    return values


class Switches(NamedTuple):
    """From each time on, a process ran on a CPU."""

    cpus: Words
    times: Words
    pids: Words


def context_switches(chunk: Chunk, header: Header) -> Switches:
    """What a chunk's SWITCH_RECORDS say."""
    rows = chunk.rows_of(*SWITCH_RECORDS)
    leaving = chunk.misc(rows) & Misc.SWITCH_OUT.value != 0
    # Only the CPU-wide record of a task that leaves names the one that comes.
    kept = ~leaving | (chunk.types[rows] == Record.SWITCH_CPU_WIDE.value)
    rows, leaving = rows[kept], leaving[kept]
    pids = trailer_column(chunk, header, rows, Field.TID, NO_TASK, "u4")
    named_in_body = leaving | (chunk.types[rows] == Record.ITRACE_START.value)
    pids[named_in_body] = chunk.body_column(rows[named_in_body], 0, "u4")
    cpus = trailer_column(chunk, header, rows, Field.CPU, NO_TASK, "u4")
    return Switches(cpus, trailer_column(chunk, header, rows, Field.TIME, 0), pids)


class Losses(NamedTuple):
    """What the kernel reported as missing."""

    records: int = 0
    samples: int = 0
    throttles: int = 0

    @property
    def lost(self) -> int:
        """perf repeats the ring's losses per event as LOST_SAMPLES, so the two are not added."""
        return max(self.records, self.samples)

    def plus(self, other: "Losses") -> "Losses":
        """The sum of both."""
        return Losses(*map(sum, zip(self, other, strict=True)))


def losses(chunk: Chunk) -> Losses:
    """Add up a chunk's LOST, LOST_SAMPLES and THROTTLE records."""
    if not len(chunk.rows_of(Record.LOST, Record.LOST_SAMPLES, Record.THROTTLE)):
        return Losses()
    return Losses(
        sum(chunk.body_column(chunk.rows_of(Record.LOST), 8).tolist()),
        sum(chunk.body_column(chunk.rows_of(Record.LOST_SAMPLES), 0).tolist()),
        len(chunk.rows_of(Record.THROTTLE)),
    )
