"""Which stored builds are builds of the same program, and where their files are."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from autofdo_py.binary import debuginfod
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import BinaryError
from autofdo_py.binary.identity import identity_of, is_code_hash
from autofdo_py.binary.program import open_program
from autofdo_py.daemon.catalogue import Catalogue, StoredBuild
from autofdo_py.matching.selection import NoSamplesError
from autofdo_py.profile.names import original_name
from autofdo_py.support.paths import StrPath

_VERSION_SUFFIX = re.compile(r"(?<=.)[-_.]v?\d[\d.]*$")
_LONGEST_CHANGEOVER_SECONDS = 3600


@dataclass
class ProgramBuilds:
    """The builds of one program: those that ran under one file name, but for a version."""

    names: set[str]
    named: dict[bytes, str]
    """The files that the user gave, by id."""
    builds: list[StoredBuild] = field(default_factory=list)
    """Newest first."""

    @property
    def target(self) -> bytes:
        """The named build with the newest source: one yet to run, or else the last to appear."""
        ran = [build.identity for build in self.builds if build.identity in self.named]
        waiting = [identity for identity in self.named if identity not in ran]
        return max(waiting, key=self._modified) if waiting else ran[0]

    def _modified(self, identity: bytes) -> int:
        return Path(self.named[identity]).stat().st_mtime_ns

    def absorb(self, other: "ProgramBuilds") -> None:
        self.names |= other.names
        self.named |= other.named
        self.builds = sorted([*self.builds, *other.builds], key=_newest_first)


def group_by_program(catalogue: Catalogue, binaries: Sequence[StrPath]) -> list[ProgramBuilds]:
    """Group the named binaries, and give each group its stored builds; there must be some."""
    stored = catalogue.builds()
    names_of = {build.identity: set(map(_program_name, build.samples_by_path)) for build in stored}
    groups: list[ProgramBuilds] = []
    for path in (ElfFile(binary).path for binary in binaries):
        if not (identity := identity_of(path)):
            raise BinaryError(f"{path} has no build id and no code; name the program itself")
        names = set(names_of.get(identity, [_program_name(path)]))
        groups.append(ProgramBuilds(names, {identity: path}))
        first, *others = (each for each in groups if each.names & names)
        for other in others:
            groups.remove(other)
            first.absorb(other)
    for build in sorted(stored, key=_newest_first):
        if owner := next((g for g in groups if g.names & names_of[build.identity]), None):
            owner.builds.append(build)
    if not any(group.builds for group in groups):
        raise NoSamplesError(
            f"no samples in {', '.join(map(str, binaries))} or another build of it; most are in "
            f"{', '.join(build.path for build in stored[:3])}; without -b, all are listed"
        )
    return groups


def join_renamed(groups: list[ProgramBuilds], debug_dirs: Sequence[StrPath]) -> list[ProgramBuilds]:
    """Join those that ran one after the other and have mostly the same functions.

    In one file, their functions would otherwise be added up by name, edited or not.
    """
    joined: list[tuple[ProgramBuilds, set[str]]] = []
    for group in groups:
        ours = _function_names(group, debug_dirs)
        for earlier, theirs in joined:
            if 2 * len(ours & theirs) > len(ours | theirs) and not _ran_together(group, earlier):
                earlier.absorb(group)
                break
        else:
            joined.append((group, ours))
    return [group for group, _ in joined]


def _newest_first(build: StoredBuild) -> tuple[float, float, bytes]:
    return -build.first, -build.last, build.identity


def _program_name(path: str) -> str:
    return _VERSION_SUFFIX.sub("", PurePath(path).name.removesuffix(".debug"))


def _ran_together(one: ProgramBuilds, other: ProgramBuilds) -> bool:
    overlaps = (
        min(a.last, b.last) - max(a.first, b.first) for a in one.builds for b in other.builds
    )
    return max(overlaps, default=0) > _LONGEST_CHANGEOVER_SECONDS


def _function_names(group: ProgramBuilds, debug_dirs: Sequence[StrPath]) -> set[str]:
    paths = [build.path for build in group.builds]
    program = open_program(group.named[group.target], debug_dirs, paths)
    described = program.functions.index_at(program.described_starts())
    return {original_name(program.functions.names(i)[0]) for i in described.tolist()} - {"main"}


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
