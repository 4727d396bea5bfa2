"""Collecting from real programs: what is counted, and that they behave as before."""

import os
import platform
import subprocess
import sys

import pytest

from tests.memprof.collecting import build, by_function, collect, dhat_errors, ledger_errors
from tests.support.tools import AUTOFDO, FIXTURES, require_tool, run, unavailable

pytestmark = pytest.mark.usefixtures("live_sampling")

JEMALLOC, TCMALLOC = "libjemalloc.so.2", "libtcmalloc_minimal.so.4"


def library(name):
    path = run(require_tool("gcc"), f"-print-file-name={name}").stdout.strip()
    return os.path.normpath(path) if path != name else unavailable(f"{name} is missing")


def counts(collected):
    return {name: each["alloc_count"] for name, each in by_function(collected.memory).items()}


@pytest.mark.parametrize(
    ("flags", "linked", "preloaded"),
    [
        ((), None, None),
        (("-DOWN_OPERATORS",), None, None),
        (("-static-libstdc++", "-no-pie"), None, None),
        ((), None, JEMALLOC),
        ((), None, TCMALLOC),
        ((), JEMALLOC, None),
        ((), TCMALLOC, None),
    ],
    ids=str,
)
def test_every_call_is_counted_once_and_behaves_as_before(flags, linked, preloaded, monkeypatch):
    if linked:
        flags = "-Wl,--no-as-needed", library(linked)
    program = build("every_call.cc", "-w", *flags)
    if preloaded:
        monkeypatch.setenv("LD_PRELOAD", library(preloaded))
    expected = run(program, close_fds=False).stdout
    collected, printed = collect(program)
    assert (collected.run.exit_status, printed) == (0, expected)
    assert (linked or preloaded or "libc.so") in printed
    assert "bad_alloc" in printed

    sites = by_function(collected.memory)
    sites["by_posix_memalign"] = sites.pop("with_posix_memalign")
    names = [line.split()[0] for line in printed.splitlines() if line.startswith("by_")]
    assert len(names) == 20
    for name in names:
        assert (sites[name]["alloc_count"], sites[name]["total_size"]) == (1, 1024), name
        assert sites[name]["max_lifetime"] + 299 <= sites["survivor"]["max_lifetime"], name
    assert sites["survivor"]["total_size"] == 1024


def test_threads_handlers_children_and_exec_are_followed_behind_a_wrapper(tmp_path):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f"#!/bin/sh\ncd /\nexec '{build('lives.c')}' spread\n")
    wrapper.chmod(0o755)
    found = counts(collect(wrapper)[0])
    sites = "in_thread", "in_handler", "in_child", "after_exec"
    assert [found[site] for site in sites] == [1, 1, 1, 1]


def test_a_frame_of_changing_size_keeps_its_callers():
    memory = collect(build("lives.c"), "plain")[0].memory
    [(stack, statistics)] = memory.contexts.items()
    names = [memory.name_of(frame.guid) for frame in stack]
    assert (names, statistics["alloc_count"]) == (["at_start", "below_alloca", "main"], 100)


def test_forking_while_other_threads_allocate_does_not_hang():
    collected, _ = collect(build("lives.c"), "crowd")
    assert collected.run.exit_status == 0
    assert counts(collected)["in_child"] == 50


def test_cxx_plugins_of_a_c_program_are_told_apart_at_one_address():
    plugins = [build("plugin.cc", "-shared", "-fPIC", f"-DSITE={name}") for name in ("one", "two")]
    collected, _ = collect(build("lives.c"), "load", *plugins, plugins[1], plugins[0], plugins[1])
    assert collected.run.exit_status == 0
    assert (counts(collected)["one"], counts(collected)["two"]) == (2, 3)


def plugins(*names):
    """`plain` uses the C++ library's operators. The others have their own."""
    sources = {
        "plain": ["plugin.cc"],
        "own": ["own_new.cc"],
        "inlined": ["own_new.cc", "-w", "-DINLINE_DELETE"],
    }
    return [build(*sources[name], "-shared", "-fPIC", f"-DSITE={name}") for name in names]


def early_loader(*flags):
    loader = build("early_loader.c", "-shared", "-fPIC")
    return build("early_loader.c", "-DPROGRAM", *flags, "-Wl,--no-as-needed", loader)


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("names", [("plain", "own", "inlined"), ("inlined", "own")], ids=str)
def test_each_plugin_keeps_its_own_operator_new(names, is_early):
    host = [early_loader()] if is_early else [build("lives.c"), "load"]
    command = *host, *plugins(*names)
    collected, printed = collect(*command)
    assert (collected.run.exit_status, printed) == (0, run(*command).stdout)
    assert printed == "80 bytes live\n" * 2
    assert [counts(collected)[name] for name in names] == [1] * len(names)


def test_a_plugin_that_is_loaded_before_the_shim_is_called_still_runs():
    collected, _ = collect(early_loader("-DOWN_MALLOC"), *plugins("plain"))
    assert collected.run.exit_status == 0


def test_a_thread_needs_next_to_no_more_stack():
    program = build("stack_use.c", "-Wl,-z,now")  # lazy binding's kilobytes would hide ours
    collected, printed = collect(program)
    assert counts(collected)["in_thread"] == 3
    assert int(printed) - int(run(program).stdout) <= 512


def test_the_program_outlives_a_killed_profiler(tmp_path):
    command = *AUTOFDO, "run", "--memprof", "--", build("lives.c"), "orphan"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, bufsize=0, **pipes) as profiler:
        assert profiler.stdout.readline() == b"ready\n"
        profiler.kill()
        profiler.wait()
        assert profiler.communicate(b"\n", timeout=60) == (b"finished\n", b"")


@pytest.mark.parametrize("arguments", [(20_000,), (2_000_000,), (1_000_000, 500)], ids=str)
def test_totals_are_within_five_percent_of_the_truth(arguments):
    collected, printed = collect(build("ledger.c"), *arguments)
    errors = ledger_errors(collected.memory, printed)
    assert len(errors) >= 4
    assert max(abs(error) for pair in errors.values() for error in pair) < 0.05


@pytest.mark.skipif(platform.machine() != "x86_64", reason="frame sizes are learnt only on x86")
@pytest.mark.parametrize("frames", ["-fomit-frame-pointer", "-fno-omit-frame-pointer"])
def test_the_callers_of_a_wrapper_are_sampled_apart(frames):
    collected, printed = collect(build("ledger.c", frames), 2_000_000)
    errors = ledger_errors(collected.memory, printed)
    assert max(abs(error) for pair in errors.values() for error in pair) < 0.01


def test_totals_are_within_five_percent_of_dhat(tmp_path):
    log, tally = tmp_path / "log.json", tmp_path / "tally"
    log.write_text(run(sys.executable, FIXTURES / "demo/logs.py", "requests", 10_000).stdout)
    flags = "-O2", "-g", "-fno-optimize-sibling-calls"
    run(require_tool("gcc"), *flags, *FIXTURES.glob("demo/*.c"), "-o", tally)
    command = tally, log, "path", "seconds"
    errors = dhat_errors(collect(*command)[0].memory, *command)
    assert len(errors) >= 3
    assert max(map(abs, errors.values())) < 0.05


def test_the_profile_of_code_has_neither_the_shim_nor_the_samples_of_data():
    counts = collect(build("churn.cc"), "malloc", 10_000_000, source="timer")[0].run.counts
    assert [event.name for event in counts.samples] == ["cpu-clock"]
    assert not [module for module, _ in counts.modules if "shim" in module.path]
    placed = sum(each.samples for each in counts.modules.values())
    assert counts.samples.total() == placed + counts.anonymous + counts.unmapped
