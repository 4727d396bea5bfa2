import json
import subprocess

import pytest

from autofdo_py.cli import main
from autofdo_py.formats.gcov import GcovFile, encode
from autofdo_py.profile.model import Function, Instance, SourceProfile
from tests.support.tools import AUTOFDO


@pytest.fixture
def profile(tmp_path):
    parse = Instance(
        1000,
        {0: 1000, 0xFFFF << 16: 500, 2 << 16 | 3: 1000},
        targets={2 << 16 | 3: {"rare": 100, "common": 900}},
        inlined={(1 << 16, Function("peek")): Instance(0, {0: 500})},
    )
    functions = {Function("parse"): parse, Function("a\x1b[2J\udcff"): Instance(1, {0: 1000})}
    path = tmp_path / "profile"
    path.write_bytes(encode(GcovFile(2, SourceProfile(functions))))
    return str(path)


def test_functions_are_ranked_and_names_stay_text(profile, capsys):
    assert main(["show", profile]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "file version 2 (GCC 12, 13, 14, 15), 2 functions",
        "share  total  entries  function",
        "75.0%  3,000    1,000  parse",
        r"25.0%  1,000        1  a\x1b[2J\udcff",
    ]
    main(["show", profile, "--top", "1"])
    assert capsys.readouterr().out.endswith("parse\n")


def test_one_function(profile, capsys):
    assert main(["show", profile, "--function", "parse"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "parse: 1,000 entries",
        "  -1: 500",
        "  +0: 1,000",
        "  +1: inlined peek",
        "    +0: 500",
        "  +2.3: 1,000  common: 900  rare: 100",
    ]


def test_json(profile, capsys):
    assert main(["show", profile, "--json"]) == 0
    parse, odd = json.loads(capsys.readouterr().out)["functions"]
    assert (parse["head"], parse["total"], odd["name"]) == (1000, 3000, "a\x1b[2J\udcff")
    targets = {"common": 900, "rare": 100}
    assert {"offset": 2, "discriminator": 3, "count": 1000, "targets": targets} in parse["lines"]
    assert [(each["offset"], each["name"]) for each in parse["inlined"]] == [(1, "peek")]


@pytest.mark.parametrize("name", ["absent", ""])
def test_an_unknown_function_is_an_error(profile, capsys, name):
    assert main(["show", profile, "--function", name]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert f"no function {name}" in printed.err


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    functions = {Function(f"f{n}"): Instance(n, {0: n}) for n in range(3000)}
    (tmp_path / "big").write_bytes(encode(GcovFile(2, SourceProfile(functions))))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*AUTOFDO, "show", "--json", tmp_path / "big"], **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
