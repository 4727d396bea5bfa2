"""Profiling a program, and reading from GCC's own dump what counts it was then given."""

import re
from collections import Counter, defaultdict

import pytest

import autofdo_py as afdo
from tests.support.tools import FIXTURES, gcc, pmusim, run

KNOWN = FIXTURES / "programs/known.c"
DUMP = "-fdump-tree-optimized-blocks-details-asmname"


def profile_of(binary, *arguments, aarch64=False):
    recording = binary.with_suffix(".data")
    pmusim(recording, binary, *arguments, options=["--period", "211"], aarch64=aarch64)
    conversion = afdo.Converter([binary], jobs=1).convert(afdo.read_recordings([recording], jobs=1))
    (written,) = afdo.write_profiles(conversion, binary.with_suffix(".afdo"))
    return written.path


def quietly(*command, **options):
    done = run(*command, **options)
    assert done.stderr == ""
    return done


def functions_in(dump):
    parts = re.split(r"(?m)^;; Function .* \(\*?(\S+), funcdef_no=", dump.read_text("latin-1"))
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def block_counts(source, function, release):
    """Profile a program, and return the counts that GCC then has for a function's blocks."""
    folder, cc = source.parent, (gcc(release), "-O2")
    quietly(*cc, "-g", source, "-o", folder / "app")
    flags = afdo.build_flags(profile_of(folder / "app"), release).words
    dump = "-fdump-tree-fixup_cfg3-blocks-details-asmname=dump"
    quietly(*cc, *flags, dump, "-c", source, cwd=folder)
    text = functions_in(folder / "dump")[function]
    return list(map(int, re.findall(r"basic block \d+,.* count (\d+)", text)))


def odds_in(dump):
    """For each function that calls `often` and `seldom` with measured counts, their ratio."""
    calls = defaultdict(Counter)
    for name, text in functions_in(dump).items():
        for block in text.split(";;   basic block ")[1:]:
            if count := re.match(r".*count (\d+) \((precise|adjusted|guessed)(, freq|\))", block):
                for callee in re.findall(r"(?m)^  (often|seldom) \(", block):
                    calls[name][callee] += int(count[1])
    return {name: each["often"] / (each["seldom"] or 1e-9) for name, each in calls.items()}


def true_odds(*functions):
    return pytest.approx(dict.fromkeys(functions, 7), rel=0.3)
