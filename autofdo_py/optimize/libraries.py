"""Finding the shared libraries that the build makes and that the program spends its time in."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from autofdo_py.binary.program import open_program
from autofdo_py.matching.selection import NOTABLE_SHARE
from autofdo_py.samples.counts import Module
from autofdo_py.support.errors import AutofdoError


class Binaries:
    """Those that were named, and then the libraries that were found.

    Each build compiles such a library with its own flags. If it were left out, it would lack
    counts, and the baseline would be timed with the last build's copy of it.
    """

    def __init__(self, named: Sequence[Path], announce: Callable[[str], None]) -> None:
        self.named = list(named)
        self.all = list(named)
        self._announce = announce
        self._build_times = range(0)

    @contextmanager
    def being_built(self, scratch: Path) -> Iterator[None]:
        start = _file_time(scratch)
        yield
        self._build_times = range(start, _file_time(scratch) + 1)

    def add_libraries(self, samples: Counter[Module]) -> None:
        for module, number in samples.most_common():
            path = Path(module.path)
            is_new = path not in map(Path.resolve, self.all)
            if is_new and number >= NOTABLE_SHARE * samples.total() and self._is_own_library(path):
                self._announce(f"adding {path}, which the build makes and the program uses")
                self.all.append(path)

    def _is_own_library(self, path: Path) -> bool:
        with suppress(OSError, AutofdoError):
            if path.stat().st_ctime_ns in self._build_times:
                program = open_program(path)
                return not program.code.is_executable and program.has_debug_info
        return False


def _file_time(folder: Path) -> int:
    """Now, by the clock that dates files, which lags behind the system's."""
    (marker := folder / "now").touch()
    return marker.stat().st_ctime_ns
