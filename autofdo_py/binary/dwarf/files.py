"""One numbering for the source files that the entries of any number of units name."""

from autofdo_py.binary.dwarf.units import Unit


class FileIndex:
    """Gives equal paths one index. Index 0 is the empty path, which stands for unknown."""

    def __init__(self) -> None:
        self._by_path = {"": 0}
        self._by_number: dict[tuple[Unit, int | None], int] = {}

    @property
    def paths(self) -> list[str]:
        """The paths met so far, by index."""
        return list(self._by_path)

    def index(self, unit: Unit, file_number: int | None) -> int:
        """Return the index of a file in a unit's line table."""
        index = self._by_number.get((unit, file_number))
        if index is None:
            owner = unit.skeleton or unit
            path = ""
            if file_number is not None and owner.line_header:
                path = owner.line_header.path(file_number, owner.string)
            index = self._by_path.setdefault(path, len(self._by_path))
            self._by_number[unit, file_number] = index
        return index
