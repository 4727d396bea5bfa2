"""The commands on the example recording, which needs no tool to make."""

import json
import re

import pytest

from autofdo_py import read_profile, read_recordings, write_counts
from autofdo_py.cli import main
from autofdo_py.cli.converting import how_to_rebuild
from autofdo_py.profile.model import Definition, Function, SourceProfile
from tests.support.tools import (
    EXAMPLE_BINARY,
    EXAMPLE_RECORDING,
    FIXTURES,
    autofdo,
    gcc,
    require_tool,
    run,
)

OFFLINE = ["offline", str(EXAMPLE_RECORDING), "-b", str(EXAMPLE_BINARY)]
RECORDS = 20_000  # that tally read while it was recorded


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_offline_estimates_executions_and_names_the_flag(tmp_path, capsys):
    assert main(OFFLINE) == 0
    printed = capsys.readouterr()
    assert printed.out == ""
    assert re.search(rf"GCC 12.* -fauto-profile={tmp_path}/fbdata.afdo", printed.err)
    heads = {f.name: body.head for f, body in read_profile("fbdata.afdo").profile.functions.items()}
    # A request has 10 member names and 3 strings.
    assert heads["parse_string"] == pytest.approx(13 * RECORDS, rel=0.25)


@pytest.mark.parametrize("command", [OFFLINE, ["merge", "fbdata.afdo"]], ids=["offline", "merge"])
@pytest.mark.parametrize(
    ("options", "has_gcda_route"),
    [([], True), (["--no-extensions"], False), (["--gcc", "17"], False)],
)
def test_the_summary_offers_flags_where_it_has_the_gcda_route(
    tmp_path, capsys, command, options, has_gcda_route
):
    main(OFFLINE)
    assert main([*command, "-o", "a b", *options]) == 0
    advice = capsys.readouterr().err.splitlines()[-1]
    assert (f"$(autofdo-py flags '{tmp_path}/a b')" in advice) == has_gcda_route
    assert advice.endswith(f"'-fauto-profile={tmp_path}/a b'")


@pytest.mark.parametrize(
    ("units", "name", "path", "release", "warns"),
    [
        ({"a.c", "b.cc"}, "main", "a.c", 14, True),
        ({"b.cc"}, "_Z1fv", "b.cc", 15, False),
        ({"a.c", "parser.y", "b.i"}, "main", "a.c", 14, False),
        ({"<artificial>"}, "main", "a.c", 14, False),  # after -flto
        ({"<artificial>"}, "main", "a.cpp", 14, True),
        (set(), "main", "", 14, False),  # from create_gcov
        (set(), "_Z1fv", "", 14, True),
    ],
)
def test_the_summary_warns_of_lto_only_for_cxx(tmp_path, units, name, path, release, warns):
    profile = SourceProfile(units=units, definitions={Definition(name, path, 1)})
    profile.body(Function("main")).callee(0, Function(name))
    advice = how_to_rebuild(tmp_path, release, [profile], is_measured=True)
    assert advice.endswith("(with -flto, that crashes it on some C++)") == warns


def test_gcc_applies_the_example_to_the_demo_sources(tmp_path):
    main(OFFLINE)
    sources = sorted((FIXTURES / "demo").glob("*.c"))
    run(gcc(12), "-O2", "-S", "-fauto-profile", "-fdump-tree-optimized", *sources)
    (dump,) = tmp_path.glob("*json.c.*optimized")
    assert re.search(r"Function parse_string.*\(hot\)", dump.read_text())


@pytest.mark.parametrize(("release", "version"), [(10, 1), (11, 1), (12, 2), (15, 2), (16, 3)])
def test_the_release_can_be_chosen(release, version):
    assert main([*OFFLINE, "--gcc", str(release)]) == 0
    assert read_profile("fbdata.afdo").version == version


def test_system_and_standard_input_give_the_same_bytes(tmp_path):
    main(OFFLINE)
    with EXAMPLE_RECORDING.open("rb") as recording:
        autofdo("system", "-", "-b", EXAMPLE_BINARY, "-o", "piped", stdin=recording)
    assert (tmp_path / "piped").read_bytes() == (tmp_path / "fbdata.afdo").read_bytes()


def test_system_lists_the_binaries(capsys):
    assert main(["system", str(EXAMPLE_RECORDING)]) == 0
    assert capsys.readouterr().out.splitlines()[1].endswith("/example/tally")


def test_inspect_as_text_and_json(capsys):
    assert main(["inspect", str(EXAMPLE_RECORDING), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["branch_entries"] == 32 * summary["samples"] > 0
    assert (summary["mmap"], summary["mmap2"], summary["spe_records"]) == (0, 3, 0)
    assert main(["inspect", str(EXAMPLE_RECORDING)]) == 0
    row = f"{summary['samples']:,}  1 in 60,013  br_inst_retired.near_taken:u"
    assert row in capsys.readouterr().out


def test_inspect_agrees_with_perf():
    script = run(require_tool("perf"), "script", "-f", "-F", "ip", "-i", EXAMPLE_RECORDING).stdout
    addresses = [int(word, 16) for word in script.split()]
    summary = json.loads(autofdo("inspect", "--json", EXAMPLE_RECORDING).stdout)
    assert (summary["samples"], summary["ip_sum"]) == (len(addresses), hex(sum(addresses)))


@pytest.mark.parametrize("command", ["inspect", "show"])
@pytest.mark.parametrize("path", [EXAMPLE_BINARY, "absent"])
def test_the_wrong_file_gives_one_message(capsys, command, path):
    assert main([command, str(path)]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert re.fullmatch(rf"autofdo-py: error: .*{re.escape(str(path))}.*\n", printed.err)


def test_inspect_reads_a_counts_file(capsys):
    write_counts(read_recordings([EXAMPLE_RECORDING]), "app.counts")
    assert main(["inspect", "app.counts"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"374 +branch stack +br_inst_retired", printed)
    assert re.search(r"%.* [0-9a-f]{12} .*/tally\n", printed)
    assert main(["inspect", "app.counts", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    busiest = max(summary["binaries"], key=lambda each: each["samples"])
    assert summary["samples"] == summary["events"][0]["samples"] == 374
    assert busiest["build_id"] in run(require_tool("readelf"), "-n", EXAMPLE_BINARY).stdout
