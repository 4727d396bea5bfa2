import re
import time
from dataclasses import replace
from pathlib import Path

import pytest

from autofdo_py.daemon.config import Config, ConfigError, load_config
from autofdo_py.support.quantities import format_time, parse_time
from tests.support.tools import ROOT, require_tool, run

EXAMPLE = ROOT / "packaging/autofdo-py.toml"
UNIT = ROOT / "packaging/autofdo-py.service"


def load(tmp_path, text, **overrides):
    (tmp_path / "c.toml").write_text(text)
    return load_config(tmp_path / "c.toml", overrides)


def test_the_example_gives_the_defaults_and_its_comments_are_valid(tmp_path):
    defaults = Config(Path("/var/lib/autofdo-py"))
    assert load_config(EXAMPLE) == defaults
    assert defaults.metrics is None
    assert load(tmp_path, re.sub(r"(?m)^#(?=\w)", "", EXAMPLE.read_text())) == replace(
        defaults,
        binaries=("/srv/app/current/bin/server", "libapp.so*"),
        cgroup=Path("/sys/fs/cgroup/system.slice"),
        frequency=1000,
        overhead=0.01,
        metrics=("127.0.0.1", 9464),
    )


def test_options_override_the_file(tmp_path):
    config = load(tmp_path, 'store = "a"\nwindow = "2m"\nperiod = 50000', store="b", frequency=9)
    assert config == Config(Path("b"), window=120, frequency=9)


@pytest.mark.parametrize(
    ("text", "address"), [(":80", ("127.0.0.1", 80)), ("[::1]:80", ("::1", 80))]
)
def test_metrics_addresses(text, address):
    assert load_config(None, {"store": "s", "metrics": text}).metrics == address


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("windw = 1", "windw is not a setting"),
        ("window = ", "not valid TOML"),
        ("window = 0", "window: '0' is not a positive duration"),
        ("window = nan", "window: 'nan'"),
        ('window = "2h"', "between"),
        ("duty = 10", "duty: 10 is not"),
        ("duty = true", "duty: True is not"),
        ('binaries = "app"', "not a list"),
        ("binaries = [1]", "not a name"),
        ('pmu = "fast"', "not one of auto"),
        ("frequency = 1\nperiod = 1", "both set"),
        ("frequency = -1", "positive whole"),
        ("max_age = 14", "has no unit"),
        ("max_size = 100", "less than"),
        ("metrics = true", "neither a port"),
        ("metrics = 70000", "neither a port"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, f'store = "s"\n{text}')


def test_a_store_and_a_readable_file_are_needed(tmp_path):
    with pytest.raises(ConfigError, match="no store"):
        load_config()
    with pytest.raises(ConfigError, match="cannot read"):
        load_config(tmp_path / "absent")


def test_times():
    assert parse_time("2026-03-01T00:00+01:00") == 1772319600
    assert parse_time(format_time(1772319600)) == 1772319600
    assert parse_time("7d") <= time.time() - 7 * 86400 < parse_time("6d")
    with pytest.raises(ValueError, match="neither an age"):
        parse_time("7")


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("ExecStart=autofdo-py", "ExecStart=true"))
    assert UNIT.name not in run(require_tool("systemd-analyze"), "verify", unit).stderr
