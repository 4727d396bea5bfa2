"""`run` on real processes, with timer samples."""

import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from autofdo_py import read_recordings
from tests.end_to_end.judges import calls_in, function_names, optimized_step
from tests.support.tools import OLD_PROFILE, autofdo, require_tool, run

pytestmark = pytest.mark.usefixtures("live_sampling")

RUN = "run", "--frequency", 5000
SPINNERS = {"in_main", "in_thread", "in_child"}

# Root's Python may be unreadable to others, so a first run loads the modules.
AS_ORDINARY_USER = """
import ctypes, os, sys
from autofdo_py.cli import main

if os.getuid() == 0:
    main(sys.argv[1:])
    os.unlink("fbdata.afdo")
    os.setgroups([])
    os.setgid(65534)
    os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as after any exec
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def library(compiled):
    return compiled("spin.c", "-shared", "-fPIC", name="libspin.so")


@pytest.fixture(scope="module")
def tasks(compiled, library):
    return compiled("tasks.c", library, "-pthread")


def test_an_ordinary_user_gets_a_profile_that_gcc_uses(compiled):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o777)
        shutil.copy(compiled("known.c"), folder / "app")
        command = *RUN, "--", "./app", 100_000_000
        run(sys.executable, "-c", AS_ORDINARY_USER, *command, cwd=folder)
        profile = folder / "fbdata.afdo"
        assert profile.stat().st_uid == (os.getuid() or 65534)
        step = optimized_step(require_tool("gcc"), profile, folder)
    # The two arms in `step` are too quick for the timer of some processors to tell apart.
    calls = calls_in(step)
    assert "(hot)" in step.splitlines()[0]
    assert calls["often"] + calls["seldom"] > 100_000


def test_threads_children_and_a_library_are_found_behind_a_wrapper(tasks, library, tmp_path):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f"#!/bin/sh\ncat\n'{tasks}' 7\nexit $?\n")
    wrapper.chmod(0o755)
    done = autofdo(*RUN, "--", wrapper, input="from stdin\n", cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (7, "from stdin\nto stdout\n")
    assert done.stderr.startswith("to stderr\n")
    (listed,) = re.findall(r"functions of (.*)", done.stderr)
    assert set(listed.split(", ")) == {str(tasks), str(library)}
    assert function_names(tmp_path / "fbdata.afdo") >= SPINNERS | {"in_library"}


def test_a_named_binary_is_the_only_one_profiled(tasks, library, tmp_path):
    autofdo(*RUN, "-b", library, "-o", tmp_path / "out", "--", tasks)
    names = function_names(tmp_path / "out")
    assert "in_library" in names
    assert not names & SPINNERS


def test_a_folder_gets_a_profile_for_each_binary(tasks, tmp_path):
    autofdo(*RUN, "-o", f"{tmp_path}/", "--", tasks)
    assert function_names(tmp_path / "app.afdo") & {"in_main", "in_library"} == {"in_main"}
    assert "in_library" in function_names(tmp_path / "libspin.so.afdo")


def test_a_fatal_signal_gives_the_shell_status_and_still_a_profile(tasks, tmp_path):
    done = autofdo(*RUN, "--", "sh", "-c", f"'{tasks}'; kill $$", cwd=tmp_path, check=False)
    assert done.returncode == 143
    assert function_names(tmp_path / "fbdata.afdo") >= SPINNERS


@pytest.mark.parametrize(
    "options",
    [
        ["-b", "absent"],
        ["-o", "absent/profile"],
        ["--gcc", "9"],
        ["--frequency", "0"],
        ["--frequency", "1000000000"],
        ["--no-such-option"],
    ],
    ids=" ".join,
)
def test_our_own_failure_gives_125_before_the_command_runs(options, tmp_path):
    done = autofdo("run", *options, "--", "touch", "ran", cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (125, "")
    assert re.fullmatch(r"autofdo-py: error: .*\n", done.stderr)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("command", "status"), [("true", 125), ("false", 1), ("./absent", 127)])
def test_without_samples_the_old_profile_stays(command, status, tmp_path):
    (tmp_path / "fbdata.afdo").write_bytes(OLD_PROFILE)
    done = autofdo(*RUN, "--", command, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (status, "")
    assert "error: " in done.stderr
    assert (tmp_path / "fbdata.afdo").read_bytes() == OLD_PROFILE


def test_a_program_without_debug_information_is_told_the_remedy(compiled, tmp_path):
    program = compiled("known.c", "-g0")
    done = autofdo(*RUN, "--", program, 10_000_000, cwd=tmp_path, check=False)
    assert done.returncode == 125
    assert re.search(r"debug information.* -g\b", done.stderr)


@pytest.mark.parametrize(
    ("option", "output", "old"),
    [("-o", "out", "out"), ("-o", "./", "app.afdo"), ("--counts", "out", "out")],
)
def test_a_program_that_fails_replaces_no_earlier_output(tasks, tmp_path, option, output, old):
    command = *RUN, option, output, "--", tasks, 1
    assert autofdo(*command, cwd=tmp_path, check=False).returncode == 1
    first = (tmp_path / old).read_bytes()
    done = autofdo(*command, cwd=tmp_path, check=False)
    assert (done.returncode, (tmp_path / old).read_bytes()) == (1, first)
    assert "failed with status 1" in done.stderr
    (saved,) = re.findall(r"saved in (\S+);", done.stderr)
    assert read_recordings([tmp_path / saved]).samples.total() > 100


def test_a_daemon_is_named_with_the_command_that_samples_it(tasks, tmp_path):
    script = f"'{tasks}'; (setsid sleep 60 </dev/null >/dev/null 2>&1 & echo $! >pid)"
    done = autofdo(*RUN, "--counts", "counts", "--", "sh", "-c", script, cwd=tmp_path)
    pid = int((tmp_path / "pid").read_text())
    os.kill(pid, signal.SIGKILL)
    assert f"`autofdo-py attach {pid}`" in done.stderr
    assert read_recordings([tmp_path / "counts"]).missed_share == 1
