import re

import pytest

from autofdo_py.binary.elf import NO_ADDRESS
from autofdo_py.binary.program import open_program
from autofdo_py.memprof.collect.call_stacks import restore_tail_calls
from autofdo_py.memprof.memory_profile import MemoryProfile
from autofdo_py.memprof.symbolize import symbolize
from autofdo_py.memprof.views import frame_texts
from tests.memprof.programs import build, calls, clang
from tests.support.tools import gcc, require_tool, run


def texts(binary, *stacks):
    program = open_program(binary)
    restored = restore_tail_calls(program, stacks)
    symbols = symbolize(program, [address for stack in restored for address in stack])
    names = MemoryProfile(names=symbols.known.names)
    return [frame_texts(names, symbols.stack(stack)) for stack in restored]


@pytest.mark.parametrize(
    ("release", "flags"),
    [
        (10, ()),
        (12, ()),
        (12, ("-flto",)),
        (12, ("-gsplit-dwarf",)),
        (12, ("-gdwarf-4",)),
        (12, ("-fdebug-types-section",)),
        (16, ()),
    ],
)
def test_local_functions_get_the_names_that_clang_gives_them(release, flags):
    by_gcc = build("local_names.cc", gcc(release, "g++"), *flags)
    symbols = symbolize(open_program(by_gcc), calls(by_gcc, "_Znam"))
    described = run(require_tool("llvm-dwarfdump-19"), build("local_names.cc", clang())).stdout
    by_clang = set(re.findall(r'DW_AT_linkage_name\s+\("(\w+)"\)', described))
    rebuilt = set(symbols.known.names.values()) - symbols.unmangled - {"main"}
    assert rebuilt <= by_clang
    # Types in a type unit are not followed.
    lost = 6 if "-fdebug-types-section" in flags else 2
    assert (len(rebuilt), len(symbols.unmangled)) == (13 - lost, lost)
    assert symbols.unmangled >= {"lost_template<int>", "lost_parameter"}
    assert f"no linkage name for {lost} inlined functions" in symbols.notes[0]


def test_static_functions_in_c_keep_their_names(tmp_path):
    source = tmp_path / "plain.c"
    source.write_text(
        "#include <stdlib.h>\nvoid *volatile kept;\n"
        "static inline void keep(int n) {\n kept = malloc(n);\n}\nint main(int n) { keep(n); }\n"
    )
    binary = build(source, require_tool("gcc"), "-flto")
    assert texts(binary, calls(binary, "malloc")) == [["keep+1 (inlined)", "main+0"]]


def test_gcc_frames_are_clangs_without_columns():
    by_gcc, by_clang = build("sites.cc", require_tool("g++")), build("sites.cc", clang())
    [ours], [theirs] = (
        texts(binary, calls(binary, "_Znam", "_Z11make_nestedm")) for binary in (by_gcc, by_clang)
    )
    assert theirs[0] == "_ZN6shapes6BufferC2Em+0:40 (inlined)"
    assert ours == [re.sub(r":\d+", "", frame) for frame in theirs]


@pytest.mark.parametrize("flags", [(), ("-fno-plt",)])
def test_frames_lost_to_tail_calls_come_back(flags):
    binary = build("detours.cc", require_tool("g++"), *flags)
    [frames] = texts(binary, calls(binary, "_Z6middlei"))
    expected = ["_Z9innermosti+0", "_Z6middlei+0", "main+1"]
    assert frames == expected


def test_no_frame_is_guessed_where_two_jumps_could_have_been_taken():
    binary = build("detours.cc", require_tool("g++"))
    assert texts(binary, calls(binary, "_Z6eitheri")) == [["main+2"]]


def test_a_split_function_is_one_frame():
    binary = build("detours.cc", gcc(12, "g++"))
    leaf = calls(binary, "_Znam", "_Z5spliti.part.0")
    caller = calls(binary, "_Z5spliti.part.0", "_Z5firsti")
    assert texts(binary, [*leaf, *caller, NO_ADDRESS]) == [["_Z5spliti+3 (inlined)", "_Z5firsti+0"]]
