"""`optimize` with real builds. No test depends on how fast the compiled code is."""

import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from autofdo_py import AutofdoError, optimize_program
from autofdo_py.backends.build_flags import GCDA_RELEASES, gcc_release
from autofdo_py.cli import main
from autofdo_py.optimize import procedure, runs
from tests.end_to_end.judges import function_names
from tests.support.tools import (
    AUTOFDO,
    FIXTURES,
    OLD_PROFILE,
    autofdo,
    require_tool,
    run,
    unavailable,
)

pytestmark = pytest.mark.usefixtures("live_sampling")

MAKEFILE = """
app: tasks.o spin.o ; $(CC) -pthread $^ -o $@
split: tasks.o libspin.so ; $(CC) -pthread tasks.o ./libspin.so -o $@
libspin.so: spin.c ; $(CC) $(CFLAGS) -shared -fPIC $< -o $@.1 && ln -sf $@.1 $@
"""
QUICK = "--samples", 200, "--rounds", 3, "--benchmark", "true"
IS_SECOND_BUILD = 'echo "$CFLAGS" | grep -q fauto-profile'
IS_GCDA_BUILD = 'echo "$CFLAGS" | grep -q -e -wrapper'
MARKS = {"afdo": "fauto-profile", "gcda": "fprofile-use"}  # GCC records its flags in the binary
IS_OPTIMIZED = "grep -q fauto-profile app"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    require_tool("make")
    for name in ("tasks.c", "spin.c", "spin.h"):
        shutil.copy(FIXTURES / "programs" / name, tmp_path)
    (tmp_path / "Makefile").write_text(MAKEFILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", require_tool("gcc"))
    for name in ("CFLAGS", "CXXFLAGS", "MAKEFLAGS"):
        monkeypatch.delenv(name, raising=False)
    # The gcda route takes seconds and needs the cache, so only the tests that ask for it have it.
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    return tmp_path


@pytest.fixture
def both_routes(project, monkeypatch):
    if gcc_release(os.environ["CC"]) not in GCDA_RELEASES:
        unavailable("the default GCC has no gcda route")
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))


def pretend_times(monkeypatch, **seconds):
    """Have each route's build take so long in each round, and the baseline one second."""
    times = {
        via: (runs.Comparison((1.0,) * len(each), tuple(each), len(seconds)),) * 2
        for via, each in seconds.items()
    }
    monkeypatch.setattr(runs, "compare", lambda *_: times)


def arguments(*options, build="make -B", command="./app", binary="app"):
    return "optimize", "--build", build, "--run", command, "-b", binary, *QUICK, *options


def optimize(*options, **commands):
    return autofdo(*arguments(*options, **commands))


def failure(*options, **commands):
    done = autofdo(*arguments(*options, **commands), check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "Traceback" not in done.stderr
    return done.stderr


def routes_in(binary):
    return {via for via, mark in MARKS.items() if mark.encode() in binary.read_bytes()}


def has_profile(binary):
    return bool(routes_in(binary))


def check_baseline_is_in_place(project):
    assert not has_profile(project / "app")
    assert run("./app").stdout == "to stdout\n"
    assert not list(project.glob(".autofdo*"))


def test_each_build_is_timed_in_turn_and_only_the_result_is_printed(project):
    benchmark = f"echo noise; if {IS_OPTIMIZED}; then echo B; else echo A; fi >>order"
    done = optimize("--benchmark", benchmark, "--rounds", 4)
    assert "".join((project / "order").read_text().split()) == "AB" + "ABBAABBA"
    header, elapsed, cpu, route, verdict = done.stdout.splitlines()
    assert "95% interval" in header
    assert re.search(r"[-+][\d.]+% to [-+][\d.]+% +elapsed$", elapsed)
    assert cpu.endswith("CPU")
    assert "afdo route" in route
    assert done.stderr.count("left out the gcda route: cannot write to") == 1
    assert "faster" in verdict
    assert has_profile(project / "app") == ("optimised build is in place" in verdict)
    assert all(line.startswith("autofdo-py: ") for line in done.stderr.splitlines())
    assert "in_thread" in function_names(project / "fbdata.afdo")


@pytest.mark.parametrize(
    ("factors", "verdict", "keeps_profile"),
    [
        ([0.8, 0.8, 0.8], "25.0% faster over 3 rounds", True),
        ([0.7, 1.2, 0.9], "Not measurably faster", True),
        ([1.25, 1.25, 1.25], "Not faster: 20.0% slower", False),
    ],
)
def test_the_verdict_follows_the_interval(
    project, monkeypatch, capsys, factors, verdict, keeps_profile
):
    pretend_times(monkeypatch, afdo=factors)
    (project / "fbdata.afdo").write_bytes(OLD_PROFILE)
    assert main(list(map(str, arguments()))) == 0
    printed, said = capsys.readouterr()
    assert verdict in printed
    assert has_profile(project / "app") == keeps_profile
    if keeps_profile:
        assert "in_thread" in function_names(project / "fbdata.afdo")
        assert "wrote fbdata.afdo" in said
    else:
        check_old_profile_is_kept(project, said)


@pytest.mark.usefixtures("both_routes")
def test_three_builds_share_the_rounds_and_none_is_relinked(project):
    benchmark = "make --question app && echo $(grep -aoE 'fauto-profile|fprofile-use' app | uniq)"
    result = optimize_program(
        "make -B", "./app", ["app"], benchmark=f"{benchmark} >>order", samples=500, rounds=3
    )
    letters = {"": "A", MARKS["afdo"]: "B", MARKS["gcda"]: "C"}
    order = "".join(letters[mark] for mark in (project / "order").read_text().splitlines())
    assert order == "ABC" + "ABCBCACAB"
    assert result.routes["afdo"].baseline == result.routes["gcda"].baseline
    assert result.elapsed is result.routes[result.via]
    assert result.elapsed.candidates == result.cpu.speed_up.candidates == 2
    with pytest.raises(AutofdoError, match="still has code compiled with -fprofile-use"):
        optimize_program("rm app; make", "./app", ["app"])


@pytest.mark.usefixtures("both_routes")
@pytest.mark.parametrize(
    ("afdo", "gcda", "winner"), [(0.8, 0.9, "afdo"), (1.1, 0.8, "gcda"), (1.2, 1.1, None)]
)
def test_the_fastest_build_is_left_with_the_flags_that_make_it(
    project, monkeypatch, capsys, afdo, gcda, winner
):
    pretend_times(monkeypatch, afdo=[afdo] * 3, gcda=[gcda] * 3)
    assert main(list(map(str, arguments("--samples", 500, "-o", "a profile")))) == 0
    assert routes_in(project / "app") == {winner} - {None}
    printed = capsys.readouterr().out
    advice = re.search(r"\$\(autofdo-py (.*)\)", printed)
    assert bool(advice) == bool(winner)
    if advice:
        assert "25.0% faster" in printed
        assert main(shlex.split(advice[1])) == 0
        run("make", "-B", f"CFLAGS=-O2 -g {capsys.readouterr().out.strip()}")
        assert routes_in(project / "app") == {winner}


def test_the_best_of_two_equal_builds_gets_an_honest_interval():
    noise = random.Random(1)

    def is_called_faster():
        baseline, *builds = (
            tuple(noise.lognormvariate(0, spread) for _ in range(5)) for spread in (0.01, 0.1, 0.1)
        )
        each = (runs.Comparison(baseline, build, candidates=2) for build in builds)
        return max(each, key=lambda times: times.speed_up.change).interval[0] > 0

    # One tail of a 95% interval is 2.5%. Plain intervals would give nearly twice that.
    assert 0.015 < sum(is_called_faster() for _ in range(4000)) / 4000 < 0.03


@pytest.mark.usefixtures("both_routes")
@pytest.mark.parametrize(
    ("condition", "failing", "working"),
    [(IS_SECOND_BUILD, "afdo", "gcda"), (IS_GCDA_BUILD, "gcda", "afdo")],
)
def test_a_route_whose_build_fails_is_left_out(project, condition, failing, working):
    build = f"rm -f app *.o; if {condition}; then gcc absent.c; exit 1; fi; make"
    benchmark = f"make --question app && ! grep -q {MARKS[failing]} app"
    done = optimize("--samples", 500, "--benchmark", benchmark, build=build)
    (message,) = re.findall("left out the .*", done.stderr)
    assert re.search(rf"{failing} route: .* exited with 1.*error: absent.c", message)
    assert f"{working} route" in done.stdout
    assert f"{failing} route" not in done.stdout


@pytest.mark.usefixtures("both_routes")
@pytest.mark.parametrize(
    ("instead", "cause"),
    [
        ("rm app; make", "still has code compiled with -fauto-profile"),
        ("make -B CFLAGS='-O2 -g'", "no source file of app"),
    ],
)
def test_a_build_that_ignores_the_wrapper_is_not_timed(instead, cause):
    done = optimize(build=f"if {IS_GCDA_BUILD}; then {instead}; else make -B; fi")
    assert re.search(f"left out the gcda route: .*{cause}", done.stderr)
    assert "gcda route" not in done.stdout


@pytest.mark.usefixtures("both_routes")
def test_a_release_without_the_gcda_route_is_built_once_with_the_profile(monkeypatch):
    monkeypatch.setattr(procedure, "GCDA_RELEASES", range(0))
    said = []
    result = optimize_program(
        "make -B", "./app", ["app"], benchmark="true", samples=200, rounds=3, announce=said.append
    )
    assert (result.via, [*result.routes], result.elapsed.candidates) == ("afdo", ["afdo"], 1)
    assert not any("gcda route" in message for message in said)


def check_old_profile_is_kept(project, said):
    assert (project / "fbdata.afdo").read_bytes() == OLD_PROFILE
    assert "in_thread" in function_names(Path(re.search(r"the new profile is in (.*)", said)[1]))


def test_the_old_profile_stays_in_place_until_the_verdict(project):
    (project / "fbdata.afdo").write_bytes(OLD_PROFILE)
    build = f"if {IS_SECOND_BUILD}; then cp fbdata.afdo meanwhile; exit 1; fi; make -B"
    check_old_profile_is_kept(project, failure(build=build))
    assert (project / "meanwhile").read_bytes() == OLD_PROFILE


def test_flags_that_a_build_remembers_lead_to_the_accepted_profile(project, monkeypatch):
    pretend_times(monkeypatch, afdo=[0.5] * 3)
    (output := project / "fbdata.afdo").write_bytes(OLD_PROFILE)
    optimize_program('echo "$CFLAGS" >flags; make -B', "./app", ["app"], samples=200)
    assert output.samefile((project / "flags").read_text().strip().partition("profile=")[2])
    output.write_bytes(OLD_PROFILE)
    check_old_profile_is_kept(project, failure("--benchmark", "false"))


def test_the_users_flags_are_kept(project, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O3 -Wall")
    monkeypatch.setenv("CXXFLAGS", "-std=c++17")
    optimize(build='echo "$CFLAGS|$CXXFLAGS" >>flags; make -B')
    flag = f"-fauto-profile={project}/fbdata.afdo"
    assert (project / "flags").read_text().splitlines() == [
        "-O3 -Wall -g|-O2 -std=c++17 -g",
        f"-O3 -Wall -g {flag}|-O2 -std=c++17 -g {flag}",
    ]


@pytest.mark.usefixtures("both_routes")
def test_a_program_and_its_library_are_switched_together(project):
    benchmark = "echo $(grep -lE 'fauto-profile|fprofile-use' split libspin.so | wc -l) >>seen"
    options = "-b", "libspin.so", "--benchmark", benchmark, "-o", "a profile"
    done = optimize(*options, build="make -B split", command="./split", binary="split")
    assert "timing the 3 builds" in done.stderr
    assert set((project / "seen").read_text().split()) == {"0", "2"}
    assert (project / "libspin.so").is_symlink()
    assert function_names(project / "a profile") >= {"in_main", "in_library"}


def test_the_run_is_repeated_until_there_are_enough_samples(project):
    done = optimize("--samples", 5000, "--pmu", "timer", command="./app; echo >>runs")
    assert int(re.search(r"from ([\d,]+) ", done.stderr)[1].replace(",", "")) >= 5000
    assert len((project / "runs").read_text()) > 1


def test_the_time_limit_ends_the_repeats(project):
    optimize("--samples", 10**9, "--time-limit", 1, command="./app; sleep 1; echo >>runs")
    assert (project / "runs").read_text() == "\n"


def test_a_run_through_make_does_not_relink_the_baseline():
    optimize("--benchmark", "make --question app")


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        ("make", "left app as it was"),
        ("rm -f app; make", "did not reach the compiler"),
        ("make -B CFLAGS='-O2 -g'", "did not reach the compiler"),
        (
            "gcc -O2 -g -flto -c tasks.c spin.c; gcc $CFLAGS -flto -pthread tasks.o spin.o -o app",
            "did not reach the compiler",
        ),
        ("make -B CFLAGS='-O2 -g -gno-record-gcc-switches'", "did not reach the compiler"),
    ],
)
@pytest.mark.usefixtures("both_routes")
def test_a_rebuild_that_ignores_the_profile_is_refused(project, build, cause):
    message = failure(build=build)
    assert cause in message
    assert "make -B" in message.splitlines()[-1]
    check_baseline_is_in_place(project)


@pytest.mark.parametrize("flags", ["", "-flto"])
@pytest.mark.usefixtures("both_routes")
def test_a_partial_rebuild_is_pointed_out(monkeypatch, flags):
    monkeypatch.setenv("CFLAGS", flags)
    said = optimize(build="touch spin.c; make").stderr
    assert said.count("only 1 of the 2 source files") == 1
    assert "timing the 3 builds" in said


def test_objects_from_an_earlier_optimisation_are_no_baseline():
    optimize()  # whichever binary it leaves, the objects are those of the second build
    assert "still has code compiled with" in failure(build="rm app; make")


@pytest.mark.parametrize(
    ("commands", "cause"),
    [
        ({"build": "make -B CFLAGS=-O2"}, "no debug information"),
        ({"binary": "absent"}, "made no file absent"),
        ({"binary": "spin.o"}, "object file"),
        ({"command": "cp app copy; ./copy"}, "no samples in app"),
        ({"command": "make -B; ./app"}, "changed the binary"),
    ],
)
def test_commands_that_miss_the_binary(commands, cause):
    assert cause in failure(**commands)


@pytest.mark.parametrize("options", [("--rounds", 2), ("-o", "folder/"), ("-o", "absent/x")])
def test_bad_options_are_refused_before_building(project, options):
    failure(*options)
    assert not (project / "app").exists()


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
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # background jobs ignore it
    )
    while not until.exists():
        assert process.poll() is None
        time.sleep(0.02)
    return process


def test_an_output_that_cannot_be_looked_at_is_refused():
    with pytest.raises(AutofdoError, match="File name too long"):
        optimize_program("true", "true", ["app"], output="x" * 300)


@pytest.mark.parametrize("options", [(), ("--no-extensions",)])
def test_run_offers_flags_only_for_a_file_with_measured_counts(options):
    run("make", "CFLAGS=-O2 -g")
    said = autofdo("run", "--gcc", 12, "--allow-thin", *options, "--", "./app").stderr
    assert ("$(autofdo-py flags " in said) == (not options)
    assert "-fauto-profile=" in said
