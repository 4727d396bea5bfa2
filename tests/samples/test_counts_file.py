"""The counts file: old ones open, and damaged ones are refused."""

import json
import os
import random
import struct
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from autofdo_py.samples import counts_file
from autofdo_py.samples.counts import (
    OUTSIDE,
    AddressCounts,
    CountTable,
    Event,
    Module,
    RecordingCounts,
    SampleKind,
    Unit,
)
from autofdo_py.samples.counts_file import MAGIC, CountsFileError, decode_counts, encode_counts

VERSION_1 = Path(__file__).parents[2] / "fixtures/stored/version-1.counts"

STACKS = Event("branches", SampleKind.BRANCH_STACK, Unit.TAKEN_BRANCHES)
SPE = Event("arm_spe", SampleKind.SPE, Unit.INSTRUCTIONS, branches_only=True)
TIMER = Event("cpu-clock", SampleKind.IP, Unit.NANOSECONDS)
STORED = RecordingCounts(
    {
        (Module("/srv/app", bytes(range(20))), STACKS): AddressCounts(
            7,
            frozenset({(0x1000, 0x2000), (0, 0x1000)}),
            ranges=CountTable([[16, 90], [20, 24]], {"samples": [3, 4], "weight": [2**62, 9]}),
            branches=CountTable([[90, OUTSIDE], [OUTSIDE, 16]], {"mispredicted": [0, 1]}),
        ),
        (Module(os.fsdecode(b"/srv/caf\xe9\n.so"), None, (8, 1, 2**63, 5)), TIMER): AddressCounts(
            2,
            addresses=CountTable([[4], [8]], {"samples": [1, 1], "from_the_future": [5, 6]}),
            callers=CountTable([[4, 400]], {"samples": [1]}),
        ),
        (Module("[kernel.kallsyms]", anchor_symbol="_text"), SPE): AddressCounts(),
    },
    Counter({STACKS: 9, TIMER: 2, SPE: 1}),
    lost=1,
    unmapped=2,
    anonymous=3,
    throttled=4,
    warnings=["a warning"],
    unreadable=5,
)


def repacked(change):
    """The stored file, with a right checksum over changed contents."""
    data = VERSION_1.read_bytes()
    return data[:12] + zlib.compress(change(zlib.decompress(data[12:])))


def with_index(change):
    def edit(contents):
        end = 4 + int.from_bytes(contents[:4], "little")
        change(index := json.loads(contents[4:end]))
        text = json.dumps(index).encode()
        return struct.pack("<I", len(text)) + text + contents[end:]

    return repacked(edit)


def test_a_file_of_version_1_opens():
    assert decode_counts(VERSION_1.read_bytes()) == STORED


@pytest.mark.parametrize("counts", [STORED, RecordingCounts()])
def test_round_trip(counts):
    assert decode_counts(encode_counts(counts)) == counts


def test_the_bytes_do_not_depend_on_order():
    modules, samples = (dict(reversed(each.items())) for each in (STORED.modules, STORED.samples))
    reordered = replace(STORED, modules=modules, samples=Counter(samples))
    assert encode_counts(reordered) == encode_counts(STORED)


def test_a_newer_version_is_refused_and_unknown_keys_are_not():
    with pytest.raises(CountsFileError, match=r"version 3.*upgrade"):
        decode_counts(MAGIC + struct.pack("<I", 3) + b"anything")
    assert decode_counts(with_index(lambda index: index.update(host="a"))) == STORED


def test_cut_and_extended_files_are_refused():
    data = VERSION_1.read_bytes()
    for damaged in (data + data, *(data[:length] for length in range(len(data)))):
        with pytest.raises(CountsFileError):
            decode_counts(damaged)


@pytest.mark.parametrize("rows", [-1, 2**40, 2**70, "2", None, 2.0])
def test_sizes_are_not_trusted(rows):
    with pytest.raises(CountsFileError, match="damaged"):
        decode_counts(with_index(lambda index: index["modules"][0]["ranges"].update(rows=rows)))


def test_expansion_is_limited(monkeypatch):
    monkeypatch.setattr(counts_file, "MAX_BYTES", 10_000)
    with pytest.raises(CountsFileError, match="limit of 10,000"):
        decode_counts(repacked(lambda _: bytes(20_000)))


def test_changed_contents_raise_no_other_error():
    rng, refused = random.Random(1), 1000

    def change(contents):
        at = rng.randrange(len(contents))
        return contents[:at] + bytes([rng.choice(b'0-"[]{}a\xff')]) + contents[at + 1 :]

    for _ in range(refused):
        with suppress(CountsFileError):
            decode_counts(repacked(change))
            refused -= 1
    assert refused > 500


def test_a_file_of_version_2_opens_with_its_probes():
    (counts,) = decode_counts(VERSION_1.with_name("version-2.counts").read_bytes()).modules.values()
    rows = map(len, (counts.directions, counts.targets, counts.values))
    assert (counts.samples, counts.hits, *rows) == (4841, 7031, 13, 4, 18)
