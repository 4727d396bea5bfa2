"""Builds and runs that do not do what `optimize` asked of them."""

import re
import shutil

import pytest

from tests.optimize.optimizing import check_baseline_is_in_place, failure, optimize
from tests.support.tools import (
    run,
)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        ("make", "left app as it was"),
        ("rm -f app; make", "did not reach the compiler"),
        ("make -B CFLAGS='-O2 -g'", "did not reach the compiler"),
        (
            "gcc -O2 -g -flto -c tasks.c spin.c; gcc $CFLAGS -flto -pthread tasks.o spin.o -o app",
            "did not reach the compiler",
        ),
        ("make -B CFLAGS='-O2 -g -gno-record-gcc-switches'", "did not reach the compiler"),
    ],
)
@pytest.mark.usefixtures("both_routes")
def test_a_rebuild_that_ignores_the_profile_is_refused(project, build, cause):
    message = failure(build=build)
    assert cause in message
    assert "make -B" in message.splitlines()[-1]
    check_baseline_is_in_place(project)


@pytest.mark.parametrize("flags", ["", "-flto"])
@pytest.mark.usefixtures("both_routes")
def test_a_partial_rebuild_is_pointed_out(monkeypatch, flags):
    monkeypatch.setenv("CFLAGS", flags)
    said = optimize(build="touch spin.c; make").stderr
    assert said.count("only 1 of the 2 source files") == 1
    assert "timing the 3 builds" in said


def test_objects_from_an_earlier_optimisation_are_no_baseline():
    optimize()  # whichever binary it leaves, the objects are those of the second build
    assert "still has code compiled with" in failure(build="rm app; make")


@pytest.mark.parametrize(
    ("commands", "cause"),
    [
        ({"build": "make -B CFLAGS=-O2"}, "no debug information"),
        ({"binary": "absent"}, "made no file absent"),
        ({"binary": "spin.o"}, "object file"),
        ({"command": "cp app copy; ./copy"}, "no samples in app"),
        ({"command": "make -B; ./app"}, "changed the binary"),
    ],
)
def test_commands_that_miss_the_binary(commands, cause):
    assert cause in failure(**commands)


@pytest.mark.parametrize("option", ["--run", "--benchmark"])
@pytest.mark.parametrize("is_same_build", [True, False])
def test_another_copy_of_a_library_is_noticed_after_one_run(project, option, is_same_build):
    run("make", "split", "CFLAGS=-O2 -g" if is_same_build else "CFLAGS=-O1")
    (installed := project / "installed").mkdir()
    shutil.copy("libspin.so", installed / "libspin.so.7")
    (installed / "libspin.so").symlink_to("libspin.so.7")
    elsewhere = "echo >>runs; cd installed && ../split"
    options = "-b", "libspin.so", "--samples", 10**9 if option == "--run" else 200
    said = failure(
        *options, option, elsewhere, build="make -B split", command="./split", binary="split"
    )
    assert re.search(rf"no samples in libspin.so: .* copy, {installed}/libspin.so.7", said)
    assert (project / "runs").read_text() == "\n"
