"""The manual's way from a server under the daemon, through a source change, to a faster build."""

import re
import shlex

from benchmarks.daemon import LONG_WINDOW, Daemon
from tests.support.manual import blocks, run_script
from tests.support.tools import FIXTURES, require_tool, run


def instructions(binary):
    """They stand for the time, which a loaded machine cannot tell."""
    said = run(require_tool("valgrind"), "--tool=lackey", "--basic-counts=yes", binary, 5).stderr
    return int(re.search(r"guest instrs: +([\d,]+)", said)[1].replace(",", ""))


def test_from_a_server_to_a_faster_release(tmp_path, whole_machine):
    *_, serving, releasing = blocks("recipes.md", "sh")
    text = (FIXTURES / "slower/nested-loop.c").read_text()
    (source := tmp_path / "app.c").write_text(text)
    for folder in "released", "server":
        (tmp_path / folder).mkdir()
    run("gcc", "-O2", "-g", "app.c", "-o", "released/app", cwd=tmp_path)
    run(require_tool("strip"), "released/app", "-o", "server/app", cwd=tmp_path)
    options = *shlex.split(serving)[2:], "--window", LONG_WINDOW, "--duty", 1
    with Daemon(tmp_path, *options, cwd=tmp_path) as daemon:
        daemon.wait_until_sampling()
        run(tmp_path / "server/app", 3000)

    text = text.replace("request", "answer").replace("      h +=", "      /* hot */\n\n      h +=")
    source.write_text(f"/* The next release. */\n{text}")
    run("gcc", "-O2", "-g", "app.c", "-o", "plain", cwd=tmp_path)
    printed = run_script(releasing, tmp_path, training=200)
    assert "The optimised build is in place" in printed
    assert "100.0% of its counts apply" in printed
    assert instructions(tmp_path / "app") < 0.8 * instructions(tmp_path / "plain")
