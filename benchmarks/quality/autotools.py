"""Building a library with its own configure script and makefile."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .cache import Cache, fingerprint
from .commands import run
from .compiler import Compiler


@dataclass(frozen=True)
class Autotools:
    """How to get a static library, outside the source tree."""

    options: tuple[str, ...]  # of configure
    library: str  # the target of make
    needs: tuple[str, ...] = ()  # the flags that link what the library depends on

    def configure(self, cache: Cache, name: str, tree: Path, compiler: Compiler) -> Path:
        """Return a configured folder, which serves all the builds by one compiler."""
        command = [str(tree / "configure"), f"CC={compiler.gcc}", *self.options]

        def fill(entry: Path) -> None:
            (entry / "build").mkdir()
            run(*command, cwd=entry / "build")

        return cache.entry(name, fingerprint(compiler.version, command), fill) / "build"

    def make(self, configured: Path, folder: Path, flags: Sequence[str]) -> list[str]:
        """Build in a copy of the configured folder, and return what the linker needs."""
        shutil.copytree(configured, folder, dirs_exist_ok=True)
        # Units that the driver does not link, such as the build's own tools, have no .gcda file.
        words = shlex.join([*flags, "-Wno-error=missing-profile"])
        run("make", f"CFLAGS={words}", f"LDFLAGS={words}", self.library, cwd=folder)
        return [self.library, *self.needs]
