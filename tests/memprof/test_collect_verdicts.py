"""Verdicts on real programs, from sampled registers, and their way into clang."""

import os
import platform
import shlex
import signal

import pytest

from autofdo_py import read_profile
from autofdo_py.memprof.mem_info import Verdict, verdict_of
from tests.memprof.collecting import ALLOCATIONS, build, by_function, collect
from tests.memprof.programs import cold_lines
from tests.support.tools import autofdo

pytestmark = pytest.mark.usefixtures("live_sampling")


def verdicts(memory):
    return {name: verdict_of(each) for name, each in by_function(memory).items()}


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    path = tmp_path_factory.mktemp("temperatures") / "profile.afdo"
    options = "--memprof", "--cold-lifetime", "0.5", "-o", path
    autofdo("run", *options, "--", build("temperatures.cc"), 12)
    return path


def test_the_cold_site_is_found_and_no_other(profile):
    found = verdicts(read_profile(profile).memory)
    assert len(found) == 9
    assert [name for name, verdict in found.items() if verdict == Verdict.COLD] == ["cold"]
    assert found["brief"] == Verdict.NOT_COLD


def test_each_kind_of_access_leaves_evidence(profile):
    sites = by_function(read_profile(profile).memory)
    assert sites["chased"]["pointer_samples"] > 10 * sites["hot"]["pointer_samples"] + 100
    for name in ("hot", "for_child", "copied", "measured"):
        assert sites[name]["access_samples"] > 20, name
    assert sites["for_kernel"]["total_access_count"] >= 36 * (64 << 20) // 8


def test_clang_marks_the_cold_new_and_no_other(profile, tmp_path):
    said = autofdo("memprof", "export", profile, "-o", tmp_path / "llvm").stderr
    flags = shlex.split(said.rpartition("-fmemory-profile-use=")[2])[1:]
    [line] = cold_lines(tmp_path / "llvm", *flags, source=ALLOCATIONS / "temperatures.cc")
    assert "cold()" in line


@pytest.mark.parametrize(
    "way", ["pointers", "index", "few", "call by pointer", "call by index", "gather"]
)
def test_a_site_that_samples_hardly_show_is_never_cold(way):
    if way == "gather" and platform.machine() != "x86_64":
        pytest.skip("the gather is written for x86")
    found = verdicts(collect(build("hiding.cc"), way, 1, cold_seconds=0.5)[0].memory)
    assert found["hidden"] != Verdict.COLD
    # A load that leaves no trace could have been from any block.
    assert found["idle"] == Verdict.COLD or way == "pointers"


def test_small_blocks_and_short_lives_are_never_cold():
    program = build("every_call.cc", "-w")
    assert verdicts(collect(program, cold_seconds=0.1)[0].memory)["survivor"] == Verdict.UNKNOWN
    collected, _ = collect(program)
    assert set(verdicts(collected.memory).values()) == {Verdict.NOT_COLD}
    assert "no block lived for 200 s" in collected.notes[-1]


def test_nothing_is_cold_while_a_process_is_left_running():
    script = f"'{build('hiding.cc')}' index 1 >/dev/null; sleep 60 >/dev/null & echo $!"
    collected, printed = collect("sh", "-c", script, cold_seconds=0.5)
    os.kill(int(printed), signal.SIGKILL)
    assert verdicts(collected.memory)["idle"] == Verdict.UNKNOWN
