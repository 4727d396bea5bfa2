"""`check` on real builds of the demo, with the profile of the example recording."""

import json
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from autofdo_py import Converter, build_flags, read_recordings, write_profiles
from autofdo_py.binary.program import open_program
from autofdo_py.cli import main
from autofdo_py.profile.model import Definition, Function, Instance, SourceProfile
from tests.support.tools import (
    EXAMPLE_BINARY,
    EXAMPLE_RECORDING,
    FIXTURES,
    gcc,
    require_tool,
    run,
)

SOURCES = "json.c", "main.c", "table.c"
DIRECT = "-fauto-profile=app.afdo"


@pytest.fixture(scope="module")
def conversion():
    return Converter([EXAMPLE_BINARY], jobs=1).convert(read_recordings([EXAMPLE_RECORDING]))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, conversion):
    shutil.copytree(FIXTURES / "demo", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    write_profiles(conversion, "app.afdo")


@pytest.fixture
def check(capsys):
    def checked(status, *options, profile="app.afdo", binary="app"):
        words = ["check", profile, "-b", str(binary), *options]
        capsys.readouterr()
        assert main([*words, "--json"]) == status, capsys.readouterr()
        result = json.loads(capsys.readouterr().out)
        assert main(words) == status
        text = capsys.readouterr().out
        assert result["reason"] in text
        assert bool(result["remedy"]) == bool(status)
        assert all(f["remedy"] in text for f in result["functions"] if f["remedy"] and status == 0)
        return result

    return checked


def flags(via, release=12):
    return build_flags("app.afdo", release, via).words


def build(*options, sources=SOURCES, release=12):
    run(gcc(release), "-O2", "-g", *options, *sources, "-o", "app")


def edit(old, new):
    text = Path("json.c").read_text()
    assert old in text
    Path("json.c").write_text(text.replace(old, new))


def outcome(result):
    [binary] = result["binaries"]
    return result["verdict"], binary["usage"], binary["via"]


def states(result):
    return {(each["name"], each["state"]): each for each in result["functions"]}


def test_not_used(check):
    build()
    result = check(1)
    assert outcome(result) == ("not used", "not used", None)
    assert "$(autofdo-py flags app.afdo)" in result["remedy"]
    assert result["matched_share"] > 0.99


@pytest.mark.parametrize(
    ("via", "options"), [("gcda", ()), ("afdo", ()), ("gcda", ("-flto",)), ("afdo", ("-flto",))]
)
def test_used(check, conversion, via, options):
    build(*flags(via), *options)
    shutil.copy("app.afdo", "copy.afdo")
    result = check(0, profile="copy.afdo")
    assert outcome(result) == ("good", "used", via)
    assert (result["functions"], result["binaries"][0]["sources"]) == ([], 3)
    assert result["applied_share"] > 0.99

    write_profiles(conversion, "app.afdo", 16)
    assert outcome(check(1)) == ("not used", "other profile", via)


def test_a_file_that_gcc_read_directly_counts_while_it_is_unchanged(check, conversion, monkeypatch):
    build(DIRECT)
    write_profiles(conversion, "other.afdo", 16)
    assert outcome(check(1, profile="other.afdo")) == ("not used", "other profile", "afdo")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    paths = {"profile": "../app.afdo", "binary": "../app"}
    assert outcome(check(0, **paths)) == ("good", "used", "afdo")
    os.utime("../app", (1, 1))
    assert outcome(check(2, **paths)) == ("unknown", "unknown", "afdo")


@pytest.mark.parametrize(
    ("via", "options", "usage"),
    [("afdo", ["-flto"], "link only"), ("afdo", [], "not used"), ("gcda", ["-flto"], "not used")],
)
def test_used_only_at_link_time(check, via, options, usage):
    run(gcc(12), "-O2", "-g", *options, "-c", *SOURCES)
    build(*flags(via), *options, sources=Path().glob("*.o"))
    assert outcome(check(1))[:2] == ("not used", usage)


@pytest.mark.parametrize("options", [[], ["-flto"]])
def test_a_hot_file_that_was_not_rebuilt(check, capsys, options):
    run(gcc(12), "-O2", "-g", *options, "-c", "json.c")
    build(*flags("afdo"), *options, sources=["json.o", *SOURCES[1:]])
    result = check(1)
    assert outcome(result) == ("not used", "used", "afdo")
    assert ("parse_string", "no profile") in states(result)
    main(["check", "app.afdo", "-b", "app"])
    lacking = f"{1 - result['applied_share']:.1%} of the counts are of code compiled without it"
    assert f"Partly used: it reached 2 of 3 source files, and {lacking}" in capsys.readouterr().out


def test_an_inlined_function_that_moved_to_a_file_without_the_profile(check):
    text = Path("json.c").read_text()
    peek = re.search(r"(?ms)^static ([^\n]* peek\([^\n]*)\n\{.*?^\}\n", text)
    types = text.partition("static Value *parse_value")[0] + "#define fail(p, why) abort()\n"
    Path("peek.c").write_text(types + peek[0].removeprefix("static "))
    edit(peek[0], f"{peek[1]};\n")
    run(gcc(12), "-O2", "-g", "-c", "peek.c")
    build(*flags("gcda"), sources=[*SOURCES, "peek.o"])
    assert ("peek", "no profile") in states(check(1))
    build(*flags("gcda"), sources=[*SOURCES, "peek.c"])
    assert check(0)["applied_share"] > 0.95


@pytest.mark.parametrize("via", ["gcda", "afdo"])
def test_a_debug_build_is_named_as_the_cause(check, via):
    build("-O0", *flags(via))
    result = check(1)
    assert (outcome(result)[:2], result["functions"]) == (("not used", "not used"), [])
    assert "-O0" in result["reason"]


def test_many_small_functions_without_the_profile_add_up(check, conversion):
    names = [f"small{n}" for n in range(150)]
    Path("many.c").write_text("".join(f"int {f}(int n) {{ return n + {f[5:]}; }}\n" for f in names))
    [tally] = conversion.binaries
    profile = SourceProfile(dict(tally.profile.functions))
    profile.add_annotations(tally.profile)
    counts = {0: tally.profile.total // len(names)}
    for line, name in enumerate(names, 1):
        profile.functions[Function(name)] = Instance(1, counts, line=line)
        profile.definitions.add(Definition(name, str(Path("many.c").absolute()), line))
    write_profiles(replace(conversion, binaries=[replace(tally, profile=profile)]), "app.afdo")
    run(gcc(12), "-O2", "-g", "-c", "many.c")
    build(*flags("afdo"), sources=["many.o", *SOURCES])
    result = check(1)
    assert result["reason"].startswith("it reached 3 of 4 source files, and 50.0% of the counts")
    assert result["functions"] == []


def test_a_rename_is_stale_for_auto_profile_until_its_remedy_is_followed(check):
    edit("parse_string", "read_text")
    build(*flags("afdo", 16), release=16)
    result = check(1)
    assert outcome(result) == ("stale", "used", "afdo")
    assert result["applied_share"] < 0.9 < result["matched_share"]
    assert states(result)["parse_string", "renamed"]["successor"] == "read_text"
    original = Path("app.afdo").read_bytes()
    assert main(shlex.split(re.search("`autofdo-py (.*)`", result["remedy"])[1])) == 0
    assert Path("app.afdo").read_bytes() == original
    Path("matched-app.afdo").replace("app.afdo")
    build(*flags("afdo", 16), release=16)
    assert check(0)["functions"] == []


def test_the_gcda_route_follows_a_rename(check):
    edit("parse_string", "read_text")
    build(*flags("gcda"))
    assert states(check(0))["parse_string", "renamed"]["remedy"] is None


def test_stale(check):
    text = Path("json.c").read_text()
    body = re.search(r"parse_string\([^;]*\n\{\n(.*?\n)\}\n", text, re.DOTALL)[1]
    edit(body, "    abort();\n")
    build(*flags("afdo"), "-w", "-include", "stdlib.h")
    result = check(1)
    assert (result["verdict"], result["remedy"]) == ("stale", "record a new profile")
    assert {state for name, state in states(result) if name == "parse_string"} <= {
        "rewritten",
        "missing",
    }
    assert check(0, "--threshold", "1%")["functions"] != []


@pytest.mark.parametrize(("linker", "is_seen"), [("bfd", True), ("gold", True), ("lld", False)])
def test_a_hot_function_among_cold_code(check, linker, is_seen):
    require_tool(f"ld.{linker}")
    edit("parse_string", "read_text")
    edit("static Text read_text", "static __attribute__((noinline)) Text read_text")
    run(gcc(16), "-O2", "-g", *flags("afdo", 16), "-c", *SOURCES)
    build(f"-fuse-ld={linker}", sources=Path().glob("*.o"))
    cold = [name for name, state in states(check(1)) if state == "cold"]
    assert cold == ["read_text"] * is_seen


def test_another_programs_profile(check):
    build(*flags("afdo"), sources=[FIXTURES / "programs/known.c"])
    result = check(1)
    assert result["verdict"] == "other program"
    assert "recorded from tally" in result["reason"]


def test_the_counts_of_a_library_that_was_not_named_are_neither_lost_nor_vouched_for(
    check, conversion
):
    [tally] = conversion.binaries
    library = SourceProfile(definitions={Definition("inflate", "/src/inflate.c", 10)})
    library.functions[Function("inflate")] = Instance(1, {1 << 16: tally.profile.total}, line=10)
    program = open_program(shutil.copy(EXAMPLE_BINARY, "libz.so"))
    both = [tally, replace(tally, path="libz.so", profile=library, program=program)]
    write_profiles(replace(conversion, binaries=both), "app.afdo")
    build(*flags("afdo"))
    assert "name its binary with -b" in states(check(1))["inflate", "missing"]["remedy"]
    result = check(2, binary=shutil.copy("app", "tally"))
    assert (result["functions"], result["matched_share"], result["unchecked_share"]) == ([], 1, 0.5)
    assert result["remedy"] == "name libz.so with -b too"
    assert check(0, "--threshold", "40%", binary="tally")["verdict"] == "good"
    both[1] = replace(both[1], program=open_program(shutil.copy(EXAMPLE_BINARY, "gzip")))
    write_profiles(replace(conversion, binaries=both), "app.afdo")
    build(*flags("afdo"))
    assert check(0, binary=shutil.copy("app", "tally"))["unchecked_share"] == 0.5


def test_kept_counts_tell_only_the_route(check):
    build("-fprofile-use=counts", "-Wno-missing-profile")
    assert outcome(check(2)) == ("unknown", "unknown", "gcda")


def test_what_cannot_be_told(check, conversion, capsys):
    build(DIRECT, "-gno-record-gcc-switches")
    assert "-gno-record-gcc-switches" in check(2)["remedy"]
    write_profiles(conversion, "app.afdo", extensions=False)
    build(DIRECT)
    assert outcome(result := check(2)) == ("unknown", "used", "afdo")
    assert result["matched_share"] is None
    run(require_tool("strip"), "app")
    for profile, cause in ("app.afdo", "debug information"), ("json.c", "not an AutoFDO profile"):
        assert main(["check", profile, "-b", "app"]) == 2
        assert cause in capsys.readouterr().err
