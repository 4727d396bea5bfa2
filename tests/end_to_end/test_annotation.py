"""Losses between DWARF and GCC's blocks, each checked with the real compiler. LBR is simulated."""

import functools
import re

import pytest

from autofdo_py import Converter, read_recordings, write_profiles
from autofdo_py.profile.model import unpack
from benchmarks.quality.losses import read_branches
from tests.end_to_end.judges import calls_in
from tests.support.tools import FIXTURES, gcc, pmusim, run

SOURCE = FIXTURES / "programs/shapes.c"


class Shapes:
    def __init__(self, compiled, folder, release, period):
        self.folder, self.compiler = folder, gcc(release)
        self.binary = compiled(SOURCE.name, compiler=self.compiler)
        recording = pmusim(folder / "data", self.binary, options=("--period", period))
        converter = Converter([self.binary], allow_thin=True)
        self.conversion = converter.convert(read_recordings([recording]))
        self.profile = self.conversion.binaries[0].profile

    def body(self, name):
        (body,) = [body for f, body in self.profile.functions.items() if f.name == name]
        return body

    def rebuild(self):
        """GCC's last tree dump, by function."""
        write_profiles(self.conversion, self.folder / "profile")
        flags = "-O2", "-S", "-fauto-profile=profile", "-fdump-tree-optimized=dump"
        run(
            self.compiler,
            *flags,
            "-fdump-ipa-afdo-details-blocks-lineno=annotated",
            SOURCE,
            cwd=self.folder,
        )
        parts = (self.folder / "dump").read_text().split(";; Function ")
        return {part.partition(" ")[0]: part for part in parts[1:]}


@pytest.fixture
def shapes(compiled, tmp_path):
    return functools.partial(Shapes, compiled, tmp_path)


def profile_of(binary, folder):
    recording = pmusim(folder / "data", binary, options=("--period", 503))
    write_profiles(Converter([binary]).convert(read_recordings([recording])), folder / "profile")
    return folder / "profile"


def offset_of(text, function):
    lines = SOURCE.read_text().splitlines()
    start = next(n for n, line in enumerate(lines) if re.search(rf"\b{function}\(.*\)$", line))
    return next(n for n, line in enumerate(lines[start:]) if text in line)


def line_count(body, offset):
    return max(count for at, count in body.counts.items() if unpack(at)[0] == offset)


@pytest.mark.parametrize("release", [12, 15, 16])
def test_the_copies_of_an_unrolled_line_add_up(shapes, release):
    program = shapes(release, 503)
    for name, rounds in ("unrolled", 10), ("unrolled_in_one_block", 4):
        count = line_count(program.body(name), offset_of("/* unrolled */", name))
        assert count == pytest.approx(20_000 * rounds, rel=0.15)


@pytest.mark.parametrize("release", [12, 15, 16])
def test_a_split_function_is_whole_again(shapes, release):
    program = shapes(release, 101)
    assert b"mostly_short.part.0" in program.binary.read_bytes()
    body = program.body("mostly_short")
    assert 20_000 < body.head < 45_000
    assert "mostly_short" not in {callee.name for _, callee in program.body("main").inlined}
    assert line_count(body, offset_of("n % 4", "mostly_short")) == pytest.approx(40_000, rel=0.15)
    assert line_count(body, offset_of("third(i),", "mostly_short")) == pytest.approx(
        20_000, rel=0.15
    )


def test_a_short_recording_makes_no_function_cold_for_gcc_16(shapes):
    program = shapes(16, 1_000_003)
    assert "complain" not in {function.name for function in program.profile.functions}
    assert "unlikely" not in program.rebuild()["never"].splitlines()[0]


def test_a_long_recording_does(shapes):
    assert "unlikely" in shapes(16, 503).rebuild()["never"].splitlines()[0]


def test_gcc_12_learns_the_length_of_a_loop_that_opens_an_inlined_function(compiled, tmp_path):
    binary = compiled("scanner.c", "-gno-inline-points", compiler=gcc(12))
    profile, dump = profile_of(binary, tmp_path), tmp_path / "annotated"
    flags = f"-fauto-profile={profile}", f"-fdump-ipa-afdo-details-blocks-lineno={dump}"
    run(gcc(12), "-O2", "-S", *flags, FIXTURES / "programs/scanner.c", cwd=tmp_path)
    (loop,) = [b for b in read_branches([dump]).values() if b.function != "main"]
    assert min(loop.probabilities) == pytest.approx(1 / 48, abs=0.01)


def test_gcc_16_learns_the_odds_of_lines_without_a_marker(compiled, tmp_path):
    compiler, dump = gcc(16, "g++"), tmp_path / "annotated"
    profile = profile_of(compiled("templates.cc", compiler=compiler), tmp_path)
    flags = f"-fauto-profile={profile}", f"-fdump-ipa-afdo-details-blocks-lineno={dump}"
    run(compiler, "-O2", "-S", *flags, FIXTURES / "programs/templates.cc", cwd=tmp_path)
    firsts = {b.function: b for b in reversed(read_branches([dump]).values())}
    rarer_ways = {"fill": 1 / 21, "either": 0.1, "pick": 0.1}
    found = {name: min(firsts[name].probabilities) for name in rarer_ways}
    assert found == pytest.approx(rarer_ways, rel=0.3)


@pytest.mark.parametrize("release", [10, 12, 14, 15, 16])
def test_functions_that_dwarf_describes_in_part_get_their_counts(compiled, tmp_path, release):
    compiler, dump = gcc(release, "g++"), tmp_path / "dump"
    profile = profile_of(compiled("lambdas.cc", "-fopenmp", compiler=compiler), tmp_path)
    flags = "-O2", "-fopenmp", "-S", f"-fauto-profile={profile}", f"-fdump-tree-optimized={dump}"
    run(compiler, *flags, FIXTURES / "programs/lambdas.cc", cwd=tmp_path)
    calls = calls_in(dump.read_text())
    places = ["inlined", "apart", "parallel", "first", "second", *["cloned"] * (release < 16)]
    ratios = {at: calls[f"{at}_often"] / max(calls[f"{at}_seldom"], 1) for at in places}
    assert ratios == pytest.approx(dict.fromkeys(ratios, 7), rel=0.2)
    (visit,) = re.findall(r"^;; Function .*\(_ZN4Both5visitEj,.*", dump.read_text(), re.MULTILINE)
    assert "unlikely" not in visit
