"""Copies of the binaries, to switch between two builds and to undo a failed one."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path


class Snapshot:
    """Those of the binaries that exist now, copied into a new folder under `scratch`."""

    def __init__(self, binaries: Sequence[Path], scratch: Path) -> None:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self.copies = {
            binary: shutil.copy2(binary, folder / str(number))
            for number, binary in enumerate(binaries)
            if binary.is_file()
        }

    def install(self) -> None:
        """Put each copy back, whole or not at all, leaving symbolic links to it as they are."""
        for binary, copy in self.copies.items():
            target = binary.resolve()
            target.parent.mkdir(parents=True, exist_ok=True)  # a clean may have removed it
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".autofdo-") as beside:
                Path(shutil.copy2(copy, beside)).replace(target)

    def date_like(self, other: "Snapshot") -> None:
        """Take a later build's dates, so that a command such as `make check` does not relink."""
        for binary, copy in self.copies.items():
            shutil.copystat(other.copies[binary], copy)


def change_stamp(binary: Path) -> tuple[int, int] | None:
    """A value that changes whenever the file is written or replaced; None if there is no file."""
    if not binary.is_file():
        return None
    status = binary.stat()
    return status.st_ino, status.st_ctime_ns
