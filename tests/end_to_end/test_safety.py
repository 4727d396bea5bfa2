"""Our profile must not make GCC optimise hot code for size. `make bench-safety` tries more."""

import pytest

from benchmarks.safety.generator import Program, generate
from benchmarks.safety.judge import Kind, Trial, release_for
from tests.support.tools import FIXTURES, GCC_RELEASES


def cold_hot_blocks(trial):
    """With both kinds of sample that are the same on every run."""
    kinds = Kind.STACKS, Kind.DRAWN
    return [f"{kind}: {finding}" for kind in kinds for finding in trial.findings(kind)]


# In each of these, GCC has one count for several branches on a line, and derives 0 for an edge.
KNOWN_FINDINGS = pytest.mark.xfail(strict=True, reason="GCC 10 to 15 cannot be told these counts")
SEEDS = [pytest.param(n, marks=[KNOWN_FINDINGS] * (n in (8, 9, 22, 28, 32))) for n in range(35)]


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_programs_stay_hot(seed, tmp_path):
    assert cold_hot_blocks(Trial(generate(seed), release_for(seed), tmp_path, seed)) == []


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 11, 20])  # one for each release
def test_generated_programs_stay_hot_with_edge_counts(seed, tmp_path):
    trial = Trial(generate(seed), release_for(seed, "gcda"), tmp_path, seed, "gcda")
    assert cold_hot_blocks(trial) == []


@pytest.mark.parametrize("release", GCC_RELEASES)
@pytest.mark.parametrize("name", ["nested-loop.c", "one-line-function.c", "unsampled-caller.c"])
def test_simple_loops_stay_hot(name, release, tmp_path):
    program = Program(name, (FIXTURES / "slower" / name).read_text())
    assert cold_hot_blocks(Trial(program, release, tmp_path)) == []
