"""The quality benchmark's cache and builds, on a tiny archive made here."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from benchmarks.quality import building, lines, measuring, profiles
from benchmarks.quality.autotools import Autotools
from benchmarks.quality.cache import Cache
from benchmarks.quality.commands import BenchmarkError, CommandError
from benchmarks.quality.compiler import find_compiler
from tests.support.tools import gcc, require_tool, run


@pytest.fixture
def compiler():
    return find_compiler(require_tool("gcc"))


def test_an_entry_is_filled_once_however_many_want_it(tmp_path):
    filled = []
    with ThreadPoolExecutor(8) as pool:
        folders = set(pool.map(lambda _: Cache(tmp_path).entry("a", "1", filled.append), range(8)))
    assert filled == list(folders)


def test_an_interrupted_entry_is_filled_afresh(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Cache(tmp_path).entry("a", "1", interrupted)
    folder = Cache(tmp_path).entry("a", "1", lambda to: (to / "whole").touch())
    assert [file.name for file in folder.glob("[a-z]*")] == ["whole"]


def test_a_changed_archive_is_refused(bench, program):
    with pytest.raises(BenchmarkError, match="SHA-256"):
        replace(program.archive, sha256="0" * 64).download(bench.cache)


def test_layouts_move_the_code(bench, program, compiler):
    symbols = [run("nm", binary).stdout for binary in bench.build(program, compiler).layouts]
    places = {line for text in symbols for line in text.splitlines() if line.endswith(" weigh")}
    assert len(places) == building.LAYOUTS


def test_builds_are_keyed_on_the_profiles_bytes(bench, program, compiler, tmp_path):
    profile = shutil.copy(profiles.empty(bench.cache, compiler.release), tmp_path / "copy")
    first = bench.build(program, compiler, profile=profile)
    assert bench.build(program, compiler, profile=profile.rename(tmp_path / "moved")) == first
    profile.write_bytes((tmp_path / "moved").read_bytes() + b"more")
    assert bench.build(program, compiler, profile=profile) != first


@pytest.mark.parametrize("release", [10, 12, 15, 16])
def test_gcc_accepts_the_empty_profile(bench, tmp_path, release):
    flag = f"-fauto-profile={profiles.empty(bench.cache, release)}"
    done = run(gcc(release), "-O2", flag, "-S", "-o-", "-xc", "-", input="int f(void){return 1;}")
    assert not done.stderr


def test_a_variant_that_prints_something_else_is_refused(bench, program, compiler):
    builds = {
        "o2": bench.build(program, compiler),
        "instrumented": bench.build(program, compiler, profile=bench.gcda(program, compiler)),
    }
    cpu = min(os.sched_getaffinity(0))
    assert measuring.time(bench, builds, 1, cpu).keys() == builds.keys()
    builds["wrong"] = bench.build(program, compiler, ["-UWEIGHT", "-DWEIGHT=2"])
    with pytest.raises(BenchmarkError, match="as wrong"):
        measuring.time(bench, builds, 1, cpu)


def test_a_compiler_crash_is_told_from_other_failures(bench, program):
    compiler = find_compiler(gcc(12))
    with_modules = profiles.empty(bench.cache, 12).read_bytes()[:-4] + b"\1\0\0\0"
    with pytest.raises(building.CompilerCrashError):
        bench.build(program, compiler, profile=bench.cache.store("bad", "afdo", with_modules))
    with pytest.raises(CommandError, match="no-such-flag"):
        bench.build(program, compiler, ["-fno-such-flag"])


def test_a_makefile_gets_the_flags_and_finds_the_counts(bench, program, compiler):
    program = replace(program, sources=(), autotools=Autotools((), "libtiny.a"))
    plain = bench.build(program, compiler)
    guided = bench.build(program, compiler, ["-fdump-ipa-profile"], bench.gcda(program, compiler))
    (dump,) = guided.folder.glob("lib/weigh.*.profile")
    assert "Read edge from 0 to 2, count:2" in dump.read_text()
    arguments = bench.arguments(program.timing)
    assert len({run(each, *arguments).stdout for each in (plain.binary, *guided.layouts)}) == 1
    assert len(list(plain.folder.parent.glob("configured-*"))) == 1


def test_a_failed_make_is_not_taken_for_a_finished_build(bench, program, compiler):
    program = replace(program, sources=(), autotools=Autotools((), "libtiny.a"))
    for _ in range(2):
        with pytest.raises(CommandError, match="no-such-flag"):
            bench.build(program, compiler, ["-fno-such-flag"])


def test_a_build_keeps_its_time(bench, program, compiler):
    first, cached = (bench.build(program, compiler).cpu_seconds for _ in range(2))
    assert first is not None and cached == first


TEMPLATE_DRIVER = """#include "driver.h"
template <int N> __attribute__((noipa)) void mix(int i) {
    digest_number(i + N);
}
static void work(const char *, size_t) {
    for (int i = 0; i < 30000; i++) {
        mix<1>(i);
        if (i % 3 == 0)
            mix<2>(i);
    }
}
"""


def test_line_counts_add_up_the_instances_of_a_template(bench, program, tmp_path):
    require_tool("qemu-x86_64")
    (tmp_path / "tiny.cpp").write_text(TEMPLATE_DRIVER)
    program = replace(program, driver="tiny.cpp")
    comparison = lines.compare(bench, program, find_compiler(gcc(12)), timer=False)
    tree = building.unpack(bench.cache, program)
    head, call = (lines.SourceLine(tree / "driver.cpp", number) for number in (2, 9))
    assert call.text() == "mix<2>(i);"
    assert (comparison.exact[head], comparison.exact[call]) == (80_000, 20_000)
    assert comparison.shown[head] / comparison.shown[call] == pytest.approx(4, rel=0.2)
