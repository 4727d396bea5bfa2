"""Finding a GCC and telling it from others."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from .commands import BenchmarkError, run


@dataclass(frozen=True)
class Compiler:
    """The C and C++ drivers of one GCC."""

    gcc: str
    gxx: str
    version: str

    @property
    def release(self) -> int:
        """The major release, which decides the profile's dialect."""
        return int(self.version.partition(".")[0])

    @property
    def gcov(self) -> str:
        """The gcov of the same release, since no other reads its files."""
        return _sibling(Path(self.gcc), "gcov")


def find_compiler(release_or_path: int | str) -> Compiler:
    """Find gcc-N on PATH or where .ci/toolchains installs it, or take the gcc at a path."""
    candidates = [str(release_or_path)]
    if candidates[0].isdigit():
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        installed = cache / f"autofdo-py/gcc/{release_or_path}/bin/x86_64-conda-linux-gnu-gcc"
        candidates = [f"gcc-{release_or_path}", str(installed)]
    found = next(filter(None, map(shutil.which, candidates)), None)
    if found is None:
        raise BenchmarkError(f"found no {' or '.join(candidates)}; install it or give a path")
    gcc = Path(found).absolute()
    return Compiler(str(gcc), _sibling(gcc, "g++"), run(gcc, "-dumpfullversion").strip())


def _sibling(gcc: Path, tool: str) -> str:
    return str(gcc.with_name(tool.join(gcc.name.rsplit("gcc", 1))))
