"""What GCC made of a profile, and a profile in a form that outside tools can be compared with."""

import re
from collections import Counter, defaultdict

from autofdo_py import Converter, read_profile, read_recordings
from autofdo_py.profile.model import unpack
from tests.support.symbolizer import symbolize
from tests.support.tools import FIXTURES, run


def optimized_step(compiler, profile, folder):
    """GCC's last tree dump of `step` in known.c, compiled with the profile."""
    dump = folder / "optimized"
    flags = "-O2", "-S", f"-fauto-profile={profile}", f"-fdump-tree-optimized={dump}"
    run(compiler, *flags, FIXTURES / "programs/known.c", "-o", folder / "known.s")
    (step,) = [part for part in dump.read_text().split(";; Function ") if part.startswith("step ")]
    return step


def calls_in(dump):
    """The counts of the blocks that call each function. Guessed counts are marked "local"."""
    calls = Counter()
    for count, body in re.findall(r"<bb \d+> \[count: (\d+)\]:(.*?)(?:\n\n|\Z)", dump, re.DOTALL):
        for callee in re.findall(r"^  (\w+) \(.*\);", body, re.MULTILINE):
            calls[callee] += int(count)
    return calls


def function_names(profile):
    return {function.name for function in read_profile(profile).profile.functions}


def source_profile(recording, binary):
    """The counts before they are cut and copied to suit one GCC release."""
    (converted,) = Converter([binary]).convert(read_recordings([recording])).binaries
    return converted.profile


def counts_by_position(profile):
    """A position is a function, then line offsets down the inline stack, to an innermost line."""
    counts = Counter()

    def visit(instance, stack):
        lines = Counter()
        for location, count in instance.counts.items():
            offset = unpack(location)[0]
            lines[*stack, offset] = max(lines[*stack, offset], count)
        for position, count in lines.items():
            counts[position] = max(counts[position], count)
        for (location, _), callee in instance.inlined.items():
            visit(callee, (*stack, unpack(location)[0]))

    for function, instance in profile.functions.items():
        visit(instance, (function.name,))
    return counts


def addresses_by_position(binary, addresses):
    """The same positions, as llvm-symbolizer sees them."""
    found = defaultdict(list)
    for address, frames in zip(addresses, symbolize(binary, addresses), strict=True):
        if frames and frames[0].line:
            name = re.sub(r"C1E", "C2E", frames[-1].function.partition(".")[0])
            offsets = (frame.line - frame.start_line for frame in reversed(frames))
            found[name, *offsets].append(address)
    return found


def overlap(first, second):
    """The share that two mappings to counts have in common, once each is scaled to a sum of 1."""
    totals = sum(first.values()), sum(second.values())
    return sum(min(n / totals[0], second.get(key, 0) / totals[1]) for key, n in first.items())
