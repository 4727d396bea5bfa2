"""The real daemon, sampling this machine with the timer."""

import os
import shutil
import signal
import socket
import subprocess
import urllib.request
from pathlib import Path

import psutil
import pytest

from autofdo_py import Catalogue
from autofdo_py.binary.identity import identity_of
from benchmarks import daemon as trials
from benchmarks.daemon import LONG_WINDOW, SERVICE, Daemon, build_service
from tests.support.tools import autofdo, require_tool, run

pytestmark = pytest.mark.usefixtures("whole_machine")


def start(tmp_path, *options, **popen):
    usual = "--store", tmp_path / "store", "--window", 0.2, "--duty", 1, "--pmu", "timer"
    return Daemon(tmp_path, *usual, *options, **popen)


def stored(tmp_path):
    return {build.identity: build for build in Catalogue([tmp_path / "store"]).builds()}


def listening(daemon):
    return [tuple(c.laddr) for c in daemon.process.net_connections() if c.status == "LISTEN"]


@pytest.mark.parametrize("kind", ["sha1", "none"])
def test_across_a_redeploy(tmp_path, kind):
    source = tmp_path / "service.c"
    builds = []
    for name, text in [
        ("old", SERVICE.read_text()),
        ("new", SERVICE.read_text().replace("state = 2;", "state = 2;\n    sink = 0;")),
    ]:
        source.write_text(text)
        builds.append(build_service(tmp_path / name, f"-Wl,--build-id={kind}", source=source))
    deployed, store = tmp_path / "service", ("--store", tmp_path / "store")
    with start(tmp_path, "-b", deployed, "--window", LONG_WINDOW) as daemon:
        daemon.wait_until_sampling()
        for build in builds:
            run(require_tool("strip"), build, "-o", deployed)
            daemon.reload()  # a file without a build id must be older than the window
            daemon.wait_until_sampling()
            run(deployed, 300)
            daemon.reload()
            deployed.unlink()
        assert not listening(daemon)
        output = "-o", tmp_path / "out.afdo"
        report = autofdo("export", *store, "-b", builds[1], "--debug-dir", tmp_path, *output).stderr
    assert daemon.process.returncode == 0
    assert stored(tmp_path).keys() == set(map(identity_of, builds))
    assert f"used whole, from {builds[1]}" in report
    assert f"used whole, from {builds[0]}; matching" in report
    assert "edited or renamed: in_thread\n" in report


def test_a_deleted_program_in_a_container(tmp_path, may_mount):
    binary = build_service(tmp_path / "image", "-Wl,--build-id=none")
    (inside := tmp_path / "inside").mkdir()
    script = 'mount -t tmpfs tmpfs "$1"; cp "$2" "$1/app"; exec <"$1/app"; rm "$1/app"; '
    script += "echo; exec /proc/self/fd/0 100000"
    with start(tmp_path, "-b", inside / "app", "--frequency", 500) as daemon:
        daemon.wait_for_windows()
        command = ["unshare", "-m", "sh", "-ec", script, "sh", inside, binary]
        with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as container:
            try:
                container.stdout.readline()
                daemon.wait_for_windows(4)
            finally:
                os.killpg(container.pid, signal.SIGKILL)
    assert stored(tmp_path).keys() == {identity_of(binary)}


def test_a_cgroup_that_comes_and_goes(tmp_path, service):
    mounts = [each.mountpoint for each in psutil.disk_partitions(True) if each.fstype == "cgroup2"]
    if not (mounts and os.access(mounts[0], os.W_OK)):
        pytest.skip("no cgroup can be made here")
    group = Path(mounts[0], f"autofdo-py-test-{os.getpid()}")
    outsider = shutil.copy(service, tmp_path / "outsider")
    group.mkdir()
    try:
        with start(tmp_path, "--cgroup", group, "--window", LONG_WINDOW) as daemon:
            daemon.wait_until_sampling()
            group.rmdir()
            daemon.process.send_signal(signal.SIGHUP)  # which ends the window
            daemon.wait_for("will be retried: cannot open the cgroup")
            group.mkdir()
            daemon.wait_until_sampling()
            run(outsider, 100)
            run("sh", "-c", 'echo $$ >"$1/cgroup.procs"; exec "$2" 200', "sh", group, service)
    finally:
        group.rmdir()
    assert "recording works again" in daemon.log
    assert list(stored(tmp_path)[identity_of(service)].samples_by_path) == [str(service)]


def test_readiness_reloading_and_metrics(tmp_path):
    pytest.importorskip("prometheus_client")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = tmp_path / "config.toml"
    config.write_text("")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0autofdo-py-test-{os.getpid()}")
        manager.settimeout(60)
        environment = os.environ | {"NOTIFY_SOCKET": f"@autofdo-py-test-{os.getpid()}"}

        def reload(text):
            config.write_text(text)
            daemon.process.send_signal(signal.SIGHUP)
            assert manager.recv(99).startswith(b"RELOADING=1\n")
            assert manager.recv(99) == b"READY=1"

        with start(tmp_path, "--config", config, env=environment) as daemon:
            assert manager.recv(99) == b"READY=1"
            reload(f'metrics = {port}\nbinaries = ["a\\n<0>\\u001b[2J"]')
            assert "sampling a\\n<0>\\x1b[2J on" in daemon.log
            reload("duty = 7")
            assert f"kept the old configuration: {config}: duty" in daemon.log
            with socket.create_server(("127.0.0.1", 0)) as taken:
                reload(f"metrics = {taken.getsockname()[1]}")
            assert listening(daemon) == [("127.0.0.1", port)]
            daemon.wait_for_windows()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{port}/metrics") as response:
                metrics = response.read().decode()
            assert "autofdo_failed_reloads_total 2.0" in metrics
            assert "autofdo_windows_total 0.0" not in metrics
            reload("")
            assert not listening(daemon)
        assert manager.recv(99) == b"STOPPING=1"


def test_the_journal_gets_priorities(tmp_path):
    (tmp_path / "daemon.log").touch()
    status = (tmp_path / "daemon.log").stat()
    environment = os.environ | {"JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino}"}
    with start(tmp_path, env=environment) as daemon:
        daemon.wait_for_windows()
    assert [line[:9] for line in daemon.log.splitlines()[:2]] == ["<6>sampli", "<7>stored"]


def test_a_failure_to_start_is_one_line(tmp_path):
    done = autofdo("daemon", "--store", tmp_path / "s", "--cgroup", tmp_path, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "cannot open the cgroup" in done.stderr


def test_it_agrees_with_perf_record(tmp_path):
    """By sampled address. From there on both take one path, whose inference can put the cost of a
    four-instruction loop nearly twice as high for one recording as for its twin."""
    require_tool("perf")
    figures = trials.agreement(tmp_path, 1500, LONG_WINDOW)
    assert figures["overlap of addresses"] > 0.85, figures
    assert 0.7 < figures["ratio of weights"] < 1.3, figures


def test_kills(tmp_path):
    assert trials.kills(tmp_path, 4)["kills"] == 4


def test_a_full_disk(tmp_path, may_mount):
    figures = trials.full_disk(tmp_path, 1)
    assert figures["whole windows"] == figures["reported"] > 1


def test_a_short_soak(tmp_path):
    """Only its own programs, since decoding a stranger as large as a browser takes memory too."""
    figures = trials.soak(tmp_path, seconds=4, per_second=25, window=0.05, binaries=f"{tmp_path}/*")
    memory, descriptors = figures["MiB by fifth"], figures["descriptors by fifth"]
    assert not figures["failures"]
    assert memory[-1] - memory[1] < 8
    assert descriptors[-1] == descriptors[0]
