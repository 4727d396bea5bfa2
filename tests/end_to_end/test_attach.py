"""`attach` on real processes, with timer samples."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

import pytest

import pmu
from autofdo_py import read_recordings, sample_process
from autofdo_py.binary.program import open_program
from autofdo_py.samples.live import count_rounds
from tests.end_to_end.judges import function_names
from tests.samples.helpers import seconds_by_function
from tests.support.tools import AUTOFDO, FIXTURES, autofdo, require_tool, run

pytestmark = pytest.mark.usefixtures("live_sampling")

SPINNERS = {"in_main", "in_old_thread", "in_new_thread", "in_old_child", "in_new_child"}
SECONDS = dict.fromkeys(SPINNERS, 0.06)
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

# The main thread ends at once, and the other spins when it is told to.
ORPHANED_THREAD = """
#include <pthread.h>
#include <stdio.h>
#include "spin.h"
SPINNER(in_old_thread)
static pthread_t leader;
static void *work(void *unused) {
    pthread_join(leader, 0);
    puts("ready"), fflush(stdout), getchar();
    in_old_thread(0);
    puts("done"), fflush(stdout);
    return unused;
}
int main(void) {
    pthread_t other;
    leader = pthread_self();
    pthread_create(&other, 0, work, 0);
    pthread_exit(0);
}
"""


@pytest.fixture(scope="module")
def program(compiled):
    return compiled("server.c", "-pthread")


@contextmanager
def serving(*command, **options):
    with subprocess.Popen(list(map(str, command)), **PIPES, **options) as server:
        assert server.stdout.readline() == "ready\n"
        yield server


def work(server):
    print(file=server.stdin, flush=True)
    assert server.stdout.readline() == "done\n"


@contextmanager
def attached(server, *options, **popen):
    command = [*AUTOFDO, "attach", server.pid, "--frequency", 5000, *options]
    with subprocess.Popen(
        list(map(str, command)), stderr=subprocess.PIPE, text=True, **popen
    ) as ours:
        try:
            assert "sampling process" in ours.stderr.readline()
            yield ours
            assert ours.wait(60) == 0, ours.stderr.read()
        finally:
            ours.kill()


def test_old_and_new_tasks_get_their_true_time_until_the_exit(program, tmp_path):
    def few_descriptors():
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )

    path = tmp_path / "counts"
    with (
        serving(program, 100) as server,
        attached(server, "--counts", path, preexec_fn=few_descriptors),
    ):
        work(server)
        server.stdin.close()
    counts = read_recordings([path])
    assert (counts.lost, counts.unmapped) == (0, 0)
    assert seconds_by_function(counts, program, SPINNERS) == pytest.approx(SECONDS, rel=0.3)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_writes_the_profile_and_spares_the_process(program, tmp_path, number):
    with serving(program) as server:
        with attached(server, cwd=tmp_path) as ours:
            work(server)
            ours.send_signal(number)
        assert server.poll() is None
    assert function_names(tmp_path / "fbdata.afdo") >= SPINNERS
    assert os.listdir(tmp_path) == ["fbdata.afdo"]  # noqa: PTH208


def test_the_duration_ends_it_and_an_idle_process_is_an_error(program, tmp_path):
    with serving(program) as server:
        done = autofdo("attach", server.pid, "-d", "0.1", cwd=tmp_path, check=False, timeout=60)
    assert done.returncode == 1
    assert "no samples" in done.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("flags", [[], ["-Wl,--build-id=none"]], ids=["id", "no id"])
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_replaced_executable_is_still_converted(compiled, tmp_path, flags, when):
    def deploy():
        path.unlink()
        shutil.copy(compiled("known.c"), path)

    path = Path(shutil.copy(compiled("server.c", "-pthread", *flags), tmp_path))
    with serving(path) as server:
        if when == "before":
            deploy()
        with attached(server, cwd=tmp_path):
            if when == "during":
                deploy()
            work(server)
            server.stdin.close()
    assert function_names(tmp_path / "fbdata.afdo") >= SPINNERS


def test_another_build_is_refused_before_sampling(program, compiled, tmp_path):
    with serving(program) as server:
        done = autofdo(
            "attach", server.pid, "-b", compiled("known.c"), cwd=tmp_path, check=False, timeout=60
        )
    assert "is not the build that is running" in done.stderr


def test_too_many_threads_for_the_descriptor_limit(program, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))

    allowed = 50 + 8 * os.cpu_count()
    with serving(program, 200) as server:
        done = autofdo(
            "attach", server.pid, cwd=tmp_path, check=False, preexec_fn=limit, timeout=60
        )
    assert done.returncode == 1
    assert "203 threads need" in done.stderr
    assert "ulimit -n" in done.stderr


def test_a_process_that_is_gone_or_a_zombie_is_named(tmp_path):
    with subprocess.Popen(["true"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert "has ended" in autofdo("attach", child.pid, cwd=tmp_path, check=False).stderr
    for pid in (child.pid, 10**30):
        assert "no process" in autofdo("attach", pid, cwd=tmp_path, check=False).stderr


def test_a_process_whose_main_thread_has_ended(tmp_path):
    path = tmp_path / "orphan"
    options = "-O1", "-pthread", f"-I{FIXTURES}/programs", "-xc", "-", "-o", path
    run(require_tool("gcc"), *options, input=ORPHANED_THREAD)
    with serving(path) as server:
        counts = sample_process(
            server.pid, 60, on_start=lambda _: print(file=server.stdin, flush=True)
        )
    assert seconds_by_function(counts, path, SPINNERS) == pytest.approx(
        {"in_old_thread": 0.06}, rel=0.3
    )


@pytest.mark.parametrize("moment", ["before", "after"])
def test_tasks_that_start_while_attaching_count_once(program, monkeypatch, moment):
    """The main thread starts two tasks just before or just after it gets its events."""
    add_task, opened = pmu.Sampler.add_task, []

    def start_tasks():
        print("+", end="", file=server.stdin, flush=True)
        while not set(pmu.mappings.threads_of(server.pid)) - old_threads:
            pass

    def add_task_and_race(sampler, tid, **options):
        if tid == server.pid and moment == "before":
            start_tasks()
        add_task(sampler, tid, **options)
        opened.append(tid)
        if tid == server.pid and moment == "after":
            start_tasks()

    monkeypatch.setattr(pmu.Sampler, "add_task", add_task_and_race)
    with serving(program) as server:
        old_threads = set(pmu.mappings.threads_of(server.pid))
        with pmu.attach(pmu.ProcessTree(server.pid), "timer", pmu.Rate(5000)) as attachment:
            server.communicate()
            counts = count_rounds(attachment.sampler, attachment.rounds(), attachment.existing)
    assert len(opened) == {"before": 5, "after": 3}[moment]
    assert seconds_by_function(counts, program, SPINNERS) == pytest.approx(SECONDS, rel=0.3)


def test_an_ordinary_user_attaches_to_a_deleted_program_of_their_own_only(program):
    if os.getuid():
        pytest.skip("changing the user needs root")
    script = f"""
import ctypes, os, sys, autofdo_py, psutil
from autofdo_py.samples.live import SamplingError, sample_process
sample_process(int(sys.argv[1]), 0.01)  # loads modules, which that user may be unable to read
os.setgroups([]), os.setgid(65534), os.setuid(65534), ctypes.CDLL(None).prctl(4, 1)
try:
    sample_process({os.getpid()}, 0.01)
except SamplingError as error:
    print(error)
counts = sample_process(int(sys.argv[1]), 60, on_start=lambda _: print(flush=True))
print(*(module.build_id.hex() for module, _ in counts.modules))
"""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        path = Path(shutil.copy(program, folder))
        with serving(path, user=65534, group=65534, extra_groups=[]) as server:
            path.unlink()
            with subprocess.Popen([sys.executable, "-c", script, str(server.pid)], **PIPES) as ours:
                assert "another user" in ours.stdout.readline()
                assert ours.stdout.readline() == "\n"
                server.communicate("\n")
                assert open_program(program).code.build_id.hex() in ours.stdout.read()


def test_the_reader_wakes_before_small_rings_overflow(monkeypatch):
    """The rings belong to events that never run. If they woke nobody, one round would come."""
    monkeypatch.setattr(pmu.sampler, "_LARGEST_RING", 32 << 10)
    monkeypatch.setattr(pmu.sampler, "_LONGEST_SLEEP_SECONDS", 60)
    monkeypatch.setattr(pmu.sampler, "_SECONDS_BETWEEN_LOOKS_FOR_SHORT_TASKS", 60)
    with serving("sh", "-c", "echo ready; while :; do :; done") as server, ExitStack() as cleanup:
        cleanup.callback(server.kill)
        with pmu.attach(pmu.ProcessTree(server.pid), "timer", pmu.Rate(5000)) as attachment:
            rounds = attachment.sampler.rounds(server.stdout.fileno(), 60)
            assert len(list(islice(filter(None, rounds), 3))) == 3


def test_a_whole_machine_includes_a_process_that_was_running(compiled):
    if os.getuid():
        pytest.skip("sampling all CPUs needs root")
    # A build id of its own, since other tests may be running the same program meanwhile.
    program = compiled("server.c", "-pthread", "-Wl,--build-id=uuid")
    with (
        serving(program) as server,
        pmu.open_machine_sampler("timer", pmu.Rate(5000), pmu.Machine()) as sampler,
    ):
        existing = sampler.describe(pmu.running_processes())
        print(file=server.stdin, flush=True)
        counts = count_rounds(sampler, sampler.rounds(server.stdout.fileno(), 60), existing)
    assert seconds_by_function(counts, program, SPINNERS) == pytest.approx(SECONDS, rel=0.3)
