"""Inferred counts against exact ones."""

import statistics

import numpy as np
import pytest

from autofdo_py import Converter, read_recordings, sample_command
from autofdo_py.binary.instructions import Kind
from tests.support.tools import FIXTURES
from tests.support.truth import Sampled


@pytest.mark.parametrize("aarch64", [False, True], ids=["x86-64", "aarch64"])
@pytest.mark.parametrize("source", ["pack.c", "routes.cc"])
def test_simulated_timer_samples(traced, source, aarch64):
    ran = traced(source, aarch64=aarch64)
    draws = [Sampled.drawn(ran.binary, ran.truth, 20_000, seed) for seed in range(4)]
    raw = statistics.mean(each.raw_overlap(ran.truth) for each in draws)
    assert statistics.mean(each.overlap(ran.truth) for each in draws) >= max(0.8, raw + 0.05)


@pytest.mark.usefixtures("live_sampling")
def test_real_timer_samples_say_more_than_they_do_raw(traced):
    ran = traced("pack.c")
    loop = f"for i in $(seq 150); do {ran.binary}; done >/dev/null"
    counts = sample_command(["sh", "-c", loop], source="timer", frequency=10_000).counts
    (own,) = [each for (m, _), each in counts.modules.items() if m.path == str(ran.binary)]
    sampled = Sampled(ran.binary, own)
    assert sampled.overlap(ran.truth) > sampled.raw_overlap(ran.truth) + 0.05


def test_code_that_ran_is_not_dead_for_want_of_samples(traced):
    ran = traced("shapes.c")
    sampled = Sampled.drawn(ran.binary, ran.truth, 150)
    found = sampled.executions()
    exact = np.array([ran.truth.instructions[address] for address in found.code.address.tolist()])
    often = exact >= 1000
    assert often.sum() > 2 * len(sampled.placed.addresses.samples)
    relative = (found.count / found.count.sum())[often] / (exact / exact.sum())[often]
    assert np.quantile(relative, 0.05) > 0.01


def test_entries_equal_the_calls_of_the_callers(traced):
    ran = traced("shapes.c")
    sampled = Sampled.drawn(ran.binary, ran.truth, 20_000)
    found, program = sampled.executions(), sampled.disassembler.program
    code = found.code
    for name in ("choose", "checked", "threaded", "carry", "unrolled"):
        start = program.symbol_address(name)
        calls = found.count[(code.kind == Kind.CALL) & (code.target == start)].sum()
        assert found.entries[code.address == start] == pytest.approx(calls, rel=0.05), name


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("period", [120_011, 200_003])
def test_sparse_branch_stacks_are_completed(traced, period, seed):
    """A dozen stacks or fewer, in which loops can make every range occur twice."""
    ran = traced("shapes.c", period=period, seed=seed)
    sampled = Sampled.recorded(ran.binary, ran.recording)
    found = sampled.executions()
    assert found.inferred
    ran_often = [ran.truth.instructions[a] >= 1000 for a in found.code.address.tolist()]
    assert found.count[ran_often].min() > 0
    assert sampled.overlap(ran.truth) > 0.7


def test_dense_branch_stacks_estimate_executions_and_not_just_shares():
    """Needs no tool: the example's recording is part of the repository."""
    binary = FIXTURES / "example/tally"
    counts = read_recordings([FIXTURES / "example/tally.data"])
    ((key, _),) = [item for item in counts.modules.items() if item[0][0].path.endswith("tally")]
    found = Sampled(binary, counts.modules[key], key[1]).executions()
    assert not found.inferred
    entered = found.entries > found.entries.max() / 10
    assert found.entries[entered] == pytest.approx(found.count[entered], rel=0.15)


@pytest.mark.usefixtures("live_sampling")
def test_indirect_call_targets_come_from_sampled_callers(compiled):
    binary = compiled("known.c")
    counts = sample_command([str(binary), "60000000"], source="timer", frequency=10_000).counts
    (converted,) = Converter([binary]).convert(counts).binaries
    (step,) = [body for f, body in converted.profile.functions.items() if f.name == "step"]
    (targets,) = step.targets.values()
    assert max(targets, key=targets.get) == "usual"
