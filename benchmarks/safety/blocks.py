"""The machine blocks of a build: what GCC thought of each, and how much of a run each was.

GCC's `-dA` marks each basic block in the assembly, with the number that it has in the last RTL
dumps. A label at each mark gives the block's addresses, and pmusim counts their executions. No
source line is matched, so the judge shares no assumption with the profile's writer.
"""

import re
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from elftools.elf.elffile import ELFFile

DUMP_FLAG = "-fdump-rtl-alignments-details-blocks"
"""One of the last passes that have a control flow graph, and so print their blocks."""
MOST_UNACCOUNTED = 0.001
"""The share of a run that may lie in code that GCC did not compile here, such as `_start`."""

_DUMPED_FUNCTION = re.compile(r";; Function .* \((\S+), funcdef_no=[^)]*\)(.*)")
_DUMPED_BLOCK = re.compile(r";; basic block (\d+), loop depth \d+(?:, count (\d+(?: \([^,)]*)?))?")
_FUNCTION_LABEL = re.compile(r"([A-Za-z_][\w.$]*):")
_BLOCK_MARK = re.compile(r"# BLOCK (\d+)(?:, count:(\d+))?")
_LOCATION = re.compile(r"\t# (\S+?):(\d+)(?::\d+)?$")
_INSTRUCTION = re.compile(r"\t[a-z]")


class JudgeError(Exception):
    """The executed code cannot be matched with GCC's dump, so there is no verdict."""


@dataclass
class Block:
    """One basic block as GCC emitted it."""

    function: str
    number: int
    count: str
    """GCC's count and its quality, as the dump words them."""
    coldness: str | None
    """Why GCC optimises it for size, if it does."""
    lines: set[int] = field(default_factory=set)


def read_dump(dump: str) -> dict[tuple[str, int], Block]:
    """The blocks of an RTL dump, by their function's symbol and their number."""
    blocks = {}
    function, is_unlikely = "", False
    for line in dump.splitlines():
        if match := _DUMPED_FUNCTION.match(line):
            function, is_unlikely = match[1].lstrip("*"), "(unlikely executed)" in match[2]
        elif match := _DUMPED_BLOCK.match(line):
            # These are the tests of optimize_bb_for_size_p, in GCC's predict.cc.
            coldness = None
            if is_unlikely:
                coldness = "function unlikely executed"
            elif "probably never executed" in line:
                coldness = "never executed"
            elif "maybe hot" not in line:
                coldness = "not hot"
            count = (match[2] or "unknown").replace("(", "")
            blocks[function, int(match[1])] = Block(function, int(match[1]), count, coldness)
    return blocks


def label_blocks(assembly: str, dump: str, source: Path) -> tuple[str, list[Block]]:
    """Return the assembly with `block.N.start` and `block.N.end` around the Nth block returned."""
    dumped = read_dump(dump)
    blocks: list[Block] = []
    labelled = []
    function, source_line, is_open = "", None, False
    for line in assembly.splitlines():
        mark = _BLOCK_MARK.match(line)
        if is_open and (mark or line == "\t.cfi_endproc"):
            labelled.append(f"block.{len(blocks) - 1}.end:")
            is_open = False
        if mark:
            block = dumped.get((function, int(mark[1])))
            if not block or block.count.split()[0] != (mark[2] or "unknown"):
                raise JudgeError(f"GCC's dump does not agree with `{line}` in {function}")
            labelled.append(f"block.{len(blocks)}.start:")
            blocks.append(block)
            is_open = True
        elif match := _FUNCTION_LABEL.match(line):
            function = match[1].removesuffix(".cold")
        elif match := _LOCATION.match(line):
            source_line = int(match[2]) if Path(match[1]).name == source.name else None
        elif is_open and source_line and _INSTRUCTION.match(line):
            blocks[-1].lines.add(source_line)
        labelled.append(line)
    return "\n".join(labelled) + "\n", blocks


def block_shares(binary: Path, blocks: int, instructions: Counter[int]) -> list[float]:
    """Each labelled block's share of the executed instructions, which are counted by address."""
    with binary.open("rb") as file:
        elf = ELFFile(file)
        symbols = {s.name: s["st_value"] for s in elf.get_section_by_name(".symtab").iter_symbols()}
        stubs = [
            range(section["sh_addr"], section["sh_addr"] + section["sh_size"])
            for section in elf.iter_sections()
            if section.name.startswith(".plt")
        ]
    spans = sorted(
        (symbols[f"block.{n}.start"], symbols[f"block.{n}.end"], n) for n in range(blocks)
    )
    starts = [start for start, _, _ in spans]
    executed, unaccounted = [0] * blocks, 0
    for address, count in instructions.items():
        index = bisect_right(starts, address) - 1
        if index >= 0 and address < spans[index][1]:
            executed[spans[index][2]] += count
        elif not any(address in stub for stub in stubs):
            unaccounted += count
    total = instructions.total()
    if unaccounted >= MOST_UNACCOUNTED * total:
        raise JudgeError(f"{unaccounted} of {total} executed instructions are in no block of GCC's")
    return [count / total for count in executed]
