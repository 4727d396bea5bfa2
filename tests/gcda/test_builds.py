"""The flags are all that a build needs, and no failure of ours fails it."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from autofdo_py import build_flags, read_profile
from autofdo_py.backends import build_flags as flags_module
from autofdo_py.backends.afdo.profile_file import encode_profile
from autofdo_py.profile.model import Function, Instance
from tests.binary.builds import compiler
from tests.end_to_end.workshop import command
from tests.gcda.builds import DUMP, KNOWN, functions_in, odds_in, profile_of, quietly, true_odds
from tests.support.tools import gcc, require_tool, run


@pytest.fixture(scope="module")
def profile(compiled):
    return profile_of(compiled("known.c", compiler=gcc(12), name="for-flags"), 20000)


@pytest.fixture
def flags(profile):
    return build_flags(profile, 12).words


@pytest.fixture
def cc(flags):
    return gcc(12), "-O2", "-g", *flags


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    """The working folder, with known.c. Nothing may be left in TMPDIR."""
    for name in ("tree", "tmp"):
        (tmp_path / name).mkdir()
    shutil.copy(KNOWN, tmp_path / "tree")
    monkeypatch.chdir(tmp_path / "tree")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    yield tmp_path / "tree"
    assert not list((tmp_path / "tmp").iterdir())


def assert_profiled(folder=Path()):
    (dump,) = folder.rglob("*known*.optimized")
    assert odds_in(dump) == true_odds("step")


def edit(old, new):
    Path("known.c").write_text(KNOWN.read_text().replace(old, new))


def test_several_sources_from_a_read_only_folder_with_an_odd_name(cc, tree):
    odd = tree / os.fsdecode(b"a b,[c:1] #\xff")
    odd.mkdir()
    Path("known.c").rename(odd / "known.c")
    (odd / "other.c").write_text("int other;\n")
    odd.chmod(0o555)
    out = tree / os.fsdecode(b"o u,[t] \xfe")
    out.mkdir()
    foreign = {"LANG": "de_DE.ISO-8859-1", "LANGUAGE": "de", "PYTHONHOME": str(tree)}
    quietly(*cc, DUMP, "-pipe", *odd.iterdir(), "-o", out / "app", env=os.environ | foreign)
    assert_profiled(out)
    assert len(list(odd.iterdir())) == 2


@pytest.mark.parametrize("release", [10, 12])
def test_a_very_deep_build_folder(release, profile, tree):
    cc = gcc(release), "-O2", *build_flags(profile, release).words
    deep = tree.joinpath(*["d" * 60] * 5)
    (deep / "objects").mkdir(parents=True)
    quietly(*cc, DUMP, "-c", tree / "known.c", "-o", "objects/known.o", cwd=deep)
    assert_profiled()


def test_make_gives_the_same_object_in_any_folder(cc, tree):
    for name in ("one", "other"):
        Path(name).mkdir()
        shutil.copy(KNOWN, name)
    recipe = "cd $@ && $(CC) -ffile-prefix-map=$$PWD=. -c known.c"
    Path("Makefile").write_text(f".PHONY: one other\nall: one other\none other:\n\t{recipe}\n")
    quietly(require_tool("make"), "-j2", f"CC={' '.join(cc)}")
    assert b"-fprofile-use" in Path("one/known.o").read_bytes()
    assert Path("one/known.o").read_bytes() == Path("other/known.o").read_bytes()
    assert len(list(Path("one").iterdir())) == 2


@pytest.mark.parametrize("system", ["cmake", "meson"])
def test_build_systems(system, flags):
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app C)\nadd_executable(app known.c)\n"
    )
    Path("meson.build").write_text("project('app', 'c')\nexecutable('app', 'known.c')\n")
    setup = ["-GNinja", "-B"] if system == "cmake" else ["setup", "--buildtype=plain"]
    variables = os.environ | {"CC": gcc(12), "CFLAGS": " ".join(["-O2", DUMP, *flags])}
    run(require_tool(system), *setup, "build", env=variables)
    assert "warning" not in run(require_tool("ninja"), "-C", "build").stdout
    assert_profiled()
    assert "no work to do" in run("ninja", "-C", "build").stdout


def test_cmake_still_learns_the_systems_libraries(flags):
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app C)\nfind_library(M m REQUIRED)\n"
        'message("${M} ${CMAKE_C_IMPLICIT_LINK_LIBRARIES} ${CMAKE_C_IMPLICIT_LINK_DIRECTORIES}")\n'
    )

    def learnt(folder, *words):
        variables = os.environ | {"CC": gcc(12), "CFLAGS": " ".join(["-O2", *words])}
        return run(require_tool("cmake"), "-B", folder, env=variables).stderr

    assert learnt("wrapped", *flags) == learnt("plain")


CONFIGURE_AC = """AC_INIT([app], [1])
AM_INIT_AUTOMAKE([foreign])
AC_PROG_CC
AC_PROG_CXX
LT_INIT
AC_CHECK_HEADERS([stdlib.h absent.h])
AC_CHECK_FUNCS([strtol absent])
AC_CHECK_SIZEOF([short])
AC_CONFIG_FILES([Makefile])
AC_OUTPUT
"""
MAKEFILE_AM = """lib_LTLIBRARIES = libknown.la
libknown_la_SOURCES = known.c other.cc
bin_PROGRAMS = app
app_SOURCES = app.c
app_LDADD = libknown.la
"""


def test_autoconf_automake_and_libtool(flags):
    Path("configure.ac").write_text(CONFIGURE_AC)
    Path("Makefile.am").write_text(MAKEFILE_AM)
    Path("other.cc").write_text("int *other = new int;\n")
    Path("app.c").write_text("int main(int, char **);\n")
    for tool in ("automake", "libtoolize"):
        require_tool(tool)
    run(require_tool("autoreconf"), "--install")
    Path("build").mkdir()
    words = " ".join(["-O2", "-flto", "-ffat-lto-objects", *flags])
    compilers = f"CC={gcc(12)}", f"CXX={compiler(12, 'c++')}"
    quietly("../configure", *compilers, f"CFLAGS={words}", f"CXXFLAGS={words}", cwd="build")
    log = Path("build/config.log").read_text()
    assert "autofdo-py: warning" not in log
    answers = dict(re.findall(r"(?m)^\w\w_cv_(\w+)=(.*)", log))
    expected = {
        **dict.fromkeys(["header_stdlib_h", "func_strtol", "prog_compiler_pic_works"], "yes"),
        **dict.fromkeys(["header_absent_h", "func_absent"], "no"),
        "sizeof_short": "2",
        "prog_compiler_c_o": "yes",
        "CC_dependencies_compiler_type": "gcc3",
    }
    assert {name: answers[name] for name in expected} == expected

    quietly(require_tool("make"), f"AM_CFLAGS={DUMP}", cwd="build")
    dumps = [*Path("build").rglob("known.c.*.optimized")]  # for the shared and the static library
    assert [odds_in(dump) for dump in dumps] == [true_odds("step")] * 2
    assert "stdlib.h" in Path("build/.deps/known.Plo").read_text()
    run("build/app", 10)


def test_only_sampled_units_start_python(cc, tree):
    """With this setting, Python writes to the standard error."""
    variables = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    for name in ("own.c", "unknown.c", "known.c.c", "*", "k[n]own.c"):
        Path(name).write_text("void step(unsigned);\nint main(void)\n{\n  step(1);\n}\n")
        quietly(*cc, "-xc", "-c", name, "-o", "x.o", env=variables)
    loaded = run(*cc, "-include", "stdio.h", "-c", "known.c", env=variables).stderr
    assert "numpy" in loaded
    assert "scipy" not in loaded


def test_a_renamed_source_file_keeps_its_counts(cc):
    Path("known.c").rename("well-known.c")
    quietly(*cc, DUMP, "-c", "well-known.c")
    assert_profiled()


@pytest.mark.parametrize("line", ['#include "{}"', "#include<{}>"], ids=["cmake", "meson"])
def test_a_unity_build_gets_the_counts_of_the_files_that_it_includes(line, cc):
    Path("all-known.c").write_text(line.format(Path("known.c").absolute()))
    quietly(*cc, DUMP, "-c", "all-known.c")
    assert_profiled()


@pytest.mark.parametrize("fault", ["int main2(void) { int unused; }", "int broken = ;"])
def test_diagnostics_dependencies_and_status_are_those_of_a_plain_build(fault, cc):
    edit("volatile unsigned sink;", f"volatile unsigned sink; {fault}")
    plain_locale = {k: v for k, v in os.environ.items() if not k.startswith(("LC_", "LANG"))}

    def outcome(*compiler):
        done = run(*compiler, "-Wall", "-MD", "-c", "known.c", check=False, env=plain_locale)
        made = {path.name: path.suffix == ".d" and path.read_text() for path in Path().iterdir()}
        for name in made.keys() - {"known.c"}:
            Path(name).unlink()
        return done.returncode, done.stdout, done.stderr, made

    assert outcome(*cc) == outcome(gcc(12), "-O2", "-g")


def test_probes_and_sources_on_standard_input(cc):
    Path("conftest.c").write_text("int main(void) { return 0; }\n")
    for arguments in (["conftest.c"], ["-E", "known.c"], ["-M", "known.c"], ["--version"]):
        quietly(*cc, "-Werror", *arguments)
    for name in ("-", "/dev/stdin"):
        assert "step:" in quietly(*cc, "-xc", "-S", "-o-", name, input=KNOWN.read_text()).stdout


def test_saved_temporaries(cc):
    quietly(*cc, DUMP, "-save-temps", "-c", "known.c", "-DWORDS=-Wp,-E")
    assert_profiled()


def test_precompiled_headers(cc):
    Path("all.h").write_text("#include <stdlib.h>\n")
    quietly(*cc, "all.h")
    Path("all.h").write_text("#error the precompiled header was not used\n")
    quietly(*cc, DUMP, "-Winvalid-pch", "-Werror", "-include", "all.h", "-c", "known.c")
    assert_profiled()


def test_ccache_does_not_return_the_object_of_another_profile(profile, flags, tree, monkeypatch):
    monkeypatch.setenv("CCACHE_DIR", str(tree / "ccache"))
    monkeypatch.setenv("CCACHE_TEMPDIR", str(tree / "ccache"))
    file = read_profile(profile)
    file.measured.scale(2)
    Path("doubled.afdo").write_bytes(encode_profile(file))
    ccache = require_tool("ccache")
    objects = set()
    for each in (flags, build_flags("doubled.afdo", f"{ccache} {gcc(12)}").words):
        quietly(ccache, gcc(12), "-O2", "-dA", *each, "-S", "known.c")
        objects.add(Path("known.s").read_text())
    assert len(objects) == 2


def test_a_deleted_cache_says_what_to_do(cc, flags):
    shutil.rmtree(Path(flags[1].partition(",")[2]).parent)
    failed = run(*cc, "-c", "known.c", check=False)
    assert failed.returncode
    assert "run-autofdo-py-flags-again" in failed.stderr


@pytest.mark.parametrize("lacking", ["release", "counts"])
def test_the_afdo_route_is_taken_with_one_message(lacking, profile, monkeypatch):
    cc = gcc(12)
    if lacking == "release":
        monkeypatch.setattr(flags_module, "GCDA_RELEASES", range(10, 12))
    else:
        Path("bare").write_bytes(encode_profile(read_profile(profile), extensions=False))
    status, printed, said = command(
        "flags", profile if lacking == "release" else "bare", "--cc", cc
    )
    assert (status, said.count("\n")) == (0, 1)
    assert printed.startswith("-fauto-profile=")
    quietly(cc, "-O2", "-g", *printed.split(), "-c", "known.c")


@pytest.mark.parametrize("release", [10, 16])
def test_the_default_route(release, profile):
    flags = build_flags(profile, release)
    assert (flags.via, flags.notes) == ("gcda", [])


def through_stand_in(flags, script, *arguments):
    """The command by which GCC runs `script` as its compiler. The real one is $cc1."""
    real = run(gcc(12), "-print-prog-name=cc1").stdout.strip()
    Path("cc1").write_text(f"#!/bin/bash\ncc1={real}\n{script}\n")
    Path("cc1").chmod(0o755)
    return [gcc(12), "-B./", "-O2", "-g", *flags, "-c", "known.c", *arguments]


SPOIL = '$cc1 "$@"; status=$?; for f in $TMPDIR/autofdo-*/{}; do {} $f; done 2>&-; exit $status'


@pytest.mark.parametrize(
    ("script", "recorded"),
    [
        (SPOIL.format("dump", "sed -i s/basic.block/node/"), [b"-fauto-profile"]),
        (SPOIL.format("dump", r"sed -i 's/\[[0-9.]*%/[1.2.3%/'"), [b"-fauto-profile"]),
        (SPOIL.format("notes", "rm"), []),
        ('[[ $* = *-fprofile-use* ]] && { $cc1 "$@"; exit 4; }; exec $cc1 "$@"', []),
    ],
    ids=["unknown dump", "unexpected exception", "no notes", "crash"],
)
def test_a_failure_gives_an_object_and_one_message(script, recorded, flags):
    said = run(*through_stand_in(flags, script, "-pipe")).stderr
    assert re.fullmatch(r"autofdo-py: warning: known.c is compiled with.*\n", said)
    assert re.findall(rb"-fauto-profile|-fprofile-use", Path("known.o").read_bytes()) == recorded


def test_flags_for_another_release_do_not_fail_the_build(cc):
    assert "without the profile" in run(gcc(10), *cc[1:], "-c", "known.c").stderr


def test_sigterm_ends_the_compiler_and_leaves_nothing(flags):
    os.mkfifo("started")
    build = through_stand_in(flags, "echo $PPID $$ >started; exec sleep 600")
    with subprocess.Popen(build, stderr=subprocess.PIPE) as driver:
        wrapper, compiler = map(int, Path("started").read_text().split())
        os.kill(wrapper, signal.SIGTERM)
        assert b"Terminated" in driver.communicate()[1]
    assert not Path(f"/proc/{compiler}").exists()


def test_a_function_that_only_moved_keeps_its_counts(cc):
    edit("volatile unsigned sink;", "volatile unsigned sink;\n\n\n")
    quietly(*cc, DUMP, "-c", "known.c")
    assert_profiled()


def assert_step_has_no_profile():
    (dump,) = Path().glob("*.optimized")
    step = functions_in(dump)["step"]
    assert "estimated locally" in step
    assert not re.search(r"unlikely executed|never executed|globally 0|count \d+ \(precise", step)


HELPER = """
static inline __attribute__((always_inline)) void spin(unsigned rounds)
{
    for (unsigned n = 0; n < rounds; n++) {
        sink += n;
        sink ^= 5;
    }
}
"""
CALLER = """volatile unsigned sink;
#include "helper.h"
__attribute__((noipa)) void step(unsigned rounds) { spin(rounds); }
int main(void) { for (int i = 0; i < 300; i++) step(2000); }
"""


def test_a_caller_is_left_out_if_most_of_its_counts_are_of_a_helper_that_was_rewritten(tree):
    Path("helper.h").write_text(HELPER)
    Path("app.c").write_text(CALLER)
    run(gcc(12), "-O2", "-g", "app.c", "-o", "app")
    cc = gcc(12), "-O2", *build_flags(profile_of(tree / "app"), 12).words, DUMP, "-c", "app.c"
    quietly(*cc)
    assert "(precise" in functions_in(*Path().glob("*.optimized"))["step"]
    Path("helper.h").write_text("\n" * 9 + HELPER)
    quietly(*cc)
    assert "(precise" in functions_in(*Path().glob("*.optimized"))["step"]
    Path("helper.h").write_text(HELPER.partition("{")[0] + "{ while (rounds--) sink--; }")
    quietly(*cc)
    assert_step_has_no_profile()


def test_a_callee_keeps_its_inlined_counts_if_its_caller_is_edited(tree):
    run(gcc(12), "-O2", "-g", "-finline-limit=1000", "known.c", "-o", "app")
    flags = build_flags(profile_of(tree / "app", 20000), 12).words
    edit("    if ((n % 8 + 7)", "    if (sink)\n        sink = 0;\n    if ((n % 8 + 7)")
    quietly(gcc(12), "-O2", "-fno-inline-functions", *flags, DUMP, "-c", "known.c")
    assert "(precise" in functions_in(*Path().glob("*.optimized"))["bulky"]


def test_a_unit_that_lost_its_samples_loses_its_kept_file(profile, tree):
    quietly(gcc(12), "-O2", *build_flags(profile, 12, keep_gcda="kept").words, "-c", "known.c")
    assert len(list(Path("kept").iterdir())) == 1
    file = read_profile(profile)
    file.measured.units = {"app.c"}
    file.measured.functions = {Function("other"): Instance(1000, {0: 1000})}
    Path("other.afdo").write_bytes(encode_profile(file))
    quietly(gcc(12), "-O2", *build_flags("other.afdo", 12, keep_gcda="kept").words, "-c", "known.c")
    assert not list(Path("kept").iterdir())


def test_a_function_with_two_samples_is_left_out(profile):
    file = read_profile(profile)
    (step,) = [
        body for function, body in file.measured.functions.items() if function.name == "step"
    ]
    factor = 2 * (file.measured.total - step.total) / file.metadata.binaries[0].samples / step.total
    for instance in step.walk():
        instance.scale_own(factor)
    Path("thin.afdo").write_bytes(encode_profile(file))
    quietly(gcc(12), "-O2", *build_flags("thin.afdo", 12).words, DUMP, "-c", "known.c")
    assert_step_has_no_profile()


TWIN = """
static unsigned {}(const char *text)
{{
    unsigned words = 0;
    for (; *text; text++)
        if (*text == ' ')
            sink = words++;
        else if (*text == '.')
            sink = 0;
    return words;
}}
"""
CALLS_TWINS = """
const char *volatile text = "some words. and more of them";
__attribute__((noipa)) unsigned unused(void) { return first(text) + first(text + 1); }
__attribute__((noipa)) unsigned step(void) { return second(text) + second(text + 1); }
int main(void) { for (int i = 0; i < 5000; i++) step(); }
"""


def test_a_function_gets_the_counts_of_the_twin_that_gcc_inlined_in_its_place(tree):
    twins = TWIN.format("first") + TWIN.format("second")
    Path("app.c").write_text(f"volatile unsigned sink;\n{twins}{CALLS_TWINS}")
    cc = gcc(12), "-O2", "-g", "-finline-limit=100", "-fno-early-inlining", "app.c"
    run(*cc, "-o", "app")
    profile = profile_of(tree / "app")
    (step,) = [b for f, b in read_profile(profile).measured.functions.items() if f.name == "step"]
    assert {function.name for _, function in step.inlined} == {"first"}
    quietly(*cc, *build_flags(profile, 12).words, "-c", "-fdump-ipa-profile-blocks-details=dump")
    second = Path("dump").read_text().partition(";; Function second")[2]
    entries = re.search(r"Read edge from 0 to 2, count:(\d+)", second)
    assert int(entries[1]) == pytest.approx(10_000, rel=0.1)
