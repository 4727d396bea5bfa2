"""A recording from Intel hardware, against llvm-profgen's profile of it.

tests/samples/test_against_peers.py compares its ranges and branches.
"""

import bisect
import re
from collections import Counter

import pytest

from tests.end_to_end.judges import (
    addresses_by_position,
    counts_by_position,
    function_names,
    overlap,
    source_profile,
)
from tests.support.symbolizer import instruction_addresses
from tests.support.tools import autofdo, corpus, require_tool, run


@pytest.fixture(scope="module")
def ours():
    return source_profile(corpus("test.lbr"), corpus("test.binary"))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Head counts by function, and counts by position for the lines that are not inlined."""
    script = tmp_path_factory.mktemp("profgen") / "script"
    fields = "-f", "-F", "ip,brstack", "--show-mmap-events"
    script.write_text(run(require_tool("perf"), "script", *fields, "-i", corpus("test.lbr")).stdout)
    options = f"--binary={corpus('test.binary')}", f"--perfscript={script}", "--format=text"
    text = run(require_tool("llvm-profgen-19", "llvm-profgen"), *options, "--output=-").stdout
    heads, lines = Counter(), Counter()
    for name, head, body in re.findall(r"^(\S+):\d+:(\d+)\n((?: .*\n)*)", text, re.MULTILINE):
        heads[name] = int(head)
        for offset, count in re.findall(r"^ (\d+)(?:\.\d+)?: (\d+)\b", body, re.MULTILINE):
            lines[name, int(offset)] = max(lines[name, int(offset)], int(count))
    return heads, lines


def test_no_further_flag_is_needed(tmp_path):
    done = autofdo("offline", corpus("test.lbr"), "-b", corpus("test.binary"), cwd=tmp_path)
    assert done.stdout == ""
    assert "built by GCC 4, written for GCC 10" in done.stderr
    assert {"longest_match", "deflate", "updcrc"} <= function_names(tmp_path / "fbdata.afdo")


def test_head_counts_agree_up_to_scale(ours, theirs):
    expected, _ = theirs
    found = Counter({function.name: body.head for function, body in ours.functions.items()})
    assert len(+expected) >= 8
    assert overlap(expected, found) >= 0.99


def block_of_instruction(binary):
    """Number the basic blocks in llvm-objdump's listing."""
    listing = run(require_tool("llvm-objdump-19", "llvm-objdump"), "-d", binary).stdout
    jumps = re.findall(r"\tj\w+\t0x(\w+) .*\n *(\w+):", listing)
    starts = sorted({int(address, 16) for target_and_next in jumps for address in target_and_next})
    return {address: bisect.bisect(starts, address) for address in instruction_addresses(binary)}


def test_lines_within_one_block_agree_up_to_scale(ours, theirs):
    _, lines = theirs
    block = block_of_instruction(corpus("test.binary"))
    expected = {
        position: lines[position]
        for position, addresses in addresses_by_position(corpus("test.binary"), block).items()
        if position in lines and len({block[address] for address in addresses}) == 1
    }
    assert len(expected) >= 200
    found = counts_by_position(ours)
    assert overlap(expected, {position: found[position] for position in expected}) >= 0.97
