"""Recording here and converting elsewhere, and keeping samples when no profile can be written."""

import signal
import stat
import subprocess
import sys

import pytest

from autofdo_py import read_recordings, write_counts
from tests.end_to_end.judges import function_names
from tests.end_to_end.workshop import command
from tests.support.tools import (
    EXAMPLE_BINARY,
    EXAMPLE_RECORDING,
    FIXTURES,
    OLD_PROFILE,
    autofdo,
    require_tool,
    run,
)

RUN = "run", "--frequency", 5000
SPINNERS = {"in_main", "in_thread", "in_child"}

ENDED_WHILE_CONVERTING = """
import signal, sys, autofdo_py
from autofdo_py.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
autofdo_py.Converter.convert = lambda *_: signal.raise_signal(int(sys.argv[1]))
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def tasks(compiled, live_sampling):
    return compiled("tasks.c", FIXTURES / "programs/spin.c", "-pthread")


@pytest.fixture
def stripped(tasks, tmp_path):
    run(require_tool("strip"), tasks, "-o", tmp_path / "stripped")
    return tmp_path / "stripped"


@pytest.fixture
def example_counts(tmp_path):
    write_counts(read_recordings([EXAMPLE_RECORDING]), tmp_path / "example")
    return tmp_path / "example"


def profile_of(*sources, folder, verb="offline"):
    status, _, said = command(verb, *sources, "-b", EXAMPLE_BINARY, "-o", folder / "out")
    assert status == 0, said
    return (folder / "out").read_bytes()


def converts(counts, binary):
    autofdo("offline", counts, "-b", binary, "-o", counts.parent / "later")
    return function_names(counts.parent / "later") >= SPINNERS


@pytest.mark.parametrize("verb", ["offline", "system"])
def test_counts_give_the_same_profile_as_their_recording(example_counts, tmp_path, verb):
    expected = profile_of(EXAMPLE_RECORDING, folder=tmp_path)
    assert profile_of(example_counts, folder=tmp_path, verb=verb) == expected


def test_counts_mix_with_recordings_and_come_through_a_pipe(example_counts, tmp_path):
    expected = profile_of(EXAMPLE_RECORDING, EXAMPLE_RECORDING, folder=tmp_path)
    with subprocess.Popen(["cat", example_counts], stdout=subprocess.PIPE) as cat:
        autofdo(
            "offline", "-", EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY, stdin=cat.stdout, cwd=tmp_path
        )
    assert (tmp_path / "fbdata.afdo").read_bytes() == expected


def test_counts_are_neither_filtered_nor_overwritten(example_counts):
    assert "not kept by process" in command("system", example_counts, "--pid", "1")[2]
    _, _, said = command("offline", example_counts, "-b", EXAMPLE_BINARY, "-o", example_counts)
    assert "is not an AutoFDO profile" in said


def test_damaged_counts_are_named_and_can_be_skipped(example_counts, tmp_path):
    (cut := tmp_path / "cut").write_bytes(example_counts.read_bytes()[:-9])
    status, _, said = command("system", example_counts, cut)
    assert status == 1
    assert f"{cut}: the counts are damaged" in said
    assert read_recordings([example_counts, cut], keep_going=True).unreadable == 1


def test_a_stripped_binary_is_recorded_here_and_converted_elsewhere(tasks, stripped, tmp_path):
    counts = tmp_path / "counts"
    autofdo(*RUN, "--counts", counts, "-b", stripped, "--", stripped, cwd=tmp_path)
    stripped.unlink()
    assert list(tmp_path.iterdir()) == [counts]
    assert stat.S_IMODE(counts.stat().st_mode) == 0o600
    assert converts(counts, tasks)


def test_counts_and_a_profile_together_agree(tasks, tmp_path):
    autofdo(
        *RUN, "--event", "task-clock", "--counts", "counts", "-o", "now", "--", tasks, cwd=tmp_path
    )
    assert converts(tmp_path / "counts", tasks)
    assert (tmp_path / "now").read_bytes() == (tmp_path / "later").read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        ["--counts", "absent/counts"],
        ["--counts", "a", "-o", "./a"],
        ["--counts", "a", "-b", "absent"],
        ["--event", "nonsense"],
    ],
    ids=" ".join,
)
def test_a_doomed_run_does_not_start(options, tmp_path):
    done = autofdo("run", *options, "--", "touch", "ran", cwd=tmp_path, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("failure", ["no debug information", "died of SIGSEGV"])
def test_a_failure_keeps_the_old_profile_and_the_new_samples(tasks, stripped, tmp_path, failure):
    crashes = "SIGSEGV" in failure
    script = f"ulimit -c 0; '{tasks}'; kill -SEGV $$" if crashes else stripped
    (tmp_path / "fbdata.afdo").write_bytes(OLD_PROFILE)
    for _ in range(2):
        done = autofdo(*RUN, "--", "sh", "-c", script, cwd=tmp_path, check=False)
    assert done.returncode == (128 + signal.SIGSEGV if crashes else 125)
    assert failure in done.stderr
    assert (tmp_path / "fbdata.afdo").read_bytes() == OLD_PROFILE
    _, saved = sorted(tmp_path.glob("*.counts"), key=lambda path: str(path) in done.stderr)
    assert str(saved) in done.stderr
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    assert converts(saved, tasks)


def test_samples_go_to_the_temporary_folder_if_the_output_folder_is_gone(
    tasks, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (folder := tmp_path / "a" / "b").mkdir(parents=True)
    script = f"'{tasks}'; rm -r '{folder.parent}'"
    done = autofdo(*RUN, "-o", folder / "out", "--", "sh", "-c", script, check=False)
    (saved,) = tmp_path.iterdir()
    assert done.returncode == 125
    assert str(saved) in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_samples_survive_an_end_during_conversion(tasks, tmp_path, number):
    words = int(number), *RUN, "--", tasks
    done = run(sys.executable, "-c", ENDED_WHILE_CONVERTING, *words, cwd=tmp_path, check=False)
    (saved,) = tmp_path.iterdir()
    assert done.returncode in (-number, 128 + number)
    assert (str(saved) in done.stderr) == (number != signal.SIGKILL)
    assert read_recordings([saved]).samples.total() > 500
