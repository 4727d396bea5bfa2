"""Compiling one unit with edge counts. GCC's `-wrapper` runs this in place of the compiler proper.

The compiler runs twice. The first time, it stops as soon as it has reported its control flow.
Whatever goes wrong here, the unit is still compiled, if need be without the profile.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.workers import forgo_blas_threads, tune_process

COUNTS_FD = 217
USE_COUNTS = (
    f"-fprofile-use=/dev/fd/{COUNTS_FD}",  # objects record this, so it must not vary
    "-fprofile-correction",
    "-Wno-missing-profile",
    "-Wno-coverage-mismatch",
)
HOT_INLINING = (
    "--param=max-inline-insns-auto=30",
    "--param=max-inline-insns-single=200",
    "--param=inline-heuristics-hint-percent=600",
    "--param=inline-min-speedup=15",
)
"""The limits of -O3, for -O2. `do_estimate_edge_time` hints at a hot call so as to lift its size
limit, but at -O2 `inline_insns_auto` only doubles that, to 30. Calls with cold counts stay."""
PROFILE_MARK = "-fprofile-use=autofdo-py:"
"""With the profile's digest, this is recorded in objects for `check`. USE_COUNTS overrides it."""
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
# These would alter our dumps, or be appended to twice.
_USERS_REPORTS = "-fdump-ipa-", "-fdump-tree-", "-fopt-info"
# Without the last dash, GCC 10 takes a file name that has one for further details.
_DETAILS = "blocks-lineno-details-asmname-"
_COUNTS_PATH = re.compile(r"missed: file (.*\.gcda) not found")
_CRASHED = 4  # GCC's ICE_EXIT_CODE
_NAME_MAX = 255


@dataclass(frozen=True)
class Settings:
    """What is the same for every unit of a build."""

    profile: Path
    """GCC's part of it. The index of the measured counts lies beside it."""
    gcc: int
    """The release that GCC's part of the profile is written for."""
    least_total: int
    """A function whose counts add up to less was seen in only a sample or two."""
    keep: Path | None
    """The folder for the .gcda files, which are otherwise deleted."""


class Compilers:
    """Starts compilers, and kills them once a signal has come, so that we clean up as usual.

    The handler raises no exception, since Python drops one that interrupts a weakref callback.
    """

    def __init__(self) -> None:
        self.stopped_by = 0
        self._latest: subprocess.Popen[bytes] | None = None

    def start(self, command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        self._latest = subprocess.Popen(command, **options)
        if self.stopped_by:
            self._latest.kill()
        return self._latest

    def run(self, command: list[str]) -> tuple[int, bytes]:
        """The status and the output. Under -pipe that is assembly, which a crash leaves cut."""
        with self.start(command, stdout=subprocess.PIPE, close_fds=False) as compiler:
            output, _ = compiler.communicate()
        return compiler.returncode, output

    def stop(self, number: int, _frame: object) -> None:
        self.stopped_by = number
        if self._latest:
            self._latest.kill()


def report_flags(folder: Path, with_earlier: bool = False) -> list[str]:
    """Make the compiler write `notes`, `dump` and maybe `earlier` into a folder, and stop."""
    dumps = [f"-fdump-ipa-profile-{_DETAILS}={folder / 'dump'}"]
    dumps += [f"-fdump-tree-release_ssa-{_DETAILS}={folder / 'earlier'}"] * with_earlier
    return [*REPORT_GRAPHS, f"-fprofile-note={folder / 'notes'}", *dumps]


def compile_unit(settings: Settings, command: list[str], compilers: Compilers) -> int:
    """Run the command with counts from the profile, and return its status."""
    with ExitStack() as stack:
        scratch, problem = None, ""
        try:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="autofdo-")))
            flags = _write_counts(settings, command, scratch, compilers)
        except Exception as error:  # a fault of ours must not fail the user's build
            problem = str(error) if isinstance(error, AutofdoError | OSError) else repr(error)
            flags = _afdo_flags(settings, command, scratch) if scratch else []
        status, output = compilers.run([*_with_hot_inlining(command, flags), *flags])
        if flags and status == _CRASHED:
            problem, flags = "GCC crashed with it", []
            status, output = compilers.run(command)
    if problem and not status:  # a unit with errors is not expected to have a graph
        source = _argument(command, "-dumpbase") or "a unit"
        how = "with -fauto-profile" if flags else "without the profile"
        print(f"autofdo-py: warning: {source} is compiled {how}: {problem}", file=sys.stderr)
    with suppress(BrokenPipeError):  # the assembler has failed, and says why
        sys.stdout.buffer.write(output)
        sys.stdout.flush()
    return status


def _write_counts(
    settings: Settings, command: list[str], scratch: Path, compilers: Compilers
) -> list[str]:
    """Return the flags that make the compiler read them, or none if the unit has no counts."""
    if settings.keep:
        settings.keep.mkdir(parents=True, exist_ok=True)
    os.dup2(os.open(settings.keep or scratch, os.O_RDONLY | os.O_DIRECTORY), COUNTS_FD)
    reporting = [word for word in command if not word.startswith(_USERS_REPORTS)]
    reporting = _with_hot_inlining(reporting, USE_COUNTS)
    reporting += [*USE_COUNTS, *report_flags(scratch, with_earlier=settings.gcc <= 10)]
    # This run does not get the folder, so that it finds no file that an earlier build has kept.
    with compilers.start(reporting, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        # These take a while to load, and the compiler works meanwhile.
        from autofdo_py.backends.gcda.counters import unit_counts
        from autofdo_py.backends.gcda.format import UnknownGraphError, read_notes
        from autofdo_py.backends.gcda.graphs import read_graphs
        from autofdo_py.backends.gcda.profile_index import read_unit_profile
    if not ((scratch / "dump").exists() and (scratch / "notes").exists()):
        raise UnknownGraphError("GCC does not report its control flow")
    dump = os.fsdecode((scratch / "dump").read_bytes())
    earlier = os.fsdecode(b"".join(path.read_bytes() for path in scratch.glob("earlier")))
    notes = read_notes((scratch / "notes").read_bytes(), with_lines=bool(earlier))
    graphs = read_graphs(notes.functions, dump, earlier)
    if not graphs:
        return []
    if not (wanted := _COUNTS_PATH.search(dump)):
        raise UnknownGraphError("GCC does not say which .gcda file it reads")
    digest = settings.profile.parent.name.partition("-")[0]
    path, flags = Path(wanted[1]), [PROFILE_MARK + digest, *USE_COUNTS]
    if len(os.fsencode(path.name)) > _NAME_MAX:
        if settings.keep:  # where the short names of several units could be the same
            raise AutofdoError("its path is too long for a kept .gcda file; build in a shorter one")
        # GCC's `coverage_init` makes one name of the output's whole path, with `#` for `/`.
        before_name = _argument(command, "-dumpdir") or _argument(command, "-auxbase-strip")
        folder = f"{notes.folder}/{before_name}".rpartition("/")[0]
        flags.append(f"-fprofile-prefix-path={folder}")
        path = path.with_name(path.name.rpartition("#")[2])
    measured, largest = read_unit_profile(settings.profile.parent, notes.functions, notes.folder)
    counts = unit_counts(measured, notes.version, graphs, settings.least_total, largest)
    if not counts:
        path.unlink(missing_ok=True)  # which an earlier build may have kept
        return []
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(counts)
    return flags


def _with_hot_inlining(command: list[str], flags: Sequence[str]) -> list[str]:
    """The limits come first, so that any of the user's own override them."""
    levels = [word for word in command if word.startswith("-O")]
    applies = levels[-1:] == ["-O2"] and USE_COUNTS[0] in flags
    return [command[0], *HOT_INLINING * applies, *command[1:]]


def _argument(command: list[str], option: str) -> str:
    return command[command.index(option) + 1] if option in command else ""


def _afdo_flags(settings: Settings, command: list[str], scratch: Path) -> list[str]:
    """The other route, unless it might fail the build."""
    with suppress(Exception):
        from autofdo_py.backends.afdo.profile_file import open_profile
        from autofdo_py.backends.afdo.releases import DIALECTS
        from autofdo_py.backends.gcda.format import read_notes, release_of

        # The build may use another compiler than the one that the flags were made for.
        dialect = DIALECTS[release_of(read_notes((scratch / "notes").read_bytes()).version)]
        readable = dialect.file_version == DIALECTS[settings.gcc].file_version
        cxx_lto = command[0].endswith("plus") and any(w.startswith("-flto") for w in command)
        if readable and (dialect.survives_cxx_lto or not cxx_lto):
            with open_profile(settings.profile):
                # Without the second flag, GCC 16 optimises all that has no counts for size.
                return [f"-fauto-profile={settings.profile}", "-fprofile-partial-training"]
    return []


def main() -> None:
    profile, gcc, least_total, keep, *command = sys.argv[1:]
    settings = Settings(Path(profile), int(gcc), int(least_total), Path(keep) if keep else None)
    forgo_blas_threads()
    tune_process()
    compilers = Compilers()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, compilers.stop)
    status = compile_unit(settings, command, compilers)
    status = -compilers.stopped_by or status
    if status < 0:  # the driver reports a compiler that was killed
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


if __name__ == "__main__":
    main()
