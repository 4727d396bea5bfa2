"""Raw and indexed profiles from real runs, with llvm-profdata as the judge."""

import re
import struct
from collections import Counter

import pytest

from autofdo_py import read_memory_profile
from autofdo_py.memprof.context_table import ContextTable, implied_call_sites
from autofdo_py.memprof.memory_profile import CallSite, Frame
from autofdo_py.profile.names import guid
from autofdo_py.support.errors import AutofdoError
from tests.memprof.programs import INSTRUMENTED, build, clang, profdata, raw_profile

HISTOGRAMS = "-mllvm", "-memprof-histogram"


def imported(*paths, binary=None):
    return read_memory_profile(paths, [binary] if binary else []).memory


def shown(raw, binary, release=19):
    """The contexts, call sites and names that llvm-profdata prints."""
    text = profdata("show", "--memory", raw, f"--profiled-binary={binary}", release=release)
    pattern = (
        r"Function: (\d+)\s+SymbolName: (\S+)\s+LineOffset: (\d+)\s+Column: (\d+)\s+Inline: (.)"
    )
    contexts, sites, names = {}, set(), {}

    def stack(part):
        found = re.findall(pattern, part)
        names.update((int(key), name) for key, name, *_ in found)
        return tuple(Frame(int(g), int(line), int(c), i == "1") for g, _, line, c, i in found)

    for record in text.split("FunctionGUID: ")[1:]:
        allocations, _, calls = record.partition("CallSites:")
        for allocation in allocations.split("Callstack:")[1:]:
            frames, block = allocation.split("MemInfoBlock:")
            fields = {
                re.sub(r"\B([A-Z])", r"_\1", name).lower(): values.split()
                for name, values in re.findall(r"(\w+):([ \d]*)\n", block)
            }
            histogram = tuple(map(int, fields.pop("access_histogram_values", ())))
            del fields["access_histogram"]
            contexts[stack(frames)] = {name: int(n) for name, [n] in fields.items()}, histogram
        sites |= {(int(record.split()[0]), frame) for frame in stack(calls)}
    return contexts, sites, names


def assert_same(memory, judged):
    contexts, sites, names = judged
    assert len(contexts) >= 4
    assert memory.contexts.keys() == contexts.keys()
    for stack, (fields, histogram) in contexts.items():
        ours = {"access_histogram_size": 0} | memory.contexts[stack]
        assert ours == fields | {"verdict": 3}
        assert memory.histograms.get(stack, ()) == histogram
    implied = implied_call_sites(ContextTable.of(memory).inline_chains())
    assert {(s.guid, frame) for s in implied for frame in s.frames} == sites
    assert memory.names == names


@pytest.mark.parametrize(
    ("release", "flags"),
    [(19, ()), (19, ("-O0", "-no-pie")), (19, HISTOGRAMS), (22, ()), (22, HISTOGRAMS)],
)
def test_raw_profiles(release, flags):
    binary, raw = raw_profile(*flags, release=release)
    memory = imported(raw, binary=binary)
    assert_same(memory, shown(raw, binary, release))
    assert bool(memory.histograms) == (flags == HISTOGRAMS)


def test_raw_version_3(tmp_path):
    """No release at hand writes it, so it is made from version 4 by dropping two fields."""
    binary, raw = raw_profile()
    data = raw.read_bytes()
    segments, blocks, stacks = struct.unpack_from("<3Q", data, 24)
    (count,) = struct.unpack_from("<Q", data, blocks)
    entries = b"".join(data[blocks + 8 + 152 * index :][:140] for index in range(count))
    entries += bytes(-len(entries) % 8)
    body = data[48 : blocks + 8] + entries + data[stacks:]
    header = struct.pack("<5Q", 3, 48 + len(body), segments, blocks, blocks + 8 + len(entries))
    (old := tmp_path / "old").write_bytes(data[:8] + header + body)
    memory = imported(old, binary=binary)
    assert shown(old, binary)[0].keys() == memory.contexts.keys()
    assert_same(memory, shown(raw, binary))


def test_dumps_in_one_file_merge_as_llvm_merges_them(tmp_path):
    binary, raw = raw_profile()
    (twice := tmp_path / "twice").write_bytes(raw.read_bytes() * 2)
    assert_same(imported(twice, binary=binary), shown(twice, binary))
    assert imported(twice, binary=binary) == imported(raw, raw, binary=binary)


def test_runs_at_different_addresses_add_up():
    (binary, one), (_, other) = raw_profile(), raw_profile(arguments=("longer",))
    memory = imported(one, other, binary=binary)
    assert sorted(each["alloc_count"] for each in memory.contexts.values()) == [2, 2, 60, 60]


@pytest.mark.parametrize(("release", "version"), [(19, 0), (19, 1), (19, 2), (19, 3), (22, 4)])
def test_indexed_profiles(tmp_path, release, version):
    binary, raw = raw_profile(release=release)
    options = f"--memprof-version={version}", "--memprof-full-schema", "-o", tmp_path / "indexed"
    profdata("merge", raw, f"--profiled-binary={binary}", *options, release=release)
    memory = imported(tmp_path / "indexed")
    assert memory.contexts == imported(raw, binary=binary).contexts
    assert not memory.call_sites


def test_indexed_profile_of_two_runs_with_few_fields(tmp_path):
    (binary, one), (_, other) = raw_profile(), raw_profile(arguments=("longer",))
    options = "--memprof-version=3", "-o", tmp_path / "indexed"
    profdata("merge", one, other, f"--profiled-binary={binary}", *options)
    fields = (
        "alloc_count",
        "total_size",
        "total_lifetime",
        "total_lifetime_access_density",
        "verdict",
    )
    assert imported(tmp_path / "indexed").contexts == {
        stack: {name: each[name] for name in fields}
        for stack, each in imported(one, other, binary=binary).contexts.items()
    }


def test_call_sites_that_no_context_implies_are_kept(tmp_path):
    frame = "{ Function: main, LineOffset: %d, Column: 2, IsInlineFrame: false }"
    (tmp_path / "in.yaml").write_text(
        "---\nHeapProfileRecords:\n  - GUID: main\n"
        f"    AllocSites: [ {{ Callstack: [ {frame % 1} ], MemInfoBlock: {{ AllocCount: 1 }} }} ]\n"
        f"    CallSites: [ {{ Frames: [ {frame % 8} ], CalleeGuids: [ callee ] }} ]\n"
    )
    options = "--memprof-version=4", "-o", tmp_path / "indexed"
    profdata("merge", tmp_path / "in.yaml", *options, release=22)
    site = CallSite(guid("main"), (Frame(guid("main"), 8, 2, False),))
    assert imported(tmp_path / "indexed").call_sites == {site: {guid("callee")}}


def test_a_raw_profile_needs_the_build_that_wrote_it():
    _, raw = raw_profile()
    with pytest.raises(
        AutofdoError, match=r"needs its program, of build id \w{16,}; name it with -b"
    ):
        imported(raw)
    with pytest.raises(AutofdoError, match=r"written by build id .* not by .*app; name that build"):
        imported(raw, binary=build("sites.cc", clang(), *INSTRUMENTED, "-O1"))


def test_a_program_without_a_build_id_is_told_to_get_one():
    binary, raw = raw_profile("-Wl,--build-id=none")
    with pytest.raises(AutofdoError, match="has no build id; link it with"):
        imported(raw, binary=binary)


@pytest.mark.parametrize("version", ["raw", 0, 2, 3])
def test_damage_never_gives_a_traceback(tmp_path, version):
    binary, path = raw_profile()
    if version != "raw":
        options = f"--profiled-binary={binary}", f"--memprof-version={version}"
        profdata("merge", path, *options, "-o", path := tmp_path / "indexed")
    data, outcomes = path.read_bytes(), Counter()
    for at in range(0, len(data), 13):
        for kind, damaged in ("cut", data[:at]), ("changed", data[:at] + b"\xf1" + data[at + 1 :]):
            (tmp_path / "damaged").write_bytes(damaged)
            try:
                imported(tmp_path / "damaged", binary=binary)
                outcomes[kind, "read"] += 1
            except AutofdoError:
                outcomes[kind, "refused"] += 1
    # An indexed profile ends in two empty tables, which are not read.
    assert outcomes["cut", "read"] <= (0 if version == "raw" else 2)
    assert outcomes["changed", "refused"] > 5
