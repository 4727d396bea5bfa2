"""Each compiler's own dump shows the true odds, whatever the control flow."""

import re
import struct
from pathlib import Path

import pytest

from autofdo_py import build_flags
from autofdo_py.backends.gcda.format import public_ident
from autofdo_py.backends.gcda.wrapper import HOT_INLINING
from tests.binary.builds import compiler
from tests.gcda.builds import DUMP, functions_in, odds_in, profile_of, quietly, true_odds
from tests.support.tools import FIXTURES, require_tool, run

COMPILERS = [*range(10, 17), "aarch64"]


def profiled(folder, command, aarch64=False):
    run(*command, "-o", "app", cwd=folder)
    return profile_of(folder / "app", aarch64=aarch64)


@pytest.mark.parametrize("name", COMPILERS)
def test_c(name, tmp_path):
    cc, kept = compiler(name), tmp_path / "kept"
    command = cc, "-O2", "-g", FIXTURES / "programs/awkward.c"
    flags = build_flags(profiled(tmp_path, command, name == "aarch64"), cc, keep_gcda=kept).words
    command += "-S", "-g0", "-Wall", "-Wno-return-type", "-Werror"
    quietly(*command, *flags, f"{DUMP}=dump", "-fopt-info-ipa-optimized=told", cwd=tmp_path)

    unicode = "größe".encode().decode("latin-1")
    expected = "step", "values", "leap", "jumping", unicode, "endless"
    expected += ("threaded",) * (name != 16)  # which that release would make cold
    odds = odds_in(tmp_path / "dump")
    assert {name: odds.get(name) for name in expected} == true_odds(*expected)
    functions = functions_in(tmp_path / "dump")
    assert "never executed" not in functions["threaded"].partition("often")[0]
    assert re.search(r"== usual\)", functions["step"])
    assert re.search(r"(?s)== local\).*== \*?label\)", functions["values"])
    assert "Transformation done" not in (tmp_path / "told").read_text("latin-1")

    (gcda,) = kept.iterdir()
    listing = run(cc.removesuffix(Path(cc).name) + Path(cc).name.replace("gcc", "gcov-dump"), gcda)
    assert "COUNTERS indirect_call" in listing.stdout
    assert not re.search("invalid|mismatch|overread|error", listing.stdout + listing.stderr)
    for public in ("step", "*label", "größe"):
        assert struct.pack("=I", public_ident(public)) in gcda.read_bytes()

    wrapped = (tmp_path / "awkward.s").read_bytes()
    # Only a function that is called, and was left out, makes GCC ask for -fprofile-correction.
    # GCC 10 also does so for a division or a memcpy that has no values.
    plain = (
        f"-fprofile-use={kept}",
        "-Wno-missing-profile",
        *["-fprofile-correction"] * (name in (10, 16)),
    )
    quietly(*command, *plain, cwd=tmp_path)  # the files fit with the limits of -O2 as well
    quietly(*command, *plain, *HOT_INLINING, cwd=tmp_path)
    assert (tmp_path / "awkward.s").read_bytes() == wrapped


@pytest.mark.parametrize("name", COMPILERS)
def test_cxx_with_lto(name, tmp_path):
    cc = compiler(name, "c++")
    command = cc, "-O2", "-g", "-flto", "-fopenmp", FIXTURES / "programs/awkward.cc"
    profile = profiled(tmp_path, command, name == "aarch64")
    for _ in range(2 if name == 12 else 1):  # then from a profile of the optimised program
        flags = build_flags(profile, cc, "gcda").words
        quietly(*command, *flags, f"{DUMP}-={tmp_path}/dump", "-o", "app", cwd=tmp_path)
        odds = odds_in(tmp_path / "dump")
        lambda_, *_ = [function for function in odds if "Ulj" in function] or ["the lambda"]
        generic = "_Z7genericILi1EEvj", "_Z7genericILi2EEvj"
        members = "_ZN5GuardC2Ej", "_ZN5GuardD2Ev"
        assert odds == true_odds(*generic, *members, "_Z7catcherj", lambda_, "main._omp_fn.0")
        assert "== _ZN6Square4areaEj)" in functions_in(tmp_path / "dump")["_Z7measurej"]
        if name == 12:
            profile = profile_of(tmp_path / "app")


def test_fortran(tmp_path):
    cc = require_tool("gfortran")
    run(compiler("gcc"), "-O2", "-c", FIXTURES / "languages/marks.c", cwd=tmp_path)
    command = cc, "-O2", "-g", "-cpp", FIXTURES / "languages/step.f90", "marks.o"
    flags = build_flags(profiled(tmp_path, command), cc).words
    quietly(*command, *flags, f"{DUMP}=dump", cwd=tmp_path)
    odds = odds_in(tmp_path / "dump")
    assert odds
    assert odds == true_odds(*odds)
