"""Finds the split unit that a skeleton stands for, in a .dwo file or a .dwp package."""

import functools
import os
import struct
from pathlib import Path

import numpy as np

from autofdo_py.binary.dwarf import constants as dw
from autofdo_py.binary.dwarf.units import DwarfFile, Sections, Unit
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import NoDebugInfoError, reading

_PACKAGE_COLUMNS = {1: "info", 3: "abbrev", 6: "str_offsets", 8: "rnglists"}


class SplitUnits:
    """The split debug information of a binary that goes by any of `binary_paths`."""

    def __init__(self, binary_paths: list[Path], debug_dirs: list[Path]) -> None:
        self._binary = binary_paths[0]
        self._directories = list(dict.fromkeys([*(p.parent for p in binary_paths), *debug_dirs]))
        names = dict.fromkeys(f"{path.name}.dwp" for path in binary_paths)
        self._package_paths = [folder / name for folder in self._directories for name in names]

    def find(self, skeleton: Unit) -> tuple[Unit, str]:
        """Return a skeleton's split unit, and the path of the file that holds it."""
        for package in self._packages:
            if unit := package.unit(skeleton):
                return unit, package.path
        name = Path(skeleton.root_string(dw.AT_DWO_NAME))
        as_built = skeleton.root_string(dw.AT_COMP_DIR) / name
        moved = [folder / tail for folder in self._directories for tail in (name, name.name)]
        existing = [path for path in dict.fromkeys([as_built, *moved]) if os.path.isfile(path)]  # noqa: PTH113
        for path in existing:
            if unit := _unit_in_object(ElfFile(path), skeleton):
                return unit, str(path)
        problem = f"{existing[0]} is from another build" if existing else f"{as_built} is missing"
        raise NoDebugInfoError(
            f"{self._binary} was built with -gsplit-dwarf, and {problem}; put its .dwo files or "
            f"{self._binary.name}.dwp beside it, or name their directory with --debug-dir"
        )

    @functools.cached_property
    def _packages(self) -> list["_Package"]:
        return [_Package(ElfFile(path)) for path in self._package_paths if os.path.isfile(path)]  # noqa: PTH113


class _Package:
    """A .dwp file, whose index gives each unit's share of each section."""

    def __init__(self, elf: ElfFile) -> None:
        self.path = elf.path
        self._sections = _split_sections(elf)
        index = elf.section(".debug_cu_index")
        with reading(self.path, "index of units"):
            columns, units, slots = struct.unpack_from("<III", index, 4)
            self._ids = np.frombuffer(index, "<u8", slots, 16)
            self._rows = np.frombuffer(index, "<u4", slots, 16 + 8 * slots)
            table = np.frombuffer(index, "<u4", columns * (2 * units + 1), 16 + 12 * slots)
            table = table.reshape(2 * units + 1, columns)
            self._columns = table[0].tolist()
            self._offsets, self._sizes = table[1 : units + 1], table[units + 1 :]

    def unit(self, skeleton: Unit) -> Unit | None:
        with reading(self.path, "debug information"):
            rows = self._rows[(self._ids == skeleton.dwo_id) & (self._rows > 0)]
            if not len(rows):
                return None
            offsets, sizes = self._offsets[rows[0] - 1].tolist(), self._sizes[rows[0] - 1].tolist()
            shares = Sections(self._sections.__getitem__)
            for column, offset, size in zip(self._columns, offsets, sizes, strict=True):
                if name := _PACKAGE_COLUMNS.get(column):
                    shares[name] = self._sections[name][offset : offset + size]
            return _matching_unit(shares, skeleton)


def _split_sections(elf: ElfFile) -> Sections:
    return Sections(lambda name: elf.section(f".debug_{name}.dwo"))


def _unit_in_object(elf: ElfFile, skeleton: Unit) -> Unit | None:
    sections = _split_sections(elf)
    with reading(elf.path, "debug information"):
        # Each type unit has a section of its own, under the same name.
        for sections["info"] in elf.sections(".debug_info.dwo"):
            if unit := _matching_unit(sections, skeleton):
                return unit
    return None


def _matching_unit(sections: Sections, skeleton: Unit) -> Unit | None:
    file = DwarfFile(sections)
    units = (Unit(file, header, skeleton) for header in file.headers if not header.is_type_unit)
    return next((unit for unit in units if unit.dwo_id == skeleton.dwo_id), None)
