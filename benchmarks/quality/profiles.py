"""Making AutoFDO profiles: ours, create_gcov's, and the empty one."""

import struct
import sys
import tempfile
from pathlib import Path

from autofdo_py import build_flags

from .cache import Cache, fingerprint
from .commands import ROOT, BenchmarkError, CommandError, run
from .compiler import Compiler

MAGIC, SUMMARY, NAMES, FUNCTIONS, MODULES = (
    0x67636461,
    0xA8000000,
    0xAA000000,
    0xAC000000,
    0xAE000000,
)
FILE_NAME = "profile.afdo"


class PeerCrashError(BenchmarkError):
    """create_gcov failed one of its own assertions."""


def file_version(release: int) -> int:
    """The version of the profile format that a GCC release reads."""
    return 1 if release <= 11 else 2 if release <= 15 else 3


def empty(cache: Cache, release: int) -> Path:
    """A profile of no functions, which shows what -fauto-profile does by itself.

    It is written here so that the baseline does not depend on the tool being measured.
    """
    version = file_version(release)
    words = [MAGIC, version, 0]
    if version == 3:
        words += [SUMMARY, *[0] * 12, NAMES, 0, 0, 0]
    else:
        words += [NAMES, 0, 0]
    words += [FUNCTIONS, 0, 0, MODULES, 0, 0]
    return cache.store("profiles/empty", FILE_NAME, struct.pack(f"<{len(words)}I", *words))


def ours(cache: Cache, binary: Path, recording: Path, release: int) -> Path:
    """Convert with this checkout's defaults. It always runs, as the code may have changed."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, FILE_NAME)
        options = ["-b", binary, "-o", output, "--gcc", release]
        run(sys.executable, "-m", "autofdo_py", "offline", recording, *options, cwd=ROOT)
        return cache.store("profiles/ours", FILE_NAME, output.read_bytes())


def gcda_flags(profile: Path, compiler: Compiler) -> list[str]:
    """The flags of the gcda route, and a macro by which the cache notices changes to its code."""
    code = [
        *sorted(ROOT.glob("autofdo_py/backends/gcda/*.py")),
        ROOT / "autofdo_py/flow/network.py",
    ]
    return [*build_flags(profile, compiler.gcc, "gcda").words, f"-DFITTED_BY_{fingerprint(*code)}"]


def create_gcov(
    cache: Cache, tool: Path, binary: Path, recording: Path, release: int, *, branches: bool
) -> Path:
    """Convert with google/autofdo's create_gcov."""
    options = [
        f"--binary={binary}",
        f"--profile={recording}",
        f"--gcov_version={file_version(release)}",
        f"--use_lbr={str(branches).lower()}",
    ]

    def fill(folder: Path) -> None:
        try:
            run(tool, *options, f"--gcov={folder / FILE_NAME}")
        except CommandError as error:
            if "Check failed" not in str(error):
                raise
            raise PeerCrashError(str(error)) from error

    return (
        cache.entry("profiles/create_gcov", fingerprint(tool, recording, options), fill) / FILE_NAME
    )
