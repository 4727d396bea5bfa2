"""Each GCC release's own dump shows that our counts arrived. The recordings are simulated."""

import re

import pytest

from autofdo_py import read_profile
from autofdo_py.backends.afdo import format as afdo
from autofdo_py.cli import main
from autofdo_py.profile.model import SourceProfile
from tests.end_to_end.judges import calls_in, optimized_step
from tests.support.tools import GCC_RELEASES, gcc, pmusim, require_tool, run


class Rebuild:
    """known.c, profiled with `bulky` inlined, then compiled under the usual inlining limits."""

    def __init__(self, compiled, folder, compiler, aarch64=False):
        binary = compiled("known.c", "-finline-limit=3000", compiler=compiler)
        recording = pmusim(folder / "data", binary, options=("--period", 1009), aarch64=aarch64)
        profile, empty = folder / "profile", folder / "empty"
        assert main(["offline", str(recording), "-b", str(binary), "-o", str(profile)]) == 0
        empty.write_bytes(
            afdo.encode(afdo.AfdoFile(read_profile(profile).version, SourceProfile()))
        )
        self.release = int(run(compiler, "-dumpversion").stdout.partition(".")[0])
        self.step = optimized_step(compiler, profile, folder)
        self.step_without_counts = optimized_step(compiler, empty, folder)
        self.calls = calls_in(self.step)


@pytest.fixture(scope="module", params=[*GCC_RELEASES, "aarch64"])
def rebuild(request, compiled, tmp_path_factory):
    aarch64 = request.param == "aarch64"
    compiler = require_tool("aarch64-linux-gnu-gcc") if aarch64 else gcc(request.param)
    return Rebuild(compiled, tmp_path_factory.mktemp("rebuild"), compiler, aarch64)


def test_the_hot_branch_is_hot(rebuild):
    assert rebuild.calls["often"] / rebuild.calls["seldom"] == pytest.approx(7, rel=0.15)
    assert "(hot)" in rebuild.step.splitlines()[0]
    assert "(hot)" not in rebuild.step_without_counts


def test_a_hot_inlined_call_stays_inlined_and_keeps_its_counts(rebuild):
    assert "bulky" in rebuild.step_without_counts
    assert "bulky" not in rebuild.step
    ratio = rebuild.calls["inner_often"] / rebuild.calls["inner_seldom"]
    assert ratio == pytest.approx(4, rel=0.15)


def test_the_dominant_indirect_call_is_promoted_from_gcc_12_on(rebuild):
    compared = set(re.findall(r"if \(.* [=!]= (usual|unusual)\)", rebuild.step))
    assert compared == ({"usual"} if rebuild.release >= 12 else set())
    assert "usual" not in rebuild.step_without_counts
