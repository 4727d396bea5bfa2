import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from autofdo_py.backends.afdo.format import AfdoFile, encode
from autofdo_py.cli import main
from autofdo_py.profile.model import (
    OTHER_TARGETS,
    BranchCounts,
    BranchSite,
    Definition,
    Function,
    Instance,
    SourceProfile,
    Split,
    Trait,
)
from tests.afdo.profiles import at
from tests.report.profiles import allocations, convert_example, described, shared_callee, write
from tests.support.tools import AUTOFDO, FIXTURES, ROOT, run

BLANK = "a blank count is unknown: the line has no code, or GCC moved or merged its code"


def parser_profile():
    parse = Instance(
        1000,
        {0: 1000, at(-1): 500, at(2): 200, at(2, 3): 1000, at(3): 1},
        targets={at(2, 3): {"rare": 100, "_Z6commoni": 900}},
        inlined={(at(1), Function("_Z4peekv")): Instance(0, {0: 500})},
    )
    odd = Instance(1, {0: 1000})
    return SourceProfile({Function("parse"): parse, Function("a\x1b[2J\udcff"): odd})


@pytest.fixture
def profile(tmp_path):
    return str(write(tmp_path / "profile", parser_profile(), version=2))


@pytest.fixture
def show(capsys):
    def printed(*arguments):
        assert main(["show", *map(str, arguments)]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out.splitlines()

    return printed


def test_functions_are_ranked_and_names_stay_text(profile, show):
    assert show(profile) == [
        "verdict:     good to build with",
        "checked:     its largest count is 1,000, and 100 is enough; "
        "the file does not say how many samples it has",
        "written for: GCC 12, 13, 14, 15 (file version 2)",
        "samples:     unknown: the file does not say",
        "functions:   2 written for GCC; in all 3, inlined ones too",
        "lines:       5 hot, which GCC optimises for speed; 1 cold, which ran rarely or never",
        "spread:      90% of the counts are in 3 of the functions and 5 of the lines",
        "sections:    none",
        "hottest:     +2 in parse, with a count of 1,000",
        "",
        "share   self  with inlined  entries  function",
        "62.5%  2,500         3,000    1,000  parse",
        r"25.0%  1,000         1,000        1  a\x1b[2J\udcff",
        "12.5%    500           500        -  peek()",
        "",
        "- stands for the entries of a function that is only inlined, which the file lacks",
    ]
    assert show(profile, "--top", 1)[-1].endswith("parse")


def test_what_the_metadata_tells(tmp_path, show):
    profile = parser_profile()
    profile.functions[Function("unseen")] = Instance(600)
    lines = show(write(tmp_path / "p", profile, hot_threshold=600, metadata=described()))
    assert lines[:8] == [
        "verdict:     good to build with",
        "checked:     it has 9,000 samples, and 5,000 are enough",
        "checked:     it is written for GCC 16, which also built app",
        "written for: GCC 16 (file version 3)",
        "samples:     9,000 address samples of cycles in app (GCC 16, build id abababababab)",
        "counts:      executions, inferred from the control-flow graph",
        "functions:   2 written for GCC; in all 3, inlined ones too; "
        "1 more named only so as not to be cold",
        "lines:       3 hot (from 600 up), which GCC optimises for speed; "
        "3 cold, which ran rarely or never",
    ]
    assert not re.search("unseen|warning", "".join(lines))


@pytest.mark.parametrize(
    ("count", "metadata", "verdict", "warning"),
    [
        (900, described(samples=4999), "weak", "thin.* 4,999 samples, and 5,000 are enough"),
        (900, described(samples=100), "weak", "thin.* record 50 times as long"),
        (900, described(samples=99, built_by=16), "bad", "mostly chance"),
        (900, described(samples=100, kind="branch stack"), "weak", "500 are enough; record 5 t"),
        (900, described(built_by=13), "weak", "not built by GCC 16"),
        (12, None, "weak", "thin.* largest count is 12, and 100 is enough; record for longer"),
        (0, None, "bad", "no counts"),
    ],
)
def test_verdicts_and_warnings(tmp_path, show, count, metadata, verdict, warning):
    profile = SourceProfile({Function("f"): Instance(1, {0: count})})
    path = write(tmp_path / "p", profile, metadata=metadata)
    quality = show(path, "--json")["quality"]
    (given,) = quality["warnings"]
    assert (quality["verdict"], bool(re.search(warning, given))) == (verdict, True)
    advice = {"weak": "usable, but a better profile may gain more", "bad": "do not build with it"}
    assert show(path)[:2] == [f"verdict:     {advice[verdict]}", f"warning:     {given}"]


def test_one_function_by_line_offsets(profile, show):
    assert show(profile, "--function", "parse") == [
        "parse",
        "2,500 in its own lines (62.5%), 3,000 with what is inlined, 1,000 entries",
        "no source, since the profile does not say where it is defined",
        "",
        " share  calls  caller",
        "100.0%  1,000  (unknown callers: in another binary, or not seen)",
        "",
        "count  offset",
        "  500      -1",
        "1,000      +0",
        "           +1",
        "                 ^ inlined peek: 500 in its lines",
        "1,000      +2  .0: 200  .3: 1,000",
        "                 ^ calls common(int): 900 (90%)",
        "                 ^ calls rare: 100 (10%)",
        " cold      +3",
        "",
        "cold marks code that was not seen to run",
        BLANK,
    ]


def test_a_function_that_is_only_inlined_in_a_tree_that_moved(tmp_path, show):
    (tmp_path / "a.cc").write_bytes(b"\nint peek() {\r\n\f\treturn 1; // \x1b[2J\xe9\r\n}\r\n")
    profile = parser_profile()
    profile.definitions = {Definition("_Z4peekv", "/gone/a.cc", 2)}
    options = write(tmp_path / "p", profile), "--function", "peek", "--source-dir", tmp_path
    assert show(*options) == [
        f"peek() at {tmp_path}/a.cc:2",
        "500 in its own lines (12.5%), 500 with what is inlined",
        "",
        " share  calls  caller",
        "100.0%         parse at +1 (inlined)",
        "",
        "count  line",
        "  500     2  int peek() {",
        "          3          return 1; // \\x1b[2J\ufffd",
        "          4  }",
        "",
        BLANK,
    ]
    (function,) = show(*options, "--json")["functions"]
    assert [(line["line"], line["count"]) for line in function["lines"][:2]] == [
        (2, 500),
        (3, None),
    ]


def test_the_example_is_annotated(tmp_path, show):
    example = convert_example(tmp_path / "p")
    text = "\n".join(show(example, "--function", "take", "--source-dir", ROOT))
    assert re.search(r"\n *3,\d{3},\d{3} +50 +p->at\+\+;", text)
    assert re.search(r"\n *cold +49 +fail\(", text)
    assert "<=" not in "\n".join(show(example))
    old = "\n".join(show(FIXTURES / "stored/version-1.afdo"))
    assert re.search(r"(?s) <=[\d,]+  main\n.*\n<= marks entries that may have been raised", old)


def test_callers_whether_inlined_direct_indirect_or_unknown(tmp_path, show):
    path = write(tmp_path / "p", SourceProfile(), measured=shared_callee())
    assert show(path, "--function", "copy", "--top", 3)[4:9] == [
        "share  calls  caller",
        "66.0%    660  direct at +2",
        "20.0%    200  pointer at +1",
        "10.0%    100  (unknown callers: in another binary, or not seen)",
        " 4.0%         1 more",
    ]
    (function,) = show(path, "--function", "copy", "--json")["functions"]
    assert [(each["name"], each["kind"], each["calls"]) for each in function["callers"]] == [
        ("direct", "direct", 660),
        ("pointer", "target", 200),
        (None, None, 100),
        ("inliner", "inlined", 40),
    ]
    (function,) = show(path, "--function", "direct", "--json")["functions"]
    assert [(each["name"], each["offset"]) for each in function["callees"]] == [("copy", 2)]


def test_branch_probabilities_and_values_stand_beside_their_lines(tmp_path, show):
    path = write(tmp_path / "p", SourceProfile(), measured=shared_callee())
    lines = show(path, "--function", "copy")
    assert [line.strip() for line in lines[lines.index("1,000      +1") :][:5]] == [
        "1,000      +1",
        "^ branch, ~1,000 times: ~90% to +2, ~10% to +3",
        "900      +2",
        "^ size: 75% 16 bytes, 25% about 4,096 bytes",
        "100      +3",
    ]
    assert lines[-1] == "in the note on a branch, ~ marks the figures that are estimates"
    (function,) = show(path, "--function", "copy", "--json")["functions"]
    test, call = function["lines"][1:3]
    assert [(each["taken_to"], each["taken"]) for each in test["branches"]] == [(2, 0), (3, 60)]
    assert call["values"] == [{"column": 0, "kind": "size", "histogram": {"16": 675, "4096": 225}}]


@pytest.mark.parametrize(
    ("releases", "built"),
    [
        ([16, 16], "both binaries"),
        ([16, 16, 16], "all 3 binaries"),
        ([16, 13, 16], "2 of the 3 binaries, the busiest included"),
    ],
)
def test_the_verdict_speaks_of_all_binaries(tmp_path, show, releases, built):
    (origin,) = described().binaries
    origins = [replace(origin, name=f"lib{n}", built_by=gcc) for n, gcc in enumerate(releases)]
    path = write(tmp_path / "p", parser_profile(), metadata=replace(described(), binaries=origins))
    assert show(path)[2].endswith(f"GCC 16, which also built {built}")


@pytest.mark.parametrize(
    ("kind", "count", "notes"),
    [
        ("ip", 500, ["all counts are estimates"]),
        ("ip", 37, ["all counts are estimates", "by its share, this function has roughly 40 samp"]),
        ("ip", 1, ["all counts are estimates", "by its share, this function has hardly any samp"]),
        ("branch stack", 37, []),
    ],
)
def test_estimates_and_few_samples_are_called_so(tmp_path, show, kind, count, notes):
    counts = {"f": count, "rest": 9000 - count}
    measured = SourceProfile(
        {Function(name): Instance(0, {at(1): n}) for name, n in counts.items()}
    )
    path = write(tmp_path / "p", SourceProfile(), measured=measured, metadata=described(kind=kind))
    lines = show(path, "--function", "f")
    said = lines[2 : lines.index("") - 1]
    assert all(line.startswith(note) for line, note in zip(said, notes, strict=True))


def test_a_branch_leads_only_to_statements(tmp_path, show):
    """Line 6 has just a stray instruction, line 7 one beside no count, and line 2 the prologue."""
    (tmp_path / "f.c").write_text("void f(void)\n{\n" + "    step();\n" * 5 + "}\n")
    body = Instance(9, {at(n): 9 for n in range(1, 6)}, traits={at(5): Trait.INSTRUCTION})
    for line, stray in (2, 5), (3, 6), (4, 1):
        body.splits[Split(at(line), at(stray), at(2 + (line == 2)))] = BranchCounts(1, 3)
    definitions = {Definition("f", str(tmp_path / "f.c"), 1)}
    profile = SourceProfile({Function("f"): body}, definitions=definitions)
    options = write(tmp_path / "p", profile, measured=profile), "--function", "f"
    assert re.findall("times: (.*)", "\n".join(show(*options))) == [
        f"75% to line {line}, 25% otherwise" for line in (4, 3, 3)
    ]
    (function,) = show(*options, "--json")["functions"]
    assert {b["taken_to"] for line in function["lines"] for b in line["branches"]} == {None}


def test_a_line_without_a_count_has_that_of_its_busiest_call(tmp_path, show):
    callee, beside = Function("g"), 9 << 32
    body = Instance(
        1,
        {at(1): 7, at(5): 20},
        traits={at(1): Trait.PARTIAL},
        inlined={
            (at(1), callee): Instance(50, {at(1): 50}),
            (at(4), callee): Instance(9, {at(1): 9}, is_unseen=True),
        },
        calls={(at(2), callee): 30, (at(2) | beside, callee): 40, (at(5), callee): 25},
        targets={at(3): {"g": 10, OTHER_TARGETS: 30}},
    )
    path = write(tmp_path / "p", SourceProfile(), measured=SourceProfile({Function("f"): body}))
    (function,) = show(path, "--function", "f", "--json")["functions"]
    assert [line["count"] for line in function["lines"][1:]] == [50, 40, 40, None, 20]
    assert "^ calls another binary, or an unknown target: 30 (75%)" in "".join(
        show(path, "--function", "f")
    )


def test_static_namesakes_are_all_shown_and_overloads_are_offered(tmp_path, show, capsys):
    names = Function("init", "a.c"), Function("init", "b.c"), Function("_Z1fi"), Function("_Z1fl")
    path = write(tmp_path / "p", SourceProfile({name: Instance(5, {0: 5}) for name in names}))
    shown = show(path, "--function", "init", "--json")["functions"]
    assert [each["file"] for each in shown] == ["a.c", "b.c"]
    assert main(["show", str(path), "--function", "f"]) == 1
    assert re.search(r"_Z1fi  f\(int\)\n.*_Z1fl  f\(long\)\n.*error", capsys.readouterr().err)


def test_json(profile, show):
    whole = show(profile, "--json")
    parse, odd = whole["functions"]
    assert (parse["head"], parse["total"], odd["name"]) == (1000, 3201, "a\x1b[2J\udcff")
    targets = {"_Z6commoni": 900, "rare": 100}
    assert {"offset": 2, "discriminator": 3, "count": 1000, "targets": targets} in parse["lines"]
    assert [(each["offset"], each["name"]) for each in parse["inlined"]] == [(1, "_Z4peekv")]
    assert (whole["version"], whole["hot_threshold"], whole["metadata"]) == (2, 0, None)
    assert (whole["hottest"][2]["demangled"], whole["hottest"][2]["share"]) == ("peek()", 0.125)


def test_branches(tmp_path, show):
    profile, parse = parser_profile(), Function("parse")
    profile.definitions = {Definition("parse", "/src/a.cc", 10)}
    profile.branches = {
        BranchSite(((parse, at(2)),), 7): BranchCounts(900, 100, 500, 25),
        BranchSite(((parse, at(1)), (Function("_Z4peekv"), 0)), 0): BranchCounts(1, 3, 0, 0, True),
    }
    path = write(tmp_path / "p", profile)
    assert show(path, "--branches")[-3:] == [
        "executions   taken  mispredicted   position  function < inlined into",
        "     1,000   90.0%          5.0%  a.cc:12:7  parse",
        "        ~4  ~25.0%             -         +0  peek < parse",
    ]
    (row,) = show(path, "--branches", "--function", "peek", "--json")["branches"]
    assert (row["taken"], row["inferred"], row["misprediction_rate"]) == (1, True, None)
    assert [frame["line"] for frame in row["frames"]] == [None, 11]


@pytest.fixture
def memory_only(tmp_path):
    return write(tmp_path / "memory", SourceProfile(), memory=allocations())


@pytest.mark.parametrize("options", [["--memory"], []])
def test_memory(memory_only, show, options):
    assert [" ".join(line.split()) for line in show(memory_only, *options)[-6:-3]] == [
        "share bytes allocations live at exit lifetime verdict sites",
        "75.0% 3,000 4 - 2.500 s cold make()+2",
        "25.0% 1,000 50 - - unknown: not recorded Box::grow(int)+1",
    ]
    assert [row["bytes"] for row in show(memory_only, *options, "--json")["contexts"]] == [
        3000,
        1000,
    ]


@pytest.mark.parametrize("name", ["_ZN3Box4growEi", "fill", "Box::grow"])
def test_the_memory_of_one_function(memory_only, show, name):
    (row,) = show(memory_only, "--memory", "--function", name, "--json")["contexts"]
    assert row["bytes"] == 1000


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("--branches", "again with --branches"),
        ("--memory", "run --memprof"),
        ("--memory --function parse", "run --memprof"),
        ("--function parse --source-dir /gone", "/gone is not a folder"),
    ],
)
def test_what_is_absent_is_named(profile, capsys, options, remedy):
    assert main(["show", profile, *options.split()]) == 1
    printed = capsys.readouterr()
    assert (printed.out, remedy in printed.err) == ("", True)


def test_a_terminal_without_unicode(tmp_path):
    path = write(tmp_path / "p", SourceProfile({Function("größe"): Instance(1, {0: 500})}))
    shown = run("env", "PYTHONIOENCODING=ascii", *AUTOFDO, "show", path).stdout
    assert shown.endswith("gr\\xf6\\xdfe\n")


def test_nothing_that_reads_binaries_is_loaded(profile):
    imports = run(sys.executable, "-X", "importtime", "-m", "autofdo_py", "show", profile).stderr
    assert "autofdo_py.report.functions" in imports
    assert not re.search(r"\b(scipy|capstone|elftools|rich|dwarf)\b", imports)
    assert set(re.findall(r"\bperfparse\.(\w+)", imports)) <= {"byte_reader", "errors"}


@pytest.mark.parametrize("name", ["absent", ""])
def test_an_unknown_function_is_an_error(profile, capsys, name):
    assert main(["show", profile, "--function", name]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert f"no function {name}" in printed.err


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    functions = {Function(f"f{n}"): Instance(n, {0: n}) for n in range(3000)}
    (tmp_path / "big").write_bytes(encode(AfdoFile(2, SourceProfile(functions))))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*AUTOFDO, "show", "--json", tmp_path / "big"], **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
