import pytest

from autofdo_py import diagnose
from tests.end_to_end.workshop import command
from tests.support.tools import EXAMPLE_BINARY, EXAMPLE_RECORDING, require_tool


def test_a_fit_binary(live_sampling):
    status, printed, _ = command("doctor", EXAMPLE_BINARY)
    assert status == 0
    assert "ok       timer" in printed
    assert "built by GCC 12" in printed
    assert "ok       most of it was compiled with -O2" in printed


@pytest.mark.parametrize("path", [EXAMPLE_RECORDING, "absent\x1b"])
def test_what_is_no_binary_fails(path):
    status, printed, _ = command("doctor", "-b", path)
    assert status == 1
    assert "problem" in printed.partition("Binary")[2]
    assert "\x1b" not in printed


@pytest.mark.parametrize(
    ("flag", "verdict", "remedy"),
    [
        ("-g0", "problem", "-g"),
        ("-O0", "warning", "-O2"),
        ("-Wl,--build-id=none", "warning", "--build-id"),
    ],
)
def test_each_defect_has_its_remedy(compiled, flag, verdict, remedy):
    *_, findings = diagnose([compiled("known.c", flag)]).values()
    (finding,) = (each for each in findings if each.verdict != "ok")
    assert finding.verdict == verdict
    assert remedy in finding.remedy


def test_a_binary_from_another_compiler(compiled):
    *_, findings = diagnose(
        [compiled("known.c", compiler=require_tool("clang-19", "clang"))]
    ).values()
    assert any(each.verdict == "warning" and "clang" in each.fact for each in findings)


@pytest.mark.parametrize(
    ("macros", "words"),
    [
        (None, "no gcc on PATH"),
        ("__GNUC__ 4 __clang__", "is not GCC"),
        ("__GNUC__ 8", "GCC 8, which is untested"),
        ("__GNUC__ 15", "built by GCC 12, but gcc is GCC 15"),
    ],
)
def test_the_compiler_on_the_path(tmp_path, monkeypatch, macros, words):
    if macros:
        (tmp_path / "gcc").write_text(f"#!/bin/sh\necho {macros}\n")
        (tmp_path / "gcc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert words in command("doctor", EXAMPLE_BINARY)[1]
