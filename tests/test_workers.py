import multiprocessing
import os
import signal
import subprocess
import sys

import pytest

from autofdo_py.support import workers
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.workers import map_in_workers
from tests.support.tools import autofdo, run


@pytest.mark.parametrize("jobs", [0, 1, 3])
def test_results_keep_their_order_and_nothing_but_results_is_pickled(jobs):
    items = [lambda n=n: n * n for n in range(20)]
    results = list(map_in_workers(lambda item: (item(), os.getpid()), items, jobs))
    assert [square for square, _ in results] == [n * n for n in range(20)]
    assert all((pid == os.getpid()) == (jobs <= 1) for _, pid in results)


def test_other_work_goes_on_here_until_the_worker_is_done():
    ours, theirs = multiprocessing.Pipe()
    steps = iter(range(5))

    def step():
        if (number := next(steps, None)) == 4:
            ours.send("all taken")
        return number is not None

    said, pid = workers.call_in_worker(lambda: (theirs.recv(), os.getpid()), step)
    assert (said, pid != os.getpid()) == ("all taken", True)


def test_an_error_in_a_worker_reaches_the_caller():
    def refuse(item):
        raise AutofdoError(f"item {item}")

    with pytest.raises(AutofdoError, match="item 0"):
        list(map_in_workers(refuse, range(4), 2))


EXHAUST = """
import resource, sys, psutil, autofdo_py
from autofdo_py import cli
from autofdo_py.support import workers

def exhaust(_):
    limit = psutil.Process().memory_info().vms + (20 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    {}

autofdo_py.diagnose = lambda *_: list(workers.map_in_workers(exhaust, range(2), {}))
sys.exit(cli.main(["doctor"]))
"""


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize(
    "how",
    [
        "held = None\n    while True: held = [held, str(id(held))]",
        "import mmap; mmap.mmap(-1, 1 << 30)",
        "import numpy",
    ],
    ids=["objects", "mapping", "library"],
)
def test_running_out_of_memory_is_one_line(how, jobs):
    done = run(sys.executable, "-c", EXHAUST.format(how, jobs), check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert "error: out of memory" in done.stderr


def test_a_killed_worker_is_an_error_with_a_remedy():
    with pytest.raises(AutofdoError, match="--jobs 1"):
        list(map_in_workers(lambda _: signal.raise_signal(signal.SIGKILL), range(4), 2))


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, [2]),
        ("0::/", {"cpu.max": "400000 100000"}, [4]),
        (
            "3:memory:/a\n2:cpu,cpuacct:/a",
            {
                "cpu,cpuacct/a/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            [1],
        ),
        ("0::/a", {}, []),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quotas):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(workers._cgroup_quotas(tmp_path)) == quotas


@pytest.mark.parametrize(("cpus", "quotas", "jobs"), [(3, [], 3), (64, [], 8), (64, [5, 2], 2)])
def test_default_jobs_is_the_tightest_limit(monkeypatch, cpus, quotas, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    monkeypatch.setattr(workers, "_cgroup_quotas", lambda _: quotas)
    assert workers.default_jobs() == jobs


def test_an_error_stops_workers_in_the_middle_of_a_task():
    def work(item):
        return signal.pause() if item else 1 / item

    with pytest.raises(ZeroDivisionError):
        list(map_in_workers(work, range(2), 2))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("setting", [None, "7"])
def test_a_sampled_command_keeps_its_own_blas_threads(live_sampling, tmp_path, setting):
    environment = {"PATH": os.environ["PATH"]} | (
        {"OPENBLAS_NUM_THREADS": setting} if setting else {}
    )
    done = autofdo("run", "--", "env", env=environment, cwd=tmp_path, check=False)
    assert dict(line.split("=", 1) for line in done.stdout.splitlines()) == environment


def test_workers_end_when_their_parent_is_killed():
    script = (
        "import os, signal; from autofdo_py.support.workers import map_in_workers\n"
        "list(map_in_workers(lambda _: os.write(1, b'.') and signal.pause(), range(2), 2))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.read(2) == b".."
        parent.kill()
        assert parent.communicate(timeout=30)[0] == b""  # the workers hold this pipe too
