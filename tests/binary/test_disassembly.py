"""Instruction boundaries, kinds and targets against objdump."""

import re

import numpy as np
import pytest

from autofdo_py.binary import x86
from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.program import open_program
from tests.support.tools import require_tool, run

KINDS = {
    r"(bnd )?call +\*|blr\b": Kind.INDIRECT_CALL,
    r"call|bl\b": Kind.CALL,
    r"(notrack )?jmp +\*|br\b": Kind.INDIRECT_JUMP,
    r"jmp|b\s": Kind.JUMP,
    r"j|b\.|[ct]bn?z": Kind.CONDITIONAL,
    r"ret": Kind.RETURN,
}
# All newer than capstone 5.
RECENT = """
    vpdpbusd %zmm1, %zmm2, %zmm3
    vpdpbusd 64(%rax,%rbx,4), %zmm2, %zmm3
    {vex} vpdpbusd 0x12345(%rip), %ymm2, %ymm3
    vaddph 0x1234(%rsp), %zmm2, %zmm3
    vcmpph $3, (%rax), %zmm2, %k1
    vcvtne2ps2bf16 %zmm1, %zmm2, %zmm3
    vpshldq $5, 8(,%rcx,8), %zmm2, %zmm3
    tdpbssd %tmm1, %tmm2, %tmm3
    aesenc128kl (%r9), %xmm1
"""


def compare_with_objdump(binary, objdump):
    program = open_program(binary)
    code = Disassembler(program).decode(np.arange(len(program.functions)))
    listing = run(require_tool(objdump), "-d", "--no-show-raw-insn", binary).stdout
    lines = {int(a, 16): text for a, text in re.findall(r"^ *(\w+):\t(.*)", listing, re.MULTILINE)}
    inside = program.functions.index_at(list(lines)) >= 0
    assert code.address.tolist() == np.array(list(lines))[inside].tolist()
    for address, kind, target in zip(code.address.tolist(), code.kind, code.target, strict=True):
        expected = next((k for text, k in KINDS.items() if re.match(text, lines[address])), None)
        assert expected == (kind if Kind.CALL <= kind <= Kind.RETURN else None), lines[address]
        if kind in (Kind.CALL, Kind.JUMP, Kind.CONDITIONAL):
            assert target == int(re.search(r"(\w+) <", lines[address])[1], 16)
    return code


@pytest.mark.parametrize("source", ["shapes.c", "routes.cc"])
@pytest.mark.parametrize("prefix", ["", "aarch64-linux-gnu-"])
def test_compiled_programs(compiled, source, prefix):
    compiler = require_tool(prefix + ("g++" if source.endswith(".cc") else "gcc"))
    code = compare_with_objdump(compiled(source, compiler=compiler), f"{prefix}objdump")
    assert {Kind.LOAD, Kind.STORE, Kind.STACK, Kind.CONDITIONAL} <= set(code.kind)


def test_instructions_that_capstone_lacks_keep_decoding_in_step(tmp_path):
    body = "".join(f"{line}\njne main\n" for line in RECENT.strip().splitlines())
    source = tmp_path / "recent.s"
    source.write_text(f".globl main\n.type main,@function\nmain:\n{body}ret\n.size main,.-main\n")
    run(require_tool("gcc"), source, "-Wl,-z,noexecstack", "-o", tmp_path / "recent")
    compare_with_objdump(tmp_path / "recent", "objdump")


@pytest.mark.parametrize("code", [b"\x06", b"\x62", b"\xc4\xe2", b"\x66" * 30])
def test_garbage_still_makes_progress(code):
    assert 1 <= x86.unknown_size(code) <= 30
