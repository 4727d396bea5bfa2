"""How one instruction, in capstone's text, uses registers to reach memory.

A register is named by its place in a sample; NONE is an extra place that holds 0.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

NONE = -1


class Operand(NamedTuple):
    """The address `base + scaled * scale + offset`."""

    base: int
    scaled: int = NONE
    scale: int = 1
    offset: int = 0

    @property
    def pointers(self) -> set[int]:
        """The registers that may hold a pointer, and not just an index."""
        is_index = self.scale > 1 and self.base != NONE
        return {self.base, NONE if is_index else self.scaled} - {NONE}


class Effect(NamedTuple):
    """What matters of an instruction."""

    operands: tuple[Operand, ...]
    touches: bool
    """False if it only works an address out."""
    written: frozenset[int]
    read: frozenset[int]
    """Outside its memory operands."""
    is_scattered: bool
    """Its addresses lie in a vector register, which samples lack."""
    is_wide: bool
    """It moves a vector or a string at a time."""
    target: int | None
    """Of a direct jump."""
    goes_on: bool
    """Whether the next instruction can be the one after it."""


class Architecture(NamedTuple):
    effect: Callable[[str, str], Effect]
    """Takes the mnemonic and the operands."""
    registers: int
    stack_pointer: int
    system_call: str
    system_call_arguments: tuple[int, ...]


_X86_REGISTERS = {
    name: number
    for number, names in enumerate(
        [
            *((f"r{x}x", f"e{x}x", f"{x}x", f"{x}l", f"{x}h") for x in "abcd"),
            *((f"r{x}", f"e{x}", x, f"{x}l") for x in ("si", "di", "bp", "sp")),
            *((f"r{n}", f"r{n}d", f"r{n}w", f"r{n}b") for n in range(8, 16)),
        ]
    )
    for name in names
}
_X86_MEMORY = re.compile(
    r"(?P<segment>[fg]s:)?\[(?P<base>[a-z]\w*\b(?!\*))?(?: \+ )?"
    r"(?:(?P<index>[a-z]\w*)(?:\*(?P<scale>\d))?)?(?P<offset>[^\]]*)\]"
)
_X86_WRITES_NOTHING = re.compile(r"cmp|test|bt|push|call|j.*|nop")
_X86_WRITES_RAX_AND_RDX = re.compile(r"i?(mul|div)")

_ARM_REGISTERS = {f"{x}{n}": n for x in "xw" for n in range(31)} | {"fp": 29, "lr": 30, "sp": 31}
_ARM_MEMORY = re.compile(
    r"(?<= )\[(?P<base>[a-z][\w.]*)(?:, #(?P<offset>-?\w+))?"
    r"(?:, (?P<index>[xwz]\d+)[^\]#]*(?:#(?P<shift>\d))?)?[^\]]*\](?P<moved>!|, #-?\w+)?"
)
_ARM_JUMPS = re.compile(r"b|bc?\..*|[ct]bn?z")
_ARM_WRITES_NOTHING = re.compile(r"st.*|c?cm[pn]|tst|b|b[.lr].*|[ct]bn?z|ret.*|prfu?m")
_ARM_VECTOR = re.compile(r"\b[qvz]\d")
_WORD = re.compile(r"\w+")


def _registers(text: str, numbers: dict[str, int]) -> frozenset[int]:
    return frozenset(numbers[word] for word in _WORD.findall(text) if word in numbers)


@lru_cache(maxsize=1 << 13)
def _x86_effect(mnemonic: str, text: str) -> Effect:
    prefix, _, mnemonic = mnemonic.rpartition(" ")
    is_wide = "mmword" in text or prefix.startswith("rep")
    found = [m for m in _X86_MEMORY.finditer(text) if not m["segment"] and mnemonic != "nop"]
    operands = tuple(
        Operand(
            _X86_REGISTERS.get(m["base"], NONE),
            _X86_REGISTERS.get(m["index"], NONE),
            int(m["scale"] or 1),
            int(m["offset"].replace(" ", "") or "0", 0),
        )
        for m in found
        if m["base"] in _X86_REGISTERS or m["index"] in _X86_REGISTERS
    )
    first, comma, rest = _X86_MEMORY.sub("", text).partition(",")
    written = _registers("" if _X86_WRITES_NOTHING.fullmatch(mnemonic) else first, _X86_REGISTERS)
    if not comma and _X86_WRITES_RAX_AND_RDX.fullmatch(mnemonic):
        written = _registers("rax rdx", _X86_REGISTERS)
    is_scattered = any("mm" in m[0] for m in found) and not operands
    target = int(text, 0) if mnemonic.startswith("j") and text[:1].isdigit() else None
    read, goes_on = _registers(rest, _X86_REGISTERS), mnemonic not in ("jmp", "ret")
    touches = mnemonic != "lea"
    return Effect(operands, touches, written, read, is_scattered, is_wide, target, goes_on)


@lru_cache(maxsize=1 << 13)
def _arm_effect(mnemonic: str, text: str) -> Effect:
    operands: tuple[Operand, ...] = ()
    if (m := _ARM_MEMORY.search(text)) and m["base"] in _ARM_REGISTERS:
        # One that moves its base has, by the time of the sample, left it at or near the address.
        offset = 0 if m["moved"] else int(m["offset"] or "0", 0)
        index, scale = _ARM_REGISTERS.get(m["index"], NONE), 1 << int(m["shift"] or 0)
        operands = (Operand(_ARM_REGISTERS[m["base"]], index, scale, offset),)
    first, _, rest = (text[: m.start()], "", "") if m else text.partition(",")
    written = _registers("" if _ARM_WRITES_NOTHING.fullmatch(mnemonic) else first, _ARM_REGISTERS)
    target = int(text.rpartition("#")[2], 0) if _ARM_JUMPS.fullmatch(mnemonic) else None
    read = _registers(rest, _ARM_REGISTERS)
    goes_on = mnemonic not in ("b", "br") and not mnemonic.startswith("ret")
    is_scattered, is_wide = bool(m and not operands), bool(m and _ARM_VECTOR.search(first))
    return Effect(operands, True, written, read, is_scattered, is_wide, target, goes_on)


ARCHITECTURES = {
    "x86_64": Architecture(_x86_effect, 16, 7, "syscall", (5, 4, 3, 10, 8, 9)),
    "aarch64": Architecture(_arm_effect, 32, 31, "svc", (0, 1, 2, 3, 4, 5)),
}
