import shutil
import subprocess

import pytest

import pmu
from autofdo_py.daemon.config import Config
from autofdo_py.daemon.windows import open_sampler
from benchmarks.daemon import build_service
from tests.support.tools import require_tool


@pytest.fixture(scope="session")
def whole_machine(tmp_path_factory, live_sampling):
    """Takes more privilege than sampling one's own process."""
    require_tool("gcc")
    try:
        with open_sampler(Config(tmp_path_factory.getbasetemp(), pmu="timer")):
            pass
    except pmu.PmuError as error:
        pytest.skip(f"the whole machine cannot be sampled here: {error}")


@pytest.fixture(scope="session")
def may_mount(tmp_path_factory):
    command = ["unshare", "-m", "mount", "-t", "tmpfs", "tmpfs", tmp_path_factory.mktemp("mount")]
    if not shutil.which("unshare") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("file systems cannot be mounted here")


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    require_tool("gcc")
    return build_service(tmp_path_factory.mktemp("service") / "service")
