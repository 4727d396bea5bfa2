"""`show --memory` and folded stacks, on a profile collected from a real program."""

import json
import re

import pytest

from autofdo_py import MemoryProfile, write_memory_profile
from autofdo_py.cli import main
from autofdo_py.memprof.memory_profile import Frame
from autofdo_py.memprof.sites import Sites
from tests.memprof.collecting import ALLOCATIONS, build, collect

SOURCE = ALLOCATIONS / "wrapped.cc"
LINES = {line.rpartition("// ")[2]: n for n, line in enumerate(SOURCE.read_text().splitlines(), 1)}


def at(function, comment):
    return f"{function} at wrapped.cc:{LINES[comment]}"


RESERVED, OBTAINED = at("main", "reserved"), at("obtain", "obtained")
CHURNED = at("churn", "churned")


@pytest.fixture(scope="module")
def profile(tmp_path_factory, live_sampling):
    memory = collect(build(SOURCE.name), cold_seconds=0)[0].memory
    return str(write_memory_profile(memory, tmp_path_factory.mktemp("views") / "memory.afdo")[0])


@pytest.fixture
def show(profile, capsys):
    def printed(*options):
        assert main(["show", profile, "--memory", *options]) == 0
        return capsys.readouterr().out

    return printed


def sites(text):
    """The bytes, allocations, live bytes and site of each row."""
    return re.findall(r"^ *[\d.]+% +(\S+) +(\S+) +(\S+) .*  (.*)$", text, re.MULTILINE)


def test_sites_are_lines_of_the_users_own_code(show):
    text = show()
    assert "500 of them live at exit" in text
    assert sites(text) == [
        ("9,000", "1", "0", RESERVED),
        ("500", "1", "500", OBTAINED),
        ("210", "21", "0", CHURNED),
    ]


@pytest.mark.parametrize(
    ("order", "first"), [("count", CHURNED), ("live", OBTAINED), ("bytes", RESERVED)]
)
def test_sorting(show, order, first):
    assert sites(show("--sort", order, "--top", "1"))[0][-1] == first


def test_sorting_by_lifetime(tmp_path, capsys):
    memory = MemoryProfile()
    for name, count, lifetime in ("many", 10, 50), ("lasting", 1, 20), ("unmeasured", 99, None):
        measured = {} if lifetime is None else {"total_lifetime": lifetime}
        stack = (Frame(memory.add_name(name), 1, 0, False),)
        memory.add_context(stack, {"alloc_count": count, "total_size": count, **measured})
    path, _ = write_memory_profile(memory, tmp_path / "p")
    assert main(["show", str(path), "--memory", "--sort", "lifetime"]) == 0
    ranked = [row[-1] for row in sites(capsys.readouterr().out)]
    assert ranked == ["lasting+1", "many+1", "unmeasured+1"]


def test_whole_stacks_are_shown_on_request(show):
    text = show("--stacks")
    assert [row[-1] for row in sites(text)] == [RESERVED, OBTAINED, CHURNED, CHURNED]
    assert re.search(rf"{OBTAINED}\n +through xmalloc at .*\n +from {at('main', 'leaked')}\n", text)
    assert "through std::vector::reserve at " in text


def test_a_named_wrapper_is_folded_too(show):
    assert sites(show("--wrapper", "obtain"))[1][-1] == at("main", "leaked")


def test_a_function_has_what_it_allocates_through_wrappers(show):
    assert [row[-1] for row in sites(show("--function", "churn"))] == [CHURNED]
    assert [row[-1] for row in sites(show("--function", "main"))] == [RESERVED]
    assert [row[-1] for row in sites(show("--function", "xmalloc"))] == [OBTAINED, CHURNED]


def test_every_unknown_verdict_has_a_reason_and_a_remedy(show):
    result = json.loads(show("--json"))
    unknown = [each for each in result["contexts"] if each["verdict"] == "unknown"]
    text = show()
    assert unknown
    for doubt in (each["doubt"] for each in unknown):
        assert doubt["label"] != "not recorded"
        assert re.search(f"{doubt['reason']}.\n.*{re.escape(doubt['remedy'])}", text)
    [frame] = result["sites"][2]["frames"]
    assert (frame["file"], frame["line"]) == (str(SOURCE), LINES["churned"])
    assert result["sites"][2]["contexts"] == 2


@pytest.mark.parametrize(("weight", "total"), [("bytes", 9710), ("count", 23), ("live", 500)])
def test_folded_stacks(profile, tmp_path, weight, total):
    words = ["memprof", "export", profile, "--format", "folded", "-o", str(tmp_path / "out")]
    assert main(words) == main([*words, "--weight", weight]) == 0
    stacks = dict(line.rsplit(" ", 1) for line in (tmp_path / "out").read_text().splitlines())
    assert sum(map(int, stacks.values())) == total
    assert f"{at('main', 'leaked')};{OBTAINED};xmalloc at wrapped.cc:9" in stacks


@pytest.mark.parametrize(
    ("names", "are_wrappers"),
    [
        ("zmalloc g_realloc_n PyObject_Calloc xstrndup l_alloc _ZN5Arena8allocateEm _Znwm", True),
        ("alloc_node handle_new free_allocations _ZN9Allocator4growEv preallocate_all", False),
    ],
)
def test_wrappers_are_known_by_name(names, are_wrappers):
    memory = MemoryProfile()
    caller = Frame(memory.add_name("main"), 1, 0, False)
    for name in names.split():
        leaf = Frame(memory.add_name(name), 1, 0, False)
        assert (Sites(memory).unwrapped((leaf, caller)) == (caller,)) == are_wrappers, name
        assert Sites(memory).unwrapped((leaf,)) == (leaf,)
