"""The direct calls in a measured profile."""

import pytest

from autofdo_py.profile.model import Function, unpack
from tests.support.tools import pmusim, run

FIRST = """\
#define KEEP __attribute__((noipa))
volatile int sink;
int second(int n);
KEEP static int step(int n) { return n + sink; }
KEEP int tail(int n) { return step(n + 1); }
int split(int n)
{
    if (n & 7)
        return 0;
#define MUCH sink = step(sink); sink = sink * n + 1; sink = sink / 3; sink = sink ^ n;
    MUCH MUCH MUCH MUCH
    return sink;
}
int main(void)
{
    for (int n = 0; n < 40000; n++) {
        if (n % 4 == 0)
            sink = tail(n);
        sink = second(n);
        sink = split(n);
    }
}
"""
SECOND = """\
__attribute__((noipa)) static int step(int n) { return 3 * n; }
int second(int n) { return step(n) + 1; }
"""


def test_each_call_is_counted_at_its_line(shop, tmp_path):
    (tmp_path / "first.c").write_text(FIRST)
    (tmp_path / "second.c").write_text(SECOND)
    run("gcc", "-O2", "-g", "first.c", "second.c", "-o", "app", cwd=tmp_path)
    assert b"split.part.0" in (tmp_path / "app").read_bytes()
    recording = pmusim(tmp_path / "data", tmp_path / "app", options=["--period", "101"])
    calls = {}
    for caller, body in shop.convert(recording, "-b", tmp_path / "app").measured.functions.items():
        for (at, callee), count in body.calls.items():
            key = caller.name, unpack(at)[0], callee
            calls[key] = calls.get(key, 0) + count
    expected = {
        ("main", 4, Function("tail")): 10_000,
        ("main", 5, Function("second")): 40_000,
        ("main", 6, Function("split")): 40_000,
        ("tail", 0, Function("step", "first.c")): 10_000,
        ("split", 5, Function("step", "first.c")): 20_000,
        ("second", 0, Function("step", "second.c")): 40_000,
    }
    assert calls == pytest.approx(expected, rel=0.1)
