"""One program gives one profile, however it is built and whatever is done to it afterwards."""

import os
import shutil
from collections import Counter

import pytest

from autofdo_py.binary.elf import ElfFile
from tests.binary.builds import objcopy, split_off_debug_file
from tests.end_to_end.judges import overlap
from tests.end_to_end.workshop import NO_ID, PROGRAM, SOURCES, Recorded, build, simulate
from tests.support.tools import AUTOFDO, require_tool, run

FUNCTIONS = {"sort_many", "step", "interpret", "count_bits", "twice", "half"}


def test_the_plain_profile_has_the_counts_that_the_source_implies(shop):
    plain = shop.profile(shop.recorded())
    assert plain.measured.names >= FUNCTIONS
    assert "never_called" not in plain.names
    assert plain.entries("step") == pytest.approx(1000 * (24 + 100), rel=0.05)
    assert plain.body("count_bits").head == pytest.approx(1000 * 100 / 8, rel=0.1)


@pytest.mark.parametrize(
    "flags",
    [
        "-gdwarf-4",
        "-gdwarf64",
        "-gz",
        "-gsplit-dwarf",
        "-gsplit-dwarf -gdwarf-4",
        "-fdebug-types-section",
        "-no-pie -fno-pie",
        "-static",
        "-fuse-ld=lld",
        "-fuse-ld=gold",
        "-ffunction-sections -Wl,--gc-sections",
        "-Wl,-z,noseparate-code " + NO_ID,
        "-fuse-ld=lld " + NO_ID,
    ],
)
def test_build_options(shop, flags, record_property):
    for linker in {"-fuse-ld=lld", "-fuse-ld=gold"} & set(flags.split()):
        require_tool(f"ld.{linker.partition('=')[2]}")
    varied, plain = shop.profile(shop.recorded(*flags.split())), shop.profile(shop.recorded())
    record_property("overlap", overlap(varied.counts, plain.counts))
    assert overlap(varied.counts, plain.counts) >= 0.95


def test_minimal_debug_information(shop, record_property):
    """At -g1 GCC marks no statements, so only lines that own an instruction can have a count."""
    brief, plain = shop.profile(shop.recorded("-g1")), shop.profile(shop.recorded())
    common = brief.counts.keys() & plain.counts.keys()
    shared = [Counter({key: each.counts[key] for key in common}) for each in (brief, plain)]
    record_property("overlap", overlap(*shared))
    assert overlap(*shared) >= 0.9
    assert overlap(brief.counts, plain.counts) >= 0.8


def test_lto(shop, record_property):
    """Without inlining across files, the profile has the same shape as the plain one."""
    flags = "-flto", "-flto-partition=max", "-rdynamic", "-fno-inline-functions-called-once"
    recorded = shop.recorded(*flags)
    assert ElfFile(recorded.binary).symbol_address("step.lto_priv.1")
    varied, plain = shop.profile(recorded), shop.profile(shop.recorded())
    assert varied.names == plain.names
    record_property("overlap", overlap(varied.counts, plain.counts))
    assert overlap(varied.counts, plain.counts) >= 0.95


def test_lto_that_inlines_across_files(shop):
    profile = shop.profile(shop.recorded("-flto"))
    assert {"sort_many", "interpret"} <= {f.name for _, f in profile.body("main").inlined}
    assert profile.entries("step") == pytest.approx(124_000, rel=0.05)


def test_units_of_mixed_dwarf_versions(shop, record_property):
    old = build(shop.folder / "sorting.o", "-c", "-gdwarf-3", sources=["sorting.c"])
    binary = build(shop.folder / "app", sources=["main.c", old, "machine.c"])
    mixed, plain = shop.convert(simulate(binary), "-b", binary), shop.profile(shop.recorded())
    record_property("overlap", overlap(mixed.counts, plain.counts))
    assert overlap(mixed.counts, plain.counts) >= 0.95


def test_an_object_built_by_clang(shop, record_property):
    other = build(shop.folder / "sorting.o", "-c", cc="clang", sources=["sorting.c"])
    binary = build(shop.folder / "app", sources=["main.c", other, "machine.c"])
    mixed, plain = shop.convert(simulate(binary), "-b", binary), shop.profile(shop.recorded())
    record_property("overlap", overlap(mixed.counts, plain.counts))
    assert mixed.measured.names >= FUNCTIONS
    assert mixed.entries("step") == pytest.approx(124_000, rel=0.05)
    assert overlap(mixed.counts, plain.counts) >= 0.7


def test_32_bit_program(shop):
    binary = build(
        shop.folder / "app", "-m32", "-nostdlib", "-static", sources=[*PROGRAM, "start.c"]
    )
    try:
        run(binary)
    except OSError:
        pytest.skip("this kernel does not run 32-bit programs")
    for options in ("", " -B"):
        recording = shop.perf(binary, options="-e cpu-clock:u -c 50000" + options)
        assert {"sort_many", "interpret", "step"} <= shop.convert(
            recording, "-b", binary
        ).measured.names


@pytest.mark.parametrize(
    "option",
    [
        "--compress-debug-sections=zlib",
        "--compress-debug-sections=zlib-gnu",
        "--compress-debug-sections=zstd",
        "--remove-section=.debug_aranges",
    ],
)
def test_objcopy(shop, option):
    plain = shop.recorded()
    objcopy(option, plain.binary, shop.folder / "changed")
    assert (
        shop.convert(plain.recording, "-b", shop.folder / "changed").data
        == shop.profile(plain).data
    )


@pytest.mark.parametrize("options", [["app"], ["-m", "common", "app", "other"]])
def test_dwz(shop, options):
    plain = shop.recorded()
    for name in ("app", "other"):
        shutil.copy(plain.binary, shop.folder / name)
    run(require_tool("dwz"), *options, cwd=shop.folder)
    assert (shop.folder / "app").read_bytes() != plain.binary.read_bytes()
    assert shop.convert(plain.recording, "-b", shop.folder / "app").data == shop.profile(plain).data


@pytest.mark.parametrize(
    ("cc", "version", "packers"),
    [("gcc", "-gdwarf-4", ["dwp"]), ("clang", "-gdwarf-5", ["llvm-dwp-19", "llvm-dwp"])],
)
def test_dwp(shop, cc, version, packers):
    binary = build(shop.folder / "app", "-gsplit-dwarf", version, cc=cc)
    recorded = Recorded(binary, simulate(binary))
    before = shop.profile(recorded)
    parts = sorted(shop.folder.glob("*.dwo"))
    run(require_tool(*packers), "-o", shop.folder / "app.dwp", *parts, timeout=60)
    for part in parts:
        part.unlink()
    assert shop.profile(recorded).data == before.data


@pytest.mark.parametrize("flags", [(), (NO_ID,)])
@pytest.mark.parametrize("given", ["app", "app.debug"])
def test_debug_link(shop, given, flags):
    plain = shop.recorded(*flags)
    split_off_debug_file(plain.binary, shop.folder / "app", shop.folder / "app.debug")
    assert shop.convert(plain.recording, "-b", shop.folder / given).data == shop.profile(plain).data


def test_a_debug_file_alone_finds_its_code_through_the_recording(shop):
    plain = shop.recorded()
    objcopy("--only-keep-debug", plain.binary, shop.folder / "symbols")
    assert (
        shop.convert(plain.recording, "-b", shop.folder / "symbols").data
        == shop.profile(plain).data
    )


def test_debug_dir_by_build_id(shop):
    plain = shop.recorded()
    build_id = ElfFile(plain.binary).build_id.hex()
    debug_file = shop.folder / f"debug/.build-id/{build_id[:2]}/{build_id[2:]}.debug"
    stripped = split_off_debug_file(plain.binary, shop.folder / "app", debug_file, link=False)
    found = shop.convert(plain.recording, "-b", stripped, "--debug-dir", shop.folder / "debug")
    assert found.data == shop.profile(plain).data


SERVE_AND_CONVERT = """
ip link set lo up || exit
DEBUGINFOD_URLS= debuginfod -F -c 1 -p 8002 -d :memory: "$1" 2> /dev/null &
trap "kill $!" EXIT
shift
for attempt in $(seq 60); do
    "$@" && exit
    sleep 0.2
done
exit 1
"""


def test_the_real_debuginfod(shop):
    """It listens on every interface, so it gets a network of its own with nothing but loopback."""
    require_tool("debuginfod"), require_tool("ip")
    private = [require_tool("unshare"), "--map-root-user", "--net"]
    if run(*private, "true", check=False).returncode:
        pytest.skip("network namespaces are not allowed here")
    plain, served, output = shop.recorded(), shop.folder / "served", shop.folder / "out.afdo"
    stripped = split_off_debug_file(plain.binary, shop.folder / "app", served / "x", link=False)
    convert = *AUTOFDO, "offline", plain.recording, "-b", stripped
    settings = {"DEBUGINFOD_URLS": "http://127.0.0.1:8002", "no_proxy": "127.0.0.1"}
    run(
        *private,
        "sh",
        "-c",
        SERVE_AND_CONVERT,
        "sh",
        served,
        *convert,
        "-o",
        output,
        env=os.environ | settings,
    )
    assert output.read_bytes() == shop.profile(plain).path.read_bytes()


def test_paths_that_are_not_utf8(shop):
    folder = shop.folder / os.fsdecode(b"caf\xe9")
    shutil.copytree(SOURCES, folder)
    odd_source = (folder / "sorting.c").rename(folder / os.fsdecode(b"\xff\x1b.c"))
    binary = build(
        folder / os.fsdecode(b"\xfe"), NO_ID, sources=["main.c", odd_source, "machine.c"]
    )
    profile = shop.convert(simulate(binary), "-b", binary, "--gcc", "16")
    assert profile.measured.names >= FUNCTIONS
    assert b"\xff\x1b.c\0" in profile.data
    assert profile.said.isascii()


def test_a_binary_built_without_optimisation(shop):
    profile = shop.profile(shop.recorded("-O0"))
    assert profile.body("next_random").head == pytest.approx(124_000, rel=0.05)
    assert "compiled without optimisation" in profile.said
    for flags in [(), ("-flto",), ("-gsplit-dwarf",)]:
        assert "optimisation" not in shop.profile(shop.recorded(*flags)).said
