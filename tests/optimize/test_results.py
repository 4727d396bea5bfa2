"""`optimize` with real builds. No test depends on how fast the compiled code is."""

import json
import random
import re
import shlex

import pytest

from autofdo_py import AutofdoError, SamplingError, check_profile, optimize_program
from autofdo_py.cli import main
from autofdo_py.optimize import procedure, runs, shell
from tests.end_to_end.judges import function_names
from tests.optimize.optimizing import (
    IS_GCDA_BUILD,
    IS_OPTIMIZED,
    IS_SECOND_BUILD,
    MARKS,
    arguments,
    check_old_profile_is_kept,
    failure,
    has_profile,
    optimize,
    pretend_times,
    routes_in,
)
from tests.support.tools import (
    EXAMPLE_BINARY,
    EXAMPLE_RECORDING,
    OLD_PROFILE,
    autofdo,
    run,
)


def test_each_build_is_timed_in_turn_and_only_the_result_is_printed(project):
    benchmark = f"echo noise; if {IS_OPTIMIZED}; then echo B; else echo A; fi >>order"
    done = optimize("--benchmark", benchmark, "--rounds", 4)
    assert "".join((project / "order").read_text().split()) == "A" + "AB" + "ABBAABBA"
    header, elapsed, cpu, _flags, route, verdict = done.stdout.splitlines()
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
    assert order == "A" + "ABC" + "ABCBCACAB"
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
    assert check_profile(output, ["app"]).verdict == "good"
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
@pytest.mark.parametrize("named", [("-b", "libspin.so"), ()], ids=["named", "found"])
def test_a_program_and_its_library_are_switched_together(project, named):
    benchmark = "echo $(grep -lE 'fauto-profile|fprofile-use' split libspin.so | wc -l) >>seen"
    options = *named, "--benchmark", benchmark, "-o", "a profile"
    done = optimize(*options, build="make -B split", command="./split", binary="split")
    assert "timing the 3 builds" in done.stderr
    assert set((project / "seen").read_text().split()) == {"0", "2"}
    assert (project / "libspin.so").is_symlink()
    assert function_names(project / "a profile") >= {"in_main", "in_library"}


def test_a_library_that_the_build_does_not_make_is_left_alone(project):
    run("make", "split", "CFLAGS=-O2 -g")
    before = (project / "libspin.so").stat().st_ctime_ns
    optimize(
        build="rm split tasks.o && make -o libspin.so split", command="./split", binary="split"
    )
    assert (project / "libspin.so").stat().st_ctime_ns == before
    assert "in_library" not in function_names(project / "fbdata.afdo")


def test_the_run_is_repeated_until_there_are_enough_samples(project):
    done = optimize("--samples", 5000, "--pmu", "timer", command="./app; echo >>runs")
    assert int(re.search(r"from ([\d,]+) ", done.stderr)[1].replace(",", "")) >= 5000
    assert len((project / "runs").read_text()) > 1


def test_the_time_limit_ends_the_repeats(project):
    optimize("--samples", 10**9, "--time-limit", 1, command="./app; sleep 1; echo >>runs")
    assert (project / "runs").read_text() == "\n"


def test_a_run_through_make_does_not_relink_the_baseline():
    optimize("--benchmark", "make --question app")


@pytest.mark.parametrize("options", [("--rounds", 2), ("-o", "folder/"), ("-o", "absent/x")])
def test_bad_options_are_refused_before_building(project, options):
    failure(*options)
    assert not (project / "app").exists()


def test_an_output_that_cannot_be_looked_at_is_refused():
    with pytest.raises(AutofdoError, match="File name too long"):
        optimize_program("true", "true", ["app"], output="x" * 300)


@pytest.mark.parametrize("options", [(), ("--no-extensions",)])
def test_run_offers_flags_only_for_a_file_with_measured_counts(options):
    run("make", "CFLAGS=-O2 -g")
    said = autofdo("run", "--gcc", 12, "--allow-thin", *options, "--", "./app").stderr
    assert ("$(autofdo-py flags " in said) == (not options)
    assert "-fauto-profile=" in said


def test_the_flags_are_those_that_gcc_recorded(monkeypatch, capsys):
    pretend_times(monkeypatch, afdo=[0.8] * 3)
    assert main(list(map(str, arguments(build='make -B CFLAGS="$CFLAGS -O3 -fno-plt"')))) == 0
    assert re.search(r"baseline was compiled with .*-O3.* -fno-plt", capsys.readouterr().out)


@pytest.mark.usefixtures("both_routes")
@pytest.mark.parametrize(("seconds", "in_place"), [(0.8, "gcda"), (1.25, "baseline")])
def test_a_given_profile_is_measured_and_left_alone(
    project, monkeypatch, capsys, seconds, in_place
):
    run("make", "CFLAGS=-O2 -g")
    # The file is for another release, whose format the build's GCC cannot read.
    assert main(["run", "--gcc", "10", "--allow-thin", "-o", "given", "--", "./app"]) == 0
    before = (project / "given").read_bytes()
    capsys.readouterr()
    pretend_times(monkeypatch, afdo=[2.0] * 3, gcda=[seconds] * 3)
    words = "optimize --build 'make -B' -b app --profile given --benchmark ./app --json"
    assert main(shlex.split(words)) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["in_place"], result["profile"]) == (in_place, "given")
    assert result["verdict"] == ("faster" if seconds < 1 else "slower")
    assert result["elapsed"]["speed_up"] == pytest.approx(1 / seconds - 1)
    assert result["routes"]["afdo"]["interval"] == pytest.approx([-0.5, -0.5])
    for via, mark in MARKS.items():
        assert mark in " ".join(result["flags"][via])
        assert mark not in " ".join(result["flags"]["baseline"])
    assert routes_in(project / "app") == {in_place} - {"baseline"}
    assert (project / "given").read_bytes() == before
    assert not list(project.glob("*fbdata*")) + list(project.glob(".*trial"))


def test_a_given_profile_is_measured_where_sampling_is_forbidden(project, monkeypatch):
    def forbidden(*_, **__):
        raise SamplingError("perf_event_open is forbidden")

    monkeypatch.setattr(shell, "sample_command", forbidden)
    monkeypatch.setattr(procedure, "GCDA_RELEASES", range(0))
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))
    autofdo("offline", EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY, "-o", "given")
    result = optimize_program("make -B", "true", ["app"], profile="given", rounds=3)
    assert (result.conversion, len(result.elapsed.baseline)) == (None, 3)


@pytest.mark.parametrize("given", ["absent", "Makefile", "."])
def test_a_bad_given_profile_is_refused_before_building(project, given):
    assert given in failure("--profile", given)
    assert not (project / "app").exists()
