"""Where the gcda route departs from the counts as measured, each with the case that it is for."""

import re

import pytest

from autofdo_py import build_flags, read_profile
from autofdo_py.backends.afdo.profile_file import encode_profile
from autofdo_py.backends.gcda.wrapper import HOT_INLINING
from autofdo_py.profile.model import COLUMN_SHIFT, LINE_SHIFT, Function, Trait
from tests.gcda.builds import DUMP, KNOWN, block_counts, functions_in, odds_in, profile_of, quietly
from tests.support.tools import FIXTURES, gcc

SOURCE = FIXTURES / "programs/hot_call.c"


def callers_of_take(folder, *command):
    quietly(*command, "-c", SOURCE, f"{DUMP}=dump", cwd=folder)
    functions = functions_in(folder / "dump")
    return {name for name, text in functions.items() if re.search(r"= take\S* \(", text)}


@pytest.mark.parametrize("release", [10, 12, 14, 16])
def test_a_hot_call_is_inlined_up_to_the_limits_of_o3(release, tmp_path):
    cc = gcc(release)
    quietly(cc, "-O2", "-g", SOURCE, "-o", tmp_path / "app")
    flags = build_flags(profile_of(tmp_path / "app"), release).words
    assert "skip_line" not in callers_of_take(tmp_path, cc, "-O2", *flags)
    # With the user's own limits, here those of -O2, the counts alone do not bring it about.
    limits = "max-inline-insns-auto=15", "inline-heuristics-hint-percent=200"
    own = [f"--param={limit}" for limit in limits]
    assert "skip_line" in callers_of_take(tmp_path, cc, "-O2", *own, *flags)
    quietly(cc, "-Os", *flags, "-frecord-gcc-switches", "-S", SOURCE, cwd=tmp_path)
    assert HOT_INLINING[0].partition("=")[2] not in (tmp_path / "hot_call.s").read_text()


@pytest.mark.parametrize("release", [12, 16])
def test_a_loop_that_became_memset_is_not_taken_for_one_that_never_repeats(release, tmp_path):
    source = tmp_path / "clear.c"
    source.write_text(
        "int table[1000];\n"
        "__attribute__((noipa)) void clear_all(void)\n{\n"
        "  for (int n = 0; n < 1000; n++)\n    table[n] = 0;\n}\n"
        "int main(void)\n{\n  for (int n = 0; n < 50000; n++)\n    clear_all();\n}\n"
    )
    entries, *counts = block_counts(source, "clear_all", release)
    assert max(counts) > 5 * entries > 0


def test_lines_of_inlined_code_that_lost_its_scope_do_not_cost_a_function_its_counts(tmp_path):
    quietly(gcc(12), "-O2", "-g", KNOWN, "-o", tmp_path / "app")
    file = read_profile(path := profile_of(tmp_path / "app"))
    step = file.measured.functions[Function("step")]
    for lines_before in range(28, 36):
        at = 70 << COLUMN_SHIFT | (-lines_before & 0xFFFF) << LINE_SHIFT
        step.counts[at], step.traits[at] = 0, Trait.BRANCH
    path.write_bytes(encode_profile(file))
    quietly(gcc(12), "-O2", *build_flags(path, 12).words, f"{DUMP}=dump", "-c", KNOWN, cwd=tmp_path)
    assert odds_in(tmp_path / "dump")["step"] == pytest.approx(7, rel=0.1)
