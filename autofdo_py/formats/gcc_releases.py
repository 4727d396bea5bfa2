"""All that differs between the GCC releases that can read our profiles."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from autofdo_py.errors import AutofdoError

CREATE_GCOV_DEFAULT_VERSION = 0x3430372A
"""A file version that no GCC reads. Its layout is that of version 1."""


@dataclass(frozen=True)
class Dialect:
    """How one release reads a profile. The defaults are those of GCC 10."""

    file_version: int
    line_discriminators: bool = False
    """Lines are matched with their discriminator; otherwise that must be 0."""
    call_discriminators: bool = False
    """The same for inlined calls."""
    tells_files_apart: bool = False
    """Static functions of one name keep separate records."""
    reads_hot_threshold: bool = False
    """Otherwise any count from 2 up is hot."""
    absent_is_cold: bool = False
    """A function that the profile lacks is optimised for size; otherwise, as without a profile."""
    guesses_absent_lines: bool = False
    """Otherwise a block without a count is cold, unless the flow around it says more."""
    recovers_inlined_counts: bool = False
    """The counts of a call that is not inlined again go to the callee's own body."""
    matches_inlined_constructors: bool = True
    scales_to_head: bool = False
    """A head count below the first block's count shrinks the whole function."""
    promotes_call_targets: bool = False
    """10 and 11 misread a list of targets, and 11 can die of it."""
    survives_recursive_inlining: bool = False
    """10 and 11 die on a function that is inlined into itself through an indirect call."""
    survives_cxx_lto: bool = False
    reads_whole_names: bool = False
    """Otherwise a name ends at its first dot, so `f._omp_fn.0` must share the record of `f`."""

    def name_read(self, name: str) -> str:
        return name if self.reads_whole_names else name.partition(".")[0] or name


_GCC_10 = Dialect(1)
_GCC_12 = Dialect(2, promotes_call_targets=True, survives_recursive_inlining=True)
_GCC_13 = replace(_GCC_12, line_discriminators=True)
_GCC_15 = replace(_GCC_13, survives_cxx_lto=True)
DIALECTS = {
    10: _GCC_10,
    11: _GCC_10,
    12: replace(_GCC_12, scales_to_head=True),
    13: _GCC_13,
    14: _GCC_13,
    15: _GCC_15,
    16: replace(
        _GCC_15,
        file_version=3,
        call_discriminators=True,
        tells_files_apart=True,
        reads_hot_threshold=True,
        absent_is_cold=True,
        guesses_absent_lines=True,
        recovers_inlined_counts=True,
        matches_inlined_constructors=False,
        reads_whole_names=True,
    ),
}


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
