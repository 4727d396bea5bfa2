"""The records that running processes would have caused, had they been sampled from their start."""

import mmap
import struct
from collections.abc import Iterable
from pathlib import Path

from perfparse.abi import Misc, Record
from pmu.attr import EventAttr, Sample
from pmu.mappings import Mapping, mapped_build_id, process_mappings, threads_of

_IN_TRAILER = Sample.TID | Sample.TIME | Sample.CPU | Sample.IDENTIFIER
_PATH_MAX = 4096


def describe_processes(pids: Iterable[int], attr: EventAttr) -> bytes:
    """Return COMM and MMAP2 records, of time 0, as the event with this attr would write them.

    Call it once sampling is on, so that no change falls in between. A process that has ended, or
    that we may not see, is left out.
    """
    snapshot = _Snapshot(attr)
    return b"".join(record for pid in pids for record in snapshot.records_of(pid))


class _Snapshot:
    def __init__(self, attr: EventAttr) -> None:
        self._trailer = bytes(8 * (attr.sample_type & _IN_TRAILER).bit_count())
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
