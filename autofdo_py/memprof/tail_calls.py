"""Putting back the frames that left the stack because a function ended in a jump.

At -O2, `return new T` is such a function, and it is the very frame that clang would hint.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise

import numpy as np

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.elf import NO_ADDRESS
from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.binary.program import Program

MAX_JUMPS = 4
"""In a row."""
_OUTSIDE = -1
"""In place of a function: the allocator, the PLT or another module."""

Addresses = tuple[int, ...]


def restore_tail_calls(program: Program, stacks: Iterable[Sequence[int]]) -> list[Addresses]:
    """Add the address of each jump that is the only way from a call to the frame below it.

    A stack holds ELF addresses inside calls, the allocator's caller first, and NO_ADDRESS for a
    frame in another module.
    """
    between = functools.cache(_Jumps(program).between)
    return [
        tuple(
            address
            for callee, call in pairwise((NO_ADDRESS, *stack))
            for address in (*between(callee, call), call)
        )
        for stack in stacks
    ]


class _Jumps:
    def __init__(self, program: Program) -> None:
        self._functions = program.functions
        self._disassembler = Disassembler(program)
        self._code = functools.cache(self._decode)
        self._exits = functools.cache(self._find_exits)

    def between(self, callee: int, call: int) -> Addresses:
        """The jumps that led from a call to the function that holds `callee`, last first."""
        caller, goal = self._functions.index_at([call, callee]).tolist()
        if caller == _OUTSIDE:
            return ()
        code = self._code(caller)
        at = code.address.searchsorted(call, "right") - 1
        called = int(self._functions.index_at(code.target[at]))
        if code.kind[at] != Kind.CALL or called == _OUTSIDE or self._is_same(called, goal):
            return ()
        # An indirect jump may be a `switch`, so it counts only where no direct one can be the way.
        for with_indirect in (False, True):
            if paths := list(islice(self._paths(goal, (called,), with_indirect), 2)):
                return paths[0] if len(paths) == 1 else ()
        return ()

    def _paths(
        self, goal: int, passed: tuple[int, ...], with_indirect: bool
    ) -> Iterator[Addresses]:
        """The ways from the last of the functions `passed` to the goal."""
        function = passed[-1]
        if with_indirect:
            code = self._code(function)
            yield from zip(code.address[code.are(Kind.INDIRECT_JUMP)].tolist())
        for jump, target in self._exits(function):
            # Going on in a function's cold section loses no frame.
            lost = () if self._is_same(function, target) else (jump,)
            if self._is_same(target, goal):
                yield lost
            elif target != _OUTSIDE and target not in passed and len(passed) < MAX_JUMPS:
                for path in self._paths(goal, (*passed, target), with_indirect):
                    yield *path, *lost

    def _find_exits(self, function: int) -> list[tuple[int, int]]:
        """The direct jumps that leave a function, and the function that each goes to."""
        code = self._code(function)
        jumps = code.are(Kind.JUMP, Kind.CONDITIONAL)
        targets = self._functions.index_at(code.target[jumps]).tolist()
        pairs = zip(code.address[jumps].tolist(), targets, strict=True)
        return [(jump, target) for jump, target in pairs if target != function]

    def _is_same(self, one: int, other: int) -> bool:
        if one == other or _OUTSIDE in (one, other):
            return one == other
        first, second = (self._functions.names(f)[0].partition(".cold")[0] for f in (one, other))
        return first == second

    def _decode(self, function: int) -> Instructions:
        return self._disassembler.decode(np.array([function]))
