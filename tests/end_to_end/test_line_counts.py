"""Line counts from simulated LBR, against two kinds of exact count.

Neither is quite what a profile holds, so agreement is not expected to be complete. The busiest
instruction of a line misses the line's other copies, and may have been moved from another line.
gcov counts the source as written, with loops and calls that optimisation removes.
"""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.binary.builds import check_every_instruction
from tests.end_to_end.judges import (
    addresses_by_position,
    counts_by_position,
    overlap,
    source_profile,
)
from tests.support.symbolizer import instruction_addresses, symbolize
from tests.support.tools import gcc, pmusim, run
from tests.support.truth import Sampled, Truth

LEAST_OVERLAP = 0.85
PROGRAMS = [(source, release) for source in ("pack.c", "routes.cc") for release in (12, 16)]


@pytest.fixture(scope="module", params=PROGRAMS, ids=lambda param: "{}-gcc{}".format(*param))
def program(request, compiled, tmp_path_factory):
    source, release = request.param
    compiler = gcc(release, "g++" if source.endswith(".cc") else "gcc")
    binary = compiled(source, compiler=compiler)
    folder = tmp_path_factory.mktemp("lines")
    pmusim(folder / "data", binary, options=("--period", 1009, "--truth", folder / "truth"))
    return SimpleNamespace(
        source=source,
        release=release,
        compiler=compiler,
        binary=binary,
        executions=Truth.read(folder / "truth").instructions,
        estimated=Sampled.recorded(binary, folder / "data").executions(),
        addresses=addresses_by_position(binary, instruction_addresses(binary)),
        ours=counts_by_position(source_profile(folder / "data", binary)),
    )


def test_every_instruction_is_symbolized_as_by_llvm(program):
    check_every_instruction(program.binary)


def busiest(program, executions):
    return {
        position: max(executions[address] for address in addresses)
        for position, addresses in program.addresses.items()
    }


def test_estimated_instructions_give_the_line_counts_of_exact_ones(program):
    found = program.estimated
    estimated = Counter(dict(zip(found.code.address.tolist(), found.count.tolist(), strict=True)))
    assert overlap(busiest(program, program.executions), busiest(program, estimated)) >= 0.97


def test_against_the_busiest_instruction_at_each_inlined_position(program):
    expected = busiest(program, program.executions)
    assert max(len(position) for position, count in expected.items() if count) >= 4
    # We also count statements that left a marker and no instruction.
    found = {position: program.ours[position] for position in expected}
    assert overlap(expected, found) >= LEAST_OVERLAP


def test_against_gcov_on_the_programs_own_lines(program, compiled):
    counting = compiled(program.source, "-O0", "--coverage", compiler=program.compiler)
    run(counting)
    report = run(gcc(program.release, "gcov"), "-jt", *counting.parent.glob("*.gcda")).stdout
    (file,) = [f for f in json.loads(report)["files"] if Path(f["file"]).name == program.source]
    exact, ours = Counter(), Counter()
    for line in file["lines"]:
        exact[line["line_number"]] += line["count"]
    stacks = symbolize(program.binary, [addresses[0] for addresses in program.addresses.values()])
    for position, (innermost, *_) in zip(program.addresses, stacks, strict=True):
        if Path(innermost.file).name == program.source:
            ours[innermost.line] += program.ours[position]
    expected = {line: count for line, count in exact.items() if line in ours}
    assert len(expected) >= 20
    assert overlap(expected, ours) >= LEAST_OVERLAP
