"""Installed in a new venv, with only its declared dependencies, all three modes run."""

import os
import sys

import pytest

from tests.end_to_end.judges import function_names
from tests.support.tools import (
    EXAMPLE_BINARY,
    EXAMPLE_RECORDING,
    FIXTURES,
    ROOT,
    require_tool,
    run,
)

pytestmark = pytest.mark.usefixtures("live_sampling")


@pytest.fixture
def check_install(compiled, tmp_path):
    def check(requirement):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        outside = {"cwd": tmp_path, "env": clean}
        run(sys.executable, "-m", "venv", "venv", **outside)
        run("venv/bin/pip", "install", "--no-compile", requirement, **outside)
        tasks = compiled("tasks.c", FIXTURES / "programs/spin.c", "-pthread")
        for mode, arguments, function in [
            ("offline", (EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY), "parse_value"),
            ("system", (EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY), "parse_value"),
            ("run", ("--frequency", 5000, "--", tasks), "in_main"),
            ("run", ("--memprof", "--", tasks), "in_main"),
        ]:
            run("venv/bin/autofdo-py", mode, "-o", mode, *arguments, **outside)
            assert function in function_names(tmp_path / mode)

    return check


def test_from_a_wheel(check_install, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    check_install(*tmp_path.glob("*.whl"))


def test_from_a_git_url(check_install):
    require_tool("git")
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    check_install(f"git+{ROOT.as_uri()}")
