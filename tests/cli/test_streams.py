"""Standard streams that are closed, full or in a narrow encoding."""

import os
import shutil

import pytest

from tests.support.tools import AUTOFDO, EXAMPLE_BINARY, EXAMPLE_RECORDING, FIXTURES, autofdo, run

PROFILE = FIXTURES / "stored/version-1.afdo"


def redirected(redirection, *arguments):
    return run("sh", "-c", f'exec "$@" {redirection}', "sh", *AUTOFDO, *arguments, check=False)


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-"])
def test_a_conversion_needs_no_stream(tmp_path, closed):
    output = tmp_path / "app.afdo"
    done = redirected(closed, "offline", EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY, "-o", output)
    assert (done.returncode, done.stdout, output.exists()) == (0, "", True)


def test_closed_input_is_an_empty_recording():
    assert "it is empty" in redirected("<&-", "inspect", "-").stderr


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["show", PROFILE, "--json"], 1),
        (["dump_gcov", PROFILE], 1),
        (["diff", PROFILE, PROFILE], 2),
    ],
)
def test_a_result_that_cannot_be_written_is_one_error(arguments, status):
    done = redirected(">/dev/full", *arguments)
    said = "autofdo-py: error: cannot write to standard output: No space left on device\n"
    assert (done.returncode, done.stderr) == (status, said)


def test_a_name_that_the_encoding_lacks_is_escaped(tmp_path):
    binary = shutil.copy(EXAMPLE_BINARY, tmp_path / "\u4e2d")
    done = autofdo("doctor", binary, env=os.environ | {"PYTHONIOENCODING": "ascii"}, check=False)
    assert f"Binary {tmp_path}/\\u4e2d" in done.stdout
