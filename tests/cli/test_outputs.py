"""An output never replaces a file that the user would miss."""

import shutil

import pytest

from tests.end_to_end.workshop import command
from tests.support.tools import EXAMPLE_BINARY, EXAMPLE_RECORDING, FIXTURES, autofdo


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("offline data -b app -o main.c", "main.c"),
        ("offline data -b app --format llvm -o profile", "profile"),
        ("offline --list recordings -b app -o recordings", "recordings"),
        ("merge profile -o main.c", "main.c"),
        ("merge --list profiles -o ./profiles", "profiles"),
        ("memprof export profile -o profile", "profile"),
        ("report profile -o profile", "profile"),
        ("create_gcov -profiler text -binary app -profile text -gcov text", "text"),
        ("create_gcov -flagfile flags -profile data -gcov flags", "flags"),
    ],
)
def test_refusals(tmp_path, monkeypatch, line, kept):
    monkeypatch.chdir(tmp_path)
    for name, source in [
        ("app", EXAMPLE_BINARY),
        ("data", EXAMPLE_RECORDING),
        ("main.c", FIXTURES / "demo/main.c"),
        ("profile", FIXTURES / "stored/version-1.afdo"),
    ]:
        shutil.copy(source, name)
    texts = {"recordings": "data", "profiles": "profile", "text": "0\n0\n0", "flags": "-binary=app"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    before = (tmp_path / kept).read_bytes()
    status, _, said = command(*line.split())
    assert (status, "choose another name" in said) == (1, True), said
    assert (tmp_path / kept).read_bytes() == before


def test_a_dash_is_a_standard_stream(tmp_path):
    offline = "offline", EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY, "-o", "-"
    assert "\nparse_string;take " in autofdo(*offline, "--format", "folded", cwd=tmp_path).stdout
    with (FIXTURES / "stored/version-1.afdo").open("rb") as profile:
        assert "parse_string" in autofdo("show", "-", stdin=profile, cwd=tmp_path).stdout
    assert not list(tmp_path.iterdir())
