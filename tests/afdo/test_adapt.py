"""What each release is told, for small hand-made profiles."""

import pytest

from autofdo_py.backends.afdo import format as afdo
from autofdo_py.backends.afdo.adapt import NothingHotError, adapt
from autofdo_py.backends.afdo.cold_counts import COLD
from autofdo_py.backends.afdo.releases import DIALECTS
from autofdo_py.profile.model import (
    BranchCounts,
    Definition,
    Function,
    Instance,
    SourceProfile,
    Split,
    Trait,
)
from tests.afdo.profiles import at

MAIN, HELPER = Function("main"), Function("helper")


def adapted(body, release, **others):
    return adapt(SourceProfile({MAIN: body}, **others), release).file.profile.functions


def calling(callee=HELPER, head=1000, **fields):
    inlined = {(at(2, 1), callee): Instance(head, {at(1): head})}
    return Instance(1000, {at(0): 1000}, inlined=inlined, **fields)


@pytest.mark.parametrize("release", DIALECTS)
def test_discriminators_are_folded_only_where_they_would_overwrite_each_other(release):
    counts = adapted(Instance(900, {at(1): 300, at(1, 2, 5): 900}), release)[MAIN].counts
    assert counts == ({at(1): 300, at(1, 2): 900} if release >= 13 else {at(1): 900})


@pytest.mark.parametrize("release", DIALECTS)
def test_cold_code_is_never_zero_and_is_cut_where_gcc_has_no_threshold(release):
    counts = adapted(Instance(5, {at(1): 10**9, at(2): 50, at(3): 0}), release)[MAIN].counts
    assert counts == {at(1): 10**9, at(2): 50 if release >= 16 else COLD, at(3): COLD}


@pytest.mark.parametrize("release", DIALECTS)
def test_inlined_counts_also_go_to_the_callee_where_gcc_would_lose_them(release):
    functions = adapted(calling(), release)
    assert list(functions[MAIN].inlined) == [(at(2, release >= 16), HELPER)]
    assert (HELPER in functions) == (release < 16)
    if release < 16:
        assert (functions[HELPER].head, functions[MAIN].counts[at(2)]) == (1000, 1000)


def test_gcc_16_gets_inlined_constructors_as_functions():
    functions = adapted(calling(Function("_ZN3MapC4Ei")), 16)
    assert not functions[MAIN].inlined
    assert functions[Function("_ZN3MapC2Ei")].counts == {at(1): 1000}


@pytest.mark.parametrize(("release", "kept"), [(10, False), (11, False), (12, True)])
def test_recursion_and_targets_are_kept_from_releases_that_die_of_them(release, kept):
    body = adapted(calling(MAIN, targets={at(5): {"helper": 9}}), release)[MAIN]
    assert (bool(body.inlined), bool(body.targets)) == (kept, kept)


@pytest.mark.parametrize(("head", "stays"), [(1000, False), (9000, True)])
def test_only_a_promoted_target_stays_inlined_beside_an_indirect_call(head, stays):
    functions = adapted(calling(head=head, targets={at(2): {"other": 1000}}), 12)
    assert bool(functions[MAIN].inlined) == stays
    assert functions[HELPER].head == head


def test_gcc_12_never_gets_a_head_that_would_shrink_the_function():
    assert adapted(Instance(0, {at(1): 0, at(3): 10**9}), 12)[MAIN].head == 10**4
    assert adapted(Instance(0, {at(1): 0, at(3): 10**9}), 13)[MAIN].head == COLD


def test_gcc_12_takes_a_head_from_the_line_of_the_name_and_not_from_a_loop():
    rest = {at(2): 9000} | {at(line): 100 for line in range(3, 9)}
    assert adapted(Instance(500, {at(0): 700} | rest), 12)[MAIN].head == 700
    assert adapted(Instance(500, rest), 12)[MAIN].head == 500


@pytest.mark.parametrize("release", [15, 16])
def test_unobserved_functions_are_listed_only_where_absence_means_cold(release):
    functions = adapted(Instance(5, {at(1): 10**9}), release, unobserved={"main", "helper"})
    assert functions[MAIN].counts == {at(1): 10**9}
    assert functions.get(HELPER) == (Instance(head=10**4) if release == 16 else None)


@pytest.mark.parametrize("release", DIALECTS)
def test_the_measured_profile_is_left_as_it_was(release):
    profile = SourceProfile({MAIN: calling()})
    first = afdo.encode(adapt(profile, release).file)
    assert profile == SourceProfile({MAIN: calling()})
    assert afdo.encode(adapt(profile, release).file) == first


def test_the_threshold_stays_far_below_every_busy_loop():
    two_loops = Instance(1, {at(1): 10**9, at(2): 10**8})
    assert adapt(SourceProfile({MAIN: two_loops}), 16).file.hot_threshold == 11_000


@pytest.mark.parametrize("release", DIALECTS)
@pytest.mark.parametrize(("count", "expected"), [(10**6, 500_000), (10_050, 10_000)])
def test_an_if_converted_line_gets_half_but_stays_hot(release, count, expected):
    body = Instance(9, {at(1): 10**9 - count, at(2): count}, traits={at(2): Trait.IF_CONVERTED})
    assert adapted(body, release)[MAIN].counts[at(2)] == expected


@pytest.mark.parametrize("release", DIALECTS)
@pytest.mark.parametrize("trait", [Trait.PARTIAL, Trait.PARTIAL | Trait.NO_CODE])
def test_a_line_that_may_have_run_more_is_not_called_cold(release, trait):
    body = Instance(500, {at(1): 500, at(2): 0}, traits={at(2): trait})
    assert adapted(body, release)[MAIN].counts == {at(1): 500}


def namesakes(first, second, counts=(1000, 1000)):
    bodies = zip((first, second), counts, strict=True)
    functions = {Function("entry", file): Instance(n, {at(1): n}) for file, n in bodies}
    return SourceProfile(functions | {MAIN: Instance(1000, {at(1): 1000})})


def test_namesakes_keep_their_own_counts_where_gcc_tells_their_files_apart():
    file, notes = adapt(namesakes("/a/one.c", "/b/two.c", (1000, 70)), 16)
    heads = {f.file: body.head for f, body in file.profile.functions.items() if f != MAIN}
    assert (heads, notes) == ({"one.c": 1000, "two.c": 70}, [])


@pytest.mark.parametrize(("release", "second"), [(12, "/b/two.c"), (15, "b.c"), (16, "/b/one.c")])
def test_elsewhere_hot_namesakes_get_no_counts_and_are_not_cold(release, second):
    file, (note,) = adapt(namesakes("/a/one.c", second), release)
    others = [body for function, body in file.profile.functions.items() if function != MAIN]
    assert others == ([Instance(1000)] if release == 16 else [])
    assert "cannot tell apart the functions that are called entry" in note


def test_a_cold_namesake_costs_the_hot_one_nothing():
    file, notes = adapt(namesakes("a.c", "b.c", (10**9, 3)), 12)
    assert (file.profile.functions[Function("entry")].counts, notes) == ({at(1): 10**9}, [])


@pytest.mark.parametrize(("release", "name"), [(10, "*helper"), (15, "*helper"), (16, "helper")])
def test_an_asm_label_is_spelt_as_the_release_looks_it_up(release, name):
    functions = adapted(calling(), release, asm_labels={"helper"})
    assert [callee.name for _, callee in functions[MAIN].inlined] == [name]


@pytest.mark.parametrize("release", [15, 16])
def test_a_symbol_version_is_warned_of_where_gcc_loses_the_counts(release):
    _, notes = adapt(SourceProfile({MAIN: calling()}, versioned={"main"}), release)
    assert ["symver" in note and "main" in note for note in notes] == [True] * (release == 16)


def test_crowded_branches_in_code_without_counts_withhold_nothing():
    ways = BranchCounts(600, 400)
    splits = {Split(at(1, column=n), at(1, column=n + 5), at(2)): ways for n in (3, 20)}
    idle = Instance(inlined={(at(1), Function("crowded")): Instance(splits=splits)})
    body = Instance(1000, {at(1): 1000}, inlined={(at(2), Function("idle")): idle})
    profile = SourceProfile({MAIN: calling(), Function("hot"): body})
    assert Function("hot") in adapt(profile, 12).file.profile.functions


def test_a_function_with_two_busy_branches_on_one_line_is_left_to_gcc():
    ways = BranchCounts(600, 400)
    splits = {Split(at(1, column=n), at(1, column=n + 5), at(2)): ways for n in (3, 20)}
    crowded = Instance(1000, {at(1): 1000}, splits=splits)
    profile = SourceProfile({MAIN: calling(), Function("crowded"): crowded})
    assert Function("crowded") not in adapt(profile, 12).file.profile.functions
    assert Function("crowded") in adapt(profile, 16).file.profile.functions


def test_a_profile_in_which_nothing_is_hot_is_refused():
    with pytest.raises(NothingHotError, match="no line ran more than once"):
        adapted(Instance(1, {at(1): 1}), 16)
    go = {Function("main.work"): Instance(900, {at(1): 900})}
    profile = SourceProfile(go, definitions={Definition("main.work", "/src/app.go", 3)})
    with pytest.raises(NothingHotError, match=r"cuts names at the first dot.*main\.work"):
        adapt(profile, 12)
    assert adapt(profile, 16).file.profile.functions == go
