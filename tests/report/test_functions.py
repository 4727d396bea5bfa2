import pytest

from autofdo_py import read_profile
from autofdo_py.backends.afdo.adapt import adapt
from autofdo_py.backends.afdo.profile_file import ProfileFile
from autofdo_py.backends.afdo.rules import COPY_INLINED
from autofdo_py.profile.model import Definition, Function, Instance, SourceProfile, Trait
from autofdo_py.report.functions import Breakdown
from tests.afdo.profiles import at
from tests.report.profiles import convert_example, described
from tests.support.tools import GCC_RELEASES


def nested():
    """`leaf` stands alone, and is inlined in `top` both directly and through `middle`."""

    def leaf(count):
        return Instance(count, {at(1): count // 2, at(1, 2): count})

    middle = Instance(
        3000, {at(1): 3000, at(2): 3000}, inlined={(at(2), Function("leaf")): leaf(3000)}
    )
    calls = {(at(1), Function("middle")): middle, (at(2), Function("leaf")): leaf(2000)}
    top = Instance(1000, {at(1): 3000, at(2): 2000, at(3): 0}, inlined=calls)
    return SourceProfile({Function("top"): top, Function("leaf"): leaf(4000)})


def figures(breakdown):
    return {each.name: (each.own, each.total) for each in breakdown.ranked}


NESTED = {"leaf": (9000, 9000), "middle": (6000, 9000), "top": (5000, 16_000)}


@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize("release", GCC_RELEASES)
def test_every_execution_counts_once_whatever_the_release(release, has_metadata):
    file = adapt(nested(), release).file
    metadata = described(release) if has_metadata else None
    breakdown = Breakdown(ProfileFile(file.version, file.profile, file.hot_threshold, metadata))
    assert figures(breakdown) == NESTED
    roots = {root.function.name: root.total for root in breakdown.roots if root.total}
    assert roots == {"top": 16_000, "leaf": 4000}


def test_nothing_is_taken_from_a_file_that_has_no_copies():
    breakdown = Breakdown(ProfileFile(2, nested(), metadata=described(14)))
    assert (figures(breakdown), breakdown.total) == (NESTED, 20_000)
    assert [each.entries for each in breakdown.ranked] == [4000, None, 1000]


@pytest.mark.parametrize("version", [2, 3])
def test_recursive_inlining_is_neither_counted_twice_nor_taken_for_a_copy(version):
    inner = Instance(0, {at(1): 30, at(3): 0})
    body = Instance(1, {at(1): 70}, inlined={(at(2), Function("walk")): inner})
    breakdown = Breakdown(ProfileFile(version, SourceProfile({Function("walk"): body})))
    assert figures(breakdown) == {"walk": (100, 100)}


def test_an_inlined_constructor_is_the_one_that_stands_alone():
    caller = Instance(1, inlined={(at(1), Function("_ZN3BoxC4Ev")): Instance(0, {at(1): 30})})
    functions = {Function("f"): caller, Function("_ZN3BoxC2Ev"): Instance(9, {at(1): 9})}
    breakdown = Breakdown(ProfileFile(3, SourceProfile(functions)))
    assert figures(breakdown) == {"_ZN3BoxC2Ev": (39, 39), "f": (0, 30)}


def test_local_overloads_are_told_apart_by_their_lines():
    local = Function("find", "a.h")
    calls = {(at(n), local): Instance(n, {at(1): n}, line=n) for n in (10, 20)}
    definitions = {Definition("find", "/a.h", n) for n in (10, 20)}
    measured = SourceProfile({Function("f"): Instance(inlined=calls)})
    file = ProfileFile(2, SourceProfile(definitions=definitions), measured=measured)
    breakdown = Breakdown(file)
    found = [(breakdown.title(each), breakdown.position(each, 1)) for each in breakdown.ranked[:2]]
    assert found == [("find (a.h:20)", "a.h:21"), ("find (a.h:10)", "a.h:11")]


def test_copies_under_a_base_name_and_a_whole_path_are_one_function():
    files = ["util.c", "/a/util.c", "/b/util.c"]
    calls = {
        (at(n), Function("step", file)): Instance(9 - n, {at(1): 9 - n}, line=20 if n == 2 else 10)
        for n, file in enumerate(files)
    }
    definitions = {Definition("step", "/a/util.c", 10), Definition("step", "/b/util.c", 20)}
    measured = SourceProfile({Function("f"): Instance(inlined=calls)})
    breakdown = Breakdown(ProfileFile(2, SourceProfile(definitions=definitions), measured=measured))
    found = {breakdown.title(each): each.entries for each in breakdown.ranked}
    assert found == {"step (a/util.c)": 17, "step (b/util.c)": 7, "f": 0}


@pytest.mark.parametrize(
    ("calling", "first", "entries"), [(100, 100, 100), (100, 40, 40), (10, 900, 10)]
)
def test_inlined_entries_follow_the_first_statement_unless_it_loops(calling, first, entries):
    callee = Instance(10, {at(1): first, at(2): 5000})
    caller = Instance(1, {at(3): calling}, inlined={(at(3), Function("g")): callee})
    file = ProfileFile(2, SourceProfile(), measured=SourceProfile({Function("f"): caller}))
    assert Breakdown(file).ranked[0].entries == entries


def example(tmp_path, *options):
    return Breakdown(read_profile(convert_example(tmp_path / "p", *options)))


def test_the_example_has_the_same_shares_with_copies_as_without(tmp_path):
    measured = example(tmp_path).file.measured

    def shares(*without):
        file = adapt(measured, 14, without).file
        breakdown = Breakdown(ProfileFile(file.version, file.profile, metadata=described(14)))
        own = {each.name: breakdown.share(each.own) for each in breakdown.ranked}
        alone = {root.function.name: breakdown.share(root.total) for root in breakdown.roots}
        return own, {name: alone.get(name, 0) for name in own}

    for with_copies, without in zip(shares(), shares(COPY_INLINED), strict=True):
        assert with_copies == pytest.approx(without, abs=0.003)


def test_what_people_read_does_not_depend_on_the_release(tmp_path):
    def lines(release):
        ranked = example(tmp_path, "--gcc", release).ranked
        return [(each.name, each.entries, each.lines) for each in ranked]

    assert lines(10) == lines(12) == lines(14) == lines(16)


@pytest.mark.parametrize(
    ("count", "traits", "shown"),
    [
        (0, 0, 0),
        (0, Trait.NO_CODE, None),
        (0, Trait.INSTRUCTION, None),
        (70, Trait.INSTRUCTION, 70),
        (70, Trait.PARTIAL, None),
        (70, Trait.INSTRUCTION | Trait.MOVED, None),
        (70, Trait.INSTRUCTION | Trait.IF_CONVERTED, None),
    ],
)
def test_a_bound_is_not_shown_as_a_count_nor_a_doubt_as_cold(count, traits, shown):
    body = Instance(100, {at(1): 100, at(2): count}, traits={at(2): traits})
    file = ProfileFile(2, SourceProfile(), measured=SourceProfile({Function("f"): body}))
    (function,) = Breakdown(file).ranked
    assert (function.lines[0], function.lines.get(at(2))) == (100, shown)
