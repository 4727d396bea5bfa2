"""The bytes of a profile: what is written is read back, and damage gives our own error."""

import struct
from contextlib import suppress

import pytest
from hypothesis import given

from autofdo_py.backends.afdo import format as afdo
from autofdo_py.backends.afdo.format import AfdoFile, ProfileFormatError, decode, encode
from autofdo_py.backends.afdo.profile_file import read_profile
from autofdo_py.profile.model import Function, Instance, SourceProfile
from autofdo_py.report import as_written
from tests.support.strategies import profiles

VERSIONS = pytest.mark.parametrize("version", [1, 2, 3])


def sample(version):
    inner = Instance(0, {1 << 16: 40})
    body = Instance(
        5, {0: 5, 2 << 16 | 1: 90}, targets={0: {"g": 4}}, inlined={(3 << 16, Function("h")): inner}
    )
    return AfdoFile(version, SourceProfile({Function("f"): body, Function("g"): Instance(4)}))


@VERSIONS
@given(profiles())
def test_round_trip(version, profile):
    data = encode(AfdoFile(version, profile))
    read = decode(data)
    assert (read.version, read.profile) == (version, profile)
    backwards = SourceProfile(dict(reversed(profile.functions.items())))
    assert encode(AfdoFile(version, backwards)) == data


def test_version_3_keeps_namesakes_apart_and_holds_the_hot_threshold():
    bodies = {Function("f", "a.c"): Instance(1, {0: 1}), Function("f", "b.c"): Instance(9, {0: 9})}
    file = AfdoFile(3, SourceProfile(bodies), hot_threshold=7)
    assert decode(encode(file)) == file


@pytest.mark.parametrize(
    ("version", "strings"),
    [(1, b"\1\0\0\0\0\0\0\0\2\0\0\0main\0\0\0\0"), (2, b"\1\0\0\0\0\5\0\0\0main\0")],
)
def test_layout(version, strings):
    data = encode(AfdoFile(version, SourceProfile({Function("main"): Instance(3, {2 << 16: 8})})))
    assert data.startswith(b"adcg" + struct.pack("<III", version, 0, 0xAA000000))
    assert data[20:].startswith(struct.pack("<I", 2) + strings + struct.pack("<I", 0xAC000000))
    assert struct.pack("<IQIIIIIQI", 1, 3, 1, 1, 0, 2 << 16, 0, 8, 0xAE000000) in data


def test_the_default_version_word_of_create_gcov_reads_as_version_1():
    data = encode(sample(1))
    assert decode(data[:4] + b"*704" + data[8:]) == sample(1)


@VERSIONS
def test_every_cut_before_the_end_of_the_functions_is_refused(version):
    data = encode(sample(version))
    end = data.rindex(struct.pack("<I", afdo.MODULES))
    for size in range(end):
        with pytest.raises(ProfileFormatError):
            decode(data[:size])
    assert decode(data[:end]).profile == sample(version).profile


@VERSIONS
def test_any_changed_byte_gives_a_profile_that_can_be_shown_or_our_error(version):
    data = encode(sample(version))
    size, accepted = data.rindex(struct.pack("<I", afdo.MODULES)), 0
    values = 0, 1, 3, 0x7F, 0xFF
    for at in range(size):
        for value in values:
            with suppress(ProfileFormatError):
                file = decode(data[:at] + bytes([value]) + data[at + 1 :])
                assert len(as_written.as_json(file)["functions"]) == len(file.profile.functions)
                accepted += 1
    assert 0 < accepted < size * len(values)


def nested(depth):
    body = Instance(0, {0: 1})
    for _ in range(depth):
        body = Instance(0, inlined={(0, Function("f")): body})
    return AfdoFile(2, SourceProfile({Function("f"): body}))


def test_inlining_past_the_limit_is_refused():
    deepest = decode(encode(nested(afdo.MAX_INLINE_DEPTH)))
    assert as_written.as_json(deepest)["functions"][0]["total"] == 1
    with pytest.raises(ProfileFormatError, match="inlined more than"):
        decode(encode(nested(afdo.MAX_INLINE_DEPTH + 1)))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "cannot read"),
        (b"", "not an AutoFDO profile"),
        (b"PERFILE2" + bytes(99), "perf recording"),
        (b"adcg\4\0\0\0\0\0\0\0", "version 0x4 is unknown"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, contents, cause):
    path = tmp_path / "input"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(ProfileFormatError, match=cause) as caught:
        read_profile(path)
    assert str(path) in str(caught.value)
