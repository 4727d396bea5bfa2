"""Recognising the thunks that replace indirect branches and returns in code hardened for Spectre.

With `-mindirect-branch` or `-mfunction-return`, GCC makes such a branch on x86 a retpoline:

        call 2f
    1:  pause; lfence; jmp 1b       # only ever runs speculatively
    2:  mov %rax, (%rsp)            # for a return, lea 8(%rsp), %rsp
        ret

It is a function of its own (`thunk`, `thunk-extern`) or written in place (`thunk-inline`). With
`-mharden-sls=blr`, an indirect call on AArch64 is a direct one of `mov x16, xN; br x16`, which
follows the calling function's code or is a function of its own.
"""

import re
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.binary.intervals import is_among
from autofdo_py.binary.program import Program

_MAX_BYTES = 32
_RETPOLINE = re.compile(
    rb"(?:\xf3\x0f\x1e[\xfa\xfb])?\xe8[\x01-\x0b]\0\0\0"  # endbr, call
    rb"(?:\xf3\x90\x0f\xae\xe8\xeb\xf9.{0,4}?|\xcc)"  # the trap for speculation, and padding
    rb"(?:[\x48\x4c]?\x89.\x24|(?P<returns>\x48?\x8d\x64\x24[\x04\x08]))"  # mov or lea
    rb"\xc3\xcc?",  # ret, and the int3 of -mharden-sls
    re.DOTALL,
)
_BLR_STUB = re.compile(rb"\xf0\x03[\x00-\x1e]\xaa\x00\x02\x1f\xd6")
_CALL_BYTES = 5
_NAMES = {  # by prefix, whether the thunk stands for a return
    "__x86_indirect_thunk": False,
    "__x86_return_thunk": True,
    "__llvm_retpoline_": False,
    "__call_indirect_x": False,
}


@dataclass
class Thunk:
    """The addresses of a thunk's code, and of the branches that go through it."""

    start: int
    end: int
    sites: NDArray[np.int64]


class _Body(NamedTuple):
    size: int
    returns: bool


def fold_thunks(program: Program, code: Instructions) -> tuple[Instructions, list[Thunk]]:
    """Make each branch through a thunk the one indirect call, jump or return that it stands for."""
    named = _named_thunks(program)
    shared = _shared_thunks(program, code, named)
    inline = {} if program.code.machine == "aarch64" else _inline_thunks(program, code, named)
    if not shared and not inline:
        return code, []
    code = replace(code, kind=code.kind.copy(), size=code.size.copy())
    is_kept = np.ones(len(code), np.bool_)
    thunks = []

    def drop(start: int, end: int) -> None:
        is_kept[slice(*code.address.searchsorted([start, end]))] = False

    branches = np.flatnonzero(code.are(Kind.CALL, Kind.JUMP))
    branches = branches[np.argsort(code.target[branches], kind="stable")]
    targets = code.target[branches]
    for start, (size, returns) in shared.items():
        sites = branches[slice(*targets.searchsorted([start, start + 1]))]
        jump = Kind.RETURN if returns else Kind.INDIRECT_JUMP
        code.kind[sites] = np.where(code.kind[sites] == Kind.CALL, Kind.INDIRECT_CALL, jump)
        drop(start, start + size)
        thunks.append(Thunk(start, start + size, code.address[sites]))
    for at, (size, returns) in inline.items():
        start = int(code.address[at])
        end, kind = start + size, Kind.RETURN if returns else Kind.INDIRECT_JUMP
        # For a call, GCC jumps over the retpoline to a call of it.
        after = int(code.address.searchsorted(end).clip(max=len(code) - 1))
        is_skipped = code.kind[at - 1] == Kind.JUMP and code.target[at - 1] == code.address[after]
        if is_skipped and code.kind[after] == Kind.CALL and code.target[after] == start:
            at, kind = at - 1, Kind.INDIRECT_CALL
            start, end = int(code.address[at]), int(code.address[after]) + _CALL_BYTES
        code.kind[at], code.size[at] = kind, end - start
        drop(start + 1, end)
        thunks.append(Thunk(start + 1, end, np.array([start])))
    return Instructions(*(getattr(code, each.name)[is_kept] for each in fields(code))), thunks


def _named_thunks(program: Program) -> dict[int, _Body]:
    """Those with a sized symbol, by address. The body of a `thunk-extern` may be anything."""
    functions = program.functions
    return {
        int(functions.starts[at]): _Body(int(functions.ends[at] - functions.starts[at]), returns)
        for prefix, returns in _NAMES.items()
        for at in functions.named_with(prefix).tolist()
    }


def _shared_thunks(
    program: Program, code: Instructions, named: dict[int, _Body]
) -> dict[int, _Body]:
    """The thunks that the code can branch to, by address. GCC gives its x86 ones no size."""
    functions = program.functions
    leaves = code.target[code.are(Kind.CALL, Kind.JUMP)]
    unnamed = leaves[functions.index_at(leaves) < 0]
    if program.code.machine == "aarch64":
        # An ordinary function can consist of the same two instructions, as a tail call.
        called = code.target[code.kind == Kind.CALL]
        unnamed = called[~is_among(called, functions.starts)]
    found = {at: body for at in set(unnamed.tolist()) if (body := _body_at(program, at))}
    return dict(sorted((found | named).items()))


def _inline_thunks(
    program: Program, code: Instructions, named: dict[int, _Body]
) -> dict[int, _Body]:
    """The retpolines within functions, by the index of their first instruction."""
    ahead = code.target - code.address
    calls = np.flatnonzero((code.kind == Kind.CALL) & (ahead > 0) & (ahead < _MAX_BYTES))
    calls = calls[
        ~is_among(program.functions.starts[code.function[calls]], np.array(list(named), np.int64))
    ]
    return {at: body for at in calls.tolist() if (body := _body_at(program, code.address[at]))}


def _body_at(program: Program, address: int) -> _Body | None:
    pattern = _BLR_STUB if program.code.machine == "aarch64" else _RETPOLINE
    found = pattern.match(program.code.read(address, _MAX_BYTES))
    return _Body(found.end(), found.lastgroup == "returns") if found else None
