"""Writing address counts as a file."""

from pathlib import Path

from autofdo_py.samples.counts import RecordingCounts
from autofdo_py.samples.counts_file import encode_counts
from autofdo_py.support.output_files import COUNTS, check_writable, replace_files
from autofdo_py.support.paths import StrPath


def check_counts_output(path: StrPath) -> None:
    """Fail now, and not after the samples have been taken, if writing is bound to fail."""
    check_writable(Path(path), COUNTS)


def write_counts(counts: RecordingCounts, path: StrPath) -> None:
    """Replace a counts file atomically. A new one is private, as it names all that was run."""
    replace_files({Path(path): encode_counts(counts)}, COUNTS)
