"""Collecting from the programs in fixtures/allocations, and what to compare the result with."""

import json
import re
import tempfile
from collections import Counter
from pathlib import Path

from autofdo_py import collect_memory_profile
from autofdo_py.memprof.mem_info import merged
from tests.memprof.programs import build as build_once
from tests.support.tools import FIXTURES, require_tool, run

ALLOCATIONS = FIXTURES / "allocations"
COMPARED_FRAMES = 4


def build(source, *flags):
    compiler = require_tool("g++" if str(source).endswith(".cc") else "gcc")
    return build_once(ALLOCATIONS / source, compiler, "-pthread", *flags)


def collect(*command, **options):
    """Return the run, and what the command printed."""
    with tempfile.TemporaryFile("w+") as output:
        collected = collect_memory_profile([*map(str, command)], stdout=output, **options)
        output.seek(0)
        return collected, output.read()


def by_function(memory, depth=0):
    """The statistics under each function at one depth of the stacks, by its plain name."""
    sites = {}
    for stack, statistics in memory.contexts.items():
        if len(stack) > depth:
            name = memory.name_of(stack[depth].guid)
            if mangled := re.match(r"_ZL?(\d+)(.*)", name):
                name = mangled[2][: int(mangled[1])]
            sites[name] = merged(sites[name], statistics) if name in sites else statistics
    return sites


def ledger_errors(memory, printed):
    """For each site with 5% of the bytes, the relative errors in its calls and bytes."""
    truth = {name: (int(n), int(size)) for name, n, size in map(str.split, printed.splitlines())}
    total, sites = sum(size for _, size in truth.values()), by_function(memory, 1)
    return {
        name: (sites[name]["alloc_count"] / calls - 1, sites[name]["total_size"] / size - 1)
        for name, (calls, size) in truth.items()
        if size >= 0.05 * total
    }


def dhat_errors(memory, *command):
    """The same for bytes against DHAT, by the innermost functions that are not inlined.

    Build without sibling calls, whose frames DHAT does not put back.
    """
    ours = Counter()
    for stack, statistics in memory.contexts.items():
        names = [memory.name_of(frame.guid) for frame in stack if not frame.is_inline]
        ours[tuple(names[:COMPARED_FRAMES])] += statistics["total_size"]
    theirs = _dhat_bytes(command, set(memory.names.values()))
    large = {key: size for key, size in theirs.items() if key and size >= 0.05 * theirs.total()}
    return {key: ours[key] / size - 1 for key, size in large.items()}


def _dhat_bytes(command, own_functions):
    with tempfile.TemporaryDirectory() as folder:
        options = "--tool=dhat", "--demangle=no", "--read-inline-info=no", "--num-callers=30"
        run(require_tool("valgrind"), *options, f"--dhat-out-file={folder}/out", *command)
        report = json.loads(Path(folder, "out").read_text())
    functions = [re.sub(r"^\w+: |[. ].*", "", text) for text in report["ftbl"]]
    sizes = Counter()
    for point in report["pps"]:
        names = [functions[frame] for frame in point["fs"] if functions[frame] in own_functions]
        sizes[tuple(names[:COMPARED_FRAMES])] += point["tb"]
    return sizes
