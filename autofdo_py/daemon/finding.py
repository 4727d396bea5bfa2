"""Finding the files of stored builds by their ids, in folders and on debuginfod servers."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from autofdo_py.binary import debuginfod
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import BinaryError
from autofdo_py.binary.identity import identity_of, is_code_hash
from autofdo_py.support.paths import StrPath


def find_builds(wanted: Collection[bytes], folders: Sequence[StrPath]) -> dict[bytes, list[Path]]:
    """Return the files found for each build, those with instructions first, whatever their name."""
    found: dict[bytes, list[Path]] = {identity: [] for identity in wanted}
    may_hash = any(map(is_code_hash, wanted))
    for path in _files_below(folders) if wanted else ():
        if (identity := identity_of(path, may_hash=may_hash)) in found:
            found[identity].append(path)
    for identity, paths in found.items():
        if not (any(map(_has_code, paths)) or is_code_hash(identity)):
            paths += _download(identity)
    return {
        identity: sorted(paths, key=lambda path: not _has_code(path))
        for identity, paths in found.items()
        if paths
    }


def _files_below(folders: Sequence[StrPath]) -> Iterator[Path]:
    for top in folders:
        for folder, _, names in sorted(os.walk(top)):
            yield from (Path(folder, name) for name in sorted(names))


def _has_code(path: Path) -> bool:
    with suppress(BinaryError):
        return ElfFile(path).has_code
    return False


def _download(build_id: bytes) -> list[Path]:
    """Fetch the instructions. Opening them fetches the debug information, if it is apart."""
    cached = debuginfod.cache_path(build_id, "executable")
    for server in debuginfod.servers():
        if identity_of(cached, may_hash=False) == build_id:
            return [cached]
        with (
            suppress(debuginfod.DownloadError),
            debuginfod.download(server, build_id, "executable") as download,
        ):
            if identity_of(download, may_hash=False) == build_id:
                return [download.replace(cached)]
    return []
