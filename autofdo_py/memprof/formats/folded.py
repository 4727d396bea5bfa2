"""Writing a memory profile as folded stacks, for flame graph tools."""

import functools
import os
from collections import Counter
from pathlib import Path
from typing import Literal

from autofdo_py.backends.folded import frame_label
from autofdo_py.memprof.formats.afdo_file import read_memory
from autofdo_py.memprof.memory_profile import Frame, MemoryProfileError
from autofdo_py.memprof.views import ORDERS, memory_rows, readable_frame
from autofdo_py.support.output_files import FOLDED, check_writable, replace_files
from autofdo_py.support.paths import StrPath


def export_allocation_stacks(
    profile: StrPath, output: StrPath, weight: Literal["bytes", "count", "live"] = "bytes"
) -> int:
    """Write each whole stack, outermost first, with its weight. Return how many there are."""
    check_writable(Path(output), FOLDED)
    memory = read_memory(profile)

    @functools.cache
    def label(frame: Frame) -> str:
        return frame_label(readable_frame(memory, frame._replace(is_inline=False)))

    totals = Counter[str]()
    for row in memory_rows(memory):
        is_lua = "lua_site" in row.statistics
        stack = frame_label(row.site) if is_lua else ";".join(map(label, reversed(row.stack)))
        totals[stack] += int(ORDERS[weight](row) or 0)
    if not +totals:
        raise MemoryProfileError(
            f"no stack in {profile} has a {weight} weight above 0"
            + "; all was freed, or the profile does not say what was" * (weight == "live")
        )
    lines = [f"{stack} {total}\n" for stack, total in sorted((+totals).items())]
    replace_files({Path(output): os.fsencode("".join(lines))}, FOLDED)
    return len(lines)
