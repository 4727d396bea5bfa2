"""What `show` and the closing summary say of real builds, against what the programs did."""

import json
import re

import pytest

from tests.end_to_end.workshop import LOAD_ADDRESS, command, map_binary
from tests.support import perfdata as pd
from tests.support.tools import EXAMPLE_BINARY, EXAMPLE_RECORDING, FIXTURES, pmusim, run

CALLERS = """\
#define KEEP __attribute__((noipa))
volatile int sink;
KEEP int work(int n)
{
    for (int i = 0; i < 30; i++)
        if (n & i)
            sink = n;
    return n;
}
static inline int leaf(int n) { sink = n * sink + n / 3; return sink; }
KEEP int thin(int n) { return work(n) + 1; }
KEEP int never(int n) { return work(n) + leaf(n); }
KEEP int busy(int n) { return thin(n) + leaf(n); }
int main(int argc, char **argv)
{
    for (int n = 0; n < 20000; n++) {
        sink = busy(n);
        if (argc > 5)
            sink = never(n);
        if (argc > 6)
            sink = work(n);
    }
}
"""
UTIL = """\
static inline int step(int n) {{ return n * {factor} + 1; }}
__attribute__((noipa)) static int mix(int n) {{ return step(n) ^ n; }}
int run_{name}(int n) {{ return mix(n) + 1; }}
"""
BOTH_UTILS = """\
int run_a(int), run_b(int);
volatile int sink;
int main(void) { for (int n = 0; n < 30000; n++) sink = n % 3 ? run_a(n) : run_b(n); }
"""
SPLIT = """\
volatile int sink;
static int split(int n)
{
    if (n & 1)
        return 0;
#define MUCH sink = sink * n + 1; sink = sink / 3; sink = sink ^ n; sink = sink / 7;
    MUCH MUCH MUCH MUCH MUCH MUCH
    return sink;
}
__attribute__((noipa)) int one(int n) { return split(n) + 1; }
__attribute__((noipa)) int two(int n) { return split(n) + 2; }
int main(void) { for (int n = 0; n < 20000; n++) sink = one(n) + two(n); }
"""
DISPATCH = """\
volatile int sink;
__attribute__((noipa)) void trace(int n) { sink = n; }
#define NEXT if (++n % 3 == 0) trace(n); goto *labels[n > 30000 ? 2 : sink & 1];
int main(void)
{
    static void *labels[] = {&&even, &&odd, &&end};
    int n = 0;
even: sink += 1; NEXT
odd: sink += 3; NEXT
end: return 0;
}
"""


def build(folder, sources):
    for name, text in sources.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    run("gcc", "-O2", "-g", *sources, "-o", "app", cwd=folder)
    return folder / "app"


def simulated(shop, binary, *arguments):
    recording = pmusim(shop.new_path(".data"), binary, *arguments, options=["--period", "101"])
    return shop.convert(recording, "-b", binary)


def show(converted, *options):
    status, printed, said = command("show", converted.path, *options)
    assert status == 0, said
    return json.loads(printed) if "--json" in options else printed


@pytest.fixture
def timed(shop, tmp_path):
    """Timer samples all over `work` and `busy`, at the start of `main`'s loop, and in a library."""
    binary = build(tmp_path, {"app.c": CALLERS})
    writer = pd.Writer(pd.TIMER)
    map_binary(writer, binary)
    writer.mmap(1, 0x7000_0000_0000, 4096, "/lib/libother.so", 0)
    listing = run("objdump", "-d", "--no-show-raw-insn", binary).stdout
    for name, samples in ("work", 60), ("busy", 4):
        body = listing.partition(f"<{name}>:\n")[2].partition("\tret")[0]
        for address in re.findall(r"^ *([0-9a-f]+):\t(?!nop)", body, re.MULTILINE) * samples:
            writer.sample(1, LOAD_ADDRESS + int(address, 16))
    call = re.search(r"([0-9a-f]+):\tcall.*<busy>", listing)[1]
    for address in [LOAD_ADDRESS + int(call, 16)] * 5 + [0x7000_0000_0010] * 37:
        writer.sample(1, address)
    return shop.convert(shop.save(writer.image().file()), "-b", binary)


def test_callers_that_never_ran_get_no_calls(timed):
    def callers(name):
        (function,) = show(timed, "--function", name, "--json")["functions"]
        return {c["name"]: (c["seen"], bool(c["calls"])) for c in function["callers"] if c["name"]}

    # `thin` has no sample either, but `busy` cannot run without calling it.
    assert callers("work") == {
        "thin": (True, True),
        "never": (False, False),
        "main": (False, False),
    }
    assert callers("leaf") == {"busy": (True, True), "never": (False, False)}
    text = show(timed, "--function", "work")
    assert re.search(r"^ +\? +\?  never at app.c:12$", text, re.MULTILINE)
    assert "? marks a call that is in the code, but was not seen to run" in text
    assert "^ calls never: ?" in show(timed, "--function", "main")
    assert re.findall(r"\?  (\w+)$", show(timed), re.MULTILINE) == ["never"]


def test_the_summary_and_show_agree_and_account_for_every_sample(timed):
    assert "autofdo-py: not used: 37 in /lib/libother.so\n" in timed.said
    written = re.search(r": (\d+) functions of", timed.said)[1]
    assert re.search(rf"^functions: +{written}\b", text := show(timed), re.MULTILINE)
    assert "counts:      relative (in proportion to executions), inferred" in text


def test_unused_branch_stacks_add_up_although_they_span_files(shop):
    said = shop.convert(EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY).said
    used, every, places = re.search(r"used (\d+) of (\d+) .*\n.*not used: (.*)", said).groups()
    assert sum(map(int, re.findall(r"(\d+) in ", places))) == int(every) - int(used)


@pytest.mark.parametrize("lines_before", [0, 2])
def test_static_functions_in_files_of_one_name_stay_apart(shop, tmp_path, lines_before):
    sources = {
        "main.c": BOTH_UTILS,
        "a/util.c": UTIL.format(name="a", factor=5),
        "b/util.c": "\n" * lines_before + UTIL.format(name="b", factor=7),
    }
    converted = simulated(shop, build(tmp_path, sources))
    merged = shop.convert(converted.path, converted.path, verb="merge")
    for profile, times in (converted, 1), (merged, 2):
        for name in "mix", "step":
            a, b = show(profile, "--function", name, "--json")["functions"]
            assert [a["entries"], b["entries"]] == pytest.approx(
                [20_000 * times, 10_000 * times], 0.1
            )
            assert (a["source_problem"], b["source_problem"]) == (None, None)
    text = show(converted, "--function", "mix")
    assert re.findall(r"mix \(.*\) at|run_\w at \S+", text) == [
        "mix (a/util.c) at",
        "run_a at a/util.c:3",
        "mix (b/util.c) at",
        f"run_b at b/util.c:{3 + lines_before}",
    ]


def test_the_first_line_of_a_split_function_counts_each_call_once(shop, tmp_path):
    binary = build(tmp_path, {"app.c": SPLIT})
    assert b"split.part.0" in binary.read_bytes()
    (split,) = show(simulated(shop, binary), "--function", "split", "--json")["functions"]
    (first,) = [line["count"] for line in split["lines"] if line["offset"] == 0]
    assert [first, split["entries"]] == pytest.approx([40_000, 40_000], rel=0.05)


def test_a_call_in_the_macro_of_a_computed_goto_is_no_target_of_it(shop, tmp_path):
    converted = simulated(shop, build(tmp_path, {"app.c": DISPATCH}))
    (trace,) = show(converted, "--function", "trace", "--json")["functions"]
    assert {each["kind"] for each in trace["callers"] if each["name"]} == {"direct"}


def test_inlined_calls_that_gcc_copied_are_counted_in_the_busy_copy(shop, tmp_path):
    """The loop of `parse_string` has one copy of `take` before it, and another at its end.

    The head counts the first alone, which runs once for each of the three strings of a record.
    """
    run("gcc", "-O2", "-g", *(FIXTURES / "demo").glob("*.c"), "-o", tmp_path / "app")
    (log := tmp_path / "log").write_text('{"path": "/some/long/path", "seconds": 1}\n' * 1000)
    converted = simulated(shop, tmp_path / "app", log, "path", "seconds")
    (take,) = show(converted, "--function", "take", "--json")["functions"]
    assert (take["lines"][1]["text"], take["lines"][1]["count"]) == ("{", take["entries"])
    (calls,) = [each["calls"] for each in take["callers"] if each["name"] == "parse_string"]
    characters = len("path/some/long/pathseconds")
    assert 0.97 * characters < calls / 1000 < 1.03 * (characters + 3)
