"""Lines, discriminators, files and inline stacks equal LLVM's on every instruction."""

import pytest

from autofdo_py.binary.program import open_program
from tests.binary.builds import check_every_instruction, compiler, frames_by_address, source_maps
from tests.support.symbolizer import symbolize
from tests.support.tools import corpus, require_tool, run


@pytest.mark.parametrize("language", ["c", "c++"])
@pytest.mark.parametrize("cc", [10, 12, 16, "clang", "aarch64"])
def test_compilers(built, cc, language):
    frames = check_every_instruction(built(cc=cc, language=language))
    assert any(frame.discriminator for frame in frames) or cc != 16


@pytest.mark.parametrize(
    ("cc", "language", "flags"),
    [
        (12, "c", "-gdwarf-2 -gstrict-dwarf"),
        (12, "c", "-gdwarf-3"),
        (12, "c", "-g1"),
        (12, "c", "-gno-as-loc-support"),
        (12, "c++", "-flto"),
        (12, "c++", "-flto -gdwarf-4"),
        (16, "c", "-O3"),
        (16, "c", "-flto"),
        (16, "c++", "-gsplit-dwarf"),
        ("clang", "c", "-O3 -fdebug-info-for-profiling"),
        ("clang", "c", "-gdwarf-4 -ffunction-sections"),
        ("clang", "c", "-gsplit-dwarf -ffunction-sections"),
        ("clang", "c", "-gsplit-dwarf -gdwarf-4"),
        ("clang", "c", "-flto -fuse-ld=lld"),
    ],
)
def test_options(built, cc, language, flags):
    if "lld" in flags:
        require_tool("ld.lld")
    check_every_instruction(built(*flags.split(), cc=cc, language=language))


def test_dwarf_2_of_gcc_4():
    check_every_instruction(corpus("test.binary"))


def test_units_of_mixed_versions_and_compilers(built, tmp_path):
    objects = [built("-gdwarf-3").parent / "main.o", built(cc="clang").parent / "sums.o"]
    binary = tmp_path / "mixed"
    run(compiler("gcc"), *objects, "-o", binary)
    check_every_instruction(binary)
    first, second = (source.producer for _, source in source_maps(open_program(binary)))
    assert first.startswith("GNU C")
    assert "clang version" in second


@pytest.mark.parametrize(
    "flags",
    [
        "-m32 -no-pie",
        "-m32 -no-pie -gdwarf-4",
        "-mcmodel=kernel -fno-pie -no-pie -Wl,-Ttext-segment=0xffffffff81000000",
    ],
)
def test_other_address_spaces(built, flags):
    binary = built(*flags.split(), "-nostdlib", "-Wl,-emain", sources=("twins.c",))
    program = open_program(binary)
    starts = program.functions.starts.tolist()
    assert all(start < 0 for start in starts) == ("kernel" in flags)
    addresses = [start + offset for start in starts for offset in range(8)]
    ours = frames_by_address(binary, addresses)
    assert ours == {
        a: f
        for a, f in zip(addresses, symbolize(binary, addresses), strict=True)
        if f and f[0].start_line
    }
    assert {"square", "main"} <= {frame.function for frames in ours.values() for frame in frames}
