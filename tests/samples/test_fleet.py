import io
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import pytest

from autofdo_py import AutofdoError, RecordingCounts, read_recordings
from autofdo_py.samples import cluster, perf_data
from autofdo_py.samples.perf_data import RecordingError
from tests.support import perfdata as pd
from tests.support.tools import AUTOFDO, EXAMPLE_BINARY, EXAMPLE_RECORDING, autofdo, unavailable

HOSTS = 70  # more than two levels of the tree hold
OFFLINE = "offline", "-b", EXAMPLE_BINARY


def host_recording(number):
    writer = pd.Writer()
    writer.mmap(1, 0x1000, 0x1000, f"/app{number % 3}")
    for _ in range(number + 1):
        writer.sample(1, 0x1000 + number % 5)
    return writer.image().file()


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    monkeypatch.setattr(perf_data, "BYTES_PER_WORKER", 1)
    paths = [tmp_path / f"{number}.data" for number in range(HOSTS)]
    for number, path in enumerate(paths):
        path.write_bytes(host_recording(number))
    return paths


@pytest.mark.parametrize("jobs", [1, 3])
def test_every_recording_counts_once(hosts, jobs):
    reports = []
    counts = read_recordings(hosts, jobs=jobs, progress=reports.append)
    found = {
        (module.path, int(offset)): int(samples)
        for (module, _), each in counts.modules.items()
        for (offset,), samples in zip(each.addresses.keys, each.addresses["samples"], strict=True)
    }
    assert found == {(f"/app{n % 3}", n % 5): sum(range(n + 1, HOSTS + 1, 15)) for n in range(15)}
    assert reports == sorted(reports)
    assert reports[-1] > sum(path.stat().st_size for path in hosts) / 2


def test_streams_can_be_among_the_files(hosts):
    mixed = [*hosts[:30], io.BytesIO(host_recording(30)), *hosts[31:]]
    assert read_recordings(mixed, jobs=2) == read_recordings(hosts, jobs=1)


def test_the_tree_keeps_the_order():
    names = [str(number) for number in range(600)]
    assert perf_data.sum_as_tree(RecordingCounts(warnings=[n]) for n in names).warnings == names


@pytest.mark.parametrize("jobs", [1, 2])
def test_an_unreadable_recording_fails_by_name_or_is_skipped(hosts, jobs):
    rest = read_recordings(hosts[:7] + hosts[8:-1])
    hosts[7].write_bytes(b"not a recording")
    hosts[-1].unlink()
    with pytest.raises(RecordingError, match=r"/7\.data: it is not a perf recording"):
        read_recordings(hosts, jobs=jobs)
    counts = read_recordings(hosts, jobs=jobs, keep_going=True)
    assert (counts.modules, counts.unreadable) == (rest.modules, 2)
    assert "/7.data" in counts.warnings[0]
    assert "/69.data: No such file" in counts.warnings[1]
    with pytest.raises(RecordingError, match="no recording could be read"):
        read_recordings([hosts[7], hosts[-1]], keep_going=True)


def test_a_warning_names_its_recording(hosts):
    hosts[3].write_bytes(host_recording(3)[:-20])
    (warning,) = read_recordings(hosts).warnings
    assert warning.startswith(f"{hosts[3]}: the recording is cut short")


def test_a_list_file_as_an_editor_on_windows_saves_it(tmp_path):
    names = [b"a b.data", b"caf\xe9.data", b"-"]
    for name in names:
        (tmp_path / os.fsdecode(name)).symlink_to(EXAMPLE_RECORDING)
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbf" + b" \r\n\r\n".join(names))
    autofdo(*OFFLINE, "--list", "list", EXAMPLE_RECORDING, "-o", "listed", cwd=tmp_path)
    autofdo(*OFFLINE, *[EXAMPLE_RECORDING] * 4, "-o", "named", cwd=tmp_path)
    assert (tmp_path / "listed").read_bytes() == (tmp_path / "named").read_bytes()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [("a\n".encode("utf-16"), "must be UTF-8"), (b"\n", "names no recording")],
)
def test_a_bad_list_file(tmp_path, contents, cause):
    (tmp_path / "list").write_bytes(contents)
    done = autofdo("system", "--list", tmp_path / "list", check=False)
    assert done.returncode == 1
    assert cause in done.stderr


@pytest.mark.parametrize(("delay", "shown"), [(0, True), (600, False)])
def test_progress_appears_on_a_terminal_only_after_a_while(hosts, delay, shown):
    script = (
        "import sys; from autofdo_py.cli import main, terminal\n"
        f"terminal.SECONDS_BEFORE_PROGRESS = {delay}; main(); print('rich' in sys.modules)"
    )
    screen, device = pty.openpty()
    command = [sys.executable, "-c", script, "system", "-j2", *hosts]
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=device, env=environment) as child:
        os.close(device)
        drawn = b""
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as terminal:
            while piece := terminal.read(4096):
                drawn += piece
        assert child.stdout.read().split()[-1] == str(shown).encode()
    total = sum(path.stat().st_size for path in hosts)
    assert (f"/{total / 1000:.1f} kB".encode() in drawn) == shown


def test_a_missing_extra_is_named(hosts, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(AutofdoError, match=r"pip install 'autofdo-py\[cluster\]'"):
        read_recordings(hosts, scheduler="tcp://127.0.0.1:8786")


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    """A scheduler with two workers, all on loopback: its address, and a client."""
    try:
        from distributed import Client
    except ImportError:
        unavailable("Dask is not installed")
    folder = tmp_path_factory.mktemp("dask")
    contact = folder / "scheduler.json"
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", contact]
    worker = ["worker", "--no-nanny", "--nthreads", "1", "--local-directory", folder]
    with ExitStack() as cleanup:
        for words in (["scheduler", "--port", "0"], worker, worker):
            command = [sys.executable, "-m", "dask", *words, *common]
            process = cleanup.enter_context(subprocess.Popen(command, cwd=folder))
            cleanup.callback(process.kill)
        client = Client(scheduler_file=str(contact), set_as_default=False, timeout=60)
        cleanup.enter_context(client).wait_for_workers(2, timeout=60)
        yield client.scheduler.address, client


def test_a_cluster_counts_and_fails_as_one_machine_does(dask, hosts, monkeypatch):
    address, _ = dask
    monkeypatch.chdir(hosts[0].parent)
    relative = [path.name for path in hosts]
    assert read_recordings(relative, scheduler=address) == read_recordings(hosts)
    hosts[7].write_bytes(b"not a recording")
    with pytest.raises(RecordingError, match=r"/7\.data: it is not a perf recording"):
        read_recordings(hosts, scheduler=address)
    skipping = read_recordings(hosts, scheduler=address, keep_going=True)
    assert skipping == read_recordings(hosts, keep_going=True)
    with pytest.raises(AutofdoError, match="cannot read a stream"):
        read_recordings([io.BytesIO()], scheduler=address)
    monkeypatch.setattr(cluster, "version", lambda _: "0.0")
    monkeypatch.setattr(cluster, "_version", cluster._version.__wrapped__)
    with pytest.raises(AutofdoError, match=r"install 0\.0 there"):
        read_recordings(hosts, scheduler=address)


def test_the_profile_is_the_same_after_a_worker_is_killed(dask, tmp_path):
    address, client = dask
    recordings = [EXAMPLE_RECORDING] * 40
    autofdo(*OFFLINE, *recordings, "-o", tmp_path / "local")
    # One recording is a named pipe, which holds its worker in the middle of the job.
    os.mkfifo(gate := tmp_path / "gate")
    recordings[30] = gate
    options = "--scheduler", address, "-o", tmp_path / "cluster"
    pids = client.run(os.getpid).values()
    with subprocess.Popen([*AUTOFDO, *OFFLINE, *recordings, *options]) as job:
        try:
            with eventually(lambda: open_for_writing(gate)):
                (tmp_path / "link").symlink_to(EXAMPLE_RECORDING)
                victim = eventually(lambda: next((p for p in pids if holds(p, gate)), None))
                (tmp_path / "link").replace(gate)
                os.kill(victim, signal.SIGKILL)
                assert job.wait(60) == 0
        finally:
            job.kill()
    assert len(client.nthreads()) == 1
    assert (tmp_path / "cluster").read_bytes() == (tmp_path / "local").read_bytes()


def open_for_writing(fifo):
    """This fails until there is a reader."""
    return os.fdopen(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK), "wb")


def holds(pid, path):
    return any(os.path.realpath(entry) == str(path) for entry in os.scandir(f"/proc/{pid}/fd"))


def eventually(attempt):
    for _ in range(1200):
        with suppress(OSError):
            if result := attempt():
                return result
        time.sleep(0.05)
    pytest.fail("the cluster never got that far")
