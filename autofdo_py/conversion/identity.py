"""What tells one build from another: its build id or, if it has none, a hash of its code.

The daemon reads other users' files with this, so every read is bounded, and nothing is mapped: a
mapping would raise SIGBUS if the file's owner cut it short.
"""

import os
from struct import Struct, pack, unpack_from
from typing import NamedTuple

from autofdo_py.paths import StrPath, open_regular

ID_BYTES = 20
"""As much of a build id as the kernel's records hold."""
MAX_CODE_BYTES = 2 << 30

_CODE_HASH_MARK = b"code"
_MAX_SEGMENTS = 256
_MAX_NOTE_BYTES = 4096
_CHUNK_BYTES = 1 << 20
_PT_LOAD, _PT_NOTE, _PF_X, _NT_GNU_BUILD_ID = 1, 4, 1, 3

# By class: e_phoff, e_ehsize and e_phnum; a program header; the order of its fields in _Segment.
_LAYOUTS = {
    b"\x7fELF\x01\x01": (Struct("<28xI8xH2xH"), Struct("<3I4xI4xI4x"), (0, 4, 1, 2, 3)),
    b"\x7fELF\x02\x01": (Struct("<32xQ12xH2xH"), Struct("<2I2Q8xQ16x"), range(5)),
}


class _Segment(NamedTuple):
    kind: int
    flags: int
    file_offset: int
    address: int
    size: int


def read_identity(fd: int, *, may_hash: bool = True) -> bytes | None:
    """Return the id of an open file; None if it is no linked ELF file, or has too much code."""
    header_bytes, segments = _read_headers(fd)
    notes = (_build_id_in(fd, each) for each in segments if each.kind == _PT_NOTE)
    build_id = next(filter(None, notes), None)
    return build_id or (_hash_code(fd, header_bytes, segments) if may_hash else None)


def identity_of(path: StrPath, *, may_hash: bool = True) -> bytes | None:
    """Like `read_identity`; also None if the file cannot be read."""
    try:
        with open_regular(path) as fd:
            return read_identity(fd, may_hash=may_hash)
    except OSError:
        return None


def is_code_hash(identity: bytes | None) -> bool:
    """Whether an id was made here, and not by a linker."""
    return identity is not None and identity.startswith(_CODE_HASH_MARK)


def short_id(identity: bytes) -> str:
    """Enough of an id for a person to tell builds apart."""
    return f"code:{identity[-4:].hex()}" if is_code_hash(identity) else identity.hex()[:12]


def _read(fd: int, size: int, offset: int) -> bytes:
    return os.pread(fd, size, offset) if offset < 1 << 62 else b""


def _read_headers(fd: int) -> tuple[int, list[_Segment]]:
    start = _read(fd, 64, 0)
    if len(start) < 64 or start[:6] not in _LAYOUTS:
        return 0, []
    header, entry, order = _LAYOUTS[start[:6]]
    table_offset, header_bytes, count = header.unpack_from(start)
    table = _read(fd, min(count, _MAX_SEGMENTS) * entry.size, table_offset)
    rows = entry.iter_unpack(table) if len(table) == count * entry.size else ()
    return header_bytes, [_Segment(*(row[index] for index in order)) for row in rows]


def _build_id_in(fd: int, segment: _Segment) -> bytes | None:
    notes, at = _read(fd, min(segment.size, _MAX_NOTE_BYTES), segment.file_offset), 0
    while at + 16 <= len(notes):
        name_size, value_size, kind, name = unpack_from("<3I4s", notes, at)
        if (name_size, kind, name) == (4, _NT_GNU_BUILD_ID, b"GNU\0"):
            return notes[at + 16 :][: min(value_size, ID_BYTES)]
        at += 12 + name_size + -name_size % 4 + value_size + -value_size % 4
    return None


def _hash_code(fd: int, header_bytes: int, segments: list[_Segment]) -> bytes | None:
    import hashlib

    code = [each for each in segments if each.kind == _PT_LOAD and each.flags & _PF_X]
    if not 0 < sum(each.size for each in code) <= MAX_CODE_BYTES:
        return None
    digest = hashlib.sha256()
    for _, _, offset, address, size in code:
        digest.update(pack("<3Q", offset, address, size))
        end = offset + size
        # A code segment can start with the file's header, which stripping changes.
        for at in range(max(offset, header_bytes), end, _CHUNK_BYTES):
            if not (chunk := _read(fd, min(_CHUNK_BYTES, end - at), at)):
                return None
            digest.update(chunk)
    return (_CODE_HASH_MARK + digest.digest())[:ID_BYTES]
