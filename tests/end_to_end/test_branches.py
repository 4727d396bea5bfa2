"""The branches section, against exact counts from the simulator and flags from real hardware."""

import re
from collections import Counter
from dataclasses import replace

import pytest

from autofdo_py import read_profile
from autofdo_py.binary.elf import ElfFile
from autofdo_py.profile.model import unpack
from tests.end_to_end.workshop import LOAD_ADDRESS, address_of, map_binary
from tests.support import perfdata as pd
from tests.support.symbolizer import symbolize
from tests.support.tools import corpus, pmusim, require_tool, run
from tests.support.truth import Truth

CONDITIONAL = r"^ *([0-9a-f]+):\s+(?:j(?!mp)\w+|b\.\w+|[ct]bn?z)\s"


def conditional_branches(binary, *options):
    tool = require_tool("llvm-objdump-19", "llvm-objdump")
    listing = run(tool, "-d", "--no-show-raw-insn", *options, binary).stdout
    return [int(address, 16) for address in re.findall(CONDITIONAL, listing, re.MULTILINE)]


def branches_of(converted):
    return read_profile(converted.path).profile.branches


@pytest.mark.parametrize(
    ("pmu", "period", "least"), [("lbr", 211, 0.98), ("brbe", 211, 0.98), ("spe", 101, 0.95)]
)
def test_both_ways_of_each_branch_by_inline_stack(compiled, shop, pmu, period, least):
    aarch64 = pmu != "lbr"
    binary = compiled(
        "pack.c", compiler=require_tool("aarch64-linux-gnu-gcc" if aarch64 else "gcc")
    )
    options = "--pmu", pmu, "--period", period, "--truth", shop.folder / "truth"
    recording = pmusim(shop.new_path(".data"), binary, options=options, aarch64=aarch64)
    truth, exact, taken = Truth.read(shop.folder / "truth"), Counter(), Counter()
    for (source, _), count in truth.branches.items():
        taken[source] += count
    addresses = conditional_branches(binary)
    for address, frames in zip(addresses, symbolize(binary, addresses), strict=True):
        stack = tuple((f.function.partition(".")[0], f.line - f.start_line) for f in frames[::-1])
        exact[stack, "taken"] += taken[address]
        exact[stack, "not taken"] += truth.instructions[address] - taken[address]

    found, branches = Counter(), branches_of(shop.convert(recording, "-b", binary, "--branches"))
    for site, counts in branches.items():
        stack = tuple((function.name, unpack(at)[0]) for function, at in site.stack)
        found[stack, "taken"] += counts.taken
        found[stack, "not taken"] += counts.not_taken
    assert max(len(site.stack) for site in branches) > 1
    assert (found & exact).total() / (found | exact).total() > least
    assert {(each.inferred, each.judged) for each in branches.values()} == {(pmu == "spe", 0)}


def test_timer_samples_give_inferred_branches(compiled, shop):
    binary = compiled("known.c")
    recording = shop.perf(binary, 20_000_000)
    assert not branches_of(shop.convert(recording, "-b", binary))
    branches = branches_of(shop.convert(recording, "-b", binary, "--branches"))
    assert {(each.inferred, each.judged) for each in branches.values()} == {(True, 0)}


def test_mispredictions_of_real_lbr_agree_with_perf(shop):
    recording, binary = corpus("test.lbr"), corpus("test.binary")
    script = run(require_tool("perf"), "script", "-f", "-F", "brstack", "-i", recording).stdout
    conditional = set(conditional_branches(binary))
    entries = re.findall(r"0x(\w+)/0x\w+/([MP])", script)
    flags = Counter(flag for source, flag in entries if int(source, 16) in conditional)
    branches = branches_of(shop.convert(recording, "-b", binary, "--branches", "--gcc", "12"))
    judged = sum(each.judged for each in branches.values())
    assert judged == pytest.approx(sum(each.taken for each in branches.values()), rel=0.01)
    rate = sum(each.mispredicted for each in branches.values()) / judged
    assert rate == pytest.approx(flags["M"] / flags.total(), rel=0.1)


def test_spe_also_judges_branches_that_were_not_taken(compiled, shop):
    binary = compiled("known.c", compiler=require_tool("aarch64-linux-gnu-gcc"))
    branch = LOAD_ADDRESS + conditional_branches(binary, "--disassemble-symbols=step")[0]
    writer = pd.Writer(replace(pd.SPE, config=1), architecture=ElfFile(binary).machine)
    writer.start_spe()
    map_binary(writer, binary)
    records = [pd.spe_record(address_of(binary, "step"))] * 200
    for wrong in [True] * 50 + [False] * 150:
        records.append(pd.spe_record(branch, target=branch + 4, taken=False, mispredicted=wrong))
    writer.aux(b"".join(records), cpu=-1, tid=1)
    converted = shop.convert(shop.save(writer.image().file()), "-b", binary, "--branches")
    (counts,) = [each for each in branches_of(converted).values() if each.judged]
    assert counts.mispredicted / counts.judged == pytest.approx(0.25, abs=0.001)
    assert counts.judged == counts.not_taken
