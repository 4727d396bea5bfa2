"""Profiles to show. As a program, this writes one of 50,000 functions to the path given."""

import random
import sys
from pathlib import Path

from autofdo_py.backends.afdo.profile_file import ProfileFile, encode_profile
from autofdo_py.backends.afdo.sections import EXECUTIONS, Metadata, Origin
from autofdo_py.memprof.memory_profile import Frame, MemoryProfile
from autofdo_py.profile.model import (
    BranchCounts,
    BranchSite,
    Function,
    Instance,
    SourceProfile,
    Split,
)
from autofdo_py.support.values import Value, ValueKind
from tests.afdo.profiles import at
from tests.support.tools import EXAMPLE_BINARY, EXAMPLE_RECORDING, autofdo


def described(gcc=16, samples=9000, kind="ip", built_by=None):
    origin = Origin("app", "ab" * 20, built_by or gcc, "cycles", kind, kind == "ip", samples)
    return Metadata(gcc, EXECUTIONS, 1, (origin,))


def write(path, profile, version=3, **parts):
    path.write_bytes(encode_profile(ProfileFile(version, profile, **parts)))
    return path


def convert_example(path, *options):
    autofdo("offline", EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY, "-o", path, *options)
    return path


def allocations():
    """`make` allocates when called from `main`, and `Box::grow(int)` where `fill` inlines it."""
    memory = MemoryProfile()
    make, main, grow, fill = map(memory.add_name, ("_Z4makev", "main", "_ZN3Box4growEi", "fill"))
    cold = {"alloc_count": 4, "total_size": 3000, "total_lifetime": 10_000, "verdict": 1}
    memory.add_context((Frame(make, 2, 10, False), Frame(main, 5, 0, False)), cold)
    stack = Frame(grow, 1, 0, True), Frame(fill, 3, 0, False)
    memory.add_context(stack, {"alloc_count": 50, "total_size": 1000})
    return memory


def shared_callee():
    """`copy` is mostly called, and inlined for 4% of its uses, where its branch is turned round."""
    copy = Function("copy", "a.c")
    sizes = {at(2): {Value(ValueKind.SIZE, 16): 675, Value(ValueKind.SIZE, 4096): 225}}
    body = Instance(960, {at(1): 960, at(2): 900, at(3): 60}, values=sizes)
    body.splits[Split(at(1), at(3), at(2))] = BranchCounts(60, 900, inferred=True)
    inlined = Instance(40, {at(1): 40, at(2): 0, at(3): 40})
    inlined.splits[Split(at(1), at(2), at(3))] = BranchCounts(0, 40)
    functions = {
        copy: body,
        Function("direct"): Instance(1, {at(2): 660}, calls={(at(2), copy): 660}),
        Function("pointer"): Instance(1, {at(1): 200}, targets={at(1): {"copy": 200}}),
        Function("inliner"): Instance(1, {at(4): 40}, inlined={(at(4), copy): inlined}),
    }
    return SourceProfile(functions)


def many_functions(count, lines=12):
    """C++ functions with a few hot ones among them. Each has a branch, and inlines two others."""
    chance = random.Random(1)
    functions = [
        Function(f"_ZN5large7Handler10step{n:06}ERKSt6vectorIiSaIiEE") for n in range(count)
    ]

    def instance(heat, size):
        return Instance(heat, {at(n): chance.randint(2, 2 * heat) for n in range(size)})

    profile = SourceProfile()
    for function in functions:
        heat = int(10 * chance.paretovariate(0.9))
        body = profile.functions[function] = instance(heat, lines)
        for offset in 1, 2:
            body.inlined[at(offset), chance.choice(functions)] = instance(heat, lines // 3)
        profile.branches[BranchSite(((function, at(3)),), 9)] = BranchCounts(heat, heat // 3)
    return profile


if __name__ == "__main__":
    write(Path(sys.argv[1]), many_functions(50_000), metadata=described())
