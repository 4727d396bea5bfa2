"""What `optimize` leaves behind after a failure or a signal."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.optimize.optimizing import (
    IS_GCDA_BUILD,
    IS_OPTIMIZED,
    IS_SECOND_BUILD,
    arguments,
    check_baseline_is_in_place,
    failure,
)
from tests.support.tools import (
    AUTOFDO,
)


@pytest.mark.parametrize(
    ("commands", "cause"),
    [
        ({"build": "rm app; seq 1000; exit 3"}, "the build exited with 3"),
        ({"command": "seq 1000 >&2; ./app 3"}, "the profiled run exited with 3"),
    ],
)
def test_an_early_failure_shows_its_last_lines_and_restores_the_old_binary(
    project, commands, cause
):
    (project / "app").write_text("old")
    os.utime(project / "app", (1000, 1000))
    message = failure(**commands)
    assert cause in message
    assert "| 1000\n" in message
    assert "| 900\n" not in message
    assert (project / "app").read_text() == "old"
    assert (project / "app").stat().st_mtime == 1000


def test_a_restored_binary_keeps_its_owner_group_and_mode(project):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    (folder := project / "out").mkdir()
    (app := folder / "app").write_text("old")
    for path in (folder, app):
        os.chown(path, 1234, 5678)
        path.chmod(0o6750)
    failure(build="rm -r out; exit 1", binary="out/app")
    for status in (folder.stat(), app.stat()):
        assert (status.st_uid, status.st_gid, status.st_mode & 0o7777) == (1234, 5678, 0o6750)


def test_a_binary_that_the_build_did_not_touch_is_not_replaced(project):
    (project / "app").write_text("old")
    (project / "link").hardlink_to("app")
    failure(build="false")
    assert (project / "app").samefile("link")


@pytest.mark.usefixtures("both_routes")
def test_failed_rebuilds_leave_the_baseline(project):
    build = f"if {IS_SECOND_BUILD} || {IS_GCDA_BUILD}; then rm -f app; exit 1; fi; make -B"
    message = failure(build=build)
    assert "error: the afdo build exited with 1" in message
    assert "left out the" not in message
    check_baseline_is_in_place(project)


def test_an_optimised_build_that_fails_is_not_left_in_place(project):
    message = failure("--benchmark", f"! {IS_OPTIMIZED}")
    assert "the timed run of the afdo build exited with 1" in message
    check_baseline_is_in_place(project)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_rebuild_is_stopped_and_leaves_the_baseline(project, number):
    stall = "echo broken >app; sleep 60 & echo $! >new; mv new stalled; wait"
    build = f"if {IS_SECOND_BUILD}; then {stall}; fi; make -B"
    with start(arguments(build=build), until=project / "stalled") as process:
        sleeper = psutil.Process(int((project / "stalled").read_text()))
        process.send_signal(number)
    assert process.returncode == 128 + number
    check_has_ended(sleeper)
    check_baseline_is_in_place(project)


SERVER = """
import os, signal, time
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
with open("new", "w") as file:
    file.write(str(os.getpid()))
os.rename("new", "started")
while not (stops and os.path.exists("may-stop")):
    open("stopping" if stops else "serving", "w").close()
    time.sleep(0.01)
with open("stops", "w") as file:
    file.write(str(len(stops)))
"""


@pytest.mark.parametrize(
    ("send", "number", "command"),
    [
        (os.kill, signal.SIGTERM, "{}; true"),
        (os.killpg, signal.SIGTERM, "{}; true"),
        (os.kill, signal.SIGHUP, "({} &); sleep 60"),
        (os.kill, signal.SIGUSR1, "setsid {}; true"),
    ],
)
def test_a_signal_ends_the_whole_workload_with_one_sigterm(project, send, number, command):
    (project / "server.py").write_text(SERVER)
    (project / "app").write_text("old")
    command = command.format(f"{sys.executable} server.py")
    with start(arguments(command=command), project / "started") as process:
        server = psutil.Process(int((project / "started").read_text()))
        send(process.pid, number)
        while process.poll() is None and not (project / "stopping").exists():
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)  # an impatient user must not cut the cleaning up short
        (project / "may-stop").touch()
    check_has_ended(server)
    assert process.returncode == 128 + number
    assert (project / "stops").read_text() == "1"
    assert (project / "app").read_text() == "old"


def test_a_failed_command_leaves_nothing_running(project):
    failure(command="sleep 60 & echo $! >pid; false")
    with suppress(psutil.NoSuchProcess):
        check_has_ended(psutil.Process(int((project / "pid").read_text())))


def check_has_ended(process):
    with suppress(psutil.NoSuchProcess):
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            process.kill()
            pytest.fail("the process was left running")


def test_ctrl_c_ends_the_profiling_even_if_the_program_ignores_it(project):
    command = "(trap '' INT; touch started; sleep 1)"
    with start(arguments("--time-limit", 20, command=command), project / "started") as process:
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 130
    check_baseline_is_in_place(project)


def start(words, until):
    process = subprocess.Popen(
        [*AUTOFDO, *map(str, words)],
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    while not until.exists():
        assert process.poll() is None
        time.sleep(0.02)
    return process
