"""Converting for a build system, which wants a file even from a recording that says nothing."""

from dataclasses import dataclass, field
from pathlib import Path

from autofdo_py.backends.afdo.profile_file import encode_without_counts
from autofdo_py.backends.afdo.releases import DIALECTS, nearest_release, releases_reading
from autofdo_py.backends.output import WrittenProfile, write_profiles
from autofdo_py.binary.program import open_program
from autofdo_py.matching.binaries import NamesakeError
from autofdo_py.matching.selection import NoSamplesError
from autofdo_py.pipeline import Conversion, Converter
from autofdo_py.profile.producer import release_that_built
from autofdo_py.samples.counts import RecordingCounts
from autofdo_py.samples.sufficiency import MIN_SAMPLES
from autofdo_py.support.output_files import replace_files


@dataclass(frozen=True)
class Outcome:
    conversion: Conversion | None = None
    """None if the profile is empty."""
    written: list[WrittenProfile] = field(default_factory=list)
    warning: str = ""


def convert_or_warn(
    converter: Converter, binary: str, counts: RecordingCounts, output: str, version: int | None
) -> Outcome:
    """Write the profile of the converter's one binary, in a file version or in its GCC's own."""
    try:
        conversion = converter.convert(counts)
    except (NoSamplesError, NamesakeError) as error:
        release = _release(release_that_built(open_program(binary)), version)
        replace_files({Path(output): encode_without_counts(release)})
        return Outcome(warning=f"{output} is empty: {error}")
    (built,) = conversion.binaries
    release = _release(built.built_by, version)
    written = write_profiles(conversion, output, release if version else None)
    if built.samples < MIN_SAMPLES[conversion.event.kind]:
        warning = f"only {built.samples} samples in {binary}; record for longer"
        return Outcome(conversion, written, warning)
    return Outcome(conversion, written)


def _release(built_by: int | None, version: int | None) -> int:
    """Of those that read the version, the nearest to the one that built the binary."""
    readers = releases_reading(version) if version else list(DIALECTS)
    return nearest_release(built_by or max(readers), readers)
