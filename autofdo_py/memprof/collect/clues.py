"""What the registers at a sampled instruction can tell about the data in use.

A timer interrupt mostly lands just after an instruction that waited for memory, and so hides
the quicker accesses around it. Those make the addresses of the whole loop suspects.
"""

import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from autofdo_py.binary.disassembly import INSTRUCTION_SETS, list_code
from autofdo_py.memprof.collect.operands import ARCHITECTURES, Effect, Operand

_PIECE_BYTES, _MARGIN_BYTES = 256, 256  # x86 decoding falls into step early in the margin
_LONGEST_LOOP, _NEARBY = 64, 12  # instructions
_CALLS, _RESULT_REGISTER = ("call", "bl", "blr"), 0


class Role(IntEnum):
    """How an address came up, the most telling first."""

    CHASED = 0  # it was just loaded, in place of the address that it was loaded from
    TOUCHED = 1
    SUSPECTED = 2


class Clues(NamedTuple):
    """The addresses to work out from a sample's registers."""

    addresses: dict[Operand, Role]
    is_wide: bool = False
    """Whether the code around moves many words at a time."""
    is_in_loop: bool = False
    blind_load: int | None = None
    """The file offset of an access just before, of whose address no trace is left."""


class _Listing(NamedTuple):
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    mnemonics: tuple[str, ...]
    operands: tuple[str, ...]


class ClueFinder:
    """Decodes the code around samples. It needs no symbols, which the C library lacks."""

    def __init__(self, machine: str) -> None:
        self._architecture = ARCHITECTURES[machine]
        self._instruction_set = INSTRUCTION_SETS[machine]
        self._capstone = self._instruction_set.open_capstone(machine)
        self._listing = lru_cache(maxsize=512)(self._decode)
        registers = range(self._architecture.registers)
        self.for_unknown_code = Clues(dict.fromkeys(map(Operand, registers), Role.SUSPECTED), True)

    def at(self, path: str, offset: int) -> Clues:
        """The clues for samples taken before the instruction at this place in a file."""
        code = self._listing(path, offset // _PIECE_BYTES)
        at = bisect_left(code.starts, offset)
        if not 0 < at < len(code.starts):
            return self.for_unknown_code
        if not code.starts[at - 1] + code.sizes[at - 1] == code.starts[at] == offset:
            return self.for_unknown_code
        loop = self._loop(code, at)
        around = [self._effect(code, each) for each in loop or self._stretch(code, at)]
        is_wide = any(each.is_wide for each in around)
        addresses = dict.fromkeys(self._suspects(around), Role.SUSPECTED)
        if self._architecture.system_call in code.mnemonics[at - 1 : at + 1]:
            arguments = map(Operand, self._architecture.system_call_arguments)
            addresses |= dict.fromkeys(arguments, Role.SUSPECTED)
        last, current = self._effect(code, at - 1), self._effect(code, at)
        if current.touches:
            addresses |= dict.fromkeys(current.operands, Role.TOUCHED)
        if not (last.touches and last.goes_on):
            return Clues(addresses, is_wide, bool(loop))
        is_blind = last.is_scattered
        for operand in last.operands:
            if last.written.isdisjoint(operand[:2]):
                addresses[operand] = Role.TOUCHED
                continue
            chased = operand, Operand(operand.base), *map(Operand, last.written)
            addresses |= dict.fromkeys(chased, Role.CHASED)
            lost = last.written & operand.pointers
            is_blind = not all(self._stays_in_sight(code, at, register) for register in lost)
        return Clues(addresses, is_wide, bool(loop), code.starts[at - 1] if is_blind else None)

    def around_call(self, path: str, offset: int) -> Clues:
        """The clues from the loop, if there is one, that a function returns to at this place."""
        code = self._listing(path, offset // _PIECE_BYTES)
        at = bisect_left(code.starts, offset)
        if not at or code.mnemonics[at - 1] not in _CALLS:
            return Clues({})
        around = [self._effect(code, each) for each in self._loop(code, at - 1)]
        return Clues(dict.fromkeys(self._suspects(around), Role.SUSPECTED))

    def _suspects(self, effects: list[Effect]) -> Iterator[Operand]:
        """The addresses that instructions use, and the registers that those are made from."""
        operands = {Operand(*operand[:3]) for each in effects for operand in each.operands}
        pointers = {self._architecture.stack_pointer}.union(*(each.pointers for each in operands))
        for each in reversed(effects):
            if not pointers.isdisjoint(each.written):
                pointers |= each.read
        yield from operands
        yield from map(Operand, pointers)

    def _loop(self, code: _Listing, at: int) -> range:
        """The innermost loop around an instruction, which is empty if there is none."""
        for each in range(at, min(at + _LONGEST_LOOP, len(code.starts))):
            target = self._effect(code, each).target
            if target is not None and code.starts[0] <= target <= code.starts[at]:
                return range(bisect_left(code.starts, target), each + 1)
            if code.mnemonics[each].startswith("ret"):
                break
        return range(0)

    def _stretch(self, code: _Listing, at: int) -> range:
        """The straight code nearby."""
        first = last = at
        end = len(code.starts)
        while first > max(at - _NEARBY, 0) and self._effect(code, first - 1).goes_on:
            first -= 1
        while last < min(at + _NEARBY, end - 1) and self._effect(code, last).goes_on:
            last += 1
        return range(first, last + 1)

    def _stays_in_sight(self, code: _Listing, at: int, register: int) -> bool:
        """Whether a loop fills a register only through itself, as in a list, or from others."""
        loop = self._loop(code, at)
        for each in loop:
            effect = self._effect(code, each)
            is_loaded = register in effect.written and effect.touches and "[" in code.operands[each]
            if is_loaded and all(register not in operand.pointers for operand in effect.operands):
                return False
            if register == _RESULT_REGISTER and code.mnemonics[each] in _CALLS:
                return False
        return bool(loop)

    def _effect(self, code: _Listing, at: int) -> Effect:
        return self._architecture.effect(code.mnemonics[at], code.operands[at])

    def _decode(self, path: str, piece: int) -> _Listing:
        start, code = max(piece * _PIECE_BYTES - _MARGIN_BYTES, 0), b""
        with suppress(OSError):
            if Path(path).is_file():
                with Path(path).open("rb") as file:
                    code = os.pread(file.fileno(), _PIECE_BYTES + 2 * _MARGIN_BYTES, start)
        lines = list_code(self._instruction_set, self._capstone, start, code)
        return _Listing(*zip(*lines, strict=True)) if lines else _Listing((), (), (), ())
