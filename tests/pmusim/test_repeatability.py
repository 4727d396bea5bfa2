"""Tests on simulated recordings hold on every machine only if the samples are the same there."""

import pytest

from tests.support.tools import pmusim, require_tool
from tests.support.truth import Sampled


@pytest.mark.parametrize("pmu", ["lbr", "brbe", "spe"])
def test_the_samples_follow_from_the_seed_alone(compiled, tmp_path, monkeypatch, pmu):
    aarch64 = pmu != "lbr"
    compiler = require_tool("aarch64-linux-gnu-gcc") if aarch64 else None
    binary = compiled("shapes.c", compiler=compiler)

    def samples(seed):
        options = "--pmu", pmu, "--period", 20_011, "--seed", seed
        recording = pmusim(tmp_path / "data", binary, options=options, aarch64=aarch64)
        found = Sampled.recorded(binary, recording).placed.addresses
        return found.addresses.tolist(), found.samples.tolist()

    first = samples(seed=1)
    for number in range(20):
        monkeypatch.setenv(f"PADDING_{number}", "x" * number)
    assert samples(seed=1) == first
    assert samples(seed=2) != first
