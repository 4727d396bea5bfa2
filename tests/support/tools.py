"""Finding and running the outside programs and data that tests compare against."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "fixtures"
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


def missing(what):
    """Skip for want of a tool, except under CI, which installs them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def require_tool(*names):
    """Return the path of the first of these programs that is installed."""
    return next(filter(None, map(shutil.which, names)), None) or missing(names[0])


def gcc(release, driver="gcc"):
    """Return `gcc` or `g++` of one release: gcc-N on PATH, or the one .ci/toolchains installs."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    installed = cache / f"autofdo-py/gcc/{release}/bin/x86_64-conda-linux-gnu-{driver}"
    return require_tool(f"{driver}-{release}", str(installed))


def corpus(name):
    """Return a public recording, from the corpus that may lie beside the checkout."""
    path = ROOT.parent / "shared/corpus/perf" / name
    if not path.exists():
        pytest.skip(f"the corpus of public recordings, with {name}, is not beside the checkout")
    return path


def pmusim(output, *command, options=(), aarch64=False):
    """Write a simulated recording of the command."""
    require_tool("qemu-aarch64" if aarch64 else "qemu-x86_64")
    run(sys.executable, ROOT / "tests/pmusim/pmusim.py", *options, "-o", output, "--", *command)
    return output
