"""Time single steps of a build on the gcda route: `python -m benchmarks.build_steps`.

The profile is that of one small unit, padded with copies of it as further units. Whole builds
are timed by `benchmarks.quality`.
"""

import argparse
import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autofdo_py import build_flags, read_profile
from autofdo_py.backends.afdo.profile_file import encode_profile
from autofdo_py.profile.model import Function, SourceProfile
from benchmarks.quality.commands import run, run_timed
from benchmarks.quality.compiler import find_compiler
from benchmarks.quality.report import markdown_table
from tests.gcda.builds import KNOWN, profile_of

STEPS = {
    "preprocess": ["-E", "known.c"],
    "link": ["known.o", "-o", "linked"],
    "unit without samples": ["-c", "unsampled.c"],
    "unit with samples": ["-c", "known.c"],
}
INCLUDE_FOLDERS = [f"-I/usr/include/folder{number}" for number in range(50)]


def padded(profile: Path, units: int) -> Path:
    """A profile of this many units, whose functions all have the counts of the first's."""
    file = read_profile(profile)
    assert file.measured and file.metadata
    measured = SourceProfile(dict(file.measured.functions))
    measured.add_annotations(file.measured)
    for unit in range(1, units):
        measured.units.add(f"another_source_{unit}.c")
        for function, body in file.measured.functions.items():
            measured.functions[Function(f"{function.name}_{unit}")] = body
    binaries = [replace(each, samples=each.samples * units) for each in file.metadata.binaries]
    metadata = replace(file.metadata, binaries=tuple(binaries))
    path = profile.with_name(f"{units}.afdo")
    path.write_bytes(encode_profile(replace(file, measured=measured, metadata=metadata)))
    return path


def least_milliseconds(gcc: str, flags: Sequence[str], rounds: int) -> list[float]:
    """The CPU time of each step."""
    command = gcc, "-O2", *INCLUDE_FOLDERS, *flags
    return [
        1000 * min(run_timed(*command, *step)[1] for _ in range(rounds)) for step in STEPS.values()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("units", nargs="*", type=int, default=[1, 1000, 10_000])
    parser.add_argument("--gcc", default="12", help="a release, or the path of a gcc")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    gcc = find_compiler(arguments.gcc).gcc
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        shutil.copy(KNOWN, "known.c")
        run(gcc, "-O2", "-g", "-c", "known.c")
        run(gcc, "known.o", "-o", "app")
        profile = profile_of(Path(folder, "app"), 20_000)
        names = "|".join({f.name for f in read_profile(profile).profile.functions} - {"main"})
        Path("unsampled.c").write_text(re.sub(rf"\b({names})\b", r"\1_too", KNOWN.read_text()))
        plain = least_milliseconds(gcc, [], arguments.rounds)
        lines = [["units in the profile", "`flags`", *STEPS]]
        lines.append(["no profile", "", *(f"{each:.0f} ms" for each in plain)])
        for units in arguments.units:
            path, start = padded(profile, units), time.process_time()
            flags = build_flags(path, gcc, "gcda").words
            seconds = time.process_time() - start
            times = least_milliseconds(gcc, flags, arguments.rounds)
            extra = (f"{ours - own:+.0f} ms" for ours, own in zip(times, plain, strict=True))
            lines.append([f"{units:,}", f"{seconds:.1f} s", *extra])
    print(markdown_table("CPU time of build steps", lines), end="")


if __name__ == "__main__":
    main()
