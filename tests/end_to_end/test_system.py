"""`system` on a real whole-machine recording of two busy programs."""

import re
from types import SimpleNamespace

import pytest

from tests.end_to_end.judges import function_names
from tests.support.tools import FIXTURES, autofdo, require_tool, run, unavailable


@pytest.fixture(scope="module")
def machine(compiled, tmp_path_factory):
    """The programs have their code at the same addresses, under other names."""
    flags = FIXTURES / "programs/spin.c", "-pthread", "-no-pie"
    app = compiled("tasks.c", *flags)
    rival = compiled("tasks.c", *flags, "-Din_library=in_rival", name="rival")
    recording = tmp_path_factory.mktemp("system") / "perf.data"
    record = require_tool("perf"), "record", "-a", "-N", "-e", "cpu-clock", "-o", recording
    done = run(*record, "sh", "-c", f"'{app}' & '{rival}'; wait", check=False)
    if done.returncode:
        unavailable(f"perf may not record the whole machine: {done.stderr}")
    script = run(require_tool("perf"), "script", "-F", "ip,dso", "-i", recording).stdout
    samples = {binary: script.count(f"({binary})") for binary in (app, rival)}
    assert min(samples.values()) > 100
    return SimpleNamespace(app=app, rival=rival, recording=recording, samples=samples)


def test_only_the_named_binary_is_counted(machine, tmp_path):
    done = autofdo("system", "-b", machine.app, machine.recording, cwd=tmp_path)
    assert f"used {machine.samples[machine.app]:,} of" in done.stderr
    names = function_names(tmp_path / "fbdata.afdo")
    assert names >= {"in_main", "in_thread", "in_child", "in_library"}
    assert "in_rival" not in names


def test_two_binaries_share_a_profile(machine, tmp_path):
    autofdo("system", "-b", machine.app, "-b", machine.rival, machine.recording, cwd=tmp_path)
    assert function_names(tmp_path / "fbdata.afdo") >= {"in_library", "in_rival"}


def test_without_a_binary_they_are_listed_by_share(machine, tmp_path):
    listing = autofdo("system", machine.recording, cwd=tmp_path).stdout
    rows = re.findall(r"^ *[\d.]+% +([\d,]+) +\w* +(\S.*)$", listing, re.MULTILINE)
    samples = [int(count.replace(",", "")) for count, _ in rows]
    assert samples == sorted(samples, reverse=True)
    for binary, expected in machine.samples.items():
        assert (f"{expected:,}", str(binary)) in rows
    assert not any(tmp_path.iterdir())


def test_processes_can_be_chosen_by_name(machine):
    listing = autofdo("system", machine.recording, "--comm", "rival").stdout
    assert str(machine.rival) in listing
    assert str(machine.app) not in listing
