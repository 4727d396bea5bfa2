"""Reading the operands of AArch64 instructions from the registers that perf records.

Those lack the condition flags. So the breakpoint for a `b.cond` goes on the comparison before it,
and the flags are worked out from that instruction's operands.
"""

import functools
import re

import numpy as np

from autofdo_py.binary import aarch64
from autofdo_py.binary.instructions import Kind, Lines
from autofdo_py.samples.probes.sites import Operand, Site, SiteKind, Test, register
from perfparse.chunks import Words

BLOCK_ARGUMENTS = register(0), register(2)
LOOK_BACK = 32

_ADDRESS_BITS = 48  # above them may be a pointer authentication code
_COMPARISONS = {"cmp": "-", "subs": "-", "cmn": "+", "adds": "+", "tst": "&", "ands": "&"}
_SETS_FLAGS = re.compile(
    r"f?ccm[pn]e?|fcmpe?|(bic|adc|sbc|neg|ngc)s|ptest|while.*|cmp..|msr|cterm.."
)
_CONDITIONS = "eq ne hs lo mi pl vs vc hi ls ge lt gt le".split()  # noqa: SIM905


@functools.cache
def _kind_of(mnemonic: str) -> Kind:
    if mnemonic in ("udiv", "sdiv"):
        return Kind.SLOW
    kind = Kind.CONDITIONAL if mnemonic.startswith("b.") else aarch64.kind_of(mnemonic)
    return kind if kind >= Kind.CALL else Kind.PLAIN


def classify(mnemonic: str, operands: str) -> tuple[Kind, int]:
    kind = _kind_of(mnemonic)
    is_direct = kind in (Kind.CALL, Kind.JUMP, Kind.CONDITIONAL)
    return kind, int(operands.rpartition("#")[2], 0) if is_direct else 0


def site_at(listing: Lines, at: int, kind: Kind) -> Site | None:
    address, _, mnemonic, text = listing[at]
    if mnemonic.startswith("b."):
        return _at_comparison(listing, at)
    first, *others = _operands(text)
    if not first or (kind is Kind.SLOW and not all(others)):
        return None
    if kind is Kind.SLOW:
        return Site(SiteKind.DIVISION, address, tuple(filter(None, others)))
    if kind is not Kind.CONDITIONAL:
        return Site(SiteKind.TARGET, address, (first._replace(bits=_ADDRESS_BITS),))
    mask = np.uint64(1 << others[0].constant if mnemonic[0] == "t" and others[0] else 2**64 - 1)
    if_set = mnemonic.endswith("nz")
    return Site(SiteKind.DIRECTION, address, (first,), lambda word: (word & mask != 0) == if_set)


def _operands(text: str) -> list[Operand | None]:
    operands: list[Operand | None] = []
    for word in text.split(", "):
        bits = 32 if word.startswith("w") else 64
        if re.fullmatch(r"[wx]\d+", word):
            operands.append(register(int(word[1:]), bits))
        elif word in ("wzr", "xzr") or re.fullmatch(r"#-?(0x[0-9a-f]+|\d+)", word):
            operands.append(Operand(constant=int(word[1:], 0) if word[0] == "#" else 0, bits=bits))
        elif word.startswith("lsl #") and (last := operands.pop()):
            factor = 1 << int(word[5:], 0)
            registers = tuple((number, factor) for number, _ in last.registers)
            operands.append(last._replace(registers=registers, constant=last.constant * factor))
        else:
            operands.append(None)
    return operands


def _at_comparison(listing: Lines, at: int) -> Site | None:
    address, _, branch, _ = listing[at]
    for earlier, _, mnemonic, text in reversed(listing[:at]):
        if mnemonic in _COMPARISONS and branch[2:] in _CONDITIONS:
            left, right = [None, *_operands(text)][-2:]
            if not (left and right):
                return None
            test: Test = functools.partial(
                _holds, _CONDITIONS.index(branch[2:]), _COMPARISONS[mnemonic], left.bits
            )
            return Site(SiteKind.DIRECTION, address, (left, right), test, address - earlier)
        # Past another branch, some of the hits would not come here.
        if _kind_of(mnemonic) >= Kind.CALL or _SETS_FLAGS.fullmatch(mnemonic):
            break
    return None


def _holds(condition: int, operation: str, bits: int, left: Words, right: Words) -> np.ndarray:
    """Shifted to the top of a word, 32-bit operands set the flags as 64-bit ones do."""
    left, right = left << np.uint64(64 - bits), right << np.uint64(64 - bits)
    if operation == "&":
        result = left & right
        carry = overflow = np.zeros(len(left), np.bool_)
    else:
        result = left - right if operation == "-" else left + right
        carry = left >= right if operation == "-" else result < left
        added = ~right if operation == "-" else right
        overflow = ((left ^ result) & (added ^ result)).view(np.int64) < 0
    zero, negative = result == 0, result.view(np.int64) < 0
    at_least = negative == overflow
    tests = zero, carry, negative, overflow, carry & ~zero, at_least, at_least & ~zero
    return np.not_equal(tests[condition >> 1], bool(condition & 1))
