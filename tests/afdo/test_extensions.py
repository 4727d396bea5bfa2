"""The container and its sections: what is written is read back, and damage is named."""

import json
import struct
import zlib
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autofdo_py import read_profile
from autofdo_py.backends.afdo import format as afdo
from autofdo_py.backends.afdo.extensions import Directory, attach
from autofdo_py.backends.afdo.format import ProfileFormatError
from autofdo_py.backends.afdo.profile_file import ProfileFile, decode_profile, encode_profile
from autofdo_py.backends.afdo.sections import Metadata, Origin
from autofdo_py.profile.model import (
    BranchCounts,
    BranchSite,
    Definition,
    Function,
    Instance,
    SourceProfile,
)
from tests.support import strategies

SITE = BranchSite(((Function("f"), 1 << 16), (Function("g", "g.c"), 2 << 16 | 1)), 9)
FILE = ProfileFile(
    2,
    SourceProfile(
        {Function("f"): Instance(5, {1 << 16: 70})},
        definitions={Definition("f", "/src/f.c", 12), Definition("g", "g.c", 3)},
        branches={SITE: BranchCounts(60, 10, 60, 4)},
    ),
    metadata=Metadata(14, "executions", 1, (Origin("app", "ab", 14, "e", "spe", True, 7),)),
)
DATA = encode_profile(FILE)
BARE = afdo.encode(FILE)


def decoded(data):
    return decode_profile(Directory(memoryview(data)))


def with_sections(**changed):
    return attach(BARE, Directory(memoryview(DATA)).sections() | changed)


@given(strategies.profiles(), strategies.branches, st.integers(1, 3), st.text(), st.integers(1, 99))
def test_round_trip(profile, branches, version, path, line):
    path = path.replace("\0", "")
    definitions = {Definition(function.name, path, line) for function in profile.functions}
    profile = replace(profile, branches=branches, definitions=definitions)
    data = encode_profile(ProfileFile(version, profile, metadata=FILE.metadata))
    assert (decoded(data).profile, decoded(data).metadata) == (profile, FILE.metadata)
    backwards = replace(profile, branches=dict(reversed(branches.items())))
    assert encode_profile(ProfileFile(version, backwards, metadata=FILE.metadata)) == data


def test_the_footer_is_as_the_manual_says():
    assert DATA.startswith(BARE + b"\x89AFDOEXT")
    bare_size, count, crc, version, magic = struct.unpack("<QIII8s", DATA[-28:])
    assert (bare_size, count, version, magic) == (len(BARE), 3, 1, b"\x89AFDOEXT")
    assert zlib.crc32(DATA[-28 - 32 * count : -16]) == crc
    entries = struct.iter_unpack("<8sQQI4x", DATA[-28 - 32 * count : -28])
    sections = {tag: (DATA[at : at + size], crc, at) for tag, at, size, crc in entries}
    assert list(sections) == [b"branches", b"metadata", b"sources\0"]
    assert all(zlib.crc32(data) == crc and at % 8 == 0 for data, crc, at in sections.values())
    assert json.loads(sections[b"metadata"][0])["floor"] == 1
    assert sections[b"branches"][0].endswith(struct.pack("<3I4Q", 1, 9, 0, 60, 10, 60, 4))


def test_what_a_later_version_adds_is_skipped():
    sections = Directory(memoryview(DATA)).sections()
    metadata = json.dumps(json.loads(bytes(sections["metadata"])) | {"new": [1]}).encode()
    branches = bytes(sections["branches"])
    longer_row = branches[:-48] + struct.pack("<I", 48) + branches[-44:] + b"more" + b"a table"
    later = with_sections(metadata=metadata, branches=longer_row, future=b"\1\2\3")
    assert decoded(later) == replace(FILE, skipped=("future",))


def test_bytes_of_another_tool_are_not_extensions():
    assert decoded(BARE + b"signed by someone").profile.functions == FILE.profile.functions


def test_every_cut_is_noticed():
    for size in range(len(BARE) + 1, len(DATA)):
        with pytest.raises(ProfileFormatError, match="extensions are damaged"):
            decoded(DATA[:size])


def test_no_flipped_bit_changes_what_is_read():
    noticed = 0
    for at in range(len(BARE), len(DATA)):
        try:
            assert decoded(DATA[:at] + bytes([DATA[at] ^ 4]) + DATA[at + 1 :]) == FILE  # padding
        except ProfileFormatError:
            noticed += 1
    assert noticed > len(DATA) - len(BARE) - 3 * 8


@pytest.mark.parametrize("tag", ["metadata", "sources", "branches"])
def test_nonsense_under_a_good_checksum_gives_our_error(tag):
    good = bytes(Directory(memoryview(DATA)).section(tag))
    for at in range(len(good)):
        with pytest.raises(ProfileFormatError, match=f"{tag} section is damaged"):
            decoded(with_sections(**{tag: good[:at]}))
        for byte in b"\0\x7f\xff":
            with suppress(ProfileFormatError):
                decoded(with_sections(**{tag: good[:at] + bytes([byte]) + good[at + 1 :]}))


def test_the_error_names_the_file(tmp_path):
    (tmp_path / "cut.afdo").write_bytes(DATA[:-5])
    with pytest.raises(ProfileFormatError, match=r"cut\.afdo: .* may be cut short"):
        read_profile(tmp_path / "cut.afdo")
