"""How each GCC release reads a file with -fauto-profile.

`rules.py` names the newest release, and `backends/gcda` those that .gcda files are written for.
"""

from collections.abc import Collection
from dataclasses import dataclass

from autofdo_py.backends.afdo.rules import NEWEST, Rule, rules_for
from autofdo_py.profile.model import LINE_MASK, LOCATION_MASK
from autofdo_py.support.errors import AutofdoError

CREATE_GCOV_DEFAULT_VERSION = 0x3430372A
"""A file version that no GCC reads. Its layout is that of version 1."""


@dataclass(frozen=True)
class Dialect:
    """How one release reads a profile."""

    file_version: int
    rules: frozenset[Rule]
    line_mask: int
    """The bits of a position by which a line is looked up: before 13, not the discriminator."""
    call_mask: int
    """The same for an inlined call, before 16."""
    tells_files_apart: bool
    """Functions of one name keep separate records, by the base names of their files."""
    reads_whole_names: bool
    """Otherwise a name ends at its first dot, so `f._omp_fn.0` must share the record of `f`."""
    loses_versioned_functions: bool
    """`offline_external_functions` renames the record of one with the symver attribute."""
    survives_cxx_lto: bool

    @classmethod
    def of(cls, release: int) -> "Dialect":
        return cls(
            file_version=1 if release <= 11 else 2 if release <= 15 else 3,
            rules=rules_for(release),
            line_mask=LOCATION_MASK if release >= 13 else LINE_MASK,
            call_mask=LOCATION_MASK if release >= 16 else LINE_MASK,
            tells_files_apart=release >= 16,
            reads_whole_names=release >= 16,
            loses_versioned_functions=release >= 16,
            survives_cxx_lto=release >= 15,
        )

    @property
    def reads_hot_threshold(self) -> bool:
        return self.file_version >= 3

    def name_read(self, name: str) -> str:
        return name if self.reads_whole_names else name.partition(".")[0] or name


DIALECTS = {release: Dialect.of(release) for release in range(10, NEWEST + 1)}


def check_release(release: int | None) -> None:
    """Raise an error if a release is named that is not supported."""
    if release is not None and release not in DIALECTS:
        raise AutofdoError(
            f"GCC {release} is not supported; {min(DIALECTS)} to {max(DIALECTS)} are"
        )


def nearest_release(release: int, among: Collection[int] = DIALECTS) -> int:
    """The supported release closest to this one."""
    return min(max(release, min(among)), max(among))


def releases_reading(version: int) -> list[int]:
    """Those that read a file version, oldest first."""
    return [release for release, dialect in DIALECTS.items() if dialect.file_version == version]


def name_readers(version: int) -> str:
    """As in `GCC 10, 11`."""
    return f"GCC {', '.join(map(str, releases_reading(version)))}"
