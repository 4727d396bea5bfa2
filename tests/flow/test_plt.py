"""A shared library calls its own exported functions through its PLT."""

import pytest

from autofdo_py import Converter, read_recordings
from autofdo_py.profile.model import Function
from tests.support.tools import pmusim, require_tool, run
from tests.support.truth import Truth, draw_timer_samples

INNER = """
volatile unsigned sink;
__attribute__((noipa)) void inner(void)
{
    for (int n = 0; n < 9; n++)
        sink += n;
}
"""
OUTER = """
void outer(void)
{
    for (int n = 0; n < 30000; n++) {
        inner();
        sink *= sink + n;
    }
}
"""
MAIN = "void outer(void);\nint main(void) { outer(); }\n"


def library_profile(folder, kind, *flags, main=MAIN, aarch64=False):
    cc = require_tool("aarch64-linux-gnu-gcc" if aarch64 else "gcc"), "-O2", "-g"
    library, truth = folder / "libown.so", folder / "truth"
    (folder / "own.c").write_text(INNER + OUTER)
    (folder / "main.c").write_text(main)
    run(*cc, "-shared", "-fPIC", *flags, "own.c", "-o", library, cwd=folder)
    run(*cc, "main.c", library, "-o", "app", cwd=folder)
    options = ["--period", "211", "--truth", truth, "--truth-module", "libown"]
    recording = pmusim(folder / "data", folder / "app", options=options, aarch64=aarch64)
    if kind == "timer":
        counts = draw_timer_samples(library, Truth.read(truth), 5000)
    else:
        counts = read_recordings([recording], jobs=1)
    (built,) = Converter([library], allow_thin=True, jobs=1).convert(counts).binaries
    return built.profile.functions


@pytest.mark.parametrize(
    ("kind", "flags", "aarch64"),
    [
        ("stacks", [], False),
        ("stacks", ["-fcf-protection", "-Wl,-z,ibtplt"], False),
        ("stacks", [], True),
        ("timer", [], False),
    ],
)
def test_such_a_call_has_its_callee(kind, flags, aarch64, tmp_path):
    functions = library_profile(tmp_path, kind, *flags, aarch64=aarch64)
    (((_, callee), calls),) = functions[Function("outer")].calls.items()
    assert callee == Function("inner")
    assert calls == pytest.approx(functions[callee].head, rel=0.1)


def test_a_function_that_the_program_replaces_is_not_called(tmp_path):
    functions = library_profile(tmp_path, "stacks", main=INNER + MAIN)
    assert (Function("inner") in functions, functions[Function("outer")].calls) == (False, {})
