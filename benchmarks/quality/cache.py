"""A folder of results, each filed under a hash of everything that went into it."""

import fcntl
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path


def fingerprint(*parts: object) -> str:
    """Hash values by their text, and paths by their contents (a folder's files, with names)."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Path) and part.is_dir():
            part = [(file.name, fingerprint(file)) for file in sorted(part.iterdir())]
        elif isinstance(part, Path):
            part = part.read_bytes()
        digest.update(
            hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest()
        )
    return digest.hexdigest()[:16]


class Cache:
    """Entries are folders that never move or change, so recordings can name the files in them."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def entry(self, name: str, key: str, fill: Callable[[Path], object]) -> Path:
        """Return the entry's folder, calling `fill` on it first if nobody has yet.

        A process that wants an entry which another is filling waits for it.
        """
        folder = self.root / f"{name}-{key}"
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f".{folder.name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            complete = folder / ".complete"
            if not complete.exists():
                if folder.exists():
                    shutil.rmtree(folder)
                folder.mkdir()
                fill(folder)
                complete.touch()
        return folder

    def store(self, name: str, file_name: str, data: bytes) -> Path:
        """Return a lasting file that holds the data."""
        key = fingerprint(file_name, data)
        return self.entry(name, key, lambda to: (to / file_name).write_bytes(data)) / file_name
