import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autofdo_py.profile.names import original_name, standalone_name, symbol_name
from tests.support.tools import require_tool, run

LIBRARY_USER = """
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
enum class Size { big = 40 };
enum Mode { low = -3 };
template <Size, Mode, long> struct C4D4 { C4D4() {} ~C4D4() {} };
template <class T> struct Box { explicit Box(T) {} ~Box() {} };
struct Base { explicit Base(int) {} };
struct Heir : Base { using Base::Base; };
struct Outer {
    Outer() { struct Local { Local() {} } local; Box box([] {}); }
    Outer &operator=(const Outer &) { Box box([](int (&)[12]) {}); return *this; }
};
inline void use() {
    C4D4<Size::big, low, 123> odd;
    Heir heir(1);
    Outer outer;
    outer = outer;
    std::map<std::string, std::function<int(char)>> map{{"", [odd](char) { return 0; }}};
    std::thread([shared = std::make_shared<std::string>()] {}).join();
}
int main() { use(); }
"""


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("f.cold", "f"),
        ("f.isra.0.part.12.cold", "f"),
        ("f.constprop.0.lto_priv.1", "f"),
        ("f.localalias", "f"),
        ("memcpy@@GLIBC_2.14", "memcpy"),
        ("f._omp_fn.0.cold", "f._omp_fn.0"),
        ("nested.0", "nested.0"),
        ("f.partial", "f.partial"),
        (".cold", ".cold"),
    ],
)
def test_original_name(symbol, name):
    assert original_name(symbol) == name


def test_of_aliases_the_one_with_the_body_is_chosen():
    assert symbol_name(["_ZN1AC1Ev", "_ZN1AC2Ev"], "_ZN1AC4Ev") == "_ZN1AC2Ev"
    assert symbol_name(["_ZN1AD2Ev.cold", "_ZN1AD1Ev.cold"]) == "_ZN1AD2Ev"
    assert symbol_name(["_ZN1AC1Ev"]) == "_ZN1AC1Ev"
    assert symbol_name(["alias", "real.localalias"], "real") == "real"


@pytest.mark.parametrize(
    "name", ["C4", "_Z2C4v", "_ZN2D42C4Ev", "_ZZN1AC4EvENKUlvE_clEv", "_ZN1A1fEZNS_C4EvE1B"]
)
def test_only_a_constructor_of_its_own_is_renamed(name):
    assert standalone_name(name) == name


def test_names_in_dwarf_become_the_symbols_that_gcc_emits(tmp_path):
    flags = "-std=c++17", "-g", "-S", "-xc++"
    assembly = run(require_tool("g++"), *flags, "-", "-o", "-", input=LIBRARY_USER).stdout
    described = set(re.findall(r'\.string\t"(_Z\w+)"', assembly))
    emitted = set(re.findall(r"\.type\t(_Z\w+), @function", assembly))
    expected = {
        name: changed
        for name in described
        for at in re.finditer(r"(?<=[CDI])4", name)
        if (changed := f"{name[: at.start()]}2{name[at.end() :]}") in emitted
    }
    assert len(expected) > 50
    assert {name: standalone_name(name) for name in expected} == expected
    assert {name for name in emitted if standalone_name(name) != name} == set()


@given(st.text("NZEILUlSTAC4D_019n\n"))
def test_any_name_changes_in_one_digit_at_most(tail):
    name = "_ZN" + tail
    changes = [pair for pair in zip(name, standalone_name(name), strict=True) if len(set(pair)) > 1]
    assert changes in ([], [("4", "2")])
