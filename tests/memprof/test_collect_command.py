"""`run --memprof` as a user meets it: its outputs, its refusals and its cache."""

import os
import re
import shutil
import stat

import pytest

from autofdo_py import read_profile
from autofdo_py.memprof.collect.preload import build_shim
from tests.end_to_end.judges import function_names
from tests.memprof.collecting import ALLOCATIONS, build, by_function
from tests.support.tools import EXAMPLE_BINARY, EXAMPLE_RECORDING, autofdo, require_tool, run

pytestmark = pytest.mark.usefixtures("live_sampling")


def memprof(folder, *arguments, **variables):
    return autofdo(
        "run", "--memprof", *arguments, cwd=folder, env=os.environ | variables, check=False
    )


def sites(path):
    return set(by_function(read_profile(path).memory))


def saved(folder, done):
    return folder / re.search(r"memory profile is saved in (\S+)", done.stderr)[1]


def test_one_file_gets_both_profiles(tmp_path):
    program = build("ledger.c")
    done = memprof(tmp_path, "--", program, 10_000_000)
    assert (done.returncode, done.stdout.split()[0]) == (0, "tiny")
    assert re.search(rf"functions of {program}\n", done.stderr)
    assert re.search(r"memory: \d+ allocation contexts.* live at exit; 0 cold.*\n$", done.stderr)
    [profile] = tmp_path.iterdir()
    assert "work" in function_names(profile)
    assert "checked" in sites(profile)


@pytest.mark.parametrize(("output", "name"), [("out", "out"), ("out/", "out/memory.afdo")])
def test_a_short_program_gets_its_memory_profile_alone(tmp_path, output, name):
    done = memprof(tmp_path, "-o", output, "--", build("lives.c"), "plain")
    assert done.returncode == 0
    assert "no execution counts" in done.stderr
    assert os.listdir(tmp_path) == ["out"]  # noqa: PTH208
    assert sites(tmp_path / name) == {"at_start"}


def test_a_short_run_keeps_the_execution_counts_of_an_earlier_one(tmp_path):
    autofdo("offline", EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY, cwd=tmp_path)
    assert "an earlier run" in memprof(tmp_path, "--", build("lives.c"), "plain").stderr
    assert "parse_value" in function_names(tmp_path / "fbdata.afdo")
    assert sites(tmp_path / "fbdata.afdo") == {"at_start"}


def test_a_crash_loses_nothing(tmp_path):
    done = memprof(tmp_path, "--", build("lives.c"), "crash")
    assert done.returncode == 139
    assert not (tmp_path / "fbdata.afdo").exists()
    assert by_function(read_profile(saved(tmp_path, done)).memory)["at_start"]["alloc_count"] == 100


def test_a_failure_to_write_loses_nothing(tmp_path):
    done = memprof(tmp_path, "-o", "out", "sh", "-c", f"{build('lives.c')} plain; cp /bin/sh out")
    assert done.returncode == 125
    assert sites(saved(tmp_path, done)) == {"at_start"}


def test_a_stripped_program_is_named_by_its_unstripped_copy_or_debug_file(tmp_path):
    program = build("ledger.c")
    run(require_tool("strip"), program, "-o", tmp_path / "stripped")
    done = memprof(tmp_path, "--", "./stripped", 1_000_000)
    assert done.returncode == 125
    assert re.search(r"no memory profile: .* -g\n$", done.stderr)
    run(require_tool("objcopy"), "--only-keep-debug", program, tmp_path / "symbols")
    for named in (program, "symbols"):
        done = memprof(tmp_path, "-b", named, "--", "./stripped", 1_000_000)
        assert (done.returncode, "left out of" in done.stderr) == (0, False), done.stderr
        assert "checked" in sites(tmp_path / "fbdata.afdo")


def assert_refused(folder, words, *arguments, **variables):
    folder = folder / "empty"
    folder.mkdir()
    done = memprof(folder, *arguments, **variables)
    assert (done.returncode, done.stdout) == (125, "")
    assert re.fullmatch(rf"autofdo-py: error: .*{words}.*\n", done.stderr)
    assert not any(folder.iterdir())


@pytest.mark.parametrize(
    ("compiler", "flag", "words"),
    [
        ("gcc", "-static", "linked statically"),
        ("gcc", "-static-pie", "linked statically"),
        ("gcc", "-fsanitize=address", "libasan"),
        ("aarch64-linux-gnu-gcc", "-O0", "AArch64"),
    ],
)
def test_a_program_that_takes_no_shim_is_refused(tmp_path, compiler, flag, words):
    run(require_tool(compiler), flag, "-pthread", ALLOCATIONS / "ledger.c", "-o", tmp_path / "app")
    assert_refused(tmp_path, words, "--", tmp_path / "app", 1)


def test_a_32_bit_interpreter_is_refused(tmp_path):
    flags = "-m32", "-nostdlib", "-xc", "-"
    run(require_tool("gcc"), *flags, "-o", tmp_path / "app", input="void _start(void) {}")
    (tmp_path / "script").write_text(f"#! {tmp_path}/app -x\n")
    (tmp_path / "script").chmod(0o755)
    assert_refused(tmp_path, "32-bit", "--", tmp_path / "script")


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_a_setuid_program_is_refused(tmp_path):
    program = shutil.copy(build("ledger.c"), tmp_path)
    os.chown(program, 65534, -1)
    os.chmod(program, 0o4755)  # noqa: PTH101
    assert_refused(tmp_path, "gains privileges", "--", program, 1)


@pytest.mark.parametrize(
    ("options", "variables", "words"),
    [
        ((), {"PATH": "/nowhere", "CC": ""}, "needs a C compiler"),
        ((), {"CC": "absent-gcc -O2"}, "CC is absent-gcc"),
        ((), {"CC": "gcc -nostdinc"}, "could not build"),
        (("--no-extensions",), {}, "--no-extensions"),
        (("--format", "llvm"), {}, "--format"),
        (("--counts", "counts"), {}, "add -o"),
        (("--cold-lifetime", "nan"), {}, "seconds"),
    ],
)
def test_what_cannot_work_is_refused_before_the_program_runs(tmp_path, options, variables, words):
    assert_refused(tmp_path, words, *options, "--", "/bin/echo", "ran", **variables)


def test_the_cache_is_private_and_keyed_by_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = build_shim()
    inode = first.stat().st_ino
    assert build_shim().stat().st_ino == inode
    monkeypatch.setenv("CC", f"{require_tool('clang-19')} -Wall -Werror")
    assert sorted([first, build_shim()]) == sorted((tmp_path / "autofdo-py/shim").iterdir())
    assert stat.S_IMODE(first.parent.stat().st_mode) == 0o700
    assert memprof(tmp_path, "--", build("lives.c"), "spread").returncode == 0
    assert "after_exec" in sites(tmp_path / "fbdata.afdo")


@pytest.mark.parametrize(("name", "mode"), [("my cache: $LIB", 0o700), ("open", 0o777)])
def test_a_cache_that_will_not_do_is_passed_over(tmp_path, name, mode):
    cache = tmp_path / name / "autofdo-py/shim"
    cache.mkdir(parents=True)
    cache.chmod(mode)
    variables = {"XDG_CACHE_HOME": str(tmp_path / name), "TMPDIR": str(tmp_path)}
    assert memprof(tmp_path, "--", build("lives.c"), "plain", **variables).returncode == 0
    assert not any(cache.iterdir())
    assert len([*tmp_path.glob("autofdo-py-*/*.so")]) == 1
