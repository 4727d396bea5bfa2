"""The safety benchmark's generator makes sound programs, and its judge can fail."""

import sys
from dataclasses import replace

import pytest

from autofdo_py import Converter, read_profile, read_recordings, write_profiles
from benchmarks.safety.blocks import JudgeError, label_blocks
from benchmarks.safety.generator import Program, generate
from benchmarks.safety.judge import Kind, Trial
from tests.support.tools import GCC_RELEASES, ROOT, pmusim, require_tool, run

# Both arms are loops, and the argument chooses one. The first is on lines 7 and 8.
TWO_LOOPS = Program(
    "two-loops.c",
    """int atoi(const char *);
volatile unsigned sink;
__attribute__((noipa)) void spin(unsigned work)
{
  unsigned x = 1;
  if (work % 2 == 0)
    for (unsigned i = 0; i < work / 2 * 40000; i++)
      sink = x = x * 1664525u + x % 97;
  else
    for (unsigned i = 0; i < work / 2 * 40000; i++)
      sink = x = x * 69069u + x / 7;
}
int main(int argc, char **argv)
{
  for (int i = 0; i < 2000; i++)
    spin(i < 1999 ? 1 : atoi(argv[1]));
}
""",
)


def test_a_seed_gives_one_program_in_every_process():
    script = "from benchmarks.safety.generator import generate; print(generate(1).text, end='')"
    assert run(sys.executable, "-c", script, cwd=ROOT).stdout == generate(1).text
    assert len({generate(seed).text for seed in range(100)}) == 100


def test_the_programs_vary():
    programs = [generate(seed) for seed in range(35)]
    text = "".join(program.text for program in programs)
    shapes = "do {", "switch (", "#define DEFINE", "#define STEP", "table", " && ", " ? ", "= phase"
    cxx_shapes = "template <unsigned K>", "[&]", "explicit Object", "->step("
    assert [shape for shape in shapes + cxx_shapes if shape not in text] == []
    assert {program.flags[0] for program in programs} == {"-O2", "-O3"}


@pytest.mark.parametrize("seed", range(4))
def test_a_program_has_no_undefined_behaviour(seed, tmp_path):
    program = generate(seed)
    source = tmp_path / program.name
    source.write_text(program.text)
    printed = set()
    for flags in (program.flags, ["-fsanitize=undefined", "-fno-sanitize-recover"]):
        run(require_tool(program.driver), *flags, source, "-o", tmp_path / "app")
        printed.add(run(tmp_path / "app", 2).stdout)
    assert len(printed) == 1


@pytest.mark.parametrize("release", GCC_RELEASES)
def test_the_profile_of_the_other_loop_is_found_out(release, tmp_path):
    trial = Trial(TWO_LOOPS, release, tmp_path)
    assert trial.findings(Kind.NONE) == []
    recording = pmusim(tmp_path / "odd.data", trial.binary, 21, options=["--period", 101])
    conversion = Converter([trial.binary]).convert(read_recordings([recording]))
    (wrong,) = write_profiles(conversion, tmp_path / "wrong.afdo")
    findings = trial.judge(wrong.path)
    assert {finding.block.function for finding in findings} == {"spin"}
    assert 8 in findings[0].block.lines
    assert 11 not in findings[0].block.lines
    assert sum(finding.share for finding in findings) > 0.95


def test_code_that_gcc_is_told_is_cold_is_found(tmp_path):
    program = replace(TWO_LOOPS, text=TWO_LOOPS.text.replace("noipa", "noipa, cold"))
    finding, *_ = Trial(program, 12, tmp_path).findings(Kind.NONE)
    assert finding.block.coldness == "function unlikely executed"
    assert 8 in finding.block.lines


@pytest.mark.parametrize("kind", [Kind.STACKS, Kind.DRAWN])
def test_each_kind_of_sample_gives_the_loop_that_ran(kind, tmp_path):
    profile = read_profile(Trial(TWO_LOOPS, 12, tmp_path).profile(kind)).profile
    assert max(profile.functions, key=lambda name: profile.functions[name].total).name == "spin"


def test_code_outside_gccs_blocks_is_an_error(tmp_path):
    text = r"""asm("spin: mov $100000, %eax\n1: dec %eax\njnz 1b\nret");
        void spin(void);
        int main(void) { spin(); }"""
    with pytest.raises(JudgeError, match="are in no block"):
        Trial(Program("assembly.c", text), 12, tmp_path).findings(Kind.NONE)


@pytest.mark.parametrize("mark", ["# BLOCK 3, count:5 (auto FDO)", "# BLOCK 2, count:6 (auto FDO)"])
def test_a_block_that_the_dump_does_not_describe_is_an_error(mark, tmp_path):
    dump = ";; Function f (f, funcdef_no=0)\n;; basic block 2, loop depth 0, count 5 (auto FDO)\n"
    with pytest.raises(JudgeError, match="does not agree"):
        label_blocks(f"f:\n{mark}\n", dump, tmp_path / "f.c")


def test_the_command_reports_a_finding_and_keeps_its_files(tmp_path):
    source = tmp_path / "cold.c"
    source.write_text(TWO_LOOPS.text.replace("noipa", "noipa, cold"))
    command = sys.executable, "-m", "benchmarks.safety", source, "--gcc", 12, "--kinds", "none"
    done = run(*command, "--keep", tmp_path / "kept", cwd=ROOT, check=False)
    assert done.returncode == 1
    assert done.stdout.startswith("cold.c -O2, GCC 12, none: spin, block ")
    assert (tmp_path / "kept/cold-gcc-12/none.rtl").exists()
