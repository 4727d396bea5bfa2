"""Copies of the user's binaries, and noticing when a command has changed those."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from autofdo_py.optimize.shell import ShellCommand
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.output_files import Attributes


class Snapshot:
    """Those of the binaries that exist now, copied into a new folder under `scratch`.

    The copies serve to switch between builds, and to undo a failed one.
    """

    def __init__(self, binaries: Sequence[Path], scratch: Path) -> None:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self.copies = {
            binary: shutil.copyfile(binary, folder / str(number))
            for number, binary in enumerate(binaries)
            if binary.is_file()
        }
        self._stamps = {binary: change_stamp(binary) for binary in self.copies}
        folders = (parent for binary in self.copies for parent in binary.resolve().parents)
        self._attributes = {path: Attributes.of(path) for path in {*self.copies, *folders}}
        self._dates = {binary: binary.stat() for binary in self.copies}

    def install(self) -> None:
        """Put back each binary that has changed, whole or not at all, with its owner and mode.

        Symbolic links to it stay as they are.
        """
        for binary, copy in self.copies.items():
            if change_stamp(binary) == self._stamps[binary]:
                continue
            target, dates = binary.resolve(), self._dates[binary]
            self._restore_folders(target)
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".autofdo-") as beside:
                staged = Path(beside, target.name)
                with copy.open("rb") as source, staged.open("xb") as file:
                    shutil.copyfileobj(source, file)
                    file.flush()
                    os.utime(file.fileno(), ns=(dates.st_atime_ns, dates.st_mtime_ns))
                    self._attributes[binary].give_to(file.fileno())
                staged.replace(target)

    def _restore_folders(self, target: Path) -> None:
        """A clean may have removed them."""
        for folder in reversed(target.parents):
            if not folder.exists():
                folder.mkdir()
                if old := self._attributes.get(folder):
                    fd = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
                    try:
                        old.give_to(fd)
                    finally:
                        os.close(fd)

    def take_current_dates(self) -> None:
        """Take a later build's dates, so that a command such as `make check` does not relink."""
        self._dates |= {binary: binary.stat() for binary in self.copies if binary.is_file()}


def change_stamp(binary: Path) -> tuple[int, int] | None:
    """A value that changes whenever the file is written or replaced; None if there is no file."""
    if not binary.is_file():
        return None
    status = binary.stat()
    return status.st_ino, status.st_ctime_ns


@contextmanager
def unchanged_by(command: ShellCommand, binaries: Sequence[Path]) -> Iterator[None]:
    """Refuse a command that rebuilds the binaries, where it should only run them."""
    before = list(map(change_stamp, binaries))
    yield
    if list(map(change_stamp, binaries)) != before:
        raise AutofdoError(
            f"{command.role} changed the binary; give a command that runs it and builds nothing"
        )
