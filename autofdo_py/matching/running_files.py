"""The binaries of running processes, which their paths may no longer lead to."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import pmu
from autofdo_py.binary.elf import ElfFile
from autofdo_py.matching.binaries import MismatchError
from autofdo_py.samples.counts import Module, RecordingCounts

_MOST_HELD = 256  # well under the usual limit on descriptors


class _Held(NamedTuple):
    path: str
    inode: int
    build_id: bytes | None
    file: BinaryIO

    def is_file_of(self, module: Module) -> bool:
        if module.inode:
            return (module.path, module.inode[2]) == (self.path, self.inode)
        return (module.path, module.build_id) == (self.path, self.build_id)

    def is_at_its_path(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self.file.fileno()), Path(self.path).stat())
        return False


class RunningFiles:
    """Holds the mapped files open, so that they outlast a deployment and the processes' end."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._cleanup = ExitStack()
        self._held: dict[tuple[str, int], _Held] = {}
        for pid in pids:
            tid, mappings = pmu.process_mappings(pid)
            for mapping in mappings:
                key = mapping.path, mapping.inode
                is_wanted = mapping.inode and key not in self._held and len(self._held) < _MOST_HELD
                if is_wanted and (file := pmu.open_mapped_file(tid, mapping)):
                    self._cleanup.enter_context(file)
                    self._held[key] = _Held(*key, pmu.mapped_build_id(tid, mapping), file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def check(self, binary: str) -> None:
        """Raise an error if what runs under this binary's name is another build of it."""
        build_id, name = ElfFile(binary).build_id, Path(binary).resolve().name
        identified = [held for held in self._held.values() if held.build_id]
        if build_id and all(held.build_id != build_id for held in identified):
            for held in identified:
                if Path(held.path).name == name:
                    raise MismatchError(
                        f"{binary} is not the build that is running as {held.path}; "
                        "leave out -b to use the running one, or restart the process"
                    )

    def relocate(self, counts: RecordingCounts) -> RecordingCounts:
        """Point the counts to temporary copies of the files that are not at their paths."""
        moved = {}
        for module in {module for module, _ in counts.modules}:
            held = next((each for each in self._held.values() if each.is_file_of(module)), None)
            if held and not held.is_at_its_path():
                with suppress(OSError):  # the conversion will then say what is missing
                    moved[module] = replace(module, path=self._copy(held), inode=None)
        notes = [
            f"{module.path} is gone, replaced or in a container; used a copy of the running file"
            for module in moved
        ]
        modules = {(moved.get(m, m), event): each for (m, event), each in counts.modules.items()}
        return replace(counts, modules=modules, warnings=counts.warnings + sorted(set(notes)))

    def _copy(self, held: _Held) -> str:
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="autofdo-"))
        copy = Path(folder, Path(held.path).name)
        held.file.seek(0)
        with copy.open("xb") as target:
            shutil.copyfileobj(held.file, target)
        return str(copy)
