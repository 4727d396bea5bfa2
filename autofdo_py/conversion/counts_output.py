"""Writing address counts: where the user asks, or to keep them from being lost."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from autofdo_py.aggregate.counts import RecordingCounts
from autofdo_py.formats.counts_file import encode_counts
from autofdo_py.output_files import COUNTS, check_writable, replace_files
from autofdo_py.paths import StrPath


def check_counts_output(path: StrPath) -> None:
    """Fail now, and not after the samples have been taken, if writing is bound to fail."""
    check_writable(Path(path), COUNTS)


def write_counts(counts: RecordingCounts, path: StrPath) -> None:
    """Replace a counts file atomically. A new one is private, as it names all that was run."""
    data = encode_counts(counts)
    umask = os.umask(0o077)
    try:
        replace_files({Path(path): data}, COUNTS)
    finally:
        os.umask(umask)


def save_near(data: bytes, suffix: str, output: StrPath) -> Path | None:
    """Write a new, private file beside an output, or else among the temporary files, if we can."""
    is_stream = os.path.exists(output) and not (os.path.isfile(output) or os.path.isdir(output))  # noqa: PTH110, PTH112, PTH113 (they never raise)
    for folder in [Path(output).parent] * (not is_stream) + [None]:
        with suppress(OSError):
            return _write_new(data, suffix, folder)
    return None


def _write_new(data: bytes, suffix: str, folder: Path | None) -> Path:
    fd, name = tempfile.mkstemp(prefix="autofdo-", suffix=suffix, dir=folder)
    try:
        with os.fdopen(fd, "wb") as file:
            file.write(data)
    except OSError:
        Path(name).unlink()
        raise
    return Path(name)
