"""Finding which registers at a sampled instruction may hold the addresses of data in use.

A timer interrupt mostly lands just after an instruction that waited for memory, and so hides the
quicker accesses around it. So every address in the enclosing loop is a candidate too.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from autofdo_py.binary.disassembly import INSTRUCTION_SETS, list_code

NONE = -1
"""A register is named by its index in a sample. This extra one always holds 0."""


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
    """How one instruction, given as capstone's text, uses registers to reach memory."""

    operands: tuple[Operand, ...]
    accesses_memory: bool
    """False for `lea`, which only computes an address."""
    written: frozenset[int]
    read: frozenset[int]
    """Outside its memory operands."""
    is_gather_scatter: bool
    """Its addresses lie in a vector register, which samples lack."""
    is_wide: bool
    """It moves a vector or a string at a time."""
    target: int | None
    """Of a direct jump."""
    falls_through: bool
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
    is_gather_scatter = any("mm" in m[0] for m in found) and not operands
    target = int(text, 0) if mnemonic.startswith("j") and text[:1].isdigit() else None
    read, falls_through = _registers(rest, _X86_REGISTERS), mnemonic not in ("jmp", "ret")
    accesses_memory = mnemonic != "lea"
    return Effect(
        operands, accesses_memory, written, read, is_gather_scatter, is_wide, target, falls_through
    )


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
    falls_through = mnemonic not in ("b", "br") and not mnemonic.startswith("ret")
    is_gather_scatter, is_wide = bool(m and not operands), bool(m and _ARM_VECTOR.search(first))
    return Effect(operands, True, written, read, is_gather_scatter, is_wide, target, falls_through)


ARCHITECTURES = {
    "x86_64": Architecture(_x86_effect, 16, 7, "syscall", (5, 4, 3, 10, 8, 9)),
    "aarch64": Architecture(_arm_effect, 32, 31, "svc", (0, 1, 2, 3, 4, 5)),
}


_PIECE_BYTES, _MARGIN_BYTES = 256, 256  # x86 decoding falls into step early in the margin
_LONGEST_LOOP, _NEARBY = 64, 12  # instructions
_CALLS, _RESULT_REGISTER = ("call", "bl", "blr"), 0


class Role(IntEnum):
    """What is known of an address, from the strongest evidence of use to the weakest."""

    POINTER_CHASE = 0  # by a load that overwrote its own address register, as in `p = p->next`
    ACCESSED = 1  # by the sampled instruction, or the one before it
    CANDIDATE = 2  # nearby code may use it; counts only towards the upper bound on accesses


class AddressCandidates(NamedTuple):
    """The addresses to work out from a sample's registers."""

    addresses: dict[Operand, Role]
    is_wide: bool = False
    """Whether the code around moves many words at a time."""
    is_in_loop: bool = False
    untraced_load: int | None = None
    """The file offset of the previous instruction, if it accessed an address that is now lost."""


class _Disassembly(NamedTuple):
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    mnemonics: tuple[str, ...]
    operands: tuple[str, ...]


class CandidateFinder:
    """Decodes the code around samples. It needs no symbols, which the C library lacks."""

    def __init__(self, machine: str) -> None:
        self._architecture = ARCHITECTURES[machine]
        self._instruction_set = INSTRUCTION_SETS[machine]
        self._capstone = self._instruction_set.open_capstone(machine)
        self._disassembly = lru_cache(maxsize=512)(self._decode)
        registers = range(self._architecture.registers)
        self.for_unknown_code = AddressCandidates(
            dict.fromkeys(map(Operand, registers), Role.CANDIDATE), True
        )

    def at(self, path: str, offset: int) -> AddressCandidates:
        """The candidates for samples taken before the instruction at this place in a file."""
        code = self._disassembly(path, offset // _PIECE_BYTES)
        at = bisect_left(code.starts, offset)
        if not 0 < at < len(code.starts):
            return self.for_unknown_code
        if not code.starts[at - 1] + code.sizes[at - 1] == code.starts[at] == offset:
            return self.for_unknown_code
        loop = self._loop(code, at)
        around = [self._effect(code, each) for each in loop or self._straight_line_code(code, at)]
        is_wide = any(each.is_wide for each in around)
        addresses = dict.fromkeys(self._addresses_used(around), Role.CANDIDATE)
        if self._architecture.system_call in code.mnemonics[at - 1 : at + 1]:
            arguments = map(Operand, self._architecture.system_call_arguments)
            addresses |= dict.fromkeys(arguments, Role.CANDIDATE)
        last, current = self._effect(code, at - 1), self._effect(code, at)
        if current.accesses_memory:
            addresses |= dict.fromkeys(current.operands, Role.ACCESSED)
        if not (last.accesses_memory and last.falls_through):
            return AddressCandidates(addresses, is_wide, bool(loop))
        is_untraced = last.is_gather_scatter
        for operand in last.operands:
            if last.written.isdisjoint(operand[:2]):
                addresses[operand] = Role.ACCESSED
                continue
            chased = operand, Operand(operand.base), *map(Operand, last.written)
            addresses |= dict.fromkeys(chased, Role.POINTER_CHASE)
            lost = last.written & operand.pointers
            is_untraced = not all(self._is_traceable(code, at, register) for register in lost)
        return AddressCandidates(
            addresses, is_wide, bool(loop), code.starts[at - 1] if is_untraced else None
        )

    def around_call(self, path: str, offset: int) -> AddressCandidates:
        """The candidates in the loop, if any, that a function returns to at this file offset."""
        code = self._disassembly(path, offset // _PIECE_BYTES)
        at = bisect_left(code.starts, offset)
        if not at or code.mnemonics[at - 1] not in _CALLS:
            return AddressCandidates({})
        around = [self._effect(code, each) for each in self._loop(code, at - 1)]
        return AddressCandidates(dict.fromkeys(self._addresses_used(around), Role.CANDIDATE))

    def _addresses_used(self, effects: list[Effect]) -> Iterator[Operand]:
        """The addresses that instructions use, and the registers that those are made from."""
        operands = {Operand(*operand[:3]) for each in effects for operand in each.operands}
        pointers = {self._architecture.stack_pointer}.union(*(each.pointers for each in operands))
        for each in reversed(effects):
            if not pointers.isdisjoint(each.written):
                pointers |= each.read
        yield from operands
        yield from map(Operand, pointers)

    def _loop(self, code: _Disassembly, at: int) -> range:
        """The innermost loop around an instruction, which is empty if there is none."""
        for each in range(at, min(at + _LONGEST_LOOP, len(code.starts))):
            target = self._effect(code, each).target
            if target is not None and code.starts[0] <= target <= code.starts[at]:
                return range(bisect_left(code.starts, target), each + 1)
            if code.mnemonics[each].startswith("ret"):
                break
        return range(0)

    def _straight_line_code(self, code: _Disassembly, at: int) -> range:
        """The nearby instructions that fall through to this one, or that it falls through to."""
        first = last = at
        end = len(code.starts)
        while first > max(at - _NEARBY, 0) and self._effect(code, first - 1).falls_through:
            first -= 1
        while last < min(at + _NEARBY, end - 1) and self._effect(code, last).falls_through:
            last += 1
        return range(first, last + 1)

    def _is_traceable(self, code: _Disassembly, at: int, register: int) -> bool:
        """Whether other samples in the loop will show the pointers that a register holds.

        They will if it is loaded only through itself, as in walking a list, or copied from other
        registers; not if it is loaded from elsewhere, or returned by a call.
        """
        loop = self._loop(code, at)
        for each in loop:
            effect = self._effect(code, each)
            is_loaded = (
                register in effect.written and effect.accesses_memory and "[" in code.operands[each]
            )
            if is_loaded and all(register not in operand.pointers for operand in effect.operands):
                return False
            if register == _RESULT_REGISTER and code.mnemonics[each] in _CALLS:
                return False
        return bool(loop)

    def _effect(self, code: _Disassembly, at: int) -> Effect:
        return self._architecture.effect(code.mnemonics[at], code.operands[at])

    def _decode(self, path: str, piece: int) -> _Disassembly:
        start, code = max(piece * _PIECE_BYTES - _MARGIN_BYTES, 0), b""
        with suppress(OSError):
            if Path(path).is_file():
                with Path(path).open("rb") as file:
                    code = os.pread(file.fileno(), _PIECE_BYTES + 2 * _MARGIN_BYTES, start)
        lines = list_code(self._instruction_set, self._capstone, start, code)
        return _Disassembly(*zip(*lines, strict=True)) if lines else _Disassembly((), (), (), ())
