"""The addresses that a sample's registers give, in code from the GNU assembler."""

import random

import pytest

from autofdo_py.memprof.collect.address_candidates import NONE, CandidateFinder, Operand, Role
from tests.support.tools import require_tool, run

RAX, RBX, RCX, RDX, RSI, RDI, RBP, RSP, R8, R9 = range(10)
POINTER_CHASE, ACCESSED, CANDIDATE = Role
X86, ARM = "x86_64", "aarch64"


def candidates(folder, machine, source):
    """For a sample that is taken where the source has an @."""
    before = source.partition("@")[0]
    sizes = []
    for text in (before, source.replace("@", "")):
        tools = [require_tool(f"{machine}-linux-gnu-{name}") for name in ("as", "objcopy")]
        syntax = ".intel_syntax noprefix" if machine == X86 else ".arch armv8-a+sve"
        run(tools[0], "-o", folder / "code.o", input=f"{syntax}\n{text}\nret\n")
        run(tools[1], "-O", "binary", folder / "code.o", folder / "code")
        sizes.append((folder / "code").stat().st_size)
    return CandidateFinder(machine).at(
        str(folder / "code"), sizes[0] - (1 if machine == X86 else 4)
    )


@pytest.mark.parametrize(
    ("machine", "source", "operand", "role"),
    [
        (X86, "add rax, [rdi + rcx*8 - 16]; @", Operand(RDI, RCX, 8, -16), ACCESSED),
        (X86, "nop; @ mov [r8 + r9], al", Operand(R8, R9), ACCESSED),
        (X86, "cmp rax, [rax]; @", Operand(RAX), ACCESSED),
        (X86, "mov edx, [rbx*4 + 0x601000]; @", Operand(NONE, RBX, 4, 0x601000), ACCESSED),
        (X86, "nop; @ rep movsb", Operand(RSI), ACCESSED),
        (X86, "mov rax, [rdi]; ret; @ nop", Operand(RDI), None),
        (X86, "mov rax, fs:[rdi]; nop dword ptr [rdi]; @", Operand(RDI), None),
        (X86, "lea rax, [rdi]; @", Operand(RDI), CANDIDATE),
        (X86, "mov rax, [rax + 8]; @", Operand(RAX), POINTER_CHASE),
        (X86, "mov eax, [rdi + rax*4]; @", Operand(RDI), POINTER_CHASE),
        (X86, "vpgatherdd ymm0, [rsi + ymm1*4], ymm2; @", Operand(RSI, NONE, 4), ACCESSED),
        (X86, "syscall; @", Operand(RSI), CANDIDATE),
        (X86, "1: mov rdx, rbx; add rcx, [rdx]; pause; @ jne 1b", Operand(RBX), CANDIDATE),
        (X86, "1: pause; @ jne 1b; add rcx, [rbx]", Operand(RBX), None),
        (ARM, "ldr x0, [x1, x2, lsl #3]; @", Operand(1, 2, 8), ACCESSED),
        (ARM, "stp x0, x1, [x0, #-32]; @", Operand(0, NONE, 1, -32), ACCESSED),
        (ARM, "ldr q0, [x3, #32]!; @", Operand(3), ACCESSED),
        (ARM, "ld1 {v0.s}[1], [x4], #4; @", Operand(4), ACCESSED),
        (ARM, "ldrb w0, [x5, w6, sxtw]; @", Operand(5, 6), ACCESSED),
        (ARM, "ld1d {z0.d}, p0/z, [x7, z1.d, lsl #3]; @", Operand(7, NONE, 8), ACCESSED),
        (ARM, "ldp x1, x0, [x0]; @", Operand(0), POINTER_CHASE),
        (ARM, "1: ldr d1, [x2]; fdiv d0, d0, d1; @ cbnz x3, 1b", Operand(2), CANDIDATE),
        (ARM, "svc #0; @", Operand(1), CANDIDATE),
    ],
)
def test_roles(tmp_path, machine, source, operand, role):
    assert candidates(tmp_path, machine, source).addresses.get(operand) == role


@pytest.mark.parametrize(
    ("machine", "source", "is_untraced"),
    [
        (X86, "1: mov rax, [rax]; @ dec rcx; jne 1b", False),
        (X86, "1: mov rax, [rax]; @ test rax, rax; cmove rax, rbx; jmp 1b", False),
        (X86, "mov rax, [rdi + rax*8]; @", False),
        (X86, "mov rax, [rax]; @", True),
        (X86, "1: mov rax, [rbx]; mov rax, [rax]; @ jne 1b", True),
        (X86, "1: mov rax, [rip + 8]; mov rax, [rax]; @ jne 1b", True),
        (X86, "1: mov rax, [rbx + rax*8]; mov rax, [rax]; @ jne 1b", True),
        (X86, "1: call rbx; mov rax, [rax]; @ jne 1b", True),
        (X86, "vpgatherqq ymm0, [ymm1*1], ymm2; @", True),
        (ARM, "1: ldr x1, [x1]; @ cbnz x1, 1b", False),
        (ARM, "1: ldr x1, [x2], #8; ldr x1, [x1]; @ b.ne 1b", True),
        (ARM, "ld1d {z0.d}, p0/z, [z1.d]; @", True),
    ],
)
def test_a_load_that_leaves_no_trace_is_known_as_such(tmp_path, machine, source, is_untraced):
    assert (candidates(tmp_path, machine, source).untraced_load is not None) == is_untraced


def test_a_return_address_gives_the_addresses_of_its_loop(tmp_path):
    candidates(tmp_path, X86, "1: mov rdi, [rbp + rbx*8]; call rax; @ jne 1b; add rax, [rsi]")
    addresses = CandidateFinder(X86).around_call(str(tmp_path / "code"), 7).addresses
    assert addresses[Operand(RBP, RBX, 8)] == CANDIDATE
    assert Operand(RSI) not in addresses


@pytest.mark.parametrize("machine", [X86, ARM])
def test_any_bytes_give_addresses_that_can_be_worked_out(tmp_path, machine):
    (tmp_path / "noise").write_bytes(random.Random(1).randbytes(1 << 16))
    finder = CandidateFinder(machine)
    found = [finder.at(str(tmp_path / "noise"), offset) for offset in range(0, 1 << 16, 12)]
    operands = {operand for each in found for operand in each.addresses}
    assert len(operands) > 100
    assert all(max(each[:2]) < 32 and abs(each.offset) <= 1 << 31 for each in operands)


def test_every_register_is_a_candidate_in_code_that_cannot_be_read(tmp_path):
    assert len(CandidateFinder(X86).at(str(tmp_path / "deleted"), 100).addresses) == 16
