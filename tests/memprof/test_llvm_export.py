"""Exported profiles, with clang and llvm-profdata as the judges."""

import re

import pytest
from hypothesis import given, settings

from autofdo_py import export_memory_profile, import_memory_profile, read_memory_profile
from autofdo_py.backends.afdo.profile_file import encode_without_counts
from autofdo_py.binary.program import open_program
from autofdo_py.memprof.collect.call_stacks import restore_tail_calls
from autofdo_py.memprof.context_table import ContextTable
from autofdo_py.memprof.formats.llvm_reader import read_indexed
from autofdo_py.memprof.formats.llvm_writer import LlvmRecords, encode_indexed
from autofdo_py.memprof.mem_info import Verdict, llvm_verdict, verdict_of
from autofdo_py.memprof.memory_profile import MemoryProfile
from autofdo_py.memprof.symbolize import symbolize
from tests.memprof.programs import build, calls, cold_lines, profdata, raw_profile
from tests.memprof.strategies import profiles
from tests.support.tools import require_tool

SIZES = {"cold": 65536, "hot": 256, "constructor": 1001, "static": 2002}


def from_gcc_build(lifetime, **verdicts):
    """The four contexts of sites.cc, from real addresses and with made-up statistics."""
    binary = build("sites.cc", require_tool("g++"))
    constructor, static = calls(binary, "_Znam", "_Z11make_nestedm")
    stacks = {
        "cold": calls(binary, "_Z9make_coldm"),
        "hot": [*calls(binary, "_Znam", "_Z8make_hotm"), *calls(binary, "_Z8make_hotm")],
        "constructor": [constructor, *calls(binary, "_Z11make_nestedm")],
        "static": [static, *calls(binary, "_Z11make_nestedm")],
    }
    program = open_program(binary)
    restored = restore_tail_calls(program, stacks.values())
    symbols = symbolize(program, [address for stack in restored for address in stack])
    memory = MemoryProfile(names=symbols.known.names)
    for site, stack in zip(stacks, restored, strict=True):
        verdict = verdicts.get(site, Verdict.UNKNOWN).value
        fields = {"alloc_count": 2, "total_size": SIZES[site], "total_lifetime": 2 * lifetime}
        memory.add_context(symbols.stack(stack), {**fields, "verdict": verdict})
    return memory


def export(memory, folder, format="llvm"):
    (folder / "in.afdo").write_bytes(encode_without_counts(None, memory))
    return export_memory_profile(folder / "in.afdo", folder / format, format)


@pytest.mark.parametrize("release", [19, 22])
def test_clang_marks_the_cold_new_of_a_gcc_build_and_no_other(tmp_path, release):
    exported = export(from_gcc_build(300_000, cold=Verdict.COLD, hot=Verdict.NOT_COLD), tmp_path)
    assert (exported.contexts, exported.cold, exported.clang_flags) == (4, 1, ())
    [line] = cold_lines(tmp_path / "llvm", release=release)
    assert "a jump at -O2" in line


def test_inlined_constructors_and_static_functions_are_matched(tmp_path):
    export(from_gcc_build(300_000, constructor=Verdict.COLD, static=Verdict.COLD), tmp_path)
    assert cold_lines(tmp_path / "llvm") == [
        "char *block = new char[size];",
        "explicit Buffer(size_t size) : bytes(new char[size]) {}",
    ]


@pytest.mark.parametrize(("lifetime", "seconds"), [(2999, 2), (40, 0)])
def test_short_lifetimes_need_the_flag_that_we_name(tmp_path, lifetime, seconds):
    flags = export(from_gcc_build(lifetime, cold=Verdict.COLD), tmp_path).clang_flags
    assert flags == ("-mllvm", f"-memprof-ave-lifetime-cold-threshold={seconds}")
    assert not cold_lines(tmp_path / "llvm")
    assert len(cold_lines(tmp_path / "llvm", *flags)) == 1


def test_contexts_without_columns_count_beside_those_with(tmp_path):
    binary, raw = raw_profile()
    memory = read_memory_profile([raw], [binary]).memory
    for stack, each in memory.contexts.items():
        memory.contexts[stack] = each | {"verdict": 1, "total_lifetime": 10**9}
    export(memory, tmp_path)
    assert len(cold_lines(tmp_path / "llvm")) == 4
    memory.add(from_gcc_build(300_000, cold=Verdict.COLD))
    assert export(memory, tmp_path).contexts == 4
    assert len(cold_lines(tmp_path / "llvm")) == 1


def test_a_profile_from_llvm_goes_back_as_it_came(tmp_path):
    def records(path):
        text = profdata("show", "--memory", path, release=22)
        parts = re.sub(r".*(Histogram|\.\.\.).*\n", "", text).split("  - GUID")[1:]
        return sorted(sorted(part.splitlines()) for part in parts)

    binary, raw = raw_profile()
    options = "--memprof-version=3", "--memprof-full-schema", "-o"
    profdata("merge", raw, f"--profiled-binary={binary}", *options, tmp_path / "direct")
    import_memory_profile([raw], tmp_path / "in.afdo", [binary])
    for format in ("llvm", "yaml"):
        export_memory_profile(tmp_path / "in.afdo", tmp_path / format, format)
    profdata("merge", tmp_path / "yaml", *options, tmp_path / "from-yaml", release=22)
    assert len(records(tmp_path / "direct")) == 6
    assert records(tmp_path / "llvm") == records(tmp_path / "direct")
    assert records(tmp_path / "from-yaml") == records(tmp_path / "direct")


@settings(max_examples=80)
@given(profiles())
def test_llvms_rule_calls_cold_only_what_we_do(memory):
    for stack, each in memory.contexts.items():
        memory.contexts[stack] = {name: n for name, n in each.items() if name != "lua_site"}
    records = LlvmRecords(ContextTable.of(memory))
    back = read_indexed(memoryview(encode_indexed(records)))[0].profile().contexts
    cold = {
        s for s, each in back.items() if llvm_verdict(each, records.cold_seconds) == Verdict.COLD
    }
    assert (len(back), len(cold)) == (records.contexts, records.cold)
    for stack in cold & memory.contexts.keys():
        assert verdict_of(memory.contexts[stack]) == Verdict.COLD
