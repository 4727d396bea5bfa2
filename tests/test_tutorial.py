"""The tutorial's commands work as they are printed, on smaller logs."""

import re

import pytest

from tests.support.manual import blocks, run_script
from tests.support.tools import FIXTURES, require_tool

SMALLER = {"150000": "20000", "--rounds 20": "--rounds 3"}


@pytest.mark.usefixtures("live_sampling")
def test_the_tutorial(tmp_path):
    require_tool("cmake")
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    steps = [
        re.sub("|".join(SMALLER), lambda size: SMALLER[size[0]], script)
        for script in blocks("tutorial.md", "sh")
    ]
    run_script(steps[0], tmp_path)
    project = tmp_path / "tally"
    (project / "CMakeLists.txt").write_text(*blocks("tutorial.md", "cmake"))
    _, _, shown, rebuilt, timed, changed = (run_script(step, project) for step in steps[1:])
    assert re.match(r"verdict: +(good|usable)", shown)
    assert "static int peek" in (project / "report.html").read_text()
    assert "built with this profile" in rebuilt
    assert re.search(r"faster|slower", timed)
    assert "parse_string, now read_text" in changed
