"""What we need to know of x86 instructions."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.instructions import Kind, Lines, Listing

MAX_TABLE_ENTRIES = 4096
LOOK_BACK = 24  # instructions between reading a jump table and jumping

_KINDS = [
    (r"jmp", Kind.JUMP),
    (r"j.*|loop.*|xbegin", Kind.CONDITIONAL),
    (r"call", Kind.CALL),
    (r"retf?q?|iret.*|sysret.*|ljmp", Kind.RETURN),
    (r"ud[012]|hlt|int3", Kind.TRAP),
    (r"nop", Kind.NOP),
    (r"push|pop|leave", Kind.STACK),
    (r"[vif]?div.*|v?sqrt.*|syscall|.fence|cmpxchg.*|xadd|pause|rdtscp?|cpuid", Kind.SLOW),
    (r"stos[bwdq]|movs[bwq]|scas[bwdq]|cmps[bwq]", Kind.SLOW),
    (r"i?mulx?|v?pmul.*|v?cvt.*|vfn?m.*|v?(add|sub|mul|min|max|u?comi)[sp][sd]", Kind.ARITHMETIC),
    (r"lea", Kind.PLAIN),
    # These two become PLAIN unless they have a memory operand.
    (r"v?mov.*|set.*", Kind.STORE),
    (r".*", Kind.LOAD),
]
_SLOT = re.compile(r"qword ptr \[rip ([+-]) (\w+)\]")
_INDEXED = re.compile(
    r"ptr \[(?:(?P<base>\w+) \+ )?\w+\*(?P<width>[48])(?: (?P<offset>[+-] \w+))?\]"
)


def open_capstone(machine: str) -> Any:
    import capstone

    mode = capstone.CS_MODE_64 if machine == "x86_64" else capstone.CS_MODE_32
    return capstone.Cs(capstone.CS_ARCH_X86, mode)


def kind_of(mnemonic: str) -> Kind:
    """The kind by mnemonic alone, which `classify` refines."""
    return next(kind for pattern, kind in _KINDS if re.fullmatch(pattern, mnemonic))


def classify(
    records: NDArray[Any], kind: NDArray[np.uint8]
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Refine the kinds by operand, and find the targets of direct branches."""
    text = np.ascontiguousarray(records["op_str"][:, :40])
    # Whatever follows the NUL is stale, so look for the first of either.
    stop = ((text == ord("[")) | (text == 0)).argmax(axis=1)
    has_memory = text[np.arange(len(text)), stop] == ord("[")
    memory_first = (text == ord(",")).argmax(axis=1) > stop
    kind[(kind == Kind.STORE) & ~memory_first] = Kind.LOAD
    kind[(kind == Kind.LOAD) & ~has_memory] = Kind.PLAIN

    loads = np.flatnonzero(kind == Kind.LOAD)
    base = records["op_str"][loads[:, None], stop[loads, None] + np.arange(1, 4)].view("S3")[:, 0]
    kind[loads[(base == b"rsp") | (base == b"rip")]] = Kind.STACK

    direct = (text[:, 0] >= ord("0")) & (text[:, 0] <= ord("9"))
    kind[(kind == Kind.CALL) & ~direct] = Kind.INDIRECT_CALL
    kind[(kind == Kind.JUMP) & ~direct] = Kind.INDIRECT_JUMP

    branches = np.flatnonzero(
        (kind == Kind.CALL) | (kind == Kind.JUMP) | (kind == Kind.CONDITIONAL)
    )
    size = records["size"][branches].astype(np.intp)
    tail = records["bytes"][branches[:, None], size[:, None] + np.arange(-4, 0)]
    displacement = np.where(size >= 5, tail.view("<i4")[:, 0], tail.view("i1")[:, 3])
    target = np.zeros(len(kind), np.int64)
    target[branches] = records["address"][branches] + size + displacement
    return kind, target


def possible_calls(code: bytes) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """The offsets of the bytes that could start a direct call or jump, and of their targets."""
    data = np.frombuffer(code, np.uint8)
    sites = np.flatnonzero(data[:-4] | 1 == 0xE9)
    displacements = data[sites[:, None] + np.arange(1, 5)].view("<i4").ravel()
    return sites, sites + 5 + displacements


def slot_at(listing: Lines, at: int) -> int | None:
    """The fixed address, such as a GOT slot, from which an indirect branch reads its target."""
    address, size, _, operands = listing[at]
    found = _SLOT.fullmatch(operands)
    return address + size + int(found[1] + found[2], 0) if found else None


def unknown_size(code: bytes) -> int:
    """The size of an instruction newer than capstone, so that decoding stays in step.

    Such instructions are in the 0F 38 and 0F 3A maps or have a VEX or EVEX prefix. All of those
    have a ModRM byte, and those in map 3 an immediate one. Anything else is skipped bytewise.
    """
    padded = code[:16].ljust(24, b"\0")
    at = 16 - len(padded[:16].lstrip(b"\x26\x2e\x36\x3e\x64\x65\x66\x67\xf2\xf3"))
    at += padded[at] >> 4 == 4  # REX
    match padded[at], padded[at + 1]:
        case 0x62, bits:
            opcode_map, at = bits & 7, at + 4
        case 0xC4, bits:
            opcode_map, at = bits & 31, at + 3
        case 0xC5, _:
            opcode_map, at = 1, at + 2
        case 0x0F, (0x38 | 0x3A) as escape:
            opcode_map, at = 2 if escape == 0x38 else 3, at + 2
        case _:
            return 1
    opcode, modrm, sib = padded[at : at + 3]
    mode, register = modrm >> 6, modrm & 7
    has_sib = mode != 3 and register == 4
    has_no_base = mode == 0 and (sib & 7 if has_sib else register) == 5
    displacement = 4 if has_no_base else (0, 1, 4, 0)[mode]
    immediate = opcode_map == 3 or (
        opcode_map == 1 and opcode in b"\x70\x71\x72\x73\xc2\xc4\xc5\xc6"
    )
    return at + 2 + has_sib + displacement + immediate


def jump_tables(
    elf: ElfFile, listing: Listing, jump: int
) -> Iterator[tuple[int, int, NDArray[np.int64]]]:
    """Guess at the table of an indirect jump, best first: its address, entry size and targets.

    The targets may run past the table's end.
    """
    for at in range(jump, max(jump - LOOK_BACK, -1), -1):
        _, _, mnemonic, operands = listing[at]
        if at < jump and mnemonic.endswith(("jmp", "ret")):
            return
        if not (indexed := _INDEXED.search(operands)):
            continue
        offset = int((indexed["offset"] or "0").replace(" ", ""), 0)
        for base in _values_of(indexed["base"], listing, at):
            table = base + offset
            if indexed["width"] == "8":
                yield table, 8, np.asarray(elf.read_pointers(table, MAX_TABLE_ENTRIES), np.int64)
            else:
                entries = elf.read(table, 4 * MAX_TABLE_ENTRIES)
                yield table, 4, np.frombuffer(entries, "<i4", len(entries) // 4) + np.int64(table)


def _values_of(register: str | None, listing: Listing, at: int) -> Iterator[int]:
    """Addresses that the function loads into a register, nearest before `at` first."""
    if register is None:
        yield 0
        return
    prefix = f"{register}, [rip "
    back = 0
    while (back := back + listing.steps_back(at - back, "lea", register)) < len(listing):
        address, size, _, operands = listing[at - back]
        if operands.startswith(prefix):
            yield address + size + int(operands[len(prefix) : -1].replace(" ", ""), 0)
