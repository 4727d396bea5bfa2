"""Translating runtime addresses of code to a file and an offset, packed into one integer."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from autofdo_py.samples.address_spaces import EMPTY_SPACE, FIRST_FILE, Translator
from autofdo_py.samples.mapped_files import MappedFile
from autofdo_py.samples.processes import Processes
from perfparse.chunks import Words
from perfparse.sideband import Mmap, TaskRecord

OFFSET_BITS = 40
"""A place is the number of a file above this many bits of offset, or 0 if it is in no file."""

_VDSO, _VDSO_AS_FILE = b"[vdso]", b"vdso"


class CodePlaces:
    """Follows the mappings of all processes."""

    def __init__(self, shim: Path) -> None:
        self.processes = Processes((), ())
        self._shim_and_vdso = {os.path.realpath(shim), os.fsdecode(_VDSO_AS_FILE)}

    @property
    def files(self) -> dict[int, MappedFile]:
        """By number."""
        return self.processes.file_table.files

    def apply(self, changes: Iterable[tuple[int, TaskRecord]]) -> None:
        """Take in records, each with its time. The vDSO gets a name, to be told from JIT code."""
        self.processes.apply(
            (time, record._replace(name=_VDSO_AS_FILE))
            if isinstance(record, Mmap) and record.name == _VDSO
            else (time, record)
            for time, record in changes
        )

    def locate(self, pids: Words, times: Words, runtime_addrs: Words) -> NDArray[np.int64]:
        """Take a row of addresses, where 0 is none, for each process and time."""
        spaces, indices = self.processes.spaces_at(pids, times)
        translator = Translator([space or EMPTY_SPACE for space in spaces], EMPTY_SPACE)
        given = np.nonzero(runtime_addrs)
        files, offsets, _ = translator.locate(indices[given[0]], runtime_addrs[given])
        places = np.zeros(runtime_addrs.shape, np.int64)
        places[given] = np.where(files >= FIRST_FILE, files << OFFSET_BITS | offsets, 0)
        return places

    def describe(self, place: int) -> tuple[str, int]:
        """The path, which is empty for no file, and the file offset."""
        number, offset = divmod(place, 1 << OFFSET_BITS)
        return self.files[number].name if number else "", offset

    def is_shim_or_vdso(self, place: int) -> bool:
        """Their code never accesses the program's heap blocks."""
        return self.describe(place)[0] in self._shim_and_vdso
