import re
import sys
from importlib.metadata import version

import pytest

import autofdo_py
from autofdo_py.cli import COMMANDS, main
from tests.support.tools import autofdo, run


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as caught:
        main([command, "--help"])
    assert caught.value.code == 0
    assert f"usage: autofdo-py {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "status"),
    [("", 2), ("nonsense", 2), ("offline perf.data", 2), ("optimize -b app", 2), ("run", 125)],
)
def test_wrong_usage_gives_one_line(words, status, capsys):
    with pytest.raises(SystemExit) as caught:
        main(words.split())
    assert caught.value.code == status
    assert re.fullmatch(r"autofdo-py: error: .*--help\)\n", capsys.readouterr().err)


def test_version():
    assert autofdo("--version").stdout == f"autofdo-py {version('autofdo-py')}\n"


def test_help_loads_no_heavy_library():
    imports = run(sys.executable, "-X", "importtime", "-m", "autofdo_py", "--help").stderr
    assert "argparse" in imports
    assert not re.search(r"\b(numpy|scipy|capstone|elftools|rich)\b", imports)


def test_every_public_name_can_be_imported():
    assert [getattr(autofdo_py, name).__name__ for name in autofdo_py.__all__] == autofdo_py.__all__
