"""A unit loads the counts of its own code, and no more of them as the program grows."""

import pytest

from autofdo_py import AutofdoError, read_profile
from autofdo_py.backends.gcda.counters import unit_counts
from autofdo_py.backends.gcda.format import FunctionNotes, read_notes
from autofdo_py.backends.gcda.graphs import read_graphs
from autofdo_py.backends.gcda.profile_index import (
    COLUMNS_NAME,
    INDEX_NAME,
    MOST_INSTANCES,
    OTHER_UNITS,
    index_files,
    read_unit_profile,
)
from autofdo_py.backends.gcda.wrapper import USE_COUNTS, report_flags
from autofdo_py.profile.model import Definition, Function, Instance, SourceProfile
from tests.gcda.builds import profile_of
from tests.support.tools import FIXTURES, gcc, run


@pytest.fixture
def load(tmp_path):
    def load(profile, functions, folder="/src"):
        path = tmp_path / "an odd?name#%20"
        path.mkdir(exist_ok=True)
        for name, contents in index_files(profile).items():
            (path / name).write_bytes(contents)
        return read_unit_profile(path, functions, folder)

    return load


def notes(name, path, line=1):
    return FunctionNotes(1, (0, 0), name, path, line)


def program(units):
    """Each unit has a public function, into which its static `init` and `shared` were inlined."""
    profile = SourceProfile(units={f"{n}.c" for n in range(units)})
    for n in range(units):
        body = profile.functions[Function(f"public{n}")] = Instance(1, {0: 1}, line=9)
        body.inlined[1, Function("init", f"{n}.c")] = Instance(1, {0: 2}, line=1)
        body.inlined[2, Function("shared")] = Instance(1, {0: 10 + n}, line=5)
        profile.definitions.add(Definition(f"public{n}", f"/src/{n}.c", 9))
        profile.definitions.add(Definition("init", f"/src/{n}.c", 1))
    profile.definitions.add(Definition("shared", "/src/shared.h", 5))
    return profile


def test_a_unit_gets_its_own_bodies_and_the_largest_count_of_all(load):
    whole = program(50)
    part, largest = load(whole, [notes("public7", "7.c", 9), notes("init", "7.c")])
    assert part.functions == {Function("public7"): whole.functions[Function("public7")]}
    assert {each.path for each in part.definitions} == {"/src/7.c", "/src/shared.h"}
    assert largest == 59


def test_a_renamed_function_comes_with_its_file(load):
    assert [*load(program(50), [notes("new", "../7.c", 30)])[0].functions] == [Function("public7")]


@pytest.mark.parametrize(("folder", "path"), [("/src", "a/util.c"), ("/moved/a", "util.c")])
def test_a_unit_gets_nothing_of_another_file_with_its_base_name(folder, path, load):
    profile = SourceProfile(units={"util.c"})
    for part in "ab":
        own = f"/src/{part}/util.c"
        inlined = {(1, Function("mix", own)): Instance(1, {0: 2}, line=1)}
        profile.functions[Function(f"run_{part}")] = Instance(1, {0: 1}, inlined=inlined, line=9)
        profile.functions[Function("mix", own)] = Instance(1, {0: 3}, line=1)
        profile.definitions |= {Definition(f"run_{part}", own, 9), Definition("mix", own, 1)}
    part, _ = load(profile, [notes("run_a", path, 9), notes("mix", path)], folder)
    assert part.functions.keys() == {Function("run_a"), Function("mix", "/src/a/util.c")}


def test_a_static_function_comes_along_when_it_moves_to_another_file(load):
    (copy,) = load(program(1), [notes("init", "new.c", 30)])[0].functions[OTHER_UNITS].inlined
    assert copy[1] == Function("init", "0.c")


@pytest.mark.parametrize("units", [5, MOST_INSTANCES + 100])
def test_the_busiest_inlined_copies_come_without_their_callers(units, load):
    last = f"public{units - 1}"
    functions = [notes(last, f"{units - 1}.c", 9), notes("shared", "shared.h", 5)]
    part, _ = load(program(units), functions)
    assert part.functions.keys() == {Function(last), OTHER_UNITS}
    copies = [each.counts[0] for each in part.functions[OTHER_UNITS].inlined.values()]
    assert sorted(copies) == [10 + n for n in range(units)][-MOST_INSTANCES:-1]


@pytest.mark.parametrize("damaged", [INDEX_NAME, COLUMNS_NAME])
def test_a_damaged_index_says_what_to_do(damaged, tmp_path):
    for name, contents in index_files(program(3)).items():
        (tmp_path / name).write_bytes(contents[: 400 if name == damaged else None])
    with pytest.raises(AutofdoError, match="flags` again"):
        read_unit_profile(tmp_path, [notes("public1", "1.c", 9)], "")


def test_the_part_gives_the_counts_that_the_whole_gives(load, tmp_path):
    command = gcc(12), "-O2", "-g", "-fopenmp", FIXTURES / "programs/awkward.cc"
    run(*command, "-lstdc++", "-o", tmp_path / "app")
    whole = read_profile(profile_of(tmp_path / "app")).measured
    run(*command, "-c", *USE_COUNTS, *report_flags(tmp_path), cwd=tmp_path, check=False)
    version, functions, _ = read_notes((tmp_path / "notes").read_bytes())
    for some in (functions, functions[::2], functions[1::2]):
        graphs = read_graphs(some, (tmp_path / "dump").read_text())
        part, largest = load(whole, some)
        assert (counts := unit_counts(whole, version, graphs))
        assert unit_counts(part, version, graphs, 0, largest) == counts
