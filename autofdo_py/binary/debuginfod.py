"""Downloads from the servers in DEBUGINFOD_URLS, into the cache that debuginfod clients share."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

_DEFAULT_LIMITS = {
    "DEBUGINFOD_TIMEOUT": 30,  # Seconds of silence.
    "DEBUGINFOD_MAXTIME": 1800,  # Seconds for one file.
    "DEBUGINFOD_MAXSIZE": 16 << 30,
}
_IMA_POLICIES = {"ima:enforcing": True, "ima:ignore": False}
# A signature starts with its type (3), its version (2) and its hash; a key id and a size follow.
_IMA_HASHES = {bytes([3, 2, 2]): "sha1", bytes([3, 2, 4]): "sha256"}
_IMA_HEADER_BYTES = 9
_CERTIFICATE_SUFFIXES = (".der", ".pem", ".crt", ".cer", ".cert")


class DownloadError(Exception):
    """One server did not deliver; the message says why, and the next server may be tried."""


class Server(NamedTuple):
    """One address in DEBUGINFOD_URLS."""

    url: str
    needs_signature: bool


def servers() -> list[Server]:
    """Return the servers that the user has chosen. There is no default.

    As in elfutils' init_server_urls, a word `ima:POLICY` applies to the servers after it.
    """
    found, needs_signature = [], False
    for word in os.environ.get("DEBUGINFOD_URLS", "").split():
        if word.startswith("ima:"):
            needs_signature = _IMA_POLICIES.get(word, needs_signature)
        else:
            found.append(Server(word, needs_signature))
    return found


def display_name(server: Server) -> str:
    """Return a server's address without any password in it."""
    return re.sub(r"[^/]*@", "", server.url)


def cache_path(build_id: bytes, kind: str) -> Path:
    """Return where a "debuginfo" or "executable" file is kept."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    cache = os.environ.get("DEBUGINFOD_CACHE_PATH") or f"{caches}/debuginfod_client"
    return Path(cache, build_id.hex(), kind)


@contextlib.contextmanager
def download(server: Server, build_id: bytes, kind: str) -> Iterator[Path]:
    """Yield a temporary file beside its place in the cache; it goes unless it is moved there.

    Other clients trust the cache unchecked, so the file has passed its server's policy, and it and
    its folders have the modes that elfutils gives them.
    """
    import http.client
    import tempfile

    folder = cache_path(build_id, kind).parent
    try:
        for each in [*reversed(folder.parents), folder]:
            each.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            path = Path(scratch, kind)
            with path.open("wb") as file:
                signature = _copy(server, f"buildid/{build_id.hex()}/{kind}", file)
            if server.needs_signature:
                _verify(path, bytes.fromhex(signature))
            path.chmod(0o400)
            yield path
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DownloadError(error) from error


def _verify(path: Path, signature: bytes) -> None:
    """Check a file's IMA signature against the certificates in DEBUGINFOD_IMA_CERT_PATH."""
    import hashlib
    import subprocess

    if not (algorithm := _IMA_HASHES.get(signature[:3])):
        kind = "a signature of an unknown kind" if signature else "no signature"
        raise DownloadError(f"ima:enforcing is set, and the file has {kind}")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, algorithm).digest()
    signature_file = path.with_name("signature")
    signature_file.write_bytes(signature[_IMA_HEADER_BYTES:])
    check = ["openssl", "pkeyutl", "-verify", "-certin", "-pkeyopt", f"digest:{algorithm}"]
    for certificate in _certificates():
        form = "PEM" if b"-----BEGIN" in certificate.read_bytes() else "DER"
        files = ["-keyform", form, "-inkey", str(certificate), "-sigfile", str(signature_file)]
        try:
            if not subprocess.run(check + files, input=digest, capture_output=True).returncode:
                return
        except FileNotFoundError as error:
            raise DownloadError("ima:enforcing is set, which needs openssl installed") from error
    raise DownloadError(
        "ima:enforcing is set, and no certificate in DEBUGINFOD_IMA_CERT_PATH verifies the file"
    )


def _certificates() -> list[Path]:
    folders = filter(None, os.environ.get("DEBUGINFOD_IMA_CERT_PATH", "").split(":"))
    paths = (path for folder in folders for path in sorted(Path(folder).glob("*")))
    return [
        path
        for path in paths
        if path.suffix in _CERTIFICATE_SUFFIXES and path.is_file() and os.access(path, os.R_OK)
    ]


def _copy(server: Server, resource: str, file: IO[bytes]) -> str:
    """Return the IMA signature that came with the file, in hexadecimal; empty if none did."""
    import base64
    import urllib.parse
    import urllib.request

    request = urllib.request.Request(f"{display_name(server).rstrip('/')}/{resource}")
    if login := urllib.parse.urlsplit(server.url).netloc.rpartition("@")[0]:
        token = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    deadline = time.monotonic() + _limit("DEBUGINFOD_MAXTIME")
    with urllib.request.urlopen(request, timeout=_limit("DEBUGINFOD_TIMEOUT")) as response:
        while chunk := response.read1(1 << 20):
            file.write(chunk)
            if file.tell() > _limit("DEBUGINFOD_MAXSIZE"):
                raise DownloadError("the file is larger than DEBUGINFOD_MAXSIZE allows")
            if time.monotonic() > deadline:
                raise DownloadError("it takes longer than DEBUGINFOD_MAXTIME allows")
        return str(response.headers.get("X-DEBUGINFOD-IMASIGNATURE", ""))


def _limit(variable: str) -> int:
    setting = os.environ.get(variable, "")
    return (setting.isdecimal() and int(setting)) or _DEFAULT_LIMITS[variable]
