import json

import pytest

from autofdo_py import compare_profiles
from autofdo_py.profile.model import Function, Instance
from tests.afdo.profiles import LINE, F, G, ours, theirs
from tests.end_to_end.workshop import command
from tests.support.tools import EXAMPLE_BINARY, EXAMPLE_RECORDING


@pytest.fixture
def pair(shop):
    cpp = Function("_Z1hi")
    before = {F: Instance(0, {0: 60}), G: Instance(0, {0: 30, LINE: 10, 2 * LINE: 1})}
    after = {F: Instance(0, {0: 300}), G: Instance(0, {0: 100, LINE: 300})}
    return ours(shop, before), ours(shop, after | {cpp: Instance(0, {0: 300})})


def test_overlap_and_what_moved(pair):
    status, printed, _ = command("diff", *pair)
    assert status == 0
    assert [line.split() for line in printed.splitlines()] == [
        ["overlap", "50.00%"],
        ["moved", "in", "A", "in", "B", "function"],
        ["20.00%", "40.00%", "40.00%", "g"],
        ["15.00%", "0.00%", "30.00%", "h(int)"],
        ["15.00%", "60.00%", "30.00%", "f"],
    ]
    found = json.loads(command("diff", *pair, "--json")[1])
    assert found["overlap"] == 0.5
    assert found["functions"][1] == {"name": "_Z1hi", "first": 0, "second": 0.3, "moved": 0.15}


@pytest.mark.parametrize(("threshold", "status"), [("0.5", 0), ("49%", 0), ("0.51", 1), ("1", 1)])
def test_the_threshold_sets_the_status(pair, threshold, status):
    assert command("diff", *pair, "--threshold", threshold)[0] == status


def test_an_error_is_not_taken_for_a_stale_profile(shop, pair):
    status, _, said = command("diff", pair[0], ours(shop, {}))
    assert (status, "has no counts" in said) == (2, True)


def test_neither_inlining_nor_scale_nor_release_matters(shop):
    apart = theirs(shop, {F: Instance(0, {0: 4, LINE: 0}), G: Instance(0, {0: 6})})
    inlined = ours(shop, {F: Instance(0, {0: 40}, inlined={(0, G): Instance(0, {0: 60})})}, 16)
    assert compare_profiles(apart, inlined).overlap == 1
    source = EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY
    old, new = (shop.convert(*source, "--gcc", release).path for release in ("12", "16"))
    assert compare_profiles(old, new).overlap > 0.99
