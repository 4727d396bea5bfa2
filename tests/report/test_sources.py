import os

import pytest

from autofdo_py import read_profile
from autofdo_py.profile.model import Definition
from autofdo_py.report.functions import Breakdown
from autofdo_py.report.listing import Lister
from autofdo_py.report.sources import (
    MAX_SOURCE_BYTES,
    NoSourceError,
    SourceFinder,
    defines,
    function_code,
)
from tests.support.tools import autofdo, pmusim

TEXT = b"// twice\nint twice(int n)\n{\n\treturn 2 * n;\n}\nint secret;\n"


def find(path, name="twice", line=2, offsets=(2,), folders=()):
    return SourceFinder(folders).find([Definition(name, str(path), line)], offsets)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("parse", "static int parse (const char *text)"),
        ("parse", "int (parse)(int c) { return c; }"),
        ("_ZN3BoxC2Ei", "Box::Box(int size) : size_{size}"),
        ("_ZN3BoxD2Ev", "  ~Box() = default;"),
        ("_ZN3BoxC2ERKS_", "struct Box : Base {"),
        ("_ZN3BoxCI24BaseEi", "  using Base::Base;"),
        ("_ZN3BoxaSERKS_", "class Box"),
        ("_ZltRK3BoxS1_", "bool operator < (const Box &a, const Box &b)"),
        ("_ZNK3BoxcvmEv", "  explicit operator size_t() const {"),
        ("operator()", "  sort(v, [&](int a, int b) { return a > b; });"),
        ("_ZZ4mainENKUliE_clEi", "  auto f = [](int a) {"),
        ("_ZN3BoxIiE3addEi", "  Box<T>::\n  add(T item)"),
        ("_Z4swapIiENSt9enable_ifIXsrSt6__and_IJT_EE5valueEvE4typeERS2_", "  swap(T &a)"),
        ("on_read", "HANDLER(read) {"),
        ("get_width", "GETTER(int, width);"),
        ("_ZN14Box_Grows_Test8TestBodyEv", "TEST(Box, Grows) {"),
        ("pcre2_match_8", "pcre2_match(const pcre2_code *code,"),
        ("sum._omp_fn.0", "#pragma omp parallel for"),
    ],
)
def test_a_definition_is_recognised(name, text):
    assert defines(function_code(text.split("\n")), name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("parse", "/* parse(text) returns 0 */"),
        ("parse", "    return parse(text);"),
        ("parse", "static int parse(const char *text);"),
        ("parse", "static int parse_all(const char *text)"),
        ("parse", 'char *usage[] = {"parse(text)",'),
        ("_ZltRK3BoxS1_", "bool operator==(const Box &a, const Box &b)"),
        ("operator()", "    total += sizes[n];"),
        ("on_read", "HANDLER(write) {"),
        ("root", "root:x:0:0:root:/root:/bin/bash"),
        ("", "int f()"),
    ],
)
def test_another_line_is_not(name, text):
    assert not defines(function_code([text]), name)


def test_a_function_ends_at_its_own_brace():
    lines = ["Box::Box(X x = {})", "  : a{1},", "    b{'}'}", "{", '  f("}"); /* }', " } */", "}"]
    assert len(function_code([*lines, "int next;"])) == len(lines)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT,
        TEXT.replace(b"\n", b"\r\n"),
        TEXT.replace(b"\n", b"\r"),
        b"\xef\xbb\xbf" + TEXT,
        TEXT.replace(b"// twice", b"\f// caf\xe9 \x85\x0b\xe2\x80\xa8"),
    ],
)
def test_lines_are_numbered_as_the_compiler_does(tmp_path, saved):
    (tmp_path / "a.c").write_bytes(saved)
    assert find(tmp_path / "a.c").lines == ["int twice(int n)", "{", "\treturn 2 * n;", "}"]


@pytest.mark.parametrize(
    "changed", [b"\n" + TEXT, TEXT[9:], TEXT.replace(b"{\n", b"{\n\t/* new */\n"), b""]
)
def test_a_changed_file_is_reported(tmp_path, changed):
    (tmp_path / "a.c").write_bytes(changed)
    with pytest.raises(NoSourceError, match="seems to have changed"):
        find(tmp_path / "a.c")


def test_a_function_that_a_macro_renames(tmp_path):
    (tmp_path / "a.c").write_bytes(TEXT.replace(b"// twice", b"#define twice mytwice"))
    assert find(tmp_path / "a.c", "mytwice").lines[0] == "int twice(int n)"
    with pytest.raises(NoSourceError, match="does not name the function"):
        find(tmp_path / "a.c", "yourtwice")


def test_an_include_explains_only_the_lines_that_its_file_has(tmp_path):
    (tmp_path / "a.c").write_text('void f(void)\n{\n\n\n#include "b.inc"\n    g();\n}\n')
    assert "b.inc" in find(tmp_path / "a.c", "f", 1, [2, 3]).caveat  # which is not there
    (tmp_path / "b.inc").write_text("\n\nthird();\n// none\n\nsixth();\n")
    source = find(tmp_path / "a.c", "f", 1, [2])
    assert (source.included, source.caveat) == ({2: ("b.inc", "third();")}, "")
    assert "may be of the line with the same number" in find(tmp_path / "a.c", "f", 1, [5]).caveat
    with pytest.raises(NoSourceError, match="line 4 has a count and no code"):
        find(tmp_path / "a.c", "f", 1, [3])


def test_an_include_reaches_no_other_kind_of_file(tmp_path):
    (tmp_path / "a.c").write_text('void f(void) {\n#include "id_key"\n}\n')
    (tmp_path / "id_key").write_text("secret\n" * 9)
    assert find(tmp_path / "a.c", "f", 1, range(9)).included == {}


def test_offsets_reach_nothing_outside_the_function(tmp_path):
    (tmp_path / "a.c").write_bytes(TEXT)
    assert len(find(tmp_path / "a.c", offsets=range(-9, 99)).lines) == 4


@pytest.mark.parametrize("name", ["notes.txt", "id_key", "link.c"])
def test_only_source_files_are_read(tmp_path, name):
    for each in "notes.txt", "id_key":
        (tmp_path / each).write_bytes(TEXT)
    (tmp_path / "link.c").symlink_to("id_key")
    with pytest.raises(NoSourceError, match="is not a C or C"):
        find(tmp_path / name)


def test_pipes_and_huge_files_are_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.c")
    (tmp_path / "huge.c").write_bytes(TEXT)
    os.truncate(tmp_path / "huge.c", MAX_SOURCE_BYTES + 1)
    for name, cause in ("pipe.c", "not a regular file"), ("huge.c", "larger than 32 MiB"):
        with pytest.raises(NoSourceError, match=cause):
            find(tmp_path / name)


def test_a_moved_tree_is_searched_for_the_longest_end_of_the_path(tmp_path):
    (tmp_path / "lib").mkdir()
    for path in "a.c", "lib/a.c":
        (tmp_path / path).write_bytes(TEXT)
    assert find("/gone/app/lib/a.c", folders=[tmp_path]).path == tmp_path / "lib/a.c"
    with pytest.raises(NoSourceError, match="--source-dir"):
        find("/gone/app/lib/a.c")


def test_functions_that_share_a_name_get_no_source():
    definitions = [Definition("init", "/a.c", 3), Definition("init", "/b.c", 8)]
    with pytest.raises(NoSourceError, match="adds up 2 functions"):
        SourceFinder().find(definitions, ())


def test_all_that_gcc_inlined_from_the_standard_library_is_recognised(compiled, tmp_path):
    binary = compiled("routes.cc")
    recording = pmusim(tmp_path / "perf.data", binary)
    autofdo("offline", recording, "-b", binary, "-o", tmp_path / "profile")
    breakdown = Breakdown(read_profile(tmp_path / "profile"))
    listings = [*map(Lister(breakdown, SourceFinder()).list_function, breakdown.ranked)]
    assert [each.problem for each in listings if "changed" in each.problem] == []
    assert sum(not each.problem for each in listings) > 100
