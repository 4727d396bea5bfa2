"""Sampling the baseline, and refusing a command that does not run it."""

import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autofdo_py.binary.elf import ElfFile
from autofdo_py.matching.selection import NoSamplesError
from autofdo_py.matching.unused_samples import where_samples_are
from autofdo_py.optimize.libraries import Binaries
from autofdo_py.optimize.shell import ShellCommand
from autofdo_py.optimize.snapshot import unchanged_by
from autofdo_py.samples.counts import Module, RecordingCounts, module_samples
from autofdo_py.samples.live import sample_command

HOPELESS_SAMPLES = 2_000
"""After so many samples, none of them in the binaries, the command is taken not to run them."""
COPY_SAMPLES = 10
"""With so many samples in a copy of a binary, and none in the binary, the copy ran in its place."""


def check_sampling(sampling: Mapping[str, Any]) -> None:
    """Fail before anything is built if nothing can be sampled with these keywords."""
    sample_command(["/bin/sh", "-c", ""], **sampling)


def collect_samples(
    command: ShellCommand,
    binaries: Binaries,
    sampling: Mapping[str, Any],
    wanted: int,
    seconds: float,
) -> RecordingCounts:
    """Repeat the command until the binaries have enough samples or the time is up."""
    counts, deadline = RecordingCounts(), time.monotonic() + seconds
    while True:
        with unchanged_by(command, binaries.all):
            counts += command.sample(**sampling).counts
        samples = module_samples(counts)
        _refuse_copies(command, binaries.named, samples)
        binaries.add_libraries(samples)
        paths = {str(binary.resolve()) for binary in binaries.all}
        found = sum(n for module, n in samples.items() if module.path in paths)
        is_late = time.monotonic() >= deadline
        if not found and (is_late or samples.total() >= HOPELESS_SAMPLES):
            names = ", ".join(map(str, binaries.named))
            raise NoSamplesError(f"no samples in {names}: {where_samples_are(counts)}")
        if is_late or found >= wanted:
            return counts


def try_benchmark(command: ShellCommand, binaries: Binaries, source: str) -> None:
    """Sample one run of the command that will be timed, to see that it uses these very files."""
    with unchanged_by(command, binaries.all):
        samples = module_samples(command.sample(source=source, probes=False).counts)
    _refuse_copies(command, binaries.named, samples)
    binaries.add_libraries(samples)


def _refuse_copies(
    command: ShellCommand, binaries: Sequence[Path], samples: Counter[Module]
) -> None:
    """A copy elsewhere will not do, since the timing puts each build at the binaries' own paths."""
    paths = {str(binary.resolve()) for binary in binaries}
    others = [m for m, n in samples.most_common() if n >= COPY_SAMPLES and m.path not in paths]
    for binary in binaries:
        if any(module.path == str(binary.resolve()) for module in samples):
            continue
        build_id, names = ElfFile(binary).build_id, {_stem(binary), _stem(binary.resolve())}
        for module in others:
            if _stem(Path(module.path)) in names or (build_id and module.has_build_id(build_id)):
                raise NoSamplesError(
                    f"no samples in {binary}: {command.role} used another copy, {module.path}; "
                    f"make it use {binary}, for a library with LD_LIBRARY_PATH, or have --build "
                    "update that copy and name it with -b"
                )


def _stem(path: Path) -> str:
    """The name without a library's version, which an installed copy need not share."""
    return re.sub(r"\.so(\.\d+)*$", ".so", path.name)
