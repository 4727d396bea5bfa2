import functools
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from autofdo_py.samples.live import SamplingError, sample_command
from tests.end_to_end.workshop import Workshop
from tests.support.tools import FIXTURES, require_tool, run, unavailable

# Property tests try the same examples on every machine, however slow it is.
settings.register_profile(
    "steady",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("steady")

STARTS_A_PROCESS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
"""Python's audit events."""


def pytest_addoption(parser):
    parser.addoption(
        "--fast",
        action="store_true",
        help="skip each test that starts a process, and try fewer examples",
    )


def pytest_configure(config):
    # nohup and background jobs ignore these. Children would inherit that, but not a handler.
    for number in signal.SIGHUP, signal.SIGINT:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    if config.getoption("fast"):
        settings.register_profile("fast", settings.get_profile("steady"), max_examples=10)
        settings.load_profile("fast")


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """A test leaves the fast tier by what it does, so there is no mark or list to keep true."""

    def skip_at_a_new_process(event, _):
        if event in STARTS_A_PROCESS:
            pytest.skip("it starts a process")

    if session.config.getoption("fast"):
        sys.addaudithook(skip_at_a_new_process)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests share only the compilers and pmusim's plug-in with the user's cache."""
    users = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    cache = tmp_path_factory.mktemp("cache")
    (cache / "autofdo-py").mkdir(mode=0o700)
    for shared in ("autofdo-py/gcc", "pmusim"):
        if (users / shared).is_dir():
            (cache / shared).symlink_to(users / shared)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(cache))
        yield


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Build a source from fixtures/programs, once for each set of arguments."""

    @functools.cache
    def compile_once(source, *flags, compiler=None, name="app"):
        compiler = compiler or require_tool("g++" if source.endswith(".cc") else "gcc")
        binary = tmp_path_factory.mktemp("compiled") / name
        run(compiler, "-O2", "-g", FIXTURES / "programs" / source, *flags, "-o", binary)
        return binary

    return compile_once


@pytest.fixture(scope="session")
def live_sampling():
    """For tests that sample a real process, which some kernels and containers forbid."""
    try:
        sample_command(["true"], source="timer")
    except SamplingError as error:
        unavailable(f"live sampling is not possible here: {error}")


@pytest.fixture
def shop(tmp_path, tmp_path_factory, monkeypatch):
    """A `Workshop` that sees none of the user's debug files."""
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)
    monkeypatch.setenv("DEBUGINFOD_CACHE_PATH", str(tmp_path / "debuginfod-cache"))
    monkeypatch.setenv("PERF_BUILDID_DIR", str(tmp_path / "perf-cache"))
    return Workshop(tmp_path, tmp_path_factory.getbasetemp())
