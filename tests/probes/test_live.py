"""Real breakpoints on real processes. Each test samples until it has enough hits."""

import errno
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

import autofdo_py as afdo
import pmu
from autofdo_py.daemon.config import Config
from autofdo_py.daemon.windows import WindowSampler
from autofdo_py.support.values import OTHER_DIVISORS, ValueKind, histogram
from tests.gcda.builds import odds_in
from tests.support.tools import FIXTURES, autofdo, gcc, run, unavailable

SECRET = 0x5EC2E7AB1E
MOST_TRIES = 60


@pytest.fixture(scope="module", autouse=True)
def breakpoints(live_sampling):
    if (finding := afdo.diagnose()["Sampling"][-1]).verdict != "ok":
        unavailable(finding.fact)


@pytest.fixture(scope="module")
def program(compiled):
    return compiled("probed.c", "-pthread")


def hits_in(counts, program):
    return sum(each.hits for (m, _), each in counts.modules.items() if m.path == str(program))


def until_hits(wanted, program, sample):
    counts = afdo.RecordingCounts()
    for _ in range(MOST_TRIES):
        counts += sample()
        if hits_in(counts, program) >= wanted:
            return counts
    pytest.fail(f"only {hits_in(counts, program)} hits")


def runner(*command, **options):
    return lambda: afdo.sample_command(list(map(str, command)), source="timer", **options).counts


@pytest.fixture(scope="module")
def counts(program):
    return until_hits(30_000, program, runner(program, 20_000_000, overhead=0.6))


@pytest.fixture(scope="module")
def profile(program, counts):
    conversion = afdo.Converter([program]).convert(counts)
    return afdo.write_profiles(conversion, program.with_suffix(".afdo"))[0].path


@pytest.fixture(scope="module")
def bodies(profile):
    return {f.name: body for f, body in afdo.read_profile(profile).measured.functions.items()}


def shares(counts):
    return {key: count / sum(counts.values()) for key, count in counts.items()}


def values(body, kind):
    (found,) = body.values.values()
    return shares(histogram(found, kind))


def test_a_short_branch_gets_its_true_odds(bodies):
    (ways,) = bodies["step"].splits.values()
    assert 6 < max(ways[:2]) / min(ways[:2]) < 8


def test_a_probed_direction_is_shown_as_measured(profile):
    shown = autofdo("show", profile, "--function", "step").stdout
    (ways,) = re.findall(r"branch, ~[\d,]+ times: (.*)", shown)
    assert "~" not in ways
    assert max(map(float, re.findall(r"([\d.]+)%", ways))) == pytest.approx(87.5, abs=3)


def test_a_loop_gets_its_true_trip_count(bodies):
    (ways,) = bodies["loop"].splits.values()
    assert 1 + ways.taken / ways.not_taken == pytest.approx(40, rel=0.2)


@pytest.mark.parametrize("name", ["dispatch", "spilled"])
def test_a_call_through_memory_gets_its_targets(bodies, name):
    (targets,) = bodies[name].targets.values()
    assert shares(targets) == pytest.approx({"often": 0.75, "seldom": 0.25}, abs=0.06)


def test_values_are_those_of_the_source(bodies):
    assert values(bodies["copy"], ValueKind.SIZE) == pytest.approx({24: 0.75, 40: 0.25}, abs=0.06)
    assert values(bodies["copy"], ValueKind.ALIGNMENT) == {16: 1}
    assert values(bodies["by_constant"], ValueKind.DIVISOR)[37] > 0.5
    assert values(bodies["wrap"], ValueKind.QUOTIENT) == {0: 1}
    assert values(bodies["mask"], ValueKind.POWER_OF_TWO) == {1: 1}


def test_other_divisors_are_stored_nowhere(bodies, counts, program):
    for name in ("by_secret", "by_many", "wrap", "mask"):
        assert values(bodies[name], ValueKind.DIVISOR) == {OTHER_DIVISORS: 1}
    (own,) = (each for (module, _), each in counts.modules.items() if module.path == str(program))
    assert set(own.values.keys[:, 2].tolist()) <= {0, 1, 2, 16, 24, 37, 40}
    assert max(own.targets.keys.max(), own.directions.keys.max()) < program.stat().st_size


@pytest.mark.parametrize("release", range(10, 17))
def test_gcc_acts_on_every_kind_of_value(profile, tmp_path, release):
    flags = afdo.build_flags(profile, release, "gcda").words
    dumps = "-fdump-ipa-profile-details=values", "-fdump-tree-optimized-blocks-details-asmname=last"
    run(gcc(release), "-O2", *flags, *dumps, "-c", FIXTURES / "programs/probed.c", cwd=tmp_path)
    text = (tmp_path / "values").read_text()
    for transformation in (
        "single value 24 stringop",
        "div/mod by constant 37",
        "mod subtract",
        "mod power of 2",
    ):
        assert text.count(f"Transformation done: {transformation}") == 1
    mean_sizes = [
        int(n) / int(m) for n, m in re.findall(r"Average value sum:(\d+) times:([1-9]\d*)", text)
    ]
    assert {round(size / 28) for size in mean_sizes} == ({1} if release >= 16 else set())
    assert "IOR value ior:16." in text
    assert "inconsistent" not in text
    assert re.search(r"Indirect call -> direct call .*=> often", text)
    assert 6 < odds_in(tmp_path / "last")["step"] < 8


@pytest.mark.parametrize("tasks", [(4_000_000, "threads", 16), (300_000, "fork", 30)])
def test_threads_and_children_are_probed(program, tasks):
    until_hits(500, program, runner(program, *tasks, overhead=0.3))


def test_a_stripped_library_is_probed(compiled, program, tmp_path):
    library = compiled("probed.c", "-shared", "-fPIC", "-s", name="libprobed.so")
    run("gcc", library, "-o", tmp_path / "app")
    until_hits(500, library, runner(tmp_path / "app", 5_000_000, overhead=0.3))


@pytest.fixture
def running(program):
    with subprocess.Popen([program, str(10**12)]) as process:
        yield process
        assert process.poll() is None
        process.kill()


def test_attach_probes(program, running):
    until_hits(500, program, lambda: afdo.sample_process(running.pid, 0.3, overhead=0.3))


def test_the_daemon_probes_only_the_binaries_that_it_keeps(program, running, tmp_path, monkeypatch):
    if os.geteuid():
        unavailable("sampling the whole machine takes root")
    threads, burst = set(), pmu.Burst
    monkeypatch.setattr(pmu, "Burst", lambda tid, *rest: threads.add(tid) or burst(tid, *rest))
    config = Config(tmp_path, (str(program),), window=0.5, duty=1, overhead=0.5)
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as stranger, ExitStack() as cleanup:
        cleanup.callback(stranger.kill)
        cleanup.callback(os.close, stop_fd := os.eventfd(0))
        until_hits(200, program, lambda: WindowSampler().sample(config, stop_fd)[0].counts)
    assert stranger.pid not in threads


def test_no_probes_sets_none(program, tmp_path):
    done = autofdo("run", "--no-probes", "--counts", "c", "--", program, 5_000_000, cwd=tmp_path)
    assert "probes" not in done.stderr
    assert not hits_in(afdo.read_recordings([tmp_path / "c"]), program)


def test_no_probes_loads_no_disassembler():
    script = """import sys, autofdo_py
autofdo_py.sample_command(["true"], probes=False)
print("capstone" in sys.modules)"""
    assert run(sys.executable, "-c", script).stdout == "False\n"


def test_breakpoints_that_another_holds_are_done_without(program, running):
    with ExitStack() as held:
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            for _ in range(32):
                held.callback(pmu.Burst(running.pid, 4096, [], 1, pmu.Machine()).close)
        counts = afdo.RecordingCounts()
        while not counts.warnings and counts.samples.total() < 50_000:
            counts += afdo.sample_process(running.pid, 0.3, overhead=0.3)
    assert counts.samples.total()
    assert counts.warnings == [
        f"went on without probes: {pmu.explain_no_breakpoints(errno.ENOSPC)}"
    ]


def test_a_kernel_without_breakpoints_is_asked_only_a_few_times(program, monkeypatch):
    asked = []

    def refuse(*_):
        asked.append(1)
        raise OSError(errno.ENOENT, "")

    monkeypatch.setattr(pmu, "Burst", refuse)
    counts = runner(program, 20_000_000, overhead=0.3)()
    assert len(asked) < 50
    assert [each.partition(" (")[0] for each in counts.warnings] == [
        "went on without probes: the kernel gives no hardware breakpoints here"
    ]


def test_a_breakpoint_disarms_itself_and_goes_with_its_owner(program, running):
    """An owner that is stopped and then killed leaves all of them free."""
    until_hits(1, program, lambda: afdo.sample_process(running.pid, 0.2, overhead=0.3))
    base = pmu.executable_mappings(running.pid)
    (mapping,) = (each for each in base if each.name == bytes(program))
    symbol = next(line for line in run("nm", program).stdout.splitlines() if line.endswith(" step"))
    address = mapping.start - mapping.file_offset + int(symbol.split()[0], 16)
    script = f"""import pmu, time
burst = pmu.Burst({running.pid}, {address}, [], 10, pmu.Machine())
for _ in range(6000): time.sleep(0.01 * (burst.progress() < 1))
time.sleep(0.1)
print(len(burst.hits()), flush=True)
time.sleep(100)"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        hits = owner.stdout.readline()
        owner.send_signal(signal.SIGKILL)
    assert hits == b"10\n"
    with ExitStack() as held:
        for _ in range(pmu.BREAKPOINTS):
            held.callback(pmu.Burst(running.pid, 4096, [], 1, pmu.Machine()).close)


def test_a_fault_in_the_prober_costs_no_samples(program, monkeypatch):
    monkeypatch.setattr(pmu, "Burst", lambda *_: 1 / 0)
    counts = runner(program, 20_000_000, overhead=0.3)()
    assert counts.warnings == ["went on without probes: ZeroDivisionError('division by zero')"]
    assert counts.samples.total() > 100


def test_a_file_that_is_overwritten_in_place_is_decoded_anew(compiled, program, tmp_path):
    other = compiled("probed.c", "-pthread", "-O1")
    script = "for build; do cp $build app; ./app 10000000; done"
    command = "sh", "-c", f"cd {tmp_path}; {script}", "sh", program, other
    counts = afdo.RecordingCounts()
    for _ in range(MOST_TRIES):
        counts += runner(*command, overhead=0.3)()
        if sum(each.hits > 0 for each in counts.modules.values()) == 2:
            return
    pytest.fail("one of the two builds got no hits")


def test_counts_files_keep_the_probes(counts, tmp_path):
    afdo.write_counts(counts, tmp_path / "counts")
    assert afdo.read_recordings([tmp_path / "counts"]).modules == counts.modules
