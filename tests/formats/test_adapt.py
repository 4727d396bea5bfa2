"""What each release is told, for small hand-made profiles."""

import pytest

from autofdo_py.formats import gcov
from autofdo_py.formats.adapt import adapt
from autofdo_py.formats.floors import COLD
from autofdo_py.formats.gcc_releases import DIALECTS
from autofdo_py.profile.model import Function, Instance, SourceProfile

MAIN, HELPER = Function("main"), Function("helper")


def at(line, discriminator=0):
    return line << 16 | discriminator


def adapted(body, release, built_by=None, **others):
    profile = SourceProfile({MAIN: body}, **others)
    return adapt([(profile, built_by or release)], release).profile.functions


def calling(callee=HELPER, head=1000, **fields):
    inlined = {(at(2, 1), callee): Instance(head, {at(1): head})}
    return Instance(1000, {at(0): 1000}, inlined=inlined, **fields)


@pytest.mark.parametrize("release", DIALECTS)
def test_discriminators_are_folded_only_where_they_would_overwrite_each_other(release):
    counts = adapted(Instance(900, {at(1): 900, at(1, 2): 300}), release)[MAIN].counts
    assert counts == ({at(1): 900, at(1, 2): 300} if release >= 13 else {at(1): 900})


@pytest.mark.parametrize("release", DIALECTS)
def test_cold_code_is_never_zero_and_is_cut_where_gcc_has_no_threshold(release):
    counts = adapted(Instance(1, {at(1): 10**9, at(2): 50, at(3): 0}), release)[MAIN].counts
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
    assert adapted(Instance(0, {at(1): 0, at(3): 5000}), 12)[MAIN].head == 5000
    assert adapted(Instance(0, {at(1): 0, at(3): 5000}), 13)[MAIN].head == COLD


def test_gcc_12_takes_a_head_from_the_line_of_the_name_and_not_from_a_loop():
    rest = {at(2): 9000} | {at(line): 100 for line in range(3, 9)}
    assert adapted(Instance(500, {at(0): 700} | rest), 12)[MAIN].head == 700
    assert adapted(Instance(500, rest), 12)[MAIN].head == 500


@pytest.mark.parametrize(
    ("built_by", "release", "expected"),
    [(16, 16, None), (16, 15, 800), (15, 15, COLD), (15, 16, COLD)],
)
def test_a_line_is_left_out_only_for_the_release_that_guesses(built_by, release, expected):
    body = Instance(800, {at(1): 800, at(2): 800}, corrections={at(2): -800})
    assert adapted(body, release, built_by)[MAIN].counts.get(at(2)) == expected


@pytest.mark.parametrize("release", [15, 16])
def test_unobserved_functions_are_listed_only_where_absence_means_cold(release):
    functions = adapted(Instance(5, {at(1): 500}), release, unobserved={"main", "helper"})
    assert functions[MAIN].counts == {at(1): 500}
    assert functions.get(HELPER) == (Instance(head=500) if release == 16 else None)


@pytest.mark.parametrize("release", DIALECTS)
def test_profiles_add_up_and_are_left_as_they_were(release):
    profiles = [(SourceProfile({MAIN: calling()}), release) for _ in range(2)]
    file = adapt(profiles, release)
    assert file.profile.functions[MAIN].counts[at(0)] == 2000
    assert [profile.functions[MAIN] for profile, _ in profiles] == [calling(), calling()]
    assert gcov.encode(adapt(profiles, release)) == gcov.encode(file)
