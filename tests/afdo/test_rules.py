"""A reproducer for each steering rule: a real GCC compiles a program with the rule and without.

Each runs on every release that gets its rule, unless it names those on which the fault shows.
Measured profiles are made up, or come from simulated recordings.
"""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from autofdo_py.backends.afdo import format as afdo
from autofdo_py.backends.afdo import rules
from autofdo_py.backends.afdo.adapt import adapt
from autofdo_py.profile.model import Function, Instance, SourceProfile, Trait
from tests.afdo.profiles import at
from tests.end_to_end.judges import calls_in, source_profile
from tests.support.tools import FIXTURES, GCC_RELEASES, gcc, pmusim, run

SOURCES = FIXTURES / "rules"
BRANCHES, CALLS = SOURCES / "branches.c", SOURCES / "calls.c"
DISCRIMINATORS = range(4)
HOT = 10**6


def reproduces(rule, releases=None):
    """Give a test a `case` for each of these releases, or else for all that get the rule."""
    releases = releases or [n for n in GCC_RELEASES if rule in rules.rules_for(n)]
    cases = [pytest.param((rule, release), id=str(release)) for release in releases]
    return pytest.mark.parametrize("case", cases, indirect=True)


@dataclass
class Build:
    """What one run of GCC made of a source."""

    errors: str
    dump: str
    assembly: str

    def tree(self, function):
        """The function with this symbol, or its one clone, in the last tree dump."""
        assert not self.errors
        parts = self.dump.split(";; Function ")
        (tree,) = [part for part in parts if re.match(rf".* \({re.escape(function)}[,.]", part)]
        return tree

    def frequency(self, function):
        """`hot`, `unlikely executed`, `executed once` or `normal`."""
        found = re.search(r"\(([a-z ]+)\)$", self.tree(function).splitlines()[0])
        return found[1] if found else "normal"

    def calls(self, function):
        return calls_in(self.tree(function))

    def odds(self, function):
        """For each condition in the function, the probabilities of its two ways."""
        ways = r"goto <bb \d+>; \[([\d.]+)%\]\n  else\n    goto <bb \d+>; \[([\d.]+)%\]"
        return [(float(a) / 100, float(b) / 100) for a, b in re.findall(ways, self.tree(function))]

    def taken(self, function):
        """The probability that the function's only condition is true."""
        ((probability, _),) = self.odds(function)
        return probability

    def has_conditional_move(self, function):
        _, code = self.assembly.split(f"\n{function}:")
        return "cmov" in code.partition(".cfi_endproc")[0]


@dataclass
class Case:
    """One rule and one release."""

    rule: rules.Rule
    release: int
    folder: Path

    def builds(self, source, measured=None):
        """Compile with the rule, and without. By default the source is run to measure it."""
        measured = measured or self._measure(source)
        return [self._build(source, measured, without) for without in ([], [self.rule])]

    def _measure(self, source):
        binary = self.folder / "profiled"
        run(gcc(self.release), "-O2", "-g", source, "-o", binary)
        recording = pmusim(self.folder / "data", binary, options=("--period", 503))
        return source_profile(recording, binary)

    def _build(self, source, measured, without):
        profile = self.folder / "profile"
        profile.write_bytes(afdo.encode(adapt(measured, self.release, without).file))
        compiler = gcc(self.release, "g++" if source.suffix == ".cc" else "gcc")
        flags = "-O2", "-S", "-o-", f"-fauto-profile={profile}", "-fdump-tree-optimized=dump"
        done = run(compiler, *flags, source, cwd=self.folder, check=False)
        if done.returncode:
            return Build(done.stderr, "", "")
        return Build("", (self.folder / "dump").read_text(), done.stdout)


@pytest.fixture
def case(request, tmp_path):
    return Case(*request.param, tmp_path)


def body(head, counts, traits=None, **fields):
    """An instance from line offsets. Releases number a line's blocks differently, so all get it."""

    def spread(by_offset):
        pairs = itertools.product(by_offset.items(), DISCRIMINATORS)
        return {at(offset, block): value for (offset, value), block in pairs}

    return Instance(head, spread(counts), traits=spread(traits or {}), **fields)


def step(seldom=1000, often=7000):
    """Of `step`, and of the other functions that are one `if` with an `else`."""
    entries = seldom + often
    return body(entries, {0: entries, 2: entries, 3: seldom, 5: often})


def spin(head, rounds):
    return body(head, dict.fromkeys([4, 5, 6], rounds))


def profile(**bodies):
    return SourceProfile({Function(name): each for name, each in bodies.items()})


def test_every_rule_has_a_reproducer():
    tests = [each for name, each in globals().items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", [])]
    reproduced = {case.values[0][0].name for mark in marks for case in mark.args[1]}
    assert reproduced == rules.RULES.keys()


@reproduces(rules.CUT_COLD_COUNTS)
def test_a_loop_that_hardly_ran_is_not_hot(case):
    builds = case.builds(BRANCHES, profile(step=step(10**8, 10**9), spin=spin(1, 9)))
    assert [build.frequency("spin") for build in builds] == ["normal", "hot"]


@reproduces(rules.ONE_FOR_ZERO, [16])
def test_a_line_that_never_ran_is_not_guessed(case):
    ruled, plain = case.builds(BRANCHES, profile(step=body(8000, {0: 8000, 2: 8000, 3: 0})))
    assert ruled.taken("step") < 0.001
    assert plain.taken("step") > 0.2


@reproduces(rules.RAISE_HEAD, [14, 15])
def test_a_loop_keeps_its_count_although_its_function_was_not_seen_to_be_entered(case):
    builds = case.builds(BRANCHES, profile(spin=spin(0, HOT)))
    assert [build.calls("spin")["often"] for build in builds] == [HOT, 0]


@reproduces(rules.HEAD_COVERS_ENTRY)
def test_a_low_head_count_does_not_shrink_the_function(case):
    measured = step()
    measured.head //= 4
    builds = case.builds(BRANCHES, profile(step=measured))
    assert [build.calls("step")["often"] for build in builds] == pytest.approx([7000, 1750], abs=2)


@reproduces(rules.LIST_CALLERS, [16])
def test_a_function_is_not_cold_for_a_caller_without_samples(case):
    work = body(1, {2: 1, 3: HOT, 4: HOT, 5: HOT, 6: HOT // 100})
    measured = profile(work=work, main=body(1, {0: 0, 2: 0, 3: 0}))
    builds = case.builds(FIXTURES / "slower/unsampled-caller.c", measured)
    assert [build.frequency("work") for build in builds] == ["normal", "unlikely executed"]


@reproduces(rules.LIST_CALLERS, [10, 11])
def test_a_clone_for_a_caller_without_samples_is_hot(case):
    work = body(1000, {0: 1000, 2: HOT, 3: HOT, 4: HOT // 7})
    builds = case.builds(SOURCES / "callers.c", profile(work=work, start=body(1000, {0: 0, 2: 0})))
    assert [build.frequency("work.constprop") for build in builds] == ["hot", "normal"]


@reproduces(rules.LIST_UNKNOWN)
def test_a_function_of_which_nothing_is_known_is_not_cold(case):
    measured = profile(step=step())
    measured.unobserved.add("spin")
    builds = case.builds(BRANCHES, measured)
    assert [build.frequency("spin") for build in builds] == ["hot", "unlikely executed"]


def caller_with_apart_inlined():
    inlined = {(at(3), Function("apart")): step()}
    return profile(caller=body(9000, {0: 9000, 2: 9000}, inlined=inlined))


@reproduces(rules.COPY_INLINED)
def test_a_callee_that_is_not_inlined_again_keeps_its_counts(case):
    builds = case.builds(CALLS, caller_with_apart_inlined())
    assert [build.calls("apart")["often"] for build in builds] == pytest.approx([7000, 0], abs=2)


@reproduces(rules.COUNT_INLINED_CALLS)
def test_a_call_that_is_not_inlined_again_has_a_count(case):
    builds = case.builds(CALLS, caller_with_apart_inlined())
    assert [build.calls("caller")["apart"] for build in builds] == pytest.approx([8000, 0], abs=2)


@reproduces(rules.OUTLINE_CONSTRUCTORS)
def test_an_inlined_constructor_keeps_its_counts(case):
    inlined = {(at(2, 1), Function("_ZN3MapC4Ei")): step()}
    measured = profile(make=body(8000, {0: 8000, 2: 8000}, inlined=inlined))
    ruled, plain = case.builds(SOURCES / "constructor.cc", measured)
    assert ruled.taken("_ZN3MapC2Ei") == 1 / 8
    assert plain.frequency("_ZN3MapC2Ei") == "unlikely executed"


@reproduces(rules.OUTLINE_RECURSION)
def test_gcc_survives_a_function_that_was_inlined_into_itself(case):
    inner = body(7000, {2: 7000, 3: 7000})
    outer = body(8000, {2: 8000, 3: 8000}, inlined={(at(3), Function("recurse")): inner})
    ruled, plain = case.builds(CALLS, profile(recurse=outer))
    assert ruled.frequency("recurse") == "hot"
    assert "internal compiler error" in plain.errors


def dispatch(calls, **fields):
    targets = {at(2): {"target": calls}}
    return profile(dispatch=body(calls, {0: calls, 2: calls}, targets=targets, **fields))


@reproduces(rules.OUTLINE_ARGUMENTS)
def test_a_call_beside_an_indirect_one_is_not_taken_for_its_target(case):
    inlined = {(at(2), Function("wrapper")): body(8000, {0: 8000, 2: 8000})}
    builds = case.builds(CALLS, dispatch(8000, inlined=inlined))
    assert ["= wrapper)" in build.tree("dispatch") for build in builds] == [False, True]


@reproduces(rules.NO_TARGETS, [11])
def test_gcc_survives_a_busy_indirect_call(case):
    ruled, plain = case.builds(CALLS, dispatch(10**9))
    assert ruled.frequency("dispatch") == "hot"
    assert "internal compiler error" in plain.errors


@reproduces(rules.STAR_ASM_LABELS)
def test_a_function_with_an_asm_label_gets_its_counts(case):
    measured = profile(step_v2=step())
    measured.asm_labels.add("step_v2")
    builds = case.builds(FIXTURES / "languages/label.c", measured)
    assert [build.calls("*step_v2")["often"] for build in builds] == pytest.approx([7000, 0], abs=2)


@reproduces(rules.WITHHOLD_NAMESAKES)
def test_a_function_does_not_get_the_counts_of_another_of_its_name(case):
    measured = profile(spin=spin(1, HOT))
    measured.functions[Function("step", "/ours/branches.c")] = step(0, 8000)
    measured.functions[Function("step", "/theirs/branches.c")] = step(792_000, 0)
    builds = case.builds(BRANCHES, measured)
    assert builds[0].frequency("step") != "unlikely executed"
    assert [build.taken("step") for build in builds] == [0.5, 0.99]


@reproduces(rules.WITHHOLD_CROWDED, [10, 11, 12])
def test_branches_that_share_a_line_are_not_taken_for_certain(case):
    builds = case.builds(SOURCES / "crowded.c")
    assert [any(0 in ways for ways in build.odds("crowded")) for build in builds] == [False, True]


@reproduces(rules.OMIT_PARTIAL)
def test_a_count_that_lacks_some_copies_is_left_to_the_flow(case):
    measured = body(8000, {0: 8000, 2: 8000, 3: 1000, 5: 1000}, {5: Trait.PARTIAL})
    builds = case.builds(BRANCHES, profile(step=measured))
    assert [build.taken("step") for build in builds] == [1 / 8, 1 / 2]


@reproduces(rules.OMIT_DOUBTFUL)
def test_the_zero_of_a_marker_without_code_is_left_to_the_flow(case):
    measured = body(8000, {0: 8000, 2: 8000, 3: 1000, 5: 0}, {5: Trait.NO_CODE})
    builds = case.builds(BRANCHES, profile(step=measured))
    assert [build.taken("step") for build in builds] == pytest.approx([1 / 8, 0.999])


@reproduces(rules.OMIT_MOVED)
def test_the_count_of_a_hoisted_or_sunk_instruction_is_left_to_the_flow(case):
    ruled, plain = case.builds(FIXTURES / "programs/moved.c")
    for function in "hoisted", "sunk":
        assert min(ruled.odds(function)[0]) == pytest.approx(0.1, abs=0.01)
        assert min(plain.odds(function)[0]) > 0.3


@reproduces(rules.OMIT_UNENTERED)
def test_a_hot_loop_can_be_reached_through_code_without_samples(case):
    measured = body(0, dict.fromkeys([0, 2, 3, 4, 5, 9], 0) | {7: HOT, 8: HOT})
    builds = case.builds(BRANCHES, profile(after_loop=measured))
    ways_to_it = [build.odds("after_loop")[:2] for build in builds]
    assert [[0 in ways for ways in each] for each in ways_to_it] == [[False, False], [True, True]]


@reproduces(rules.KEEP_IF_CONVERTED)
def test_a_conditional_move_stays_one(case):
    counts = dict.fromkeys([0, 2, 3, 4], 8000)
    measured = body(8000, counts, {3: Trait.INSTRUCTION | Trait.IF_CONVERTED})
    builds = case.builds(BRANCHES, profile(select=measured))
    assert [build.taken("select") for build in builds] == [0.5, 1]
    # From 15 on, GCC if-converts a statement this cheap whatever the odds.
    assert [build.has_conditional_move("select") for build in builds] == [True, case.release >= 15]


@reproduces(rules.RESTORE_LOAD_BRANCH, [14, 15])
def test_a_tree_walk_gets_its_branch_back(case):
    builds = case.builds(SOURCES / "walk.c")
    assert [build.has_conditional_move("descend") for build in builds] == [False, True]
