"""A profile with every section: GCC ignores them, the commands keep them, and old ones open."""

import pytest

from autofdo_py import read_memory, read_profile
from autofdo_py.backends.afdo.sections import Metadata, Origin
from autofdo_py.memprof.mem_info import Verdict
from autofdo_py.profile.model import Definition
from tests.support.tools import EXAMPLE_BINARY, EXAMPLE_RECORDING, FIXTURES, GCC_RELEASES, gcc, run

STORED = FIXTURES / "stored/version-1.afdo"
EXAMPLE = EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY


@pytest.mark.parametrize("release", GCC_RELEASES)
def test_gcc_makes_the_same_assembly_with_and_without_them(shop, release):
    def assembly(*flags):
        return run(gcc(release), "-O2", "-S", "-o-", *flags, FIXTURES / "demo/json.c").stdout

    full = shop.convert(*EXAMPLE, "--gcc", str(release), "--branches", "--memprof", STORED)
    bare = shop.convert(*EXAMPLE, "--gcc", str(release), "--no-extensions")
    assert bare.path.read_bytes() == full.data != full.path.read_bytes()
    assert read_profile(full.path).memory == read_memory(STORED)
    found = assembly(f"-fauto-profile={full.path}")
    assert found == assembly(f"-fauto-profile={bare.path}")
    assert ".text.hot" in found


def test_a_file_of_the_first_version_opens_whole():
    file = read_profile(STORED)
    profile, branches = file.profile, file.profile.branches.values()
    assert (file.version, len(profile.functions), profile.total) == (2, 21, 110_520_730)
    build_id, event = "5ff216dd232640a8fddd79ed6433efc6a26eade2", "br_inst_retired.near_taken:u"
    origin = Origin("tally", build_id, 12, event, "branch stack", False, 367)
    assert (file.metadata, file.skipped) == (Metadata(12, "executions", 1, (origin,)), ())
    assert len(profile.definitions) == 22
    assert Definition("peek", "fixtures/demo/json.c", 32) in profile.definitions
    assert (len(branches), sum(each.taken for each in branches)) == (61, 7_139_841)
    assert sum(each.not_taken for each in branches) == 19_398_493
    (cold,) = read_memory(STORED, "_Z4coldv").contexts.values()
    assert (len(file.memory.contexts), cold["total_size"]) == (9, 64 << 20)
    assert (cold["verdict"], cold["total_lifetime"]) == (Verdict.COLD, 1697)


def test_merging_adds_the_memory_profiles_too(shop):
    without = shop.convert(*EXAMPLE, verb="system").path
    merged = shop.convert(STORED, without, STORED, "--weights", "1,1,5", verb="merge")
    (cold,) = read_memory(merged.path, "_Z4coldv").contexts.values()
    assert (cold["alloc_count"], cold["max_size"], cold["verdict"]) == (2, 64 << 20, Verdict.COLD)


def test_a_bad_memory_profile_stops_the_conversion_early(shop):
    assert "absent" in shop.refusal("no.data", "-b", EXAMPLE_BINARY, "--memprof", "absent")
