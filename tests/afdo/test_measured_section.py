"""The measured section: what is written is read back, and damage is named."""

import struct
import zlib
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autofdo_py.backends.afdo.format import ProfileFormatError
from autofdo_py.backends.afdo.measured_section import decode, encode
from autofdo_py.backends.afdo.profile_file import read_profile
from autofdo_py.profile.model import BranchCounts, Function, Instance, SourceProfile, Split
from autofdo_py.support.values import ValueKind, histogram
from tests.support import strategies
from tests.support.tools import FIXTURES

CALLEE = Instance(7, {1 << 32: 7}, {3: {"h": 7}}, splits={Split(3): BranchCounts(3, 4)})
SECTION = encode(SourceProfile({Function("f"): Instance(inlined={(5, Function("g")): CALLEE})}))
BODY = zlib.decompress(SECTION[8:])


def with_body(body):
    return memoryview(struct.pack("<II", 1, len(body)) + zlib.compress(body))


@given(strategies.measured_profiles)
def test_round_trip_in_any_order(profile):
    data = encode(profile)
    assert decode(memoryview(data)) == profile
    profile.functions = dict(reversed(profile.functions.items()))
    for instance in profile.walk():
        instance.counts = dict(reversed(instance.counts.items()))
        instance.inlined = dict(reversed(instance.inlined.items()))
    assert encode(profile) == data


def test_a_stored_section_of_version_1_opens_whole():
    measured = read_profile(FIXTURES / "stored/measured-1.afdo").measured
    assert measured.total == 106_355_651
    assert measured.units == {"json.c", "table.c", "main.c"}
    assert len(measured.branches_by_site()) == 61
    assert measured.functions[Function("peek", "json.c")].head == 3_852_992


def test_a_stored_section_opens_with_its_values_and_direct_calls():
    measured = read_profile(FIXTURES / "stored/measured-1-probed.afdo").measured
    assert measured.total == 1_994_182_528
    bodies = {function.name: body for function, body in measured.functions.items()}
    (seen,) = bodies["copy"].values.values()
    assert histogram(seen, ValueKind.SIZE) == {24: 26_159_167, 40: 8_929_331}
    calls = {callee.name: count for (_, callee), count in bodies["step"].calls.items()}
    assert calls == {"often": 30_762_760, "seldom": 4_318_160}
    assert sum(len(seen) for body in bodies.values() for seen in body.values.values()) == 18
    assert sum(len(body.calls) for body in bodies.values()) == 14


def test_a_stored_section_opens_with_what_was_seen_and_probed():
    measured = read_profile(FIXTURES / "stored/measured-1-seen.afdo").measured
    assert measured.total == 2_895_950_125
    assert sum(each.is_unseen for each in measured.walk()) == 3
    (ways,) = measured.functions[Function("step")].splits.values()
    assert (ways.taken, ways.probed, ways.probed_taken) == (6_586_826, 53_744_548, 6_659_906)


def test_columns_that_a_later_version_appends_are_skipped():
    profile = SourceProfile(
        {Function("f"): Instance(splits={Split(3): BranchCounts(3, 4, probed=7)})}
    )
    every_column = zlib.decompress(encode(profile)[8:])
    assert decode(with_body(every_column + struct.pack("<IB", 1, 1) + b"x")) == profile


@pytest.mark.parametrize("size", range(len(BODY)))
def test_a_body_that_is_cut_short_is_damaged(size):
    with pytest.raises(ProfileFormatError, match="measured section is damaged"):
        decode(with_body(BODY[:size]))


@given(st.integers(0, len(BODY) - 1), st.integers(0, 255))
def test_a_changed_byte_gives_no_other_error(at, value):
    with suppress(ProfileFormatError):
        decode(with_body(BODY[:at] + bytes([value]) + BODY[at + 1 :]))


def test_a_later_version_and_a_false_size_are_refused():
    with pytest.raises(ProfileFormatError, match="version 2; upgrade"):
        decode(memoryview(struct.pack("<I", 2) + SECTION[4:]))
    with pytest.raises(ProfileFormatError, match="claims to expand"):
        decode(memoryview(struct.pack("<II", 1, 1 << 31) + SECTION[8:]))
