"""Deciding which stored builds are builds of the same program."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import BinaryError
from autofdo_py.binary.identity import identity_of
from autofdo_py.binary.program import open_program
from autofdo_py.daemon.catalogue import Catalogue, StoredBuild
from autofdo_py.matching.selection import NoSamplesError
from autofdo_py.profile.names import original_name
from autofdo_py.support.paths import StrPath

_VERSION_SUFFIX = re.compile(r"(?<=.)[-_.]v?\d[\d.]*$")
_LONGEST_CHANGEOVER_SECONDS = 3600


@dataclass
class Family:
    """The builds of one program: those that ran under one file name, but for a version."""

    names: set[str]
    named: dict[bytes, str]
    """The files that the user gave, by id."""
    builds: list[StoredBuild] = field(default_factory=list)
    """Newest first."""

    @property
    def target(self) -> bytes:
        """The build whose source the profile is for: of the named ones, the last that ran."""
        ran = [build.identity for build in self.builds if build.identity in self.named]
        return (ran or list(self.named))[0]

    def absorb(self, other: "Family") -> None:
        self.names |= other.names
        self.named |= other.named
        self.builds = sorted([*self.builds, *other.builds], key=_newest_first)


def families_of(catalogue: Catalogue, binaries: Sequence[StrPath]) -> list[Family]:
    """Group the named binaries, and give each group its stored builds; there must be some."""
    stored = catalogue.builds()
    names_of = {build.identity: set(map(_program_name, build.samples_by_path)) for build in stored}
    families: list[Family] = []
    for path in (ElfFile(binary).path for binary in binaries):
        if not (identity := identity_of(path)):
            raise BinaryError(f"{path} has no build id and no code; name the program itself")
        names = set(names_of.get(identity, [_program_name(path)]))
        families.append(Family(names, {identity: path}))
        first, *others = (each for each in families if each.names & names)
        for other in others:
            families.remove(other)
            first.absorb(other)
    for build in sorted(stored, key=_newest_first):
        if owner := next((f for f in families if f.names & names_of[build.identity]), None):
            owner.builds.append(build)
    if not any(family.builds for family in families):
        raise NoSamplesError(
            f"no samples in {', '.join(map(str, binaries))} or another build of it; most are in "
            f"{', '.join(build.path for build in stored[:3])}; without -b, all are listed"
        )
    return families


def join_renamed(families: list[Family], debug_dirs: Sequence[StrPath]) -> list[Family]:
    """Join those that ran one after the other and have mostly the same functions.

    In one file, their functions would otherwise be added up by name, edited or not.
    """
    joined: list[tuple[Family, set[str]]] = []
    for family in families:
        ours = _function_names(family, debug_dirs)
        for earlier, theirs in joined:
            if 2 * len(ours & theirs) > len(ours | theirs) and not _ran_together(family, earlier):
                earlier.absorb(family)
                break
        else:
            joined.append((family, ours))
    return [family for family, _ in joined]


def _newest_first(build: StoredBuild) -> tuple[float, float, bytes]:
    return -build.last, -build.first, build.identity


def _program_name(path: str) -> str:
    return _VERSION_SUFFIX.sub("", PurePath(path).name.removesuffix(".debug"))


def _ran_together(one: Family, other: Family) -> bool:
    overlaps = (
        min(a.last, b.last) - max(a.first, b.first) for a in one.builds for b in other.builds
    )
    return max(overlaps, default=0) > _LONGEST_CHANGEOVER_SECONDS


def _function_names(family: Family, debug_dirs: Sequence[StrPath]) -> set[str]:
    paths = [build.path for build in family.builds]
    program = open_program(family.named[family.target], debug_dirs, paths)
    described = program.functions.index_at(program.described_starts())
    return {original_name(program.functions.names(i)[0]) for i in described.tolist()} - {"main"}
