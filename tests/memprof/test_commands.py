"""`memprof import` and `memprof export`, through the command line."""

import shutil
import subprocess

import pytest

from autofdo_py import read_memory, read_profile
from autofdo_py.backends.afdo.extensions import MEMORY, Directory, attach
from autofdo_py.backends.afdo.rules import NEWEST
from autofdo_py.memprof.views import as_json, memory_rows
from autofdo_py.support.errors import AutofdoError
from tests.memprof.luajit_streams import LINE, Stream
from tests.memprof.programs import MEMORY as SOURCES
from tests.memprof.programs import build, raw_profile
from tests.support.tools import AUTOFDO, EXAMPLE_BINARY, EXAMPLE_RECORDING, autofdo, gcc, run

STREAM = Stream(3).prototype(0x10, "@app.lua").start().alloc((LINE, 0x10, 9), 0x20, 48).end()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lua.bin").write_bytes(STREAM)
    return tmp_path


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    path = tmp_path_factory.mktemp("counted") / "cpu.afdo"
    autofdo("offline", EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY, "-o", path)
    return path


def refusal(*arguments):
    done = autofdo("memprof", *arguments, check=False)
    assert done.returncode
    [line] = done.stderr.splitlines()
    return line


@pytest.mark.parametrize("release", [10, 12, 16])
def test_an_import_alone_is_a_profile_that_its_gcc_opens(release):
    binary = build("sites.cc", gcc(release, "g++"))
    autofdo("memprof", "import", "lua.bin", "-b", binary, "-o", "out.afdo")
    file = read_profile("out.afdo")
    assert (file.metadata.gcc, file.profile.functions, len(file.memory.contexts)) == (
        release,
        {},
        1,
    )
    options = "-O2", "-fauto-profile=out.afdo", "-c", SOURCES / "sites.cc"
    assert not run(gcc(release, "g++"), *options).stderr


@pytest.mark.parametrize(("options", "release"), [((), NEWEST), (("--gcc", 11), 11)])
def test_a_clang_build_says_nothing_of_the_gcc_release(options, release):
    binary, raw = raw_profile()
    autofdo("memprof", "import", raw, "-b", binary, *options, "-o", "out.afdo")
    assert read_profile("out.afdo").metadata.gcc == release


def test_into_keeps_the_rest_and_merges_memory(folder, counted):
    before = Directory(memoryview(counted.read_bytes()))
    others = {**before.sections(), "future": b"unknown"}
    (path := folder / "both.afdo").write_bytes(attach(before.bare, others))
    for _ in range(2):
        autofdo("memprof", "import", "lua.bin", "--into", path, "-o", path)
    after = Directory(memoryview(path.read_bytes()))
    assert after.bare == before.bare
    assert {tag: each for tag, each in after.sections().items() if tag != MEMORY} == others
    assert [(row.site, row.size) for row in memory_rows(read_memory(path))] == [("@app.lua:9", 96)]


def test_pipes_and_our_own_profiles_import_to_the_same_bytes(folder):
    binary, raw = raw_profile()
    autofdo("memprof", "import", raw, "-b", binary, "-o", "first.afdo")
    for data in (raw.read_bytes(), (folder / "first.afdo").read_bytes()):
        words = *AUTOFDO, "memprof", "import", "/dev/stdin", "-b", binary, "-o", "again.afdo"
        subprocess.run(words, input=data, check=True, capture_output=True)
        assert (folder / "again.afdo").read_bytes() == (folder / "first.afdo").read_bytes()


def test_one_function_is_read_with_the_calls_inlined_into_it():
    binary, raw = raw_profile()
    autofdo("memprof", "import", raw, "lua.bin", "-b", binary, "-o", "out.afdo")
    larger, smaller = as_json(read_memory("out.afdo", "_Z11make_nestedm"))["contexts"]
    assert (larger["bytes"], smaller["bytes"], smaller["allocations"]) == (6720, 3360, 20)
    assert (smaller["site"], smaller["verdict"]) == (
        "_ZN6shapes6BufferC2Em+0:40 (inlined)",
        "not cold",
    )
    assert [frame["function"] for frame in smaller["frames"]][1:] == ["_Z11make_nestedm", "main"]
    assert len(read_memory("out.afdo", "@app.lua").contexts) == 1
    with pytest.raises(AutofdoError, match="no allocation in absent"):
        read_memory("out.afdo", "absent")
    said = autofdo("memprof", "export", "out.afdo", "--format", "llvm", "-o", "a b").stderr
    assert "4 allocation contexts, 0 cold" in said
    assert "'-fmemory-profile-use=a b'" in said


def test_no_input_of_another_kind_is_overwritten(folder, counted):
    binary, raw = raw_profile()
    shutil.copy(raw, "raw"), shutil.copy(counted, "cpu.afdo")
    autofdo("memprof", "import", "raw", "-b", binary, "-o", "memory.afdo")
    autofdo("memprof", "export", "memory.afdo", "-o", "indexed")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert "not an AutoFDO profile" in refusal("import", "lua.bin", "-o", "lua.bin")
    assert "not an AutoFDO profile" in refusal("import", "indexed", "-o", "indexed")
    assert "counts, which would be lost" in refusal("import", "lua.bin", "-o", "cpu.afdo")
    assert "not an LLVM memory profile" in refusal("export", "memory.afdo", "-o", "raw")
    assert "not an LLVM memory profile" in refusal("export", "memory.afdo", "-o", "memory.afdo")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_bad_input_gets_one_message_and_no_output(folder, counted):
    (folder / "empty.bin").write_bytes(Stream(3).start().end())
    autofdo("memprof", "import", "lua.bin", "-o", "lua.afdo")
    for arguments, message in [
        (("import", "absent"), "cannot read absent: No such file"),
        (("import", EXAMPLE_RECORDING), "it is not a memory profile"),
        (("import", counted), "an AutoFDO profile with no memory section"),
        (("import", "empty.bin"), "it has no allocations"),
        (("import", "lua.bin", "--gcc", 9), "GCC 9 is not supported"),
        (("import", "lua.bin", "--into", "lua.bin"), "not an AutoFDO profile"),
        (("export", counted), "has no memory profile"),
        (("export", "lua.afdo"), "cannot hold LuaJIT's"),
    ]:
        assert message in refusal(*arguments, "-o", "out")
    assert not (folder / "out").exists()
