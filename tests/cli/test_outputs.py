"""An output never replaces a file that the user would miss."""

import shutil

import pytest

from tests.end_to_end.workshop import command
from tests.support.tools import (
    AUTOFDO,
    EXAMPLE_BINARY,
    EXAMPLE_RECORDING,
    FIXTURES,
    autofdo,
    require_tool,
    run,
)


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


OFFLINE = "offline", EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY
STORED = FIXTURES / "stored/version-1.afdo"
WRITERS = {
    "gcov": OFFLINE,
    "llvm": (*OFFLINE, "--format", "llvm"),
    "folded": (*OFFLINE, "--format", "folded"),
    "report": ("report", STORED),
    "memory": ("memprof", "export", STORED),
    "yaml": ("memprof", "export", STORED, "--format", "yaml"),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The contents of a file of each kind that we write, and of some that resemble them."""
    folder = tmp_path_factory.mktemp("kinds")
    for name, writer in WRITERS.items():
        assert command(*writer, "-o", folder / name)[0] == 0
    (folder / "Makefile").write_text("JOBS = 4\n")
    (folder / "notes").write_text("chapter 1\nto do\n")
    (folder / "index.html").write_text("<!doctype html><title>Home</title>")
    (folder / "ci.yaml").write_text("---\njobs:\n")
    (folder / "a.c").write_text("int main(void) { return 0; }")
    gcc = require_tool("gcc")
    run("sh", "-ec", f"{gcc} --coverage a.c -o a; ./a; ar rc lib.a a; test -s a.gcda", cwd=folder)
    shutil.copy(FIXTURES / "stored/version-1.counts", folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", WRITERS)
def test_only_an_empty_file_or_one_of_the_same_kind_is_replaced(files, tmp_path, kind):
    replaced = set()
    for name, data in {**files, "empty": b""}.items():
        (path := tmp_path / name).write_bytes(data)
        status, _, said = command(*WRITERS[kind], "-o", path)
        if status:
            assert "choose another name" in said
        else:
            replaced.add(name)
        assert path.read_bytes() == (data if status else files[kind])
    assert replaced == {kind, "empty"}


def test_standard_output_is_appended_to_if_the_shell_says_so(files, tmp_path):
    (path := tmp_path / "log").write_text("before\n")
    run("sh", "-c", '"$@" -o - >>log', "sh", *AUTOFDO, *WRITERS["folded"], cwd=tmp_path)
    assert path.read_bytes() == b"before\n" + files["folded"]


def test_a_dash_is_a_standard_stream(tmp_path):
    offline = *OFFLINE, "-o", "-"
    assert "\nparse_string;take " in autofdo(*offline, "--format", "folded", cwd=tmp_path).stdout
    with (FIXTURES / "stored/version-1.afdo").open("rb") as profile:
        assert "parse_string" in autofdo("show", "-", stdin=profile, cwd=tmp_path).stdout
    assert not list(tmp_path.iterdir())
