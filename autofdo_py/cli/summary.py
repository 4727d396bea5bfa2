"""The closing summary of a conversion: what was used, what was written, and how to rebuild."""

import shlex
from typing import TYPE_CHECKING

from autofdo_py.backends.afdo.releases import DIALECTS, nearest_release
from autofdo_py.cli.terminal import say

if TYPE_CHECKING:
    from pathlib import Path

    from autofdo_py import Conversion, RecordingCounts, WrittenProfile

NOTABLE_MISSED_SHARE = 0.01


def describe(conversion: "Conversion", written: list["WrittenProfile"], chosen: bool) -> None:
    """`chosen` is whether the user has had a say in the release."""
    for note in conversion.notes:
        say(note)
    counts, event = conversion.counts, conversion.event
    used = sum(binary.samples for binary in conversion.binaries)
    say(
        f"used {used:,} of {counts.samples[event]:,} {event.name} samples {losses(counts)}"
        + (f"; unreadable recordings: {counts.unreadable:,}" if counts.unreadable else "")
    )
    for profile in written:
        _describe_file(profile, chosen)


def losses(counts: "RecordingCounts") -> str:
    throttled = f"; throttled {counts.throttled:,} times" if counts.throttled else ""
    share = counts.missed_time_share
    missed = f"; up to {share:.0%} of the CPU time missed" if share > NOTABLE_MISSED_SHARE else ""
    return f"({counts.lost:,} lost, {counts.unmapped:,} unmapped{throttled}{missed})"


def _describe_file(profile: "WrittenProfile", chosen: bool) -> None:
    for note in profile.notes:
        say(note)
    reader = profile.gcc
    if profile.gcc and profile.built_by not in (profile.gcc, None):
        how = "as asked" if chosen else "the nearest supported release"
        reader = profile.gcc if chosen else max(profile.gcc, profile.built_by or 0)
        say(f"built by GCC {profile.built_by}, written for GCC {profile.gcc}, {how}")
    binaries = ", ".join(binary.path for binary in profile.binaries)
    say(f"wrote {profile.path}: {profile.functions:,} functions of {binaries}")
    if reader:
        say(how_to_rebuild(profile.path, reader))


def how_to_rebuild(path: "Path", gcc: int) -> str:
    flag = shlex.quote(f"-fauto-profile={path.absolute()}")
    caution = "" if DIALECTS[nearest_release(gcc)].survives_cxx_lto else " (for C++, without -flto)"
    return f"rebuild with GCC {gcc}, the same flags and {flag}{caution}"
