"""Downloads from the servers in DEBUGINFOD_URLS, into the cache that debuginfod clients share."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_DEFAULT_LIMITS = {
    "DEBUGINFOD_TIMEOUT": 30,  # Seconds of silence.
    "DEBUGINFOD_MAXTIME": 1800,  # Seconds for one file.
    "DEBUGINFOD_MAXSIZE": 16 << 30,
}


class DownloadError(Exception):
    """One server did not deliver; the message says why, and the next server may be tried."""


def servers() -> list[str]:
    """Return the servers that the user has chosen. There is no default."""
    return os.environ.get("DEBUGINFOD_URLS", "").split()


def display_name(server: str) -> str:
    """Return a server's address without any password in it."""
    return re.sub(r"[^/]*@", "", server)


def cache_path(build_id: bytes, kind: str) -> Path:
    """Return where a "debuginfo" or "executable" file is kept."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    cache = os.environ.get("DEBUGINFOD_CACHE_PATH") or f"{caches}/debuginfod_client"
    return Path(cache, build_id.hex(), kind)


@contextlib.contextmanager
def download(server: str, build_id: bytes, kind: str) -> Iterator[Path]:
    """Yield a temporary file beside its place in the cache; it goes unless it is moved there."""
    import http.client
    import tempfile

    folder = cache_path(build_id, kind).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            path = Path(scratch, kind)
            with path.open("wb") as file:
                _copy(server, f"buildid/{build_id.hex()}/{kind}", file)
            yield path
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DownloadError(error) from error


def _copy(server: str, resource: str, file: IO[bytes]) -> None:
    import base64
    import urllib.parse
    import urllib.request

    request = urllib.request.Request(f"{display_name(server).rstrip('/')}/{resource}")
    if login := urllib.parse.urlsplit(server).netloc.rpartition("@")[0]:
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


def _limit(variable: str) -> int:
    setting = os.environ.get(variable, "")
    return (setting.isdecimal() and int(setting)) or _DEFAULT_LIMITS[variable]
