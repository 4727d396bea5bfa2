"""Reading the operands of x86-64 instructions from the registers that perf records."""

import functools
import re

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary import x86
from autofdo_py.binary.instructions import Kind, Lines
from autofdo_py.samples.probes.sites import Operand, Site, SiteKind, Test, register
from perfparse.chunks import Words

_NAMED = "ax", "bx", "cx", "dx", "si", "di", "bp", "sp"  # in perf's order
_AX, _DX, _DI, _SP, _FLAGS = 0, 3, 5, 7, 9
_REGISTERS = {
    **{f"{prefix}{name}": (number, bits) for number, name in enumerate(_NAMED)
       for prefix, bits in (("r", 64), ("e", 32))},
    **{f"r{n}{suffix}": (n + 8, bits) for n in range(8, 16)
       for suffix, bits in (("", 64), ("d", 32))},
}  # fmt: skip
_MEMORY = re.compile(r"([dq])word ptr \[(.*)\]")
_MOST_STACK_BYTES = 1024
_INDIRECT = {Kind.CALL: Kind.INDIRECT_CALL, Kind.JUMP: Kind.INDIRECT_JUMP}

BLOCK_ARGUMENTS = register(_DI), register(_DX)
LOOK_BACK = 0

_CARRY, _PARITY, _ZERO, _SIGN, _OVERFLOW = 1, 1 << 2, 1 << 6, 1 << 7, 1 << 11


def _is_less(flags: Words) -> NDArray[np.bool_]:
    return np.isin(flags & (_SIGN | _OVERFLOW), (_SIGN, _OVERFLOW))


_OPPOSITES: dict[tuple[str, str], Test] = {
    ("jo", "jno"): lambda flags: flags & _OVERFLOW != 0,
    ("jb", "jae"): lambda flags: flags & _CARRY != 0,
    ("je", "jne"): lambda flags: flags & _ZERO != 0,
    ("jbe", "ja"): lambda flags: flags & (_CARRY | _ZERO) != 0,
    ("js", "jns"): lambda flags: flags & _SIGN != 0,
    ("jp", "jnp"): lambda flags: flags & _PARITY != 0,
    ("jl", "jge"): _is_less,
    ("jle", "jg"): lambda flags: _is_less(flags) | (flags & _ZERO != 0),
}
_TESTS = {names[0]: test for names, test in _OPPOSITES.items()} | {
    names[1]: functools.partial(lambda test, flags: ~test(flags), test)
    for names, test in _OPPOSITES.items()
}


@functools.cache
def _kind_of(mnemonic: str) -> Kind:
    name = mnemonic.rpartition(" ")[2]  # after prefixes such as notrack
    if name in ("div", "idiv"):
        return Kind.SLOW
    return kind if (kind := x86.kind_of(name)) >= Kind.CALL else Kind.PLAIN


def classify(mnemonic: str, operands: str) -> tuple[Kind, int]:
    kind = _kind_of(mnemonic)
    if kind in (Kind.CALL, Kind.JUMP, Kind.CONDITIONAL) and operands[:1].isdigit():
        return kind, int(operands, 0)
    return _INDIRECT.get(kind, kind), 0


def site_at(listing: Lines, at: int, kind: Kind) -> Site | None:
    address, size, mnemonic, text = listing[at]
    if kind is Kind.CONDITIONAL:
        test = _TESTS.get(mnemonic.rpartition(" ")[2])
        return test and Site(SiteKind.DIRECTION, address, (register(_FLAGS),), test)
    if not (operand := _operand(text, address + size)):
        return None
    if kind is Kind.SLOW and operand.in_memory and operand.registers:
        return None  # by the time that we could read it, that memory may hold anything
    if kind is Kind.SLOW:
        return Site(SiteKind.DIVISION, address, (register(_AX, operand.bits), operand))
    return Site(SiteKind.TARGET, address, (operand,))


def _operand(text: str, next_address: int) -> Operand | None:
    if text in _REGISTERS:
        return register(*_REGISTERS[text])
    if not (memory := _MEMORY.fullmatch(text)):
        return None
    bits = 32 if memory[1] == "d" else 64
    if stack := re.fullmatch(r"rsp(?: \+ (\d\w*))?", memory[2]):
        offset = int(stack[1] or "0", 0)
        return Operand((), offset, bits, on_stack=True) if offset < _MOST_STACK_BYTES else None
    registers, constant = [], 0
    for term in memory[2].replace(" - ", " + -").split(" + "):
        name, _, factor = term.partition("*")
        if name == "rip":
            constant += next_address
        elif name.lstrip("-")[:1].isdigit():
            constant += int(name, 0)
        elif _REGISTERS.get(name, (_SP, 0))[1] == 64 and name != "rsp":
            registers.append((_REGISTERS[name][0], int(factor or 1)))
        else:
            return None
    return Operand(tuple(registers), constant, bits, True, "rip" in text)
