"""The branches section: how often each conditional branch went each way."""

import struct

from autofdo_py.backends.afdo.extensions import BRANCHES
from autofdo_py.backends.afdo.format import MAX_INLINE_DEPTH
from autofdo_py.backends.afdo.section_tables import Row, pack_strings, pack_table, reading
from autofdo_py.profile.model import BranchCounts, BranchSite, Function, InlineStack

NO_CALLER = 0xFFFFFFFF
INFERRED = 1

_FRAME = struct.Struct("<4I")  # the caller's frame, name, file, location
_BRANCH = struct.Struct("<3I4Q")  # frame, column, flags, taken, not taken, judged, mispredicted


def encode(branches: dict[BranchSite, BranchCounts]) -> bytes:
    strings: dict[str, int] = {}
    frames: dict[Row, int] = {}
    rows = []
    for (stack, column), counts in sorted(branches.items()):
        frame = NO_CALLER
        for function, location in stack:
            name, file = (strings.setdefault(text, len(strings)) for text in function)
            frame = frames.setdefault((frame, name, file, location), len(frames))
        *numbers, inferred = counts
        rows.append((frame, column, INFERRED * inferred, *numbers))
    return pack_strings(strings) + pack_table(_FRAME, frames) + pack_table(_BRANCH, rows)


def decode(section: memoryview) -> dict[BranchSite, BranchCounts]:
    with reading(BRANCHES, section) as reader:
        strings = reader.strings()
        stacks: list[InlineStack] = []
        for caller, name, file, location in reader.table(_FRAME):
            outer = () if caller == NO_CALLER else stacks[caller]
            if len(outer) > MAX_INLINE_DEPTH:
                raise ValueError(f"calls are inlined more than {MAX_INLINE_DEPTH} deep")
            stacks.append((*outer, (Function(strings[name], strings[file]), location)))
        return {
            BranchSite(stacks[frame], column): BranchCounts._make((*n, bool(flags & INFERRED)))
            for frame, column, flags, *n in reader.table(_BRANCH)
        }
