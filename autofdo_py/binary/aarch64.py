"""What we need to know of AArch64 instructions."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.elf import ElfFile, signed
from autofdo_py.binary.instructions import Kind, Lines, Listing

MAX_TABLE_ENTRIES = 4096
LOOK_BACK = 24  # instructions between reading a jump table and jumping

_KINDS = [
    (r"b", Kind.JUMP),  # capstone gives b.cond this name too
    (r"bc|[ct]bn?z", Kind.CONDITIONAL),
    (r"br(a[ab]z?)?", Kind.INDIRECT_JUMP),
    (r"bl", Kind.CALL),
    (r"blr(a[ab]z?)?", Kind.INDIRECT_CALL),
    (r"e?ret(a[ab])?", Kind.RETURN),
    (r"brk|udf|hlt", Kind.TRAP),
    (r"nop", Kind.NOP),
    (r"ldp|stp", Kind.STACK),
    (r"[suf]div|fsqrt|svc|dmb|dsb|isb|cas.*|swp.*|lda?x.*|stl?x.*", Kind.SLOW),
    (r"[su]?m(ul|add|sub)[lh]?|f(?!mov).*|[su]cvtf", Kind.ARITHMETIC),
    (r"ld.*", Kind.LOAD),
    (r"st.*", Kind.STORE),
    (r".*", Kind.PLAIN),
]
_INDEXED = re.compile(r"\w+, \[(?P<base>x\d+), [wx]\d+.*\]")
_SLOT_LOAD = re.compile(r"x17, \[x16(?:, #(\w+))?\]")
_SCALED_SUM = re.compile(r"x\d+, (?P<base>x\d+), [wx]\d+, (?P<extend>sxt[bhw]|lsl) #2")


def open_capstone(machine: str) -> Any:
    import capstone

    return capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)


def kind_of(mnemonic: str) -> Kind:
    """The kind by mnemonic alone, which `classify` refines."""
    return next(kind for pattern, kind in _KINDS if re.fullmatch(pattern, mnemonic))


def classify(
    records: NDArray[Any], kind: NDArray[np.uint8]
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Tell b.cond from b, and find the targets of direct branches."""
    word = np.ascontiguousarray(records["bytes"][:, :4]).view("<i4")[:, 0]
    kind[word >> 24 == 0x54] = Kind.CONDITIONAL
    tests_bit = word >> 25 & 0x3F == 0x1B
    words_ahead = np.select(
        [tests_bit, kind == Kind.CONDITIONAL, (kind == Kind.JUMP) | (kind == Kind.CALL)],
        [word << 13 >> 18, word << 8 >> 13, word << 6 >> 6],
    )
    return kind, records["address"] + 4 * words_ahead.astype(np.int64)


def possible_calls(code: bytes) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """The offsets of all B and BL instructions, and of their targets."""
    words = np.frombuffer(code, "<i4", len(code) // 4)
    sites = np.flatnonzero(words >> 26 & 0x1F == 0b00101)
    return 4 * sites, 4 * (sites + (words[sites] << 6 >> 6))


def slot_at(listing: Lines, at: int) -> int | None:
    """The GOT slot of the last jump of a PLT entry: `adrp x16`, `ldr x17`, `add x16`, `br x17`."""
    if at < 3 or listing[at - 3][2] != "adrp":
        return None
    if not (load := _SLOT_LOAD.fullmatch(listing[at - 2][3])):
        return None
    return int(listing[at - 3][3].rpartition("#")[2], 0) + int(load[1] or "0", 0)


def unknown_size(code: bytes) -> int:
    return 4


def jump_tables(
    elf: ElfFile, listing: Listing, jump: int
) -> Iterator[tuple[int, int, NDArray[np.int64]]]:
    """Guess at the table of an indirect jump, best first: its address, entry size and targets.

    A switch has small entries that count instructions from a label; a computed goto has pointers.
    """
    label, is_signed = None, False
    for at in range(jump - 1, max(jump - LOOK_BACK, -1), -1):
        _, _, mnemonic, operands = listing[at]
        if mnemonic in ("b", "br", "ret"):
            return
        if mnemonic == "add" and (scaled := _SCALED_SUM.fullmatch(operands)):
            label = next(_values_of(scaled["base"], listing, at), None)
            is_signed = scaled["extend"] != "lsl"
        elif mnemonic.startswith("ldr") and (indexed := _INDEXED.fullmatch(operands)):
            count = _case_count(listing, at)
            for table in _values_of(indexed["base"], listing, at):
                if label is None:
                    yield table, 8, np.asarray(elf.read_pointers(table, count), np.int64)
                    continue
                width = {"b": 1, "h": 2}.get(mnemonic[-1], 4)
                data = elf.read(table, width * count)
                entries = np.frombuffer(
                    data, f"<{'i' if is_signed else 'u'}{width}", len(data) // width
                )
                yield table, width, label + 4 * entries.astype(np.int64)


def _case_count(listing: Listing, at: int) -> int:
    """The bound checked before a switch; any byte would pass for one more entry."""
    for index in range(at - 1, max(at - LOOK_BACK, 0), -1):
        if listing[index][2] in ("b.hi", "b.ls"):
            for _, _, mnemonic, operands in reversed(listing[max(index - 8, 0) : index]):
                if mnemonic == "cmp" and (bound := re.fullmatch(r"\w+, #(\w+)", operands)):
                    return int(bound[1], 0) + 1
    return MAX_TABLE_ENTRIES


def _values_of(register: str, listing: Listing, at: int) -> Iterator[int]:
    """Addresses that the function loads into a register, nearest before `at` first."""
    wanted, low_part, back = register, 0, 0
    while True:
        back += min(listing.steps_back(at - back, each, wanted) for each in ("add", "adr", "adrp"))
        if back >= len(listing):
            return
        _, _, mnemonic, operands = listing[at - back]
        if mnemonic == "add" and (added := re.fullmatch(r"\w+, (x\d+), #(\w+)", operands)):
            wanted, low_part = added[1], low_part + int(added[2], 0)
        elif mnemonic in ("adr", "adrp"):
            value = int(operands.partition("#")[2], 0) + low_part
            yield signed(value)
            wanted, low_part = register, 0
