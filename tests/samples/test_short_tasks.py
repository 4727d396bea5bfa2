"""Real threads and processes that end within one sampling period."""

import errno
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import pmu
from autofdo_py import collect_memory_profile
from autofdo_py.cli import main
from autofdo_py.memprof.mem_info import Verdict, verdict_of
from autofdo_py.samples.counts import WEIGHT_SCALE
from autofdo_py.samples.counts_file import decode_counts, encode_counts
from autofdo_py.samples.live import sample_command, sample_process
from pmu import perf_event
from tests.memprof.collecting import by_function
from tests.pmu.kernel import refuse

pytestmark = pytest.mark.usefixtures("live_sampling")

RATE = {"source": "timer", "frequency": 2500}


@pytest.fixture(scope="module")
def program(compiled):
    return compiled("short_tasks.c", "-pthread")


@pytest.fixture
def _ordinary_user(monkeypatch):
    open_event = perf_event.open_event

    def own_tasks_only(attr, pid, *rest, **options):
        if pid == perf_event.EVERY_PROCESS:
            refuse(errno.EACCES)
        return open_event(attr, pid, *rest, **options)

    monkeypatch.setattr(perf_event, "open_event", own_tasks_only)


@pytest.fixture
def widened(monkeypatch, tmp_path):
    """A file that appears once events on whole CPUs run. A stranger keeps them busy."""
    if os.getuid():
        pytest.skip("sampling all CPUs needs root")
    enable, path = pmu.Sampler.enable, tmp_path / "widened"
    monkeypatch.setattr(pmu.Sampler, "enable", lambda sampler: (enable(sampler), path.touch()))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as stranger:
        yield path
        stranger.kill()


def sampled_seconds(counts, program):
    tables = [each.addresses for (m, _), each in counts.modules.items() if m.path == str(program)]
    return sum(table["weight"].sum() for table in tables) / WEIGHT_SCALE / 1e9


def run_to_the_end(*command):
    """Return the counts, and the CPU seconds that the short tasks say they spent."""
    with tempfile.TemporaryFile() as output:
        ran = sample_command([*map(str, command)], stdout=output, **RATE)
        output.seek(0)
        return ran.counts, float(output.read())


def assert_sampled_alone(counts, program, seconds):
    assert sampled_seconds(counts, program) == pytest.approx(seconds, rel=0.4)
    assert (counts.unmapped, counts.warnings) == (0, [])
    assert not [module for module, _ in counts.modules if "python" in Path(module.path).name]


def test_whole_cpus_are_sampled_for_them_and_for_no_stranger(program, widened):
    counts, seconds = run_to_the_end(program, widened)
    assert_sampled_alone(counts, program, seconds)


def test_attaching_samples_them_too(program, widened):
    with subprocess.Popen([program, widened], stdout=subprocess.PIPE) as server:
        counts = sample_process(server.pid, **RATE)
        assert_sampled_alone(counts, program, float(server.stdout.read()))


def test_a_few_long_tasks_leave_other_programs_uninterrupted(widened):
    loop = "i=0; while [ $i -lt 100000 ]; do i=$((i+1)); done"
    counts = sample_command(["sh", "-c", f"({loop}); ({loop})"], **RATE).counts
    assert not widened.exists()
    assert counts.missed_ns <= 3 * 400_003 < counts.cpu_ns


@pytest.mark.usefixtures("_ordinary_user")
def test_time_that_cannot_be_sampled_is_counted_as_missed(program):
    counts, seconds = run_to_the_end(program)
    assert sampled_seconds(counts, program) + counts.missed_ns / 1e9 >= seconds
    assert 0.3 < counts.missed_share <= 1
    stored = decode_counts(encode_counts(counts + counts))
    assert (stored.missed_ns, stored.missed_share) == (2 * counts.missed_ns, counts.missed_share)


@pytest.mark.usefixtures("_ordinary_user")
def test_run_says_what_was_missed_and_how_to_get_it(program, tmp_path, capfd):
    options = "--frequency", "1000", "--counts", str(tmp_path / "counts")
    main(["run", *options, "--", str(program)])  # it may get no sample at all
    said = capfd.readouterr().err
    assert "% of the CPU time was missed" in said
    assert "CAP_PERFMON" in said


@pytest.mark.usefixtures("_ordinary_user")
def test_a_table_that_only_they_read_is_not_cold(compiled):
    program = compiled("short_tasks.c", "-pthread", "-DNANOSECONDS_EACH=1")
    with Path(os.devnull).open("w") as output:
        collected = collect_memory_profile([str(program)], cold_seconds=0.01, stdout=output)
    assert verdict_of(by_function(collected.memory)["make_table"]) != Verdict.COLD
