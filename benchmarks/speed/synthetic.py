"""Generated inputs: recordings that would take too long to make by running, and odd programs."""

import random
from dataclasses import replace
from functools import partial

from tests.support.perfdata import SPE, Image, Writer, spe_record

_CODE = 0x400000


def _addresses(count: int) -> list[int]:
    """Some 30,000 distinct ones, of which a few are hot."""
    chance = random.Random(1)
    return [_CODE + 4 * int(chance.paretovariate(0.3) % 30_000) for _ in range(count)]


def _repeated(writer: Writer, mappings: int, times: int) -> Image:
    records = writer.records
    return replace(writer.image(), records=records[:mappings] + records[mappings:] * times)


def timer() -> Image:
    """400 MB of the shortest samples there are, from eight processes."""
    writer = Writer()
    for pid in range(1, 9):
        writer.mmap(pid, _CODE, 1 << 20, "/app")
    for number, address in enumerate(_addresses(100_000)):
        writer.sample(1 + number // 100 % 8, address, period=900 + number % 200)
        if number % 10_000 == 0:
            writer.round()
    return _repeated(writer, mappings=8, times=100)


def spe() -> Image:
    """400 MB of records padded to 64 bytes, as Neoverse cores write them, from 16 CPUs."""
    writer = Writer(SPE, architecture="aarch64")
    writer.start_spe()
    writer.mmap(5, _CODE, 1 << 20, "/app")
    mappings = len(writer.records)
    records = [
        spe_record(pc, target=pc + 8 if pc & 16 else None, time=5000).ljust(64, b"\0")
        for pc in _addresses(64_000)
    ]
    for cpu in range(16):
        writer.aux(b"".join(records[cpu::16]), cpu=cpu, tid=5)
        writer.round()
    return _repeated(writer, mappings, times=100)


def build(processes: int) -> Image:
    """A parallel build: each process maps four files at random addresses and gets five samples."""
    chance, addresses = random.Random(1), _addresses(1000)
    writer = Writer()
    writer.mmap(1, _CODE, 4096, "/make")
    for pid in range(2, 2 + processes):
        base = 0x5500_0000_0000 + (chance.randrange(1 << 20) << 12)
        writer.fork(pid, 1)
        writer.comm(pid, "cc1")
        for number in range(4):
            writer.mmap(pid, base + (number << 24), 1 << 23, f"/lib{number}", inode=(number + 1, 1))
        for address in chance.choices(addresses, k=5):
            writer.sample(pid, base + address)
        writer.exit(pid)
        if pid % 200 == 0:
            writer.round()
    return writer.image()


def state_machine(states: int) -> str:
    """C as Ragel or re2c writes it: one function, in which each state has gotos to any other."""
    chance = random.Random(1)
    bodies = (
        f"s{state}:\n  state = {state};\n  x = x * 1664525 + 1013904223;\n"
        "  if (!left--) return 0;\n"
        + "".join(f"  if (x >> 30 == {n}) goto s{chance.randrange(states)};\n" for n in (0, 1))
        for state in range(states)
    )
    start = "volatile unsigned state;\nint main(void) {\n  unsigned x = 1, left = 100000000;\n"
    return f"{start}{''.join(bodies)}  goto s0;\n}}\n"


RECORDINGS = {
    "timer-400m": timer,
    "spe-400m": spe,
    "build-50k": partial(build, 50_000),
    "build-200k": partial(build, 200_000),
}
