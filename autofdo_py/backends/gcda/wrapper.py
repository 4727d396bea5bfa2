"""Compiling one unit with edge counts. GCC's `-wrapper` runs this in place of the compiler proper.

The compiler runs twice. The first time, it stops as soon as it has reported its control flow.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.workers import forgo_blas_threads, tune_process

COUNTS_FD = 217
USE_COUNTS = (
    f"-fprofile-use=/dev/fd/{COUNTS_FD}",  # objects record this, so it must not vary
    "-fprofile-correction",
    "-Wno-missing-profile",
    "-Wno-coverage-mismatch",
)
REPORT_GRAPHS = (
    "-w",
    "-ftest-coverage",
    "-gstatement-frontiers",
    "-ginline-points",
    "-fno-var-tracking-assignments",
    # This dump follows the profile pass, and cannot be opened, which ends the compilation.
    "-fdump-ipa-whole-program=/dev/null/stop",
    "-Wfatal-errors",
)
_COUNTS_PATH = re.compile(r"missed: file (.*\.gcda) not found")


def report_flags(folder: Path) -> list[str]:
    """Make the compiler write `notes` and `dump` into a folder, and stop."""
    dump = f"-fdump-ipa-profile-blocks-lineno-details-asmname={folder / 'dump'}"
    return [*REPORT_GRAPHS, f"-fprofile-note={folder / 'notes'}", dump]


def compile_unit(profile: Path, keep: Path | None, command: list[str]) -> int:
    """Run the command with counts from a profile, and return its status.

    The .gcda file goes to the folder `keep`, or else is deleted.
    """
    with tempfile.TemporaryDirectory(prefix="autofdo-") as scratch:
        folder = os.open(keep or scratch, os.O_RDONLY | os.O_DIRECTORY)
        os.dup2(folder, COUNTS_FD)
        try:
            flags: tuple[str, ...] = (
                USE_COUNTS if _write_counts(profile, command, Path(scratch)) else ()
            )
        except (AutofdoError, OSError) as error:
            print(f"autofdo-py: warning: using -fauto-profile, since {error}", file=sys.stderr)
            flags = (f"-fauto-profile={profile}",)
        return subprocess.run([*command, *flags], close_fds=False).returncode


def _write_counts(profile: Path, command: list[str], scratch: Path) -> bool:
    """Whether there are any. A unit with errors has none, and they are reported afterwards."""
    reporting = [*command, *USE_COUNTS, *report_flags(scratch)]
    # This run does not get the folder, so that it finds no file that an earlier build has kept.
    with subprocess.Popen(reporting, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        # These take a while to load, as does the profile, and the compiler works meanwhile.
        from autofdo_py.backends.afdo.profile_file import read_measured
        from autofdo_py.backends.gcda.counters import unit_counts
        from autofdo_py.backends.gcda.format import UnknownGraphError, read_notes
        from autofdo_py.backends.gcda.graphs import read_graphs

        measured = read_measured(profile)
    if not ((scratch / "dump").exists() and (scratch / "notes").exists()):
        return False
    dump, notes = (
        os.fsdecode((scratch / "dump").read_bytes()),
        read_notes((scratch / "notes").read_bytes()),
    )
    counts = unit_counts(measured, notes.version, read_graphs(notes.functions, dump))
    if not counts:
        return False
    if not (wanted := _COUNTS_PATH.search(dump)):
        raise UnknownGraphError("GCC does not say which .gcda file it reads")
    path = Path(wanted[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(counts)
    return True


def main() -> None:
    profile, keep, *command = sys.argv[1:]
    forgo_blas_threads()
    tune_process()
    signal.signal(signal.SIGINT, lambda number, _: sys.exit(128 + number))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    status = compile_unit(Path(profile), Path(keep) if keep else None, command)
    if status < 0:  # the driver reports a compiler that was killed
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


if __name__ == "__main__":
    main()
