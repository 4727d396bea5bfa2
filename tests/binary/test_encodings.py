"""However the same program's DWARF is stored, it reads the same."""

import shutil

import pytest

from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.errors import NoDebugInfoError
from autofdo_py.binary.program import open_program
from tests.binary.builds import build, everything, objcopy, source_maps
from tests.support.tools import require_tool, run

VERSIONS = pytest.mark.parametrize("version", ["-gdwarf-4", "-gdwarf-5"])


@pytest.mark.parametrize(
    "flags",
    [
        "-gdwarf-4",
        "-gdwarf64",
        "-gdwarf64 -gdwarf-4",
        "-fdebug-types-section",
        "-fdebug-types-section -gdwarf-4",
        "-gsplit-dwarf",
        "-gsplit-dwarf -gdwarf-4",
        "-gsplit-dwarf -gdwarf64",
        "-gsplit-dwarf -fdebug-types-section -gz",
    ],
)
def test_compiler_options(built, flags):
    assert everything(built(*flags.split(), language="c++")) == everything(built(language="c++"))


@pytest.mark.parametrize("method", ["zlib", "zlib-gnu", "zstd"])
def test_compression(built, tmp_path, method):
    objcopy(f"--compress-debug-sections={method}", built(), tmp_path / "app")
    assert (tmp_path / "app").stat().st_size < built().stat().st_size
    assert everything(tmp_path / "app") == everything(built())


def test_without_aranges(built, tmp_path):
    objcopy("--remove-section=.debug_aranges", built(), tmp_path / "app")
    assert everything(tmp_path / "app") == everything(built())


def test_aranges_that_list_only_the_first_unit(built, tmp_path):
    aranges = ElfFile(built()).section(".debug_aranges")
    first = aranges[: 4 + int.from_bytes(aranges[:4], "little")]
    assert len(first) < len(aranges)
    (tmp_path / "first").write_bytes(first)
    objcopy(f"--update-section=.debug_aranges={tmp_path}/first", built(), tmp_path / "app")
    assert everything(tmp_path / "app") == everything(built())


@VERSIONS
def test_dwz(built, tmp_path, version):
    plain = built(version, language="c++")
    run(require_tool("dwz"), "-o", tmp_path / "app", plain)
    assert (tmp_path / "app").stat().st_size < plain.stat().st_size
    assert everything(tmp_path / "app") == everything(plain)


@pytest.mark.parametrize(("version", "options"), [(4, []), (5, []), (5, ["--dwarf-5"])])
def test_dwz_with_a_supplementary_file(built, tmp_path, version, options):
    plain = built(f"-gdwarf-{version}", language="c++")
    for name in ("app", "other"):
        shutil.copy(plain, tmp_path / name)
    run(require_tool("dwz"), *options, "-m", "common", "app", "other", cwd=tmp_path)
    assert everything(tmp_path / "app") == everything(plain)

    (tmp_path / "moved").mkdir()
    (tmp_path / "common").rename(tmp_path / "moved/common")
    shutil.copy(plain, tmp_path / "common")
    with pytest.raises(NoDebugInfoError, match=r"common \(does not match\)"):
        everything(tmp_path / "app")
    assert everything(tmp_path / "app", debug_dirs=[tmp_path / "moved"]) == everything(plain)


@pytest.mark.parametrize(
    ("cc", "version", "packers"),
    [
        ("gcc", "-gdwarf-4", ["dwp"]),
        # Not GCC: llvm-dwp 19 can loop forever on its DWARF 5, which GNU dwp cannot read.
        ("clang", "-gdwarf-5", ["llvm-dwp-19", "llvm-dwp"]),
    ],
)
def test_dwp(built, tmp_path, cc, version, packers):
    binary = build(tmp_path, "-gsplit-dwarf", version, cc=cc)
    objects = sorted(tmp_path.glob("*.dwo"))
    run(require_tool(*packers), "-o", tmp_path / "app.dwp", *objects, timeout=60)
    for path in objects:
        path.unlink()
    assert everything(binary) == everything(built(cc=cc))


@VERSIONS
def test_split_units_are_found_after_a_move(built, tmp_path, version):
    build(tmp_path / "build", "-gsplit-dwarf", version)
    moved = (tmp_path / "build").rename(tmp_path / "moved")
    assert everything(moved / "app") == everything(built())
    assert all(s.producer.startswith("GNU C") for _, s in source_maps(open_program(moved / "app")))

    alone = (moved / "app").rename(tmp_path / "app")
    with pytest.raises(NoDebugInfoError, match=r"build/main\.dwo is missing.*--debug-dir"):
        everything(alone)
    assert everything(alone, debug_dirs=[moved]) == everything(built())


@VERSIONS
def test_split_unit_of_another_build_is_refused(tmp_path, version):
    old = build(tmp_path, "-gsplit-dwarf", version).rename(tmp_path / "old")
    build(tmp_path, "-gsplit-dwarf", version, "-O0")
    with pytest.raises(NoDebugInfoError, match=r"main\.dwo is from another build"):
        everything(old)
