"""Real timer sampling of real programs."""

import ctypes
import gc
import os
import pty
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import pmu
from autofdo_py.samples.live import (
    CommandError,
    SamplingError,
    count_rounds,
    sample_command,
    sample_process,
)
from autofdo_py.samples.perf_data import count_recording
from tests.pmu.machines import model
from tests.samples.helpers import seconds_by_function
from tests.support.tools import require_tool, run

# Each task spins until its own CPU clock says so, which a busy machine does not change.
SOURCE = r"""
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SPINNER(name) __attribute__((noipa)) void *name(void *milliseconds) { \
    struct timespec now; \
    do { \
        for (volatile int i = 0; i < 300000; i++); \
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now); \
    } while (now.tv_sec * 1000 + now.tv_nsec / 1000000 < (long)milliseconds); \
    return 0; \
}
SPINNER(in_main) SPINNER(in_thread) SPINNER(in_child)

static volatile sig_atomic_t interrupts;
static void count(int number) { interrupts++; }

int main(int argc, char **argv) {
    if (argc > 1) {
        if (!strcmp(argv[1], "count"))
            signal(SIGINT, count);
        in_main((void *)50);
        puts("ready");
        fflush(stdout);
        for (int i = 0; i < 3000 && !interrupts; i++)
            usleep(10000);
        usleep(300000);
        return interrupts;
    }
    if (!fork())
        return in_child((void *)50), 0;
    pthread_t thread;
    pthread_create(&thread, 0, in_thread, (void *)100);
    in_main((void *)150);
    pthread_join(thread, 0);
    wait(0);
}
"""
PR_SET_DUMPABLE = 4
SECONDS = {"in_main": 0.15, "in_thread": 0.1, "in_child": 0.05}

PROFILER = """
import sys
from autofdo_py.samples.live import sample_command
ran = sample_command(sys.argv[1:])
print("result", ran.exit_status, ran.counts.samples.total() > 0, file=sys.stderr)
"""


def profiler(*command):
    return [sys.executable, "-c", PROFILER, *map(str, command)]


pytestmark = pytest.mark.usefixtures("live_sampling")


@pytest.fixture(scope="module")
def program():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        path = Path(folder, "spin").resolve()
        run(require_tool("gcc"), "-O1", "-pthread", "-xc", "-", "-o", path, input=SOURCE)
        yield path


@pytest.mark.parametrize("rate", [{}, {"frequency": 5000}, {"period": 300_007}])
def test_threads_and_children_get_their_true_time(program, rate):
    ran = sample_command(["sh", "-c", f"{program}; exit 3"], source="timer", **rate)
    assert (ran.exit_status, ran.source.name, ran.counts.unmapped) == (3, "timer", 0)
    assert seconds_by_function(ran.counts, program, SECONDS) == pytest.approx(SECONDS, rel=0.25)
    assert ran.cpu_seconds >= sum(SECONDS.values())


def test_agrees_with_perf_record(program, tmp_path):
    path = tmp_path / "perf.data"
    run(require_tool("perf"), "record", "-N", "-e", "cpu-clock:u", "-o", path, program)
    recorded, live = count_recording(path), sample_command([str(program)], source="timer").counts
    expected = seconds_by_function(recorded, program, SECONDS)
    assert seconds_by_function(live, program, SECONDS) == pytest.approx(expected, rel=0.25)
    ids = [[m.build_id for m, _ in c.modules if m.path == str(program)] for c in (recorded, live)]
    assert ids[0] == ids[1] != [None]


def test_callers_are_sampled(tmp_path):
    source = """
        __attribute__((noipa)) long leaf(long x) { return x * x / 7 % 1001; }
        int main(void) { long x = 0; for (long i = 0; i < 20000000; i++) x = leaf(x + i); }
    """
    path = tmp_path / "calls"
    run(require_tool("gcc"), "-O1", "-xc", "-", "-o", path, input=source)
    counts = sample_command([str(path)], source="timer").counts
    (callers,) = (c.callers for (m, _), c in counts.modules.items() if m.path == str(path))
    lines = run("objdump", "-d", "--no-show-raw-insn", path).stdout.splitlines()
    (call,) = (index for index, line in enumerate(lines) if line.endswith("<leaf>"))
    return_address = int(lines[call + 1].split(":")[0], 16)
    assert callers.keys[callers["samples"].argmax(), 1] == return_address


def test_an_ordinary_user_with_little_lockable_memory(program):
    sample_command([str(program)])  # imports all modules, which that user may be unable to read
    if (pid := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
            if os.getuid() == 0:
                os.setgroups([])
                os.setgid(65534)
                os.setuid(65534)
                # Changing user forbids tracing until the next exec, which a real user has had.
                ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1)
            ran = sample_command([str(program)], source="timer", frequency=10_000)
            assert seconds_by_function(ran.counts, program, SECONDS) == pytest.approx(
                SECONDS, rel=0.35
            )
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def test_losses_are_counted_when_no_record_tells_of_them(program, monkeypatch):
    monkeypatch.setattr(pmu.sampler, "_LARGEST_RING", 2 * resource.getpagesize())
    rate = pmu.Rate(frequency=10_000)
    with (
        pmu.Command([str(program)]) as child,
        pmu.open_sampler(child.pid, pmu.FROM_EXEC, "timer", rate, pmu.Machine()) as sampler,
    ):
        ended = child.start()
        child.wait()
        counts = count_rounds(sampler, sampler.rounds(ended))
    assert counts.lost > 0
    assert counts.lost + counts.samples.total() == pytest.approx(3000, rel=0.35)


def test_the_tracking_event_of_spe_works_beside_a_timer(program, tmp_path, monkeypatch):
    """The nearest that a real kernel without SPE comes to it: three events that share each ring."""

    def plan(machine, rate):
        timer = plan_timer(machine, rate)
        spe, tracking, scout = pmu.SOURCES["spe"](model(tmp_path, "neoverse n1"), rate).events
        clock = replace(spe.attr, type=1, config=0, config1=0, sample_period=400_000)
        others = (replace(each, cpus=machine.online_cpus) for each in (tracking, scout))
        return replace(timer, events=(replace(timer.events[0], attr=clock), *others))

    plan_timer = pmu.SOURCES["timer"]
    monkeypatch.setitem(pmu.SOURCES, "timer", plan)
    counts = sample_command([str(program)], source="timer").counts
    assert seconds_by_function(counts, program, SECONDS) == pytest.approx(SECONDS, rel=0.25)


def test_streams_and_descriptors_pass_through(tmp_path):
    with (tmp_path / "extra").open("w") as extra:
        script = "cat; echo oops >&2; ls /proc/$$/fd"
        options = {"input": "hello\n", "pass_fds": [extra.fileno()]}
        direct = run("sh", "-c", script, **options)
        sampled = run(*profiler("sh", "-c", script), **options)
        assert str(extra.fileno()) in direct.stdout.split()
    assert sampled.stdout == direct.stdout
    assert sampled.stderr.startswith("oops\nresult 0")


@pytest.mark.parametrize("locale", [{}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"}])
def test_environment_passes_through(locale):
    env = {"PATH": os.defpath, "ODD": os.fsdecode(b"\xff=x"), **locale}
    assert run(*profiler("env"), env=env).stdout == run("env", env=env).stdout


@pytest.mark.parametrize("ignored", [[], [signal.SIGINT, signal.SIGHUP, signal.SIGCHLD]])
def test_signal_dispositions_and_limits_pass_through(ignored):
    def prepare():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)

    command = ["grep", "-hE", "^Sig(Ign|Blk)|open files", "/proc/self/status", "/proc/self/limits"]
    sampled = run(*profiler(*command), preexec_fn=prepare)
    assert sampled.stdout == run(*command, preexec_fn=prepare).stdout
    assert sampled.stderr.startswith("result 0")


def test_output_can_be_redirected_and_any_thread_can_sample(tmp_path):
    with (tmp_path / "out").open("w") as file, ThreadPoolExecutor() as pool:
        assert pool.submit(sample_command, ["echo", "hi"], stdout=file).result().exit_status == 0
    assert (tmp_path / "out").read_text() == "hi\n"


def test_a_fatal_signal_gives_the_shell_status():
    assert sample_command(["sh", "-c", "kill -KILL $$"]).exit_status == 128 + signal.SIGKILL


def test_commands_start_or_fail_as_in_a_shell(tmp_path):
    script = tmp_path / "script"
    script.write_text("exit 127\n")
    for path, status in ((tmp_path / "absent", 127), (script, 126), (tmp_path, 126)):
        with pytest.raises(CommandError, match=f"cannot run {path}") as caught:
            sample_command([str(path)])
        assert caught.value.exit_status == status
    script.chmod(0o755)
    assert sample_command([str(script)]).exit_status == 127


def test_a_failed_set_up_runs_nothing_and_leaves_nothing(tmp_path):
    def state():
        return len(list(Path("/proc/self/fd").iterdir())), signal.getsignal(signal.SIGTERM)

    gc.collect()  # which could otherwise close the mapped files of earlier tests meanwhile
    before = state()
    with pytest.raises(SamplingError, match="shorter than"):
        sample_command(["touch", str(tmp_path / "ran")], source="timer", period=5)
    with pytest.raises(SamplingError, match="not a command"):
        sample_command([])
    sample_command(["true"])
    assert not (tmp_path / "ran").exists()
    assert state() == before


def test_a_background_grandchild_is_not_waited_for(tmp_path):
    sample_command(["sh", "-c", f"sleep 60 & echo $! > {tmp_path}/pid"])
    pid = int((tmp_path / "pid").read_text())
    state = Path(f"/proc/{pid}/stat").read_text().split()[2]
    os.kill(pid, signal.SIGKILL)
    assert state != "Z"


def test_attaching_names_what_the_process_leaves_running():
    script = "read _; sleep 60 >/dev/null & echo $!"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], **pipes) as shell:
        counts = sample_process(shell.pid, on_start=lambda _: shell.stdin.close())
        pid = int(shell.stdout.readline())
    os.kill(pid, signal.SIGKILL)
    assert [f"attach {pid}`" in warning for warning in counts.warnings] == [True]
    assert counts.missed_share == 1


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGALRM]
)
def test_a_signal_ends_the_program_and_keeps_the_samples(program, number):
    with subprocess.Popen(
        profiler(program, "wait"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        assert process.communicate()[1] == f"result {128 + number} True\n"


def test_ctrl_c_at_a_terminal_arrives_once(program):
    def use_terminal():
        os.login_tty(terminal)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    keyboard, terminal = pty.openpty()
    with (
        os.fdopen(keyboard) as screen,
        subprocess.Popen(profiler(program, "count"), preexec_fn=use_terminal),
    ):
        os.close(terminal)
        assert screen.readline() == "ready\n"
        os.write(keyboard, b"\x03")
        assert screen.readline().endswith("result 1 True\n")


# Prints each signal as it comes, and ends at SIGRTMAX.
LISTENER = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
if sys.argv[1:]:
    os.setpgid(0, 0)
print("ready", flush=True)
while (info := signal.sigtimedwait(signal.valid_signals(), 60)).si_signo != signal.SIGRTMAX:
    print(info.si_signo, flush=True)
"""


@contextmanager
def listening(*arguments):
    """Give a profiler of LISTENER, and check at the end that no further signal has come."""
    command = profiler(sys.executable, "-ISc", LISTENER, *arguments)
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.send_signal(signal.SIGRTMAX)  # signals are passed on in order
        assert process.stdout.read() == ""
    assert process.returncode == 0


@pytest.mark.parametrize("arguments", [[], ["in a group of its own"]])
def test_a_signal_to_the_process_group_arrives_once(arguments):
    with listening(*arguments) as process:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGRTMIN):
            # The program takes its own copy first, so that a second cannot merge with it.
            process.send_signal(signal.SIGSTOP)
            os.killpg(process.pid, number)
            if arguments:
                process.send_signal(signal.SIGCONT)
            assert process.stdout.readline() == f"{number:d}\n"
            process.send_signal(signal.SIGCONT)


def test_a_signal_to_each_process_arrives_once():
    with listening() as process:
        for child in psutil.Process(process.pid).children():
            child.terminate()
        assert process.stdout.readline() == f"{signal.SIGTERM:d}\n"
        process.terminate()


def test_no_child_looks_like_the_profiler_to_pkill():
    with listening() as process:
        process.send_signal(signal.SIGUSR2)
        assert process.stdout.readline() == f"{signal.SIGUSR2:d}\n"
        for child in psutil.Process(process.pid).children():
            words = " ".join(child.cmdline())
            assert "sigtimedwait" in words
            assert "sample_command" not in words


def test_the_caller_keeps_its_handler_for_a_signal_that_is_not_for_stopping():
    caught = []
    previous = signal.signal(signal.SIGUSR1, lambda number, _: caught.append(number))
    try:
        assert sample_command(["sh", "-c", "kill -USR1 $PPID"]).exit_status == 0
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert caught == [signal.SIGUSR1]
