"""Building and profiling the programs in fixtures/memory, once each."""

import atexit
import functools
import os
import re
import tempfile
from pathlib import Path

from tests.support.tools import FIXTURES, require_tool, run

MEMORY = FIXTURES / "memory"
INSTRUMENTED = (
    "-fmemory-profile",
    "-fdebug-info-for-profiling",
    "-fno-omit-frame-pointer",
    "-fno-optimize-sibling-calls",
    "-Wl,--build-id",
)


def clang(release=19):
    return require_tool(f"clang++-{release}")


def profdata(*arguments, release=19):
    return run(require_tool(f"llvm-profdata-{release}"), *arguments).stdout


def _new_folder():
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return Path(folder.name)


@functools.cache
def build(source, compiler, *flags):
    folder = _new_folder()
    run(compiler, "-O2", "-g", *flags, MEMORY / source, "-o", "app", cwd=folder)
    return folder / "app"


@functools.cache
def raw_profile(*flags, release=19, arguments=()):
    """The instrumented build of sites.cc, and what one run of it writes."""
    binary, folder = build("sites.cc", clang(release), *INSTRUMENTED, *flags), _new_folder()
    run(binary, *arguments, env=os.environ | {"MEMPROF_OPTIONS": f"log_path={folder}/raw"})
    [raw] = folder.iterdir()
    return binary, raw


def calls(binary, callee, caller=None):
    """An address inside each direct call to a function, by objdump."""
    only = [f"--disassemble={caller}"] if caller else []
    listing = run(require_tool("objdump"), "-d", *only, binary).stdout
    found = re.findall(rf"(\w+):.*\scall .*<{re.escape(callee)}(?:@.*)?>", listing)
    assert found
    return [int(address, 16) + 1 for address in found]


def cold_lines(profile, *flags, release=19, source=MEMORY / "sites.cc"):
    """The source of each line with a `new` that clang marks as cold."""
    options = "-O2", "-g", "-S", "-emit-llvm", f"-fmemory-profile-use={profile}", "-o", "-"
    code = run(clang(release), *options, *flags, source).stdout
    groups = re.findall(r'attributes (#\d+) = .*"memprof"="cold"', code)
    places = [p for g in groups for p in re.findall(rf"call .*@_Znam.* {g}, !dbg (!\d+)", code)]
    numbers = [re.search(rf"(?m)^{p} = !DILocation\(line: (\d+)", code)[1] for p in places]
    return sorted(source.read_text().splitlines()[int(number) - 1].strip() for number in numbers)
