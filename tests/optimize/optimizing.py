"""Running `optimize` on the project of conftest.py, and seeing what it left."""

import re
from pathlib import Path

from autofdo_py.optimize import runs
from tests.end_to_end.judges import function_names
from tests.support.tools import (
    OLD_PROFILE,
    autofdo,
    run,
)

QUICK = "--samples", 200, "--rounds", 3, "--benchmark", "true"
IS_SECOND_BUILD = 'echo "$CFLAGS" | grep -q fauto-profile'
IS_GCDA_BUILD = 'echo "$CFLAGS" | grep -q -e -wrapper'
MARKS = {"afdo": "fauto-profile", "gcda": "fprofile-use"}  # GCC records its flags in the binary
IS_OPTIMIZED = "grep -q fauto-profile app"


def pretend_times(monkeypatch, **seconds):
    """Have each route's build take so long in each round, and the baseline one second."""
    times = {
        via: (runs.Comparison((1.0,) * len(each), tuple(each), len(seconds)),) * 2
        for via, each in seconds.items()
    }
    monkeypatch.setattr(runs, "compare", lambda *_: times)


def arguments(*options, build="make -B", command="./app", binary="app"):
    return "optimize", "--build", build, "--run", command, "-b", binary, *QUICK, *options


def optimize(*options, **commands):
    return autofdo(*arguments(*options, **commands))


def failure(*options, **commands):
    done = autofdo(*arguments(*options, **commands), check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "Traceback" not in done.stderr
    return done.stderr


def routes_in(binary):
    return {via for via, mark in MARKS.items() if mark.encode() in binary.read_bytes()}


def has_profile(binary):
    return bool(routes_in(binary))


def check_baseline_is_in_place(project):
    assert not has_profile(project / "app")
    assert run("./app").stdout == "to stdout\n"
    assert not list(project.glob(".autofdo*"))


def check_old_profile_is_kept(project, said):
    assert (project / "fbdata.afdo").read_bytes() == OLD_PROFILE
    assert "in_thread" in function_names(Path(re.search(r"the new profile is in (.*)", said)[1]))
