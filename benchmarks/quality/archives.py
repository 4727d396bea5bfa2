"""Downloading pinned source archives with the machine's own package clients and mirrors."""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .cache import Cache
from .commands import BenchmarkError, run

DEBIAN_SUITE = "bookworm"


@dataclass(frozen=True)
class Archive:
    """A tarball, and the client and package that bring it."""

    client: Callable[[str, Path], None]
    package: str
    file_name: str
    sha256: str
    has_top_folder: bool = True

    def download(self, cache: Cache) -> Path:
        """Return the verified tarball."""
        return cache.entry("downloads/archive", self.sha256[:16], self._fetch) / self.file_name

    def extract(self, cache: Cache, tree: Path) -> None:
        """Unpack the sources into a folder."""
        strip = f"--strip-components={int(self.has_top_folder)}"
        run("tar", "-xf", self.download(cache), strip, "--no-same-owner", cwd=tree)

    def _fetch(self, folder: Path) -> None:
        self.client(self.package, folder)
        file = folder / self.file_name
        if not file.exists():
            raise BenchmarkError(f"the package {self.package} no longer holds {self.file_name}")
        found = hashlib.sha256(file.read_bytes()).hexdigest()
        if found != self.sha256:
            raise BenchmarkError(f"{self.file_name} has SHA-256 {found}, not {self.sha256}")


def npm(package: str, folder: Path) -> None:
    """Download an npm package without running any of it."""
    run("npm", "pack", "--ignore-scripts", package, cwd=folder)


def debian_source(package: str, folder: Path, suite: str = DEBIAN_SUITE) -> None:
    """Download a Debian source package.

    Few machines list source packages, so apt gets a private list that names the machine's mirror.
    That needs no privileges and changes nothing outside the folder.
    """
    mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not mirrors:
        raise BenchmarkError("apt knows no Debian mirror; run `apt-get update` on a Debian machine")
    with tempfile.TemporaryDirectory() as state:
        Path(state, "partial").mkdir()
        sources = folder / "sources.list"
        sources.write_text(f"deb-src {mirrors[0]} {suite} main\n")
        apt = [
            "apt-get",
            f"-oDir::Etc::SourceList={sources}",
            "-oDir::Etc::SourceParts=-",
            f"-oDir::State::Lists={state}",
            f"-oDir::Cache={state}",
        ]
        run(*apt, "update")
        run(*apt, "source", "--download-only", "--only-source", package, cwd=folder)
