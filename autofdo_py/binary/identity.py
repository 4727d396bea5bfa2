"""What tells one build from another: its build id or, if it has none, a hash of its code."""

from struct import pack

from autofdo_py.support.paths import StrPath, open_regular
from perfparse.program_headers import BUILD_ID_BYTES, ProgramHeaders

MAX_CODE_BYTES = 2 << 30

_CODE_HASH_MARK = b"code"
_CHUNK_BYTES = 1 << 20


def read_identity(fd: int, *, may_hash: bool = True) -> bytes | None:
    """Return the id of an open file; None if it is no linked ELF file, or has too much code."""
    headers = ProgramHeaders(fd)
    identity = headers.build_id() or (_hash_code(headers) if may_hash else None)
    return identity and identity[:BUILD_ID_BYTES]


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


def _hash_code(headers: ProgramHeaders) -> bytes | None:
    import hashlib

    code = [each for each in headers.segments if each.is_code]
    if not 0 < sum(each.size for each in code) <= MAX_CODE_BYTES:
        return None
    digest = hashlib.sha256()
    for _, _, offset, address, size in code:
        digest.update(pack("<3Q", offset, address, size))
        end = offset + size
        # A code segment can start with the file's header, which stripping changes.
        for at in range(max(offset, headers.header_bytes), end, _CHUNK_BYTES):
            if not (chunk := headers.read(at, min(_CHUNK_BYTES, end - at))):
                return None
            digest.update(chunk)
    return _CODE_HASH_MARK + digest.digest()
