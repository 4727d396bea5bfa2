"""Kinds of source whose counts GCC once misread, each judged by GCC's dump. LBR is simulated."""

import pytest

from autofdo_py import read_profile
from autofdo_py.profile.model import unpack
from tests.end_to_end.judges import calls_in
from tests.support.tools import FIXTURES, gcc, pmusim, require_tool, run

SOURCES = FIXTURES / "languages"


class Build:
    """One source, linked with the functions `often` and `seldom` that it calls at 7 to 1."""

    def __init__(self, shop, compiler, source, *flags):
        self.shop, self.compile = shop, (compiler, "-O2", "-g", *flags, SOURCES / source)
        self.binary, marks = shop.new_path(""), shop.new_path(".o")
        run(compiler, "-O2", "-g", "-fPIC", "-c", SOURCES / "marks.c", "-o", marks)
        run(*self.compile, marks, "-o", self.binary, cwd=shop.folder)

    def record(self):
        return pmusim(self.shop.new_path(".data"), self.binary, options=("--period", 1009))

    def convert(self):
        return self.shop.convert(self.record(), "-b", self.binary)

    def calls(self, converted):
        flags = "-c", f"-fauto-profile={converted.path}", "-fdump-tree-optimized=dump"
        run(*self.compile, *flags, cwd=self.shop.folder)
        return calls_in((self.shop.folder / "dump").read_text())

    def odds(self, converted):
        calls = self.calls(converted)
        return calls["often"] / max(calls["seldom"], 1)


def measured_line(converted, name, offset):
    functions = read_profile(converted.path).measured.functions
    (body,) = [body for function, body in functions.items() if function.name == name]
    return max(count for at, count in body.counts.items() if unpack(at)[0] == offset)


def test_a_fortran_line_that_was_split_counts_once(shop):
    build = Build(shop, require_tool("gfortran"), "step.f90", "-fno-inline", "-fno-ipa-pure-const")
    converted = build.convert()
    assert measured_line(converted, "step_", 12) == pytest.approx(300_000, rel=0.05)
    assert build.odds(converted) == pytest.approx(7, rel=0.15)


@pytest.mark.parametrize("flag", ["-gno-statement-frontiers", "-g1"])
def test_so_does_c_without_statement_markers(shop, flag):
    build = Build(shop, gcc(12), "label.c", flag)
    assert build.odds(build.convert()) == pytest.approx(7, rel=0.15)


@pytest.mark.parametrize("release", [10, 12, 15, 16])
def test_a_function_with_an_asm_label_gets_its_counts(shop, release):
    build = Build(shop, gcc(release), "label.c")
    assert build.odds(build.convert()) == pytest.approx(7, rel=0.15)


def test_a_vectorised_loop_counts_its_iterations_in_the_source(shop):
    converted = Build(shop, gcc(16), "vector.c", "-O3").convert()
    assert measured_line(converted, "add", 3) == pytest.approx(10_000_000, rel=0.05)


@pytest.mark.parametrize("release", [12, 16])
def test_a_loop_condition_counts_the_first_test_that_gcc_left_out(shop, release):
    converted = Build(shop, gcc(release), "vector.c", "-fno-tree-vectorize").convert()
    ratio = measured_line(converted, "short_loop", 2) / measured_line(converted, "short_loop", 3)
    assert ratio == pytest.approx(6 / 5, rel=0.02)


@pytest.mark.parametrize("release", [12, 16])
def test_the_statements_of_a_macro_are_not_taken_for_copies(shop, release):
    converted = Build(shop, gcc(release), "vector.c").convert()
    assert measured_line(converted, "from_macro", 2) == pytest.approx(100_000, rel=0.1)


def test_go_gets_a_warning_and_no_counts_from_a_release_that_cuts_its_names(shop):
    build = Build(shop, require_tool("gccgo"), "app.go")
    only_go = build.record(), "-b", build.binary
    assert "cuts names at the first dot" in shop.convert(*only_go).said
    assert not any("." in name or name == "main" for name in shop.convert(*only_go).names)
    assert "main.first" in shop.convert(*only_go, "--gcc", "16").names


def test_the_symver_attribute_is_warned_of_on_gcc_16(shop):
    build = Build(shop, gcc(16), "label.c", "-DVERSIONED")
    assert "drops the counts of functions with the symver attribute" in build.convert().said


@pytest.mark.parametrize("release", [12, 16])
def test_plugins_with_one_entry_point_never_get_each_others_counts(shop, release):
    plugins = [
        Build(shop, gcc(release), source, "-shared", "-fPIC") for source in ("one.c", "other.c")
    ]
    host = Build(shop, gcc(release), "host.c", "-ldl")
    libraries = [plugin.binary for plugin in plugins]
    recording = pmusim(shop.new_path(".data"), host.binary, *libraries, options=("--period", 1009))
    converted = shop.convert(recording, "-b", libraries[0], "-b", libraries[1])
    odds = [plugin.odds(converted) for plugin in plugins]
    assert odds == (pytest.approx([7, 7], rel=0.15) if release == 16 else [0, 0])
    assert ("cannot tell apart" in converted.said) == (release < 16)


def test_a_function_that_was_folded_into_its_twin_gets_half_of_every_count(shop):
    flags = "-ffunction-sections", "-fno-ipa-icf", "-fuse-ld=gold", "-Wl,--icf=all"
    converted = Build(shop, gcc(12), "twins.c", *flags).convert()
    less, more = sorted((converted.body(name) for name in ("left", "right")), key=lambda b: b.total)
    hot = {at: count / 2 for at, count in more.counts.items() if count > 1000}
    assert len(hot) >= 2
    assert {at: less.counts[at] for at in hot} == pytest.approx(hot, rel=0.01)


def test_gcc_17_is_accepted_and_is_what_the_summary_names(shop):
    converted = shop.profile(shop.recorded(), "--gcc", "17")
    assert read_profile(converted.path).version == 3
    assert "rebuild with GCC 17" in converted.said
