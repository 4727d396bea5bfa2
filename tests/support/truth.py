"""pmusim's exact counts, and how close an estimate comes to them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autofdo_py import RecordingCounts, read_recordings
from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.program import open_program
from autofdo_py.flow.estimate import Estimator
from autofdo_py.flow.placed_counts import PlacedCounts
from autofdo_py.samples.counts import (
    PROBE_TABLES,
    WEIGHT_SCALE,
    AddressCounts,
    CountTable,
    Event,
    Module,
    SampleKind,
    Unit,
)

TIMER = Event("cpu-clock", SampleKind.IP, Unit.NANOSECONDS)
PAGE_SIZE = 4096


@dataclass(frozen=True)
class Truth:
    instructions: Counter  # by address
    branches: Counter  # by source and target; None is in another module

    @classmethod
    def read(cls, path):
        truth = cls(Counter(), Counter())
        for kind, *ends, count in map(str.split, Path(path).read_text().splitlines()[1:]):
            ends = tuple(None if end == "-" else int(end, 16) for end in ends)
            if kind == "insn":
                truth.instructions[ends[0]] = int(count)
            else:
                truth.branches[ends] = int(count)
        return truth

    def overlap(self, addresses, counts):
        """The share of all executed instructions, the PLT's too, that an estimate gets right."""
        exact = np.array([self.instructions[address] for address in addresses.tolist()])
        return float(np.minimum(exact / self.instructions.total(), counts / counts.sum()).sum())

    def branch_error(self, executions):
        """The mean error of the conditional jumps' probabilities, by their executions."""
        code = executions.code
        jumps = np.flatnonzero(code.kind[:-1] == Kind.CONDITIONAL)
        pairs = list(zip(code.address[jumps].tolist(), code.target[jumps].tolist(), strict=True))
        ran = np.array([self.instructions[address] for address, _ in pairs])
        taken = np.array([self.branches[pair] for pair in pairs])
        falls = executions.fallen_through[jumps + 1] / executions.count[jumps].clip(min=1e-9)
        return float(abs(ran * (1 - falls.clip(0, 1)) - taken).sum() / ran.sum())


class Sampled:
    """A binary with the address counts of one event."""

    def __init__(self, binary, counts, event=TIMER):
        self.disassembler = Disassembler(open_program(binary))
        self.placed = PlacedCounts.of(counts, Module(str(binary)), self.disassembler.program)
        self.event = event

    @classmethod
    def recorded(cls, binary, recording, probes=True):
        modules = read_recordings([recording]).modules
        (key,) = [key for key in modules if Path(key[0].path).name == Path(binary).name]
        left_out = {name: getattr(AddressCounts(), name) for name in PROBE_TABLES * (not probes)}
        return cls(binary, replace(modules[key], **left_out), key[1])

    @classmethod
    def drawn(cls, binary, truth, samples, seed=0):
        (counts,) = draw_timer_samples(binary, truth, samples, seed).modules.values()
        return cls(binary, counts)

    def executions(self):
        return Estimator(self.disassembler, self.placed, self.event).executions()

    def overlap(self, truth):
        executions = self.executions()
        return truth.overlap(executions.code.address, executions.count)

    def raw_overlap(self, truth):
        return truth.overlap(self.placed.addresses.addresses[0], self.placed.addresses.weight)


def draw_timer_samples(binary, truth, samples, seed=0):
    """Imitate timer samples: uneven costs, stalls on some loads, and 1 to 3 steps of skid."""
    random = np.random.default_rng(seed)
    program = open_program(binary)
    functions = np.unique(program.functions.index_at(list(truth.instructions)))
    code = Disassembler(program).decode(functions[functions >= 0])
    count = np.array([truth.instructions[address] for address in code.address.tolist()])
    cost = random.lognormal(0, 0.8, len(code))
    cost[(code.kind == Kind.LOAD) & (random.random(len(code)) < 0.1)] *= 20
    cost[code.kind == Kind.SLOW] *= 15
    time = count * cost
    stalled = code.address[random.choice(len(code), samples, p=time / time.sum())].tolist()
    successors = _successors(code, truth)
    hits = Counter()
    for address in stalled:
        for _ in range(random.integers(1, 4)):
            if address in successors:
                following, shares = successors[address]
                address = following[shares.searchsorted(random.random())]
        hits[address] += 1
    del hits[None]
    (segment,) = program.code.code_segments
    offsets = [[address - segment.address + segment.file_offset] for address in hits]
    seen = np.array(list(hits.values()))
    table = CountTable(offsets, {"samples": seen, "weight": seen * 100_000 * WEIGHT_SCALE})
    mapping = segment.file_offset - segment.file_offset % PAGE_SIZE
    length = segment.file_offset + segment.size - mapping
    mappings = frozenset({(mapping, length + -length % PAGE_SIZE)})
    module = Module(str(binary), ElfFile(binary).build_id)
    counts = AddressCounts(samples, mappings, addresses=table)
    return RecordingCounts({(module, TIMER): counts}, Counter({TIMER: samples}))


def _successors(code, truth):
    """For each executed instruction, where control went next, with cumulative shares."""
    taken = defaultdict(Counter)
    for (source, target), count in truth.branches.items():
        taken[source][target] += count
    successors = {}
    for address, size in zip(code.address.tolist(), code.size.tolist(), strict=True):
        if count := truth.instructions[address]:
            ways = taken[address] + Counter({address + size: count - taken[address].total()})
            successors[address] = list(ways), np.cumsum(list(ways.values())) / ways.total()
    return successors
