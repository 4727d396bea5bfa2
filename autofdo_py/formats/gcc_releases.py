"""All that differs between the GCC releases that can read our profiles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """How one release reads a profile."""

    file_version: int
    line_discriminators: bool = False
    """Lines are matched with their discriminator; otherwise that must be 0."""
    call_discriminators: bool = False
    """The same for inlined calls."""
    tells_files_apart: bool = False
    """Static functions of one name keep separate records."""
    reads_hot_threshold: bool = False
    """Otherwise any count from 2 up is hot."""
    recovers_inlined_counts: bool = False
    """Counts of a call that is not inlined again go to the callee's own body."""
    matches_inlined_constructors: bool = True
    survives_recursive_inlining: bool = True
    """10 and 11 die on a function that is inlined into itself through an indirect call."""
    survives_cxx_lto: bool = False


_GCC_10 = Dialect(1, survives_recursive_inlining=False)
_GCC_13 = Dialect(2, line_discriminators=True)
DIALECTS = {
    10: _GCC_10,
    11: _GCC_10,
    12: Dialect(2),
    13: _GCC_13,
    14: _GCC_13,
    15: Dialect(2, line_discriminators=True, survives_cxx_lto=True),
    16: Dialect(
        3,
        line_discriminators=True,
        call_discriminators=True,
        tells_files_apart=True,
        reads_hot_threshold=True,
        recovers_inlined_counts=True,
        matches_inlined_constructors=False,
        survives_cxx_lto=True,
    ),
}


def nearest_release(release: int) -> int:
    """The supported release closest to this one."""
    return min(max(release, min(DIALECTS)), max(DIALECTS))
