"""LLVM's view of a binary, as an independent judge of lines and inline stacks."""

import json
import os
import re
from typing import NamedTuple

from tests.support.tools import require_tool, run


class Frame(NamedTuple):
    """A place in one function. For all but the innermost frame it is an inlined call."""

    function: str
    """The linkage name if there is one. LLVM takes the outermost from the symbol table."""
    line: int
    start_line: int
    discriminator: int
    file: str
    """Empty where there is no line."""


def symbolize(binary, addresses):
    """Return the frames at each address, innermost first; none where DWARF has no function."""
    tool = require_tool("llvm-symbolizer-19", "llvm-symbolizer")
    queries = "".join(f"{int(address) % 2**64:#x}\n" for address in addresses)
    options = ["--output-style=JSON", "--no-demangle", "--no-debuginfod"]
    answers = run(tool, f"--obj={binary}", *options, input=queries).stdout.splitlines()
    return [_frames(json.loads(answer)["Symbol"]) for answer in answers]


def instruction_addresses(binary):
    """Return the address of every instruction in the binary's .text section."""
    tool = require_tool("llvm-objdump-19", "llvm-objdump")
    listing = run(tool, "-d", "-j", ".text", "--no-show-raw-insn", binary).stdout
    return [int(address, 16) for address in re.findall(r"^ *([0-9a-f]+):\s", listing, re.MULTILINE)]


def _frames(entries):
    if not any(entry["StartLine"] or entry["Line"] for entry in entries):
        return []
    return [
        Frame(
            entry["FunctionName"],
            entry["Line"],
            entry["StartLine"],
            entry["Discriminator"],
            os.path.normpath(entry["FileName"]) if entry["Line"] else "",
        )
        for entry in entries
    ]
