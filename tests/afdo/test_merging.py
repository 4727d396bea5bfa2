"""`merge`, on profiles made up here and on converted ones."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import assume, given

from autofdo_py import MergeError, merge_profiles, read_profile
from autofdo_py.backends.afdo.adapt import adapt
from autofdo_py.backends.afdo.extensions import Directory, attach
from autofdo_py.backends.afdo.profile_file import ProfileFile, encode_profile
from autofdo_py.backends.afdo.releases import DIALECTS
from autofdo_py.backends.afdo.sections import Metadata
from autofdo_py.profile.model import Definition, Function, Instance, SourceProfile
from tests.afdo.profiles import LINE, F, G, ours, theirs
from tests.end_to_end.workshop import command
from tests.support import strategies
from tests.support.tools import EXAMPLE_BINARY, EXAMPLE_RECORDING, FIXTURES, GCC_RELEASES

STORED = FIXTURES / "stored/version-1.afdo"


def merged(shop, *arguments):
    return shop.convert(*arguments, verb="merge")


def doubled(instance, floor):
    def twice(count):
        return count if count <= floor else 2 * count

    return Instance(
        twice(instance.head),
        {at: twice(count) for at, count in instance.counts.items()},
        targets={at: {t: 2 * n for t, n in each.items()} for at, each in instance.targets.items()},
        inlined={call: doubled(callee, floor) for call, callee in instance.inlined.items()},
    )


def example(shop, release, *options):
    return shop.convert(EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY, "--gcc", str(release), *options)


@pytest.mark.parametrize("release", GCC_RELEASES)
def test_a_bare_profile_merged_with_itself_is_doubled_and_cold_code_stays_cold(shop, release):
    once = example(shop, release, "--no-extensions")
    twice = merged(shop, once.path, once.path)
    assert 1 in once.counts.values()
    assert twice.functions == {f: doubled(body, 1) for f, body in once.functions.items()}


@pytest.mark.parametrize("release", GCC_RELEASES)
def test_measured_counts_are_doubled_and_so_is_the_threshold(shop, release):
    once = example(shop, release, "--branches")
    before, after = read_profile(once.path), read_profile(merged(shop, once.path, once.path).path)
    before.measured.scale(2)
    assert after.measured == before.measured
    assert after.profile.branches == {at: n.scaled(2) for at, n in before.profile.branches.items()}
    assert after.hot_threshold - 2 * before.hot_threshold in (0, 1)  # it is rounded down
    assert bool(after.hot_threshold) == (release >= 16)
    (origin,) = before.metadata.binaries
    samples = replace(origin, samples=2 * origin.samples)
    assert after.metadata == replace(before.metadata, binaries=(samples,))


@pytest.mark.parametrize("release", DIALECTS)
@pytest.mark.parametrize("first_for", [10, 12, 16])
def test_a_profile_is_rewritten_for_any_release_as_if_converted_for_it(shop, first_for, release):
    rewritten = merged(shop, example(shop, first_for).path, "--gcc", str(release))
    assert rewritten.path.read_bytes() == example(shop, release).path.read_bytes()


def test_a_stored_profile_without_measured_counts_mixes_with_a_new_one(shop):
    result = merged(shop, STORED, example(shop, 16).path)
    assert f"{STORED} has no measured counts" in result.said
    old, new = (read_profile(path) for path in (STORED, result.path))
    assert (new.version, new.metadata.gcc, new.measured) == (2, 12, None)
    heads = [file.profile.functions[Function("parse_string")].head for file in (old, new)]
    assert heads[1] == pytest.approx(2 * heads[0], rel=0.01)


def plugin(shop, path, column):
    body = Instance(500, {column << 32 | LINE: 500})
    measured = SourceProfile({F: body}, definitions={Definition("f", path, 3)})
    file = adapt(measured, 16).file
    described = Metadata(16, "executions", 1)
    return shop.save(encode_profile(ProfileFile(3, file.profile, 2, described, measured=measured)))


@pytest.mark.parametrize(
    ("path", "column", "heads"),
    [
        ("/a/one.c", 9, {"": 1000}),
        ("/elsewhere/one.c", 5, {"": 1000}),
        ("/b/one.c", 9, {"/a/one.c": 500, "/b/one.c": 500}),
        ("/a/two.c", 5, {"/a/one.c": 500, "/a/two.c": 500}),
    ],
)
def test_only_functions_that_are_the_same_are_added_up(shop, path, column, heads):
    other = example(shop, 16).path
    result = merged(shop, plugin(shop, "/a/one.c", 5), plugin(shop, path, column), other)
    functions = read_profile(result.path).measured.functions
    assert {f.file: body.head for f, body in functions.items() if f.name == "f"} == heads


@pytest.mark.parametrize(
    ("body", "copies"),
    [(Instance(10, {0: 1000}), 3), (Instance(2000, {0: 1000}), 1)],
    ids=["sum", "head"],
)
def test_counts_that_would_wrap_around_are_refused(body, copies, tmp_path):
    measured = SourceProfile({Function("f"): body})
    file = adapt(measured, 14).file
    path = tmp_path / "input"
    described = Metadata(14, "u", 1)
    path.write_bytes(encode_profile(ProfileFile(2, file.profile, 0, described, measured=measured)))
    with pytest.raises(MergeError, match="would overflow"):
        merge_profiles([path] * copies, tmp_path / "sum", weights=[7e15] * copies)


@given(*[strategies.profiles(2**50), strategies.branches] * 2)
def test_merging_adds_whatever_the_order(first, first_branches, second, second_branches):
    assume(any(body.largest > 1 for each in (first, second) for body in each.functions.values()))
    first.branches, second.branches = first_branches, second_branches
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in "abcd"]
        for path, profile in zip(paths, (first, second), strict=False):
            path.write_bytes(encode_profile(ProfileFile(2, profile, 0, Metadata(14, "u", 0))))
        merge_profiles(paths[:2], paths[2])
        merge_profiles(paths[1::-1], paths[3])
        assert paths[2].read_bytes() == paths[3].read_bytes()
        found = read_profile(paths[2]).profile
    expected = copy.deepcopy(first)
    expected.absorb(copy.deepcopy(second))
    for instance in expected.walk():
        instance.counts = {at: count or 1 for at, count in instance.counts.items()}
    for body in expected.functions.values():
        body.head = body.head or 1
    assert found == expected


def test_call_targets_add_up_and_weights_apply(shop):
    a = ours(shop, {F: Instance(10, {0: 10, LINE: 1}, targets={0: {"x": 6, "y": 4}})})
    b = ours(shop, {F: Instance(20, {0: 20, LINE: 1}, targets={0: {"y": 20}})})
    expected = Instance(40, {0: 40, LINE: 1}, targets={0: {"x": 18, "y": 22}})
    for words in [a, b, "--weights", "3,0.5"], ["--weights", "3", "0.5", a, b]:
        assert merged(shop, *words).body("f") == expected
    listed = shop.save(b"\xef\xbb\xbf" + bytes(b) + b"\r\n\r\n")
    assert merged(shop, a, "--list", listed, "--weights", "3", "0.5").body("f") == expected


def test_the_output_may_be_an_input_and_stand_between_them(shop):
    a, b = (ours(shop, {F: Instance(n, {0: n})}) for n in (10, 20))
    assert command("merge", a, "-o", a, b)[0] == 0
    assert read_profile(a).profile.functions == {F: Instance(30, {0: 30})}


@pytest.mark.parametrize("unit", ["nanoseconds by ip", None])
def test_other_units_are_brought_to_equal_totals(shop, unit):
    large = ours(shop, {F: Instance(1000, {0: 1000, LINE: 1})})
    small = {G: Instance(2, {0: 2, LINE: 8, 2 * LINE: 0})}
    result = merged(shop, large, ours(shop, small, unit=unit) if unit else theirs(shop, small))
    assert result.body("f").counts == {0: 1000, LINE: 1}
    assert result.body("g") == Instance(200, {0: 200, LINE: 800, 2 * LINE: 1})
    assert "equal totals" in result.said
    assert read_profile(result.path).metadata.unit == ""


def test_files_of_create_gcov_alone_keep_their_zeros_and_ones(shop):
    body = Instance(1, {0: 1, LINE | 3: 0, LINE: 9}, targets={0: {"g": 1}})
    raw = theirs(shop, {F: body})
    assert merged(shop, raw, raw).functions == {F: doubled(body, 0)}


def test_a_bare_file_takes_the_dialect_of_the_others_or_of_the_option(shop):
    inlined = {(LINE | 2, Function("h.isra.0")): Instance(0, {0: 5})}
    raw = theirs(
        shop,
        {
            F: Instance(10, {LINE: 10, LINE | 1: 30, 2 * LINE: 0}, inlined=inlined),
            Function("f.part.0"): Instance(5, {3 * LINE: 5}),
        },
    )
    inlined = {(LINE, Function("h")): Instance(0, {0: 5})}
    rest = {2 * LINE: 1, 3 * LINE: 5}
    for_12 = merged(shop, raw, ours(shop, {G: Instance(50, {0: 50})}, gcc=12))
    assert for_12.body("f") == Instance(10, {LINE: 30, **rest}, inlined=inlined)
    for_14 = merged(shop, raw, "--gcc", "14")
    assert for_14.functions == {F: Instance(10, {LINE: 10, LINE | 1: 30, **rest}, inlined=inlined)}


def test_dialects_of_one_version_mix(shop):
    a, b = ours(shop, {F: Instance(9, {0: 9})}, 12), ours(shop, {F: Instance(5, {0: 5, 1: 7})}, 15)
    assert "the output is for 15" in merged(shop, a, b).said
    assert merged(shop, a, b).body("f").counts == {0: 14, 1: 7}
    assert merged(shop, a, b, "--gcc", "12").body("f").counts == {0: 16}


def test_gcc_16_keeps_namesakes_apart_and_unsampled_functions_warm(shop):
    both = {Function("f", name): Instance(n, {0: n}) for name, n in [("a.c", 100), ("b.c", 200)]}
    a = ours(shop, both | {G: Instance(100), Function("h"): Instance(100)}, 16)
    one = {F: Instance(50, {0: 50}), G: Instance(400, {0: 400})}
    b = ours(shop, one, 16, definitions={Definition("f", "/src/b.c", 1)})
    heads = {function: body.head for function, body in merged(shop, a, b).functions.items()}
    assert heads == {("f", "a.c"): 100, ("f", "b.c"): 250, G: 400, ("h", ""): 2}


def test_an_empty_profile_goes_with_any(shop):
    result = merged(shop, ours(shop, {}, 16, unit=""), ours(shop, {F: Instance(9, {0: 9})}, 12))
    assert read_profile(result.path).metadata == Metadata(12, "executions", 1)
    assert "equal totals" not in result.said


def test_an_unknown_section_is_not_dropped_in_silence(shop):
    directory = Directory(memoryview(ours(shop, {F: Instance(9, {0: 9})}).read_bytes()))
    later = shop.save(attach(directory.bare, directory.sections() | {"future": b"x"}))
    assert "newer autofdo-py knows: future" in merged(shop, later).said


def test_refusals(shop):
    a, b = (ours(shop, {F: Instance(9, {0: 9})}, gcc) for gcc in (14, 16))
    said = shop.refusal(a, b, verb="merge")
    assert f"{b} is file version 3 (GCC 16, 17) and {a} is file version 2" in said
    for words, cause in [
        ((a, "--gcc", "16"), f"{a} is file version 2"),
        ((a, a, "--weights", "1"), "for each profile: 2, and not 1"),
        ((a, "--weights", "nan"), "not a positive number"),
        ((a, "--weights", "1e30"), "overflow"),
        ((a, "--weights", "1e-30"), "no count would be left"),
        ((ours(shop, {}),), "no input has any counts"),
        ((a, EXAMPLE_RECORDING), "it is a perf recording"),
    ]:
        assert cause in shop.refusal(*words, verb="merge")
