"""Every function gets its counts under the name by which GCC will ask for them."""

import re

import pytest

from autofdo_py.binary.elf import ElfFile
from tests.end_to_end.workshop import SOURCES, build, simulate
from tests.support.tools import gcc, require_tool, run


def test_clones_cold_parts_and_aliases_have_the_name_of_their_function(shop):
    plain = shop.recorded()
    for symbol in ("count_bits.constprop.0", "interpret.cold", "another_name"):
        assert ElfFile(plain.binary).symbol_address(symbol)
    profile = shop.profile(plain)
    assert {"count_bits", "interpret", "sort_many"} <= profile.names
    assert not [f for f in profile.functions if "." in f.name or f.name == "another_name"]
    lines = (SOURCES / "machine.c").read_text().splitlines()
    offset = lines.index("                overflow();") - lines.index(
        "unsigned interpret(unsigned rounds)"
    )
    cold = [n for at, n in profile.body("interpret").counts.items() if at >> 16 == offset]
    assert max(cold) == pytest.approx(100_000 * 2000 / 65536, rel=0.25)


@pytest.mark.parametrize("lto", [(), ("-flto", "-fno-inline-functions-called-once")])
def test_gcc_16_keeps_statics_of_one_name_apart(shop, lto):
    profile = shop.profile(shop.recorded(*lto, cc=16))
    seen = {}
    for source in ("sorting.c", "machine.c"):
        dump = shop.folder / f"{source}.dump"
        flags = "-O2", "-g", f"-fauto-profile={profile.path}", f"-fdump-tree-optimized={dump}"
        run(gcc(16), *flags, "-c", SOURCES / source, "-o", shop.folder / "out.o")
        body = re.search(r";; Function step\b.*", dump.read_text(), re.DOTALL)[0]
        seen[source] = int(re.search(r"<bb 2> \[count: (\d+)\]", body)[1])
    # GCC scales all counts of a profile by one factor.
    assert seen["machine.c"] / seen["sorting.c"] == pytest.approx(100 / 24, rel=0.15)


def test_constructors_and_members(shop):
    recorded = shop.recorded("-std=c++17", sources=("classes.cc",))
    profile = shop.profile(recorded, "--gcc", "16")
    assert {"_ZN7CounterC2Ej", "_ZNK7Counter5twiceEv", "main"} <= profile.names
    assert not [f for f in profile.functions if re.search("C[14]E", f.name)]
    for name in ("_ZN7CounterC2Ej", "_ZNK7Counter5twiceEv"):
        assert all(at >> 16 <= 4 for at in profile.body(name).counts)


def program_that_calls(shop, definitions, names, *flags):
    calls = "".join(f"{name}(20);" for name in names)
    source = shop.folder / "program.c"
    source.write_text(
        f"volatile int sink;\n{definitions}\n"
        f"int main() {{ for (int i = 0; i < 3000; i++) {{ {calls} }} }}\n"
    )
    binary = build(shop.folder / "app", *flags, sources=[source])
    return binary, shop.convert(simulate(binary), "-b", binary)


def loop(name):
    return f"__attribute__((noipa)) void {name}(int n)\n{{\n while (n--)\n  sink++;\n}}\n"


def test_a_name_of_20_000_characters(shop):
    name = "long" * 5000
    _, profile = program_that_calls(shop, loop(name), [name])
    assert profile.body(name).head == pytest.approx(3000, rel=0.2)


@pytest.mark.parametrize("linker", ["gold", "lld"])
def test_functions_that_the_linker_folded_all_stay_hot(shop, linker):
    require_tool(f"ld.{linker}")
    names, flags = ["left", "right"], ["-ffunction-sections", f"-fuse-ld={linker}", "-Wl,--icf=all"]
    binary, profile = program_that_calls(shop, loop("left") + loop("right"), names, *flags)
    assert len(set(map(ElfFile(binary).symbol_address, names))) == 1
    assert sorted(profile.body(name).head for name in names) == pytest.approx([3000, 6000], rel=0.2)
