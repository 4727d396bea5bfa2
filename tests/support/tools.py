"""Finding and running the outside programs and data that tests compare against."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "fixtures"
SHARED = ROOT.parent / "shared"
AUTOFDO = sys.executable, "-m", "autofdo_py"
EXAMPLE_BINARY = FIXTURES / "example/tally"
EXAMPLE_RECORDING = FIXTURES / "example/tally.data"
OLD_PROFILE = (FIXTURES / "stored/version-1.afdo").read_bytes()
GCC_RELEASES = range(10, 17)


def run(*command, check=True, **options):
    """Run a command and capture its output as text; a failure shows what it printed."""
    done = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        errors="surrogateescape",
        **options,
    )
    if check:
        assert done.returncode == 0, f"{command} gave {done.returncode}:\n{done.stderr}"
    return done


def autofdo(*arguments, **options):
    """Run our own command line, like `run`."""
    return run(*AUTOFDO, *arguments, **options)


def unavailable(reason):
    """Skip for want of a tool, except under CI, which must have them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_tool(*names):
    """Return the path of the first of these programs that is installed."""
    found = next(filter(None, map(shutil.which, names)), None)
    return found or unavailable(f"{names[0]} is not installed")


@functools.cache
def recording_perf():
    """Return the path of perf, which has been seen to record here."""
    perf = require_tool("perf")
    with tempfile.TemporaryDirectory() as folder:
        done = run(perf, "record", "-N", "-e", "cpu-clock:u", "true", cwd=folder, check=False)
    return unavailable(f"perf may not record here: {done.stderr}") if done.returncode else perf


def gcc(release, driver="gcc"):
    """Return `gcc` or `g++` of one release: gcc-N on PATH, or the one .ci/toolchains installs."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    installed = cache / f"autofdo-py/gcc/{release}/bin/x86_64-conda-linux-gnu-{driver}"
    return require_tool(f"{driver}-{release}", str(installed))


def corpus(name, collection="perf"):
    """Return a public recording, from the folder `shared` that may lie beside the checkout."""
    if not SHARED.exists():
        pytest.skip("the corpus of public recordings is not beside the checkout")
    path = SHARED / "corpus" / collection / name
    return path if path.exists() else unavailable(f"the corpus is incomplete: it lacks {path}")


def pmusim(output, *command, options=(), aarch64=False):
    """Write a simulated recording of the command."""
    require_tool("qemu-aarch64" if aarch64 else "qemu-x86_64")
    run(sys.executable, ROOT / "tests/pmusim/pmusim.py", *options, "-o", output, "--", *command)
    return output
