"""Finding sites in real binaries, and reading directions as a processor does."""

import itertools
from contextlib import suppress

import numpy as np
import pytest

from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.program import open_program
from autofdo_py.samples.probes import aarch64_sites, x86_sites
from autofdo_py.samples.probes.code import Code
from autofdo_py.samples.probes.sites import Operand, SiteKind, register
from perfparse.program_headers import ProgramHeaders
from tests.support.tools import require_tool, run

CROSS = "aarch64-linux-gnu-gcc"
NUMBERS = [0, 1, 2, 3, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1]
PAIRS = np.array(list(itertools.product(NUMBERS, repeat=2)), np.uint64)


def outputs_of(tmp_path, templates, compiler, *runner):
    """What each piece of assembly leaves in %0, with each of PAIRS in %1 and %2."""
    lines = (
        f'asm("{t}" : "=&r"(r) : "r"(a), "r"(b) : "cc"); printf("%lu ", r);' for t in templates
    )
    (tmp_path / "a.c").write_text(
        '#include <stdio.h>\nint main(void) { unsigned long a, b, r; while (scanf("%lu %lu", &a, '
        f"&b) == 2) {{ {''.join(lines)} }} }}"
    )
    run(compiler, "-static", "-mno-red-zone" if not runner else "-O0", "a.c", cwd=tmp_path)
    text = run(*runner, "./a.out", cwd=tmp_path, input=" ".join(map(str, PAIRS.ravel()))).stdout
    return np.array(text.split(), np.uint64).reshape(len(PAIRS), -1).T


def test_x86_jumps_go_as_the_processor_says(tmp_path):
    names = "o no b ae e ne be a s ns p np l ge le g".split()  # noqa: SIM905
    templates = [f"mov $1, %0; cmp %2, %1; j{name} 1f; mov $0, %0; 1:" for name in names]
    flags, *ways = outputs_of(tmp_path, ["cmp %2, %1; pushf; pop %0", *templates], "gcc")
    for name, taken in zip(names, ways, strict=True):
        site = x86_sites.site_at([(0, 2, f"j{name}", "0x10")], 0, Kind.CONDITIONAL)
        assert site.is_taken(flags).tolist() == taken.astype(bool).tolist(), name


def test_aarch64_branches_go_as_qemu_says(tmp_path):
    names = "eq ne hs lo mi pl vs vc hi ls ge lt gt le".split()  # noqa: SIM905
    operands = "x1, x2", "w1, w2", "x1, #3", "w1, #1, lsl #12", "x1, x2, lsl #1"
    comparisons = [(op, text) for op in ("cmp", "cmn", "tst") for text in operands]
    comparisons.remove(("tst", "w1, #1, lsl #12"))
    cases = [[each, ("add", "x9, x9, #0"), (f"b.{n}", "1f")] for each in comparisons for n in names]
    cases += [[(name, "w1, 1f")] for name in ("cbz", "cbnz")]
    cases += [[(name, "x1, #0x3f, 1f")] for name in ("tbz", "tbnz")]
    texts = ("; ".join(map(" ".join, case)) for case in cases)
    for number, letter in itertools.product("12", "wx"):
        texts = [text.replace(f"{letter}{number},", f"%{letter}{number},") for text in texts]
        texts = [text.replace(f" {letter}{number};", f" %{letter}{number};") for text in texts]
    templates = [f"mov %0, #1; {text}; mov %0, #0; 1:" for text in texts]
    ways = outputs_of(tmp_path, templates, require_tool(CROSS), require_tool("qemu-aarch64"))

    def value(operand):
        terms = (PAIRS[:, number - 1] * np.uint64(factor) for number, factor in operand.registers)
        total = sum(terms, np.full(len(PAIRS), operand.constant, np.uint64))
        return total & np.uint64(2**operand.bits - 1)

    for case, taken in zip(cases, ways, strict=True):
        lines = [
            (4 * n, 4, name, text.replace("1f", "#0x40")) for n, (name, text) in enumerate(case)
        ]
        site = aarch64_sites.site_at(lines, len(case) - 1, Kind.CONDITIONAL)
        assert site.lead == 4 * (len(case) - 1)
        assert site.is_taken(*map(value, site.operands)).tolist() == taken.astype(bool).tolist(), (
            case
        )


@pytest.mark.parametrize(
    "between", [("fcmp", "d0, d1"), ("ccmp", "x1, #1, #0, ne"), ("b.eq", "#8")]
)
def test_an_aarch64_branch_is_left_alone_if_the_comparison_does_not_decide_it(between):
    lines = [(0, 4, "cmp", "x0, x1"), (4, 4, *between), (8, 4, "b.lt", "#0x40")]
    assert aarch64_sites.site_at(lines, 2, Kind.CONDITIONAL) is None


@pytest.mark.parametrize(
    ("text", "operand"),
    [
        ("r11", register(19)),
        ("qword ptr [rax + rdx*8 - 0x10]", Operand(((0, 1), (3, 8)), -16, in_memory=True)),
        ("qword ptr [rip + 0x20]", Operand((), 0x126, in_memory=True, is_relocated=True)),
        ("qword ptr [rsp + 0x18]", Operand((), 24, on_stack=True)),
        ("qword ptr [rsp + rax*8]", None),
        ("qword ptr fs:[0x10]", None),
    ],
)
def test_x86_operands(text, operand):
    site = x86_sites.site_at([(0x100, 6, "call", text)], 0, Kind.INDIRECT_CALL)
    assert (site and site.operands[0]) == operand


@pytest.mark.parametrize(
    ("text", "is_probed"),
    [("[rbp - 8]", False), ("[rdi + 8]", False), ("[rsp + 8]", True), ("[rip + 8]", True)],
)
def test_a_divisor_is_not_read_from_memory_that_may_have_been_reused(text, is_probed):
    site = x86_sites.site_at([(0, 3, "div", f"dword ptr {text}")], 0, Kind.SLOW)
    assert bool(site) == is_probed


@pytest.mark.parametrize("compiler", ["gcc", CROSS])
@pytest.mark.parametrize(
    "flag", ["-pie", "-no-pie", "-static", "-static-pie", "-fno-plt", "-Wl,-z,now"]
)
def test_sites_are_found_without_symbols(compiled, tmp_path, compiler, flag):
    binary = compiled("probed.c", "-pthread", flag, compiler=require_tool(compiler))
    program, stripped = open_program(binary), tmp_path / "stripped"
    # Nothing else says which function of a static program is memcpy.
    run(
        compiler.replace("gcc", "strip"),
        "-g" if "static" in flag else "-s",
        binary,
        "-o",
        stripped,
    )
    expected = {
        "step": SiteKind.DIRECTION,
        "dispatch": SiteKind.TARGET,
        # Without a PLT, AArch64 calls through a register, like any pointer.
        "copy": SiteKind.TARGET
        if (compiler, flag) == (CROSS, "-fno-plt")
        else SiteKind.BLOCK_OPERATION,
        "by_constant": SiteKind.DIVISION,
    }
    with stripped.open("rb") as file:
        code = Code(ProgramHeaders(file.fileno()), program.code.machine)
        for name, kind in expected.items():
            stretch = code.stretch_from(program.symbol_address(name))
            while not stretch.site and stretch.kind is Kind.PLAIN:
                stretch = code.stretch_from(stretch.after)
            assert stretch.site.kind is kind, name


def test_a_damaged_file_gives_no_other_error_than_those_that_leave_it_out(compiled, tmp_path):
    data, chance = compiled("probed.c", "-pthread").read_bytes(), np.random.default_rng(0)
    headers = [*range(0x400), *range(len(data) - 0x900, len(data))]
    opened = 0
    for _ in range(300):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[chance.choice(headers, 40)] = chance.choice([0, 1, 0x7F, 0xFF], 40)
        (tmp_path / "file").write_bytes(damaged[: chance.choice([len(data)] * 5 + [30, 9000])])
        with (tmp_path / "file").open("rb") as file, suppress(ValueError, IndexError):
            code = Code(ProgramHeaders(file.fileno()), "x86_64")
            opened += 1
            for address in range(0x1000, 0x1400, 37):
                try:
                    code.stretch_from(address)
                except (ValueError, IndexError) as error:
                    pytest.fail(repr(error))
    assert opened > 50
