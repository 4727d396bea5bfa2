"""The count of every arc of a program: as an instrumented run gives it, and as we fit it."""

import os
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autofdo_py.backends.afdo.profile_file import read_profile
from autofdo_py.backends.build_flags import least_total
from autofdo_py.backends.gcda.counters import unit_counts
from autofdo_py.backends.gcda.format import (
    ENTRY,
    EXIT,
    FIRST_COUNTER,
    FUNCTION,
    ON_TREE,
    Arc,
    read_notes,
    release_of,
)
from autofdo_py.backends.gcda.graphs import Graph, read_graphs
from autofdo_py.backends.gcda.wrapper import USE_COUNTS, report_flags
from autofdo_py.flow.executions import Floats

from . import building
from .cache import fingerprint
from .commands import BenchmarkError, CommandError, run
from .compiler import Compiler
from .programs import Program
from .workbench import Workbench

Checksums = tuple[int, ...]


@dataclass
class FunctionCounts:
    """In the order of the graph's arcs."""

    graph: Graph
    true: Floats
    fitted: Floats
    """All zero for a function that is compiled without counts."""


def function_counts(
    bench: Workbench, program: Program, compiler: Compiler, profile: Path
) -> list[FunctionCounts]:
    """Fit every unit as a build on the gcda route would, without compiling it."""
    if program.autotools:
        raise BenchmarkError(f"only its makefile can compile the units of {program.name}")
    file, true_folder = read_profile(profile), bench.gcda(program, compiler)
    assert file.measured
    least, functions = least_total(file), dict[Checksums, FunctionCounts]()
    for report in sorted(_reports(bench, program, compiler).glob("*/notes")):
        true_file = true_folder / f"{report.parent.name}.gcda"
        if not true_file.exists():  # the unit has no code
            continue
        notes = read_notes(report.read_bytes())
        graphs = read_graphs(notes.functions, os.fsdecode(report.with_name("dump").read_bytes()))
        ours = unit_counts(file.measured, notes.version, graphs, least)
        true, fitted = read_counters(true_file.read_bytes()), read_counters(ours) if ours else {}
        for graph in graphs:
            key, arcs = graph.notes.checksums, graph.notes.arcs
            if key not in true:
                continue
            zeros = np.zeros(len(arcs))
            found = functions.setdefault(key, FunctionCounts(graph, zeros, zeros))
            # The copies of an inline function share its executions, but we give each the whole.
            found.true = found.true + all_arcs(arcs, true[key])
            if key in fitted:
                found.fitted = max(found.fitted, all_arcs(arcs, fitted[key]), key=np.sum)
    return [each for each in functions.values() if each.true.any() or each.fitted.any()]


def _reports(bench: Workbench, program: Program, compiler: Compiler) -> Path:
    """A folder for each unit, with the notes and the dump in which GCC reports its graphs."""
    tree = building.unpack(bench.cache, program)
    sources = building.source_files(program, tree)
    command = building.compiler_command(program, compiler, tree)
    command += [*USE_COUNTS, *report_flags(Path())]

    def fill(entry: Path) -> None:
        for source in sources:
            (folder := entry / source.stem).mkdir()
            with suppress(CommandError):  # the flags make GCC stop with an error
                run(*command, "-c", source, cwd=folder)

    key = fingerprint(compiler.version, command, [str(source) for source in sources])
    return bench.cache.entry(f"{program.name}/gcc{compiler.release}/graphs", key, fill)


def read_counters(data: bytes) -> dict[Checksums, Sequence[int]]:
    """The arc counters of each function of a .gcda file."""
    counters: dict[Checksums, Sequence[int]] = {}
    checksums: Checksums = ()
    for tag, contents in _records(data):
        if tag == FUNCTION and contents:
            checksums = struct.unpack("=III", contents)[1:]
        elif tag == FIRST_COUNTER:
            counters[checksums] = np.frombuffer(contents, np.int64).tolist()
    return counters


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    (version,) = struct.unpack_from("=I", data, 4)
    at, unit = (16, 1) if release_of(version) >= 12 else (12, 4)
    while at + 8 <= len(data):
        tag, length = struct.unpack_from("=Ii", data, at)
        start, at = at + 8, at + 8 + max(length, 0) * unit
        # A negative length stands for that many zeros.
        yield tag, data[start:at] if length >= 0 else bytes(-length * unit)


def all_arcs(arcs: Sequence[Arc], counters: Sequence[int]) -> Floats:
    """Derive the arcs of the spanning tree from the others, working inwards from its leaves."""
    counted = [number for number, arc in enumerate(arcs) if not arc.flags & ON_TREE]
    counts = np.zeros(len(arcs))
    counts[counted] = counters
    surplus, unknown = defaultdict[int, float](float), defaultdict(set)
    ends = [[ENTRY if block == EXIT else block for block in arc[:2]] for arc in arcs]
    for number, (source, target) in enumerate(ends):
        surplus[source] -= counts[number]
        surplus[target] += counts[number]
        if arcs[number].flags & ON_TREE:
            unknown[source].add(number)
            unknown[target].add(number)
    pending = list(unknown)
    for block in pending:  # which grows meanwhile
        if len(unknown[block]) == 1:
            source, target = ends[number := unknown[block].pop()]
            other, sign = (target, 1) if block == source else (source, -1)
            counts[number] = sign * surplus[block]
            surplus[other] += surplus[block]
            unknown[other].remove(number)
            pending.append(other)
    return np.maximum(counts, 0)  # a second return from setjmp leaves a negative count
