"""--format, judged by llvm-profdata and clang."""

import re

import pytest

from tests.end_to_end.workshop import command
from tests.support.tools import (
    EXAMPLE_BINARY,
    EXAMPLE_RECORDING,
    FIXTURES,
    pmusim,
    require_tool,
    run,
)


@pytest.fixture
def converted(compiled, tmp_path):
    def convert(source, format, *flags, compiler=None):
        binary, output = compiled(source, *flags, compiler=compiler), tmp_path / format
        recording = pmusim(tmp_path / "data", binary, options=("--period", 1009))
        assert command("offline", recording, "-b", binary, "--format", format, "-o", output)[0] == 0
        return output

    return convert


@pytest.mark.parametrize("compiler", ["gcc", "clang-19"])
def test_clang_weighs_branches_by_it(converted, compiler):
    profile = converted("known.c", "llvm", "-fno-inline", compiler=require_tool(compiler))
    flags = "-O2", "-g", "-fno-inline", "-S", "-emit-llvm", "-o-", f"-fprofile-sample-use={profile}"
    code = run(require_tool("clang-19"), *flags, FIXTURES / "programs/known.c").stdout
    node = re.search(r"@step\(.*?br i1 [^\n]*!prof (!\d+)", code, re.DOTALL)[1]
    weights = re.search(
        rf'^{node} = !{{!"branch_weights", i32 (\d+), i32 (\d+)', code, re.MULTILINE
    )
    low, high = sorted(map(int, weights.groups()))
    assert high / low == pytest.approx(7, rel=0.15)


def test_llvm_profdata_reads_every_line_of_a_cxx_profile(converted):
    profile = converted("routes.cc", "llvm")
    tool = require_tool("llvm-profdata-19", "llvm-profdata")
    again = run(tool, "merge", "--sample", "--text", profile, "-o", "-").stdout

    def lines(text):
        return sorted(
            (len(line) - len(line.lstrip()), sorted(line.split())) for line in text.splitlines()
        )

    assert lines(again) == lines(profile.read_text())
    assert "\n   " in again


def test_folded_stacks_are_demangled_inline_stacks(converted):
    rows = [
        line.rpartition(" ") for line in converted("routes.cc", "folded").read_text().splitlines()
    ]
    stacks = [stack.split(";") for stack, _, count in rows if int(count) > 0]
    assert len(stacks) == len(rows) == len({stack for stack, _, _ in rows})
    assert max(map(len, stacks)) > 2
    assert any(frame.startswith("std::") for stack in stacks for frame in stack)


def test_the_default_name_is_not_the_one_that_gcc_looks_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "offline", EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY
    assert command(*source, "--format", "llvm")[0] == 0
    assert command(*source, "-o", "each/", "--format", "folded")[0] == 0
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*")}
    assert files == {"fbdata.prof", "each/tally.folded"}
    with pytest.raises(SystemExit):
        command(*source, "--format", "llvm", "--branches")
