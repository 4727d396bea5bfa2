"""Time live sampling, and compare it with perf: `python -m benchmarks.live [PART...]`.

The parts are `agreement` (needs perf) and `reader`. Use a quiet machine.
"""

import argparse
import struct
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import pmu
from autofdo_py import RecordingCounts, read_recordings
from autofdo_py.binary.elf import ElfFile
from autofdo_py.samples.live import count_rounds
from tests.end_to_end.judges import overlap
from tests.end_to_end.workshop import Converted
from tests.pmu.kernel import Kernel
from tests.pmu.machines import model
from tests.support.perfdata import record
from tests.support.tools import AUTOFDO, autofdo, run

_PIPES: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
_AGREEMENT_MILLIONS = 20
_CODE, _DEPTH, _PROCESSES, _BLOCKS = 0x40_0000, 32, 16, 100_000
_REPLAYED_SAMPLES = 200_000


def sample(mode: str, program: Path, millions: int, output: Path) -> float:
    """Run the program alone, or under `run`, `attach` or `perf`; return the time of its work."""
    options = ["--pmu", "timer", "--no-probes", "--counts", str(output)]
    period = pmu.SOURCES["timer"](pmu.Machine(), pmu.Rate()).events[0].attr.sample_period
    prefix = {
        "run": [*AUTOFDO, "run", *options, "--"],
        "perf": ["perf", "record", "-N", "-e", "cpu-clock:u", "-c", str(period), "-o", str(output)],
    }.get(mode, [])
    with subprocess.Popen([*prefix, str(program), str(millions)], **_PIPES) as process:
        assert process.stdout
        process.stdout.readline()
        if mode != "attach":
            return float(process.communicate(b"\n")[0])
        with subprocess.Popen([*AUTOFDO, "attach", str(process.pid), *options], **_PIPES) as ours:
            assert ours.stderr
            ours.stderr.readline()
            seconds = float(process.communicate(b"\n")[0])
            ours.communicate()
            return seconds


def agreement(program: Path) -> Iterator[str]:
    """A second perf recording shows how far any two runs differ."""

    def measure(mode: str) -> tuple[Counter[int], Counter[Any]]:
        output, profile = program.with_name(mode), program.with_name("profile")
        sample(mode, program, _AGREEMENT_MILLIONS, output)
        autofdo("offline", output, "-b", program, "-o", profile)
        return address_weights(read_recordings([output]), program), Converted(
            profile, b"", ""
        ).counts

    reference = measure("perf")
    for mode in ("run", "attach", "perf"):
        addresses, lines = map(overlap, reference, measure(mode))
        yield f"Overlap of `{mode}` with `perf` | addresses {addresses:.1%}, profile {lines:.1%}"


def address_weights(counts: RecordingCounts, program: Path) -> Counter[int]:
    build_id = ElfFile(program).build_id
    (table,) = (c.addresses for (m, _), c in counts.modules.items() if m.build_id == build_id)
    return Counter(dict(zip(table.keys[:, 0].tolist(), table["weight"].tolist(), strict=True)))


def reader(program: Path) -> Iterator[str]:
    """Replay LBR samples through ring memory. A round of 300 half fills the smallest ring."""
    samples = _lbr_samples()
    for cpus, per_round in ((1, 300), (64, 300), (64, 64 * 300)):
        machine = model(
            program.with_name(f"sysfs{cpus}"),
            "skylake",
            online=f"0-{cpus - 1}",
            allowed=range(cpus),
        )
        rate = _replay(samples, machine, per_round)
        rings = "1 ring" if cpus == 1 else f"{cpus} rings"
        yield f"Reader, {rings}, {per_round:,} samples a round | {rate:,.0f} samples a CPU second"


def _lbr_samples() -> Any:
    """Walks through a graph of blocks, each with two successors, of which some are hot."""
    chance = np.random.default_rng(1)
    successors = (chance.pareto(0.25, (_BLOCKS, 2)) % _BLOCKS).astype(np.int64)
    blocks = np.empty((_REPLAYED_SAMPLES, _DEPTH + 1), np.int64)
    blocks[:, -1] = chance.integers(_BLOCKS, size=len(blocks))
    for age in reversed(range(_DEPTH)):
        blocks[:, age] = successors[blocks[:, age + 1], chance.integers(2, size=len(blocks))]
    starts = _CODE + 32 * blocks
    words = np.zeros((len(blocks), 7 + 3 * _DEPTH), np.uint64)
    pids = 1 + np.arange(len(blocks)) // 50 % _PROCESSES
    # Header, event id, address, pid and tid, time, period, depth; then from, to and flags.
    words[:, :2] = 9 | 2 << 32 | words[0].nbytes << 48, 1
    words[:, 2], words[:, 3] = starts[:, 0], pids | pids << 32
    words[:, 4], words[:, 5:7] = 1 + np.arange(len(blocks)), (100_003, _DEPTH)
    words[:, 7::3], words[:, 8::3] = starts[:, 1:] + 24, starts[:, :-1]
    return words


def _replay(samples: Any, machine: pmu.Machine, per_round: int) -> float:
    writing = 0.0

    def rounds() -> Iterator[list[pmu.RingData]]:
        nonlocal writing
        rings = list(kernel.rings().values())
        for first in range(0, len(samples), per_round):
            writing -= time.process_time()
            shares = np.array_split(samples[first : first + per_round], len(rings))
            for ring, share in zip(rings, shares, strict=True):
                assert ring.write_records(share.tobytes())
            writing += time.process_time()
            yield sampler.drain()

    layout = "IIQQQ24xII8s24x"
    mappings = b"".join(
        record("<", 10, struct.pack(layout, pid, pid, _CODE, 32 * _BLOCKS, 0, 5, 2, b"/app"))
        for pid in range(1, 1 + _PROCESSES)
    )
    with pytest.MonkeyPatch.context() as patch:
        kernel = Kernel(patch)
        kernel.lock_limit = len(machine.online_cpus) * (516 << 10)
        with pmu.open_sampler(1, pmu.FROM_EXEC, "lbr", pmu.Rate(), machine) as sampler:
            start = time.process_time()
            counts = count_rounds(sampler, rounds(), mappings)
            seconds = time.process_time() - start - writing
    assert (counts.samples.total(), counts.unmapped) == (len(samples), 0)
    return len(samples) / seconds


def main() -> None:
    parts = {part.__name__: part for part in (agreement, reader)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(parts))
    chosen = parser.parse_args().parts
    if not parts.keys() >= set(chosen):
        parser.error(f"the parts are {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "live")
        run("gcc", "-O2", "-g", "-pthread", Path(__file__).with_suffix(".c"), "-o", program)
        for name in chosen:
            for row in parts[name](program):
                print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
