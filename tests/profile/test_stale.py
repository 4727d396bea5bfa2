"""One profile, and many edits of its source, by `merge -b` and by the gcda route."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from autofdo_py import build_flags, merge_profiles, read_profile
from autofdo_py.backends.afdo.profile_file import encode_profile
from autofdo_py.binary.program import open_program
from autofdo_py.profile.model import Function, Instance, Trait, pack, unpack
from autofdo_py.profile.stale import source
from autofdo_py.profile.stale.alignment import align
from autofdo_py.profile.stale.binaries import Builds
from autofdo_py.profile.stale.fingerprints import Line, plain_name
from autofdo_py.profile.stale.matching import Fate
from tests.end_to_end.workshop import command
from tests.gcda.builds import DUMP, functions_in, odds_in, profile_of, quietly, true_odds
from tests.support.tools import EXAMPLE_BINARY, gcc, run

HEAD = """\
volatile unsigned sink;
#define LANDMARK(name) __attribute__((noipa)) void name(void) { sink++; }
LANDMARK(often)
LANDMARK(seldom)
LANDMARK(other)

static inline unsigned scramble(unsigned n)
{
    sink = n * 3;
    return sink ^ n;
}

"""
CHOICE = """\
    sink += scramble(n) >> 2;
    if ((n % 8 + 7) / 8 == 1)
        often();
    else
        seldom();
    sink = sink * 5 + n;
"""
LOOP = """\
    for (unsigned i = 0; i < n % 4; i++) {
        if (sink % 3 == i)
            other();
        sink -= i;
    }
"""
STEP = f"__attribute__((noipa)) void step(unsigned n)\n{{\n{CHOICE}{LOOP}}}\n"
MAIN = """
int main(void)
{
    for (unsigned n = 0; n < 20000; n++)
        step(n);
    return 0;
}
"""
SOURCE = HEAD + STEP + MAIN


def in_place_share(matched):
    return sum(each.in_place for each in matched.functions) / matched.total


def commented(text):
    return re.sub(r"(?m)(?<=[;{)])$", "\n// A comment.\n", text)


def renamed(text):
    return text.replace("step", "advance_by_one").replace("scramble", "mix")


def with_choice(text):
    return SOURCE.replace(CHOICE, text)


EDITS = {
    "comments": (commented(SOURCE), "step", Fate.CHANGED),
    "renamed": (renamed(SOURCE), "advance_by_one", Fate.RENAMED),
    "both": (commented(renamed(SOURCE)), "advance_by_one", Fate.RENAMED),
    "tabs": (SOURCE.replace("    ", "\t"), "step", Fate.UNCHANGED),
    "narrower indent": (commented(SOURCE).replace("    ", "  "), "step", Fate.CHANGED),
    "new condition": (
        with_choice("    if (n > 99999)\n        return;\n" + CHOICE),
        "step",
        Fate.CHANGED,
    ),
    "wrapped": (
        with_choice("    if (sink != 77777) {\n" + re.sub("(?m)^ ", "     ", CHOICE) + "    }\n"),
        "step",
        Fate.CHANGED,
    ),
    "swapped": (SOURCE.replace(CHOICE + LOOP, LOOP + CHOICE), "step", Fate.CHANGED),
    "split": (
        HEAD
        + f"__attribute__((noipa)) void choose(unsigned n)\n{{\n{CHOICE}}}\n"
        + STEP.replace(CHOICE, "    choose(n);\n")
        + MAIN,
        "choose",
        Fate.CHANGED,
    ),
    "wrapper takes the name": (
        HEAD
        + STEP.replace("step", "inner")
        + "__attribute__((noipa)) void step(unsigned n) { inner(n); }\n"
        + MAIN,
        "inner",
        Fate.RENAMED,
    ),
}
REWRITTEN = HEAD + "void step(unsigned n) { if (n) often(); else seldom(); }\n" + MAIN
NEW_LOOP = SOURCE.replace(
    "    return 0;",
    "    while (sink < 99999) {\n        other();\n        sink += 2;\n    }\n    return 0;",
)


def built(text, release=12, name="app.c"):
    Path(name).write_text(text)
    run(gcc(release), "-O2", "-g", "-fno-exceptions", name, "-o", "app")
    return Path("app").absolute()


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("stale"))
        return profile_of(built(SOURCE))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def match(profile, text, **options):
    return Builds(open_program(built(text, **options))).match(read_profile(profile).measured)


def fates(matched):
    return {each.function.name: each.fate for each in matched.functions}


def count_on(statement, text, body):
    """Of the last line that has the statement."""
    number = text[: text.rindex(statement)].count("\n") + 1
    return max(n for at, n in body.counts.items() if body.line + unpack(at)[0] == number)


def test_unchanged_source_keeps_the_very_counts(profile):
    measured = read_profile(profile).measured
    matched = Builds(open_program(profile.with_name("app"))).match(measured)
    assert matched.profile.functions is measured.functions
    assert (matched.matched_share, in_place_share(matched)) == (1, 1)


def test_workers_find_the_same_matches(profile, monkeypatch):
    monkeypatch.setattr(source, "FUNCTIONS_PER_WORKER", 1)
    programs = open_program(built(EDITS["both"][0])), open_program(EXAMPLE_BINARY)
    measured = read_profile(profile).measured
    alone, shared = (Builds(*programs, jobs=jobs).match(measured) for jobs in (1, 3))
    assert fates(shared)["step"] is Fate.RENAMED
    assert shared == alone


@pytest.mark.parametrize("edit", EDITS)
def test_counts_follow_their_statements(profile, edit):
    text, name, fate = EDITS[edit]
    matched, old = match(profile, text), read_profile(profile).measured.functions[Function("step")]
    body = matched.profile.functions[Function(name)]
    for statement in "often();", "seldom();", "sink = sink * 5":
        assert count_on(statement, text, body) == count_on(statement, SOURCE, old)
    assert len(body.inlined) == 1
    assert fates(matched)["step"] is fate
    assert matched.matched_share > 0.95
    assert (in_place_share(matched) > 0.9) == (fate is Fate.UNCHANGED)


@pytest.mark.parametrize("edit", ["both", "new condition", "swapped", "split"])
def test_the_gcda_route_matches_at_each_compile(profile, edit):
    text, name, _ = EDITS[edit]
    Path("app.c").write_text(text)
    quietly(gcc(12), "-O2", *build_flags(profile, 12).words, DUMP, "-c", "app.c")
    assert odds_in(*Path().glob("*.optimized")) == true_odds(name)


CHECKSUM = """\
unsigned checksum(const unsigned char *p, int n)
{
    unsigned a = 1, b = 0;
    for (int i = 0; i < n; i++) {
        a += p[i];
        if (a >= 65521)
            a -= 65521;
        b += a;
        if (b >= 65521)
            b -= 65521;
    }
    return b << 16 | a;
}
"""
CHECKSUM_MAIN = """
unsigned char bytes[5000];
int main(int argc, char **argv)
{
    for (int round = 0; round < 50; round++)
        bytes[round] = checksum(bytes, 4000 + argc);
}
"""


@pytest.mark.parametrize("indent", ["  ", "\t", "   ", "        ", "shifted"])
def test_statements_without_calls_follow_another_indentation(indent):
    old = profile_of(built(text := f"static {CHECKSUM}{CHECKSUM_MAIN}"))
    edited = re.sub("(?m)^ ", "   ", text) if indent == "shifted" else text.replace("    ", indent)
    matched = match(old, edited)
    assert (matched.matched_share, in_place_share(matched)) == (1, 1)


@pytest.mark.parametrize("suffix", [".c", ".cc"])
def test_a_static_function_keeps_its_counts_in_a_file_of_its_own(suffix):
    old = profile_of(built(f"static {CHECKSUM}{CHECKSUM_MAIN}", name=f"app{suffix}"))
    Path(new := f"sum{suffix}").write_text(f"// Moved here.\n{CHECKSUM}")
    quietly(gcc(12), "-O2", *build_flags(old, 12).words, DUMP, "-c", new)
    (text,) = functions_in(*Path().glob("*.optimized")).values()
    assert "(hot)" in text.partition("\n")[0]


def test_a_renamed_function_is_told_from_its_likes_by_a_renamed_caller():
    like = HEAD[HEAD.index("static inline") :].replace("scramble", "scramble2")
    text = HEAD + like.replace("static inline", "__attribute__((noipa))") + STEP + MAIN
    matched = match(
        profile_of(built(text)), re.sub(r"scramble\b", "mix", text).replace("step", "go")
    )
    successors = {each.function.name: each.successor.name for each in matched.functions}
    assert (successors["step"], successors["scramble"]) == ("go", "mix")


def test_a_deleted_function_does_not_take_the_successor_of_one_that_is_likelier():
    like = "static unsigned gone(unsigned n)\n{\n    sink = n * 3;\n    return  sink + n;\n}\n"
    old = profile_of(built(HEAD + STEP + like + MAIN.replace("step(n)", "step(gone(n))")))
    assert fates(match(old, renamed(SOURCE)))["scramble"] is Fate.RENAMED


def test_an_inlined_function_that_left_no_code_is_not_missing(profile):
    measured = read_profile(profile).measured
    wrapper = Instance(9, {pack(1, 5): 50_000}, line=3)
    measured.functions[Function("step")].inlined[pack(2, 13), Function("load", "load.h")] = wrapper
    matched = Builds(open_program(profile.with_name("app"))).match(measured)
    assert (fates(matched)["load"], matched.matched_share) == (Fate.UNCHANGED, 1)
    without_its_call = built(SOURCE.replace("    sink += scramble(n) >> 2;\n", ""))
    assert fates(Builds(open_program(without_its_call)).match(measured))["load"] is Fate.MISSING


def test_what_only_another_binary_inlines_is_not_missing(profile):
    measured = read_profile(profile).measured
    unused = {(pack(1, 5), Function("unused", "app.c")): Instance(9, {pack(1, 5): 9}, line=900)}
    measured.functions[Function("tool", "tool.c")] = Instance(1, {0: 1}, inlined=unused, line=1)
    matched = Builds(open_program(profile.with_name("app"))).match(measured)
    assert fates(matched)["unused"] is Fate.ELSEWHERE


def test_merge_writes_a_file_that_gcc_finds_the_new_names_in(profile):
    binary = built(EDITS["both"][0], release=16)
    status, _, said = command("merge", profile, "-b", binary, "-o", "new.afdo")
    assert status == 0
    assert "step to advance_by_one" in said and "rebuild with GCC 16" in said
    quietly(gcc(16), "-O2", "-fauto-profile=new.afdo", DUMP, "-c", "app.c")
    assert "(hot)" in functions_in(*Path().glob("*.optimized"))["advance_by_one"].partition("\n")[0]


def test_a_function_is_followed_into_another_file(profile):
    matched = match(profile, renamed(SOURCE), name="moved.c")
    assert fates(matched)["step"] is fates(matched)["scramble"] is Fate.RENAMED
    (callee,) = matched.profile.functions[Function("advance_by_one")].inlined
    assert callee[1] == Function("mix", "moved.c")
    assert "moved.c" in matched.profile.units


def test_a_function_of_another_binary_is_not_taken_for_a_like_one_here(profile):
    measured = read_profile(profile).measured
    foreign = Function("step", "library.c")
    measured.functions = {foreign: measured.functions[Function("step")]}
    measured.functions[foreign].inlined.clear()
    measured.definitions.clear()
    matched = Builds(open_program(built(renamed(SOURCE)))).match(measured)
    assert fates(matched) == {"step": Fate.ELSEWHERE}


def test_values_targets_and_calls_move_with_their_statement(profile):
    measured = read_profile(profile).measured
    body = measured.functions[Function("step")]
    at = pack(3, 5)
    body.values[at], body.targets[at] = {"some": 5}, {"step": 9}
    matched = Builds(open_program(built(EDITS["both"][0]))).match(measured).profile
    body = matched.functions[Function("advance_by_one")]
    assert (body.values, body.targets) == (
        {pack(9, 5): {"some": 5}},
        {pack(9, 5): {"advance_by_one": 9}},
    )
    assert [callee.name for _, callee in matched.functions[Function("main")].calls] == [
        "advance_by_one"
    ]


def test_a_rewritten_function_is_unknown_and_not_cold(profile):
    matched = match(profile, REWRITTEN.replace("void step", "__attribute__((noipa)) void step"))
    assert fates(matched)["step"] is Fate.REWRITTEN
    assert Function("step") not in matched.profile.functions
    assert "step" in matched.profile.unobserved


def test_a_new_function_is_not_optimised_for_size(profile):
    new = "__attribute__((noipa)) void fresh(int n) { while (n--) sink *= 7; }\n"
    binary = built(HEAD + new + STEP.replace("other()", "fresh(n)") + MAIN, release=16)
    merge_profiles([profile], "new.afdo", binaries=[binary])
    quietly(gcc(16), "-O2", "-fauto-profile=new.afdo", DUMP, "-c", "app.c")
    assert not re.search("unlikely|globally 0", functions_in(*Path().glob("*.optimized"))["fresh"])


@pytest.mark.parametrize("via", ["gcda", "afdo"])
def test_a_new_loop_in_code_that_ran_once_is_hot(profile, via):
    if via == "afdo":
        merged = merge_profiles([profile], profile := "new.afdo", binaries=[built(NEW_LOOP)])
        traits = merged.file.measured.functions[Function("main")].traits.values()
        assert sum(bool(bits & Trait.GUESSED) for bits in traits) == 3
    Path("app.c").write_text(NEW_LOOP)
    quietly(gcc(12), "-O2", *build_flags(profile, 12, via).words, DUMP, "-c", "app.c")
    blocks = functions_in(*Path().glob("*.optimized"))["main"].split(";;   basic block ")
    calling = [block.partition("\n")[0] for block in blocks if "\n  other (" in block]
    assert any("maybe hot" in head for head in calling)


def test_merge_refuses_another_program_a_debug_build_and_a_file_without_columns(profile):
    status, _, said = command("merge", profile, "-b", EXAMPLE_BINARY, "-o", "new.afdo")
    assert status == 1 and "is not a profile of" in said
    run(gcc(12), "-g", profile.with_name("app.c"), "-o", "debug")
    status, _, said = command("merge", profile, "-b", "debug", "-o", "new.afdo")
    assert status == 1 and "without optimisation" in said
    Path("bare.afdo").write_bytes(encode_profile(replace(read_profile(profile), measured=None)))
    status, _, said = command(
        "merge", "bare.afdo", "-b", profile.with_name("app"), "-o", "new.afdo"
    )
    assert status == 1 and "no measured counts" in said
    assert not Path("new.afdo").exists()


def test_a_function_longer_than_the_band_is_aligned():
    chance, old, new, expected = random.Random(1), {}, {}, []
    for at in range(1, 3000):
        indent = chance.choice([5, 9, 13])
        old[at] = Line({indent}, {indent + chance.randrange(1, 40)})
        new[moved := at + at // 7] = old[at]
        expected.append((at, moved, True))
    assert align(old, new).pairs == expected


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("_ZNKSt6vectorIiSaIiEE4sizeEv", "size"),
        ("_ZN1AD2Ev", "~A"),
        ("fill<ns::(anonymous namespace)::kind<(int)3> >", "fill"),
        ("_ZL12my_operatorsi", "my_operators"),
    ],
)
def test_plain_names(name, plain):
    assert plain_name(name) == plain


def test_operators_have_plain_names_of_their_own():
    mangled = ["_ZN1AclEi", "_ZN1AixEi", "_ZN1AltERKS_", "_ZN1AlsEi", "_ZN1AleERKS_"]
    plain = ["operator()<int>", "operator[]", "operator< <int>", "operator<<", "operator<="]
    assert list(map(plain_name, mangled)) == list(map(plain_name, plain))
    assert len(set(map(plain_name, plain))) == len(plain)


TEMPLATE = """\
volatile unsigned sink;
namespace {
template <int N> void stir(unsigned n)
{
    if (n % N == 0)
        sink = n;
    sink += N;
}
}
int main()
{
    for (unsigned n = 0; n < 20000; n++) {
CALLS    }
}
""".replace("CALLS", "".join(f"        stir<{n}>(n);\n" for n in range(2, 9)))


def test_every_instantiation_follows_a_renamed_template():
    old = profile_of(built(TEMPLATE, name="app.cc"))
    matched = match(old, commented(TEMPLATE).replace("stir", "blend"), name="app.cc")
    assert {each.function.name: each.successor.name for each in matched.functions} == {
        "main": "main",
        **{f"stir<{n}>": f"blend<{n}>" for n in range(2, 9)},
    }
    assert matched.matched_share == 1
