"""Branches through retpolines and AArch64's call stubs count as the indirect ones they replace."""

from collections import Counter

import numpy as np
import pytest

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.program import open_program
from autofdo_py.binary.spectre_thunks import fold_thunks
from tests.support.tools import pmusim, require_tool
from tests.support.truth import Sampled

ROUNDS = 30_000
CALLS = {
    ("calls", Kind.INDIRECT_CALL, "first_usual"): 3 / 4,
    ("calls", Kind.INDIRECT_CALL, "first_rare"): 1 / 4,
    ("calls_too", Kind.INDIRECT_CALL, "second_usual"): 4 / 5,
    ("calls_too", Kind.INDIRECT_CALL, "first_rare"): 1 / 5,
    ("tail_calls", Kind.INDIRECT_JUMP, "tail_usual"): 2 / 3,
    ("tail_calls", Kind.INDIRECT_JUMP, "tail_rare"): 1 / 3,
    ("forwards", Kind.INDIRECT_JUMP, "passed"): 1,
    **{("main", Kind.CALL, name): 1 for name in ("calls", "calls_too", "tail_calls", "forwards")},
}
HEADS = sum((Counter({callee: share}) for (_, _, callee), share in CALLS.items()), Counter())
X86 = {
    "thunk": ("-mindirect-branch=thunk",),
    "inline": ("-mindirect-branch=thunk-inline",),
    "returns": ("-mindirect-branch=thunk", "-mfunction-return=thunk", "-mharden-sls=all"),
    "inline returns": (
        "-mindirect-branch=thunk-inline",
        "-mfunction-return=thunk-inline",
        "-mharden-sls=all",
    ),
}
RETPOLINE = "call 2f; 1: pause; lfence; jmp 1b; 2: mov %REGISTER, (%rsp); ret"


def calls_and_heads(sampled):
    """Each as a share of the rounds, without those that are rarer than one in fifty."""
    found, names = sampled.executions(), sampled.disassembler.program.functions.names
    code, calls, heads = found.code, Counter(), Counter()
    for site, callee, count in zip(*vars(found.calls).values(), strict=True):
        name = names(callee)[0] if callee >= 0 else None
        calls[names(code.function[site])[0], code.kind[site], name] += count / ROUNDS
    for function, count in zip(code.function, found.entries, strict=True):
        heads[names(function)[0]] += count / ROUNDS
    return [{key: n for key, n in each.items() if n > 0.02} for each in (calls, heads)]


def assert_exact(sampled):
    calls, heads = calls_and_heads(sampled)
    assert calls == pytest.approx(CALLS, rel=0.12)
    assert heads == pytest.approx(HEADS, rel=0.12)


@pytest.mark.parametrize("flags", X86.values(), ids=X86)
def test_each_site_has_its_own_targets(traced, flags):
    ran = traced("thunked.c", "-fcf-protection=none", *flags, period=211)
    assert_exact(Sampled.recorded(ran.binary, ran.recording))


def test_external_thunks_with_sized_symbols(traced, tmp_path):
    thunks = tmp_path / "thunks.s"
    text = "F: " + RETPOLINE + "\n.globl F; .type F, @function; .size F, . - F\n"
    thunks.write_text(
        "".join(
            text.replace("REGISTER", register).replace("F", f"__x86_indirect_thunk_{register}")
            for register in ("rax", "rdx", "rdi")
        )
        + '.section .note.GNU-stack, "", @progbits\n'
    )
    flags = "-fcf-protection=none", "-mindirect-branch=thunk-extern", thunks
    ran = traced("thunked.c", *flags, period=211)
    assert_exact(Sampled.recorded(ran.binary, ran.recording))


@pytest.mark.parametrize("pmu", ["brbe", "spe"])
def test_aarch64_call_stubs(compiled, tmp_path, pmu):
    compiler = require_tool("aarch64-linux-gnu-gcc")
    binary = compiled("thunked.c", "-mharden-sls=blr", compiler=compiler)
    options = "--pmu", pmu, "--period", 211 if pmu == "brbe" else 37
    recording = pmusim(tmp_path / "data", binary, options=options, aarch64=True)
    assert_exact(Sampled.recorded(binary, recording))


def test_a_shared_stub_gives_no_site_the_targets_of_another(traced):
    ran = traced("thunked.c", "-mharden-sls=blr", "-Os", aarch64=True, period=211)
    calls, heads = calls_and_heads(Sampled.recorded(ran.binary, ran.recording))
    assert {key for key in calls if key[2]} <= CALLS.keys()
    assert {kind for caller, kind, _ in calls if caller == "calls"} == {Kind.INDIRECT_CALL}
    assert heads == pytest.approx(HEADS, rel=0.12)


@pytest.mark.parametrize("flags", X86.values(), ids=X86)
def test_timer_samples_see_the_code_of_an_unhardened_build(traced, flags):
    def branches(*flags):
        ran = traced("thunked.c", "-fcf-protection=none", *flags, period=211)
        sampled = Sampled.drawn(ran.binary, ran.truth, 3000)
        code, names = sampled.executions().code, sampled.disassembler.program.functions.names
        wanted = code.are(Kind.INDIRECT_CALL, Kind.INDIRECT_JUMP, Kind.RETURN)
        owners = [names(function)[0] for function in code.function[wanted]]
        return [each for each in zip(owners, code.kind[wanted], strict=True) if each[0] in HEADS]

    assert branches(*flags) == branches()


@pytest.mark.parametrize("flags", X86.values(), ids=X86)
def test_32_bit_retpolines_are_recognised(compiled, flags):
    def branches(*flags):
        bare = "-m32", "-fno-pie", "-static", "-nostdlib", "-Wl,-emain", "-fcf-protection=none"
        program = open_program(compiled("thunked.c", *bare, *flags))
        decoded = Disassembler(program).decode(np.arange(len(program.functions)))
        code, _ = fold_thunks(program, decoded)
        return code.kind[code.are(Kind.INDIRECT_CALL, Kind.INDIRECT_JUMP, Kind.RETURN)].tolist()

    assert branches(*flags) == branches()
