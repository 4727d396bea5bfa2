"""What a source map says, checked against the sources themselves."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from autofdo_py.binary.dwarf.scopes import MAX_INLINE_DEPTH
from autofdo_py.binary.dwarf.units import Unit
from autofdo_py.binary.errors import BinaryError
from autofdo_py.binary.program import open_program
from tests.binary.builds import (
    SOURCES,
    build,
    everything,
    frames_by_address,
    line_of,
    source_maps,
    subprograms,
)
from tests.support.tools import require_tool


def build_text(folder, text, *flags, name="generated.c"):
    (folder / name).write_text(text)
    return build(folder, *flags, sources=[folder / name])


def function_at(binary, name):
    program = open_program(binary)
    address = program.code.symbol_address(name)
    [(_, source)] = source_maps(program, [address])
    return address, source


def test_only_the_wanted_subprogram_is_read(built):
    address, source = function_at(built(), "interpret")
    assert [(scope.name, scope.parent) for scope in source.scopes] == [
        ("interpret", -1),
        ("scramble", 0),
        ("clamp", 1),
        ("clamp", 1),
    ]
    root, inlined = source.scopes[:2]
    assert (root.entry_address, root.external, inlined.external) == (address, True, False)
    assert source.files[inlined.decl_file] == str(SOURCES / "shared.h")
    assert inlined.decl_line == line_of("shared.h", "int scramble")
    assert inlined.call_file == root.decl_file
    assert inlined.call_line == line_of("sums.c", "value = scramble")
    [(start, end)] = root.ranges
    assert (source.rows.address[0], source.rows.address[-1] < end) == (start, True)
    assert source.scope_at([start - 1, start, end]).tolist() == [-1, 0, -1]
    assert source.row_at([start - 1, end + 64]).tolist() == [-1, -1]


def test_addresses_outside_all_units_and_subprograms(built):
    program = open_program(built())
    start, main = map(program.code.symbol_address, ("_start", "main"))
    assert program.debug_info.units_at([0, start, main, -1]).tolist() == [-1, -1, 0, -1]
    source = program.debug_info.read_unit(0, [start])
    assert (source.scopes, len(source.rows)) == ([], 0)
    assert (source.scope_at([main])[0], source.row_at([main])[0]) == (-1, -1)


def test_rows_at_one_address_keep_their_order(built):
    with built().open("rb") as file:
        dwarf = ELFFile(file).get_dwarf_info()
        programs = [dwarf.line_program_for_CU(unit) for unit in dwarf.iter_CUs()]
        states = [entry.state for lines in programs for entry in lines.get_entries() if entry.state]
    address, source = function_at(built(), "sum_scrambled")
    [end] = [end for start, end in source.scopes[0].ranges if start == address]
    rows = source.rows
    columns = np.stack([rows.address, rows.line, rows.discriminator, rows.is_stmt], axis=1)
    assert [row for row in columns.tolist() if address <= row[0] < end] == [
        [state.address, state.line, state.discriminator, state.is_stmt]
        for state in states
        if address <= state.address < end
    ]
    shares_address = np.append(rows.address[:-1] == rows.address[1:], False)
    assert shares_address.any()
    assert np.array_equal(rows.end == rows.address, shares_address)


def test_entry_view_picks_the_row_of_the_inlined_function(built):
    _, source = function_at(built(), "interpret")
    assert any(scope.entry_view for scope in source.scopes)
    for scope in source.scopes[1:]:
        row = source.rows.address.searchsorted(scope.entry_address) + scope.entry_view
        assert source.rows.line[row] == scope.decl_line


def test_statics_of_one_name_and_nested_functions(built):
    places = {(scope.name, scope.decl_file, scope.decl_line) for scope in subprograms(built())}
    for name, source in [("weigh", "main.c"), ("weigh", "sums.c"), ("nested", "main.c")]:
        assert (name, str(SOURCES / source), line_of(source, f"int {name}(")) in places


def test_nested_function_is_found_without_its_parent(built):
    _, source = function_at(built(), "nested.0")
    assert [scope.name for scope in source.scopes if scope.parent < 0] == ["nested"]


def test_cold_part_leads_to_the_whole_function(built):
    _, source = function_at(built(), "sum_scrambled.cold")
    hot = open_program(built()).code.symbol_address("sum_scrambled")
    assert (source.scopes[0].entry_address, len(source.scopes[0].ranges)) == (hot, 2)


def test_members_templates_and_lambdas(built):
    functions = subprograms(built(language="c++"))
    [area] = [scope for scope in functions if scope.name == "area"]
    assert area.linkage_name == "_ZNK8geometry5Shape4areaEd"
    assert area.decl_file == str(SOURCES / "areas.cc")
    assert area.decl_line == line_of("areas.cc", "Shape::area")
    # GCC stores the line that these share as DW_FORM_implicit_const.
    lines = [scope.decl_line for scope in functions if scope.name.startswith("raise<")]
    assert lines == [line_of("shapes.h", "double raise")] * 5
    names = [scope.name for scope in functions]
    assert (names.count("operator()"), names.count("powers")) == (2, 1)


def test_lto_gives_a_header_one_index(built):
    [(_, source)] = source_maps(open_program(built("-flto")))
    assert len(set(source.files)) == len(source.files)
    header = source.files.index(str(SOURCES / "shared.h"))
    assert {scope.decl_file for scope in source.scopes if scope.name == "clamp"} == {header}
    assert header in source.rows.file


@pytest.mark.parametrize("version", ["-gdwarf-4", "-gdwarf-5"])
@pytest.mark.parametrize("linker", ["bfd", "gold", "lld"])
def test_discarded_function_does_not_cover_real_code(tmp_path, linker, version):
    require_tool(f"ld.{linker}")
    dead = 'void dead(void) {\n__asm__(".skip 65536");\n}\n'
    live = "int main(int argc, char **argv) { return argc + !argv; }\n"
    text = dead + live + dead.replace("dead", "gone")
    flags = [
        version,
        "-ffunction-sections",
        "-Wl,--gc-sections",
        f"-fuse-ld={linker}",
        "-fpie",
        "-pie",
    ]
    binary = build_text(tmp_path, text, *flags)
    scopes, rows = everything(binary)
    assert [scope.name for scope in scopes] == ["main"]
    assert {row[2] for row in rows} == {4}
    program = open_program(binary)
    assert program.debug_info.units_at([program.code.symbol_address("_start")])[0] == -1


@pytest.mark.parametrize("linker", ["gold", "lld"])
def test_folded_functions_give_one_consistent_answer(built, linker):
    require_tool(f"ld.{linker}")
    flags = ["-ffunction-sections", "-fno-ipa-icf", "-Wl,--icf=all", f"-fuse-ld={linker}"]
    binary = built(*flags, sources=("twins.c",))
    address, source = function_at(binary, "first_twin")
    assert address == open_program(binary).code.symbol_address("second_twin")
    [root] = [scope for scope in source.scopes if scope.parent < 0]
    square = line_of("twins.c", "int square")
    own_lines = {*range(root.decl_line, root.decl_line + 4), *range(square, square + 4)}
    assert root.decl_line + 2 in source.rows.line
    assert set(source.rows.line.tolist()) <= own_lines


def test_huge_name_and_path_that_is_not_utf8(tmp_path):
    name, file = "f" * 70_000, os.fsdecode(b"caf\xe9.c")
    text = f"int {name}(int x) {{ return x + 1; }}\nint main(void) {{ return 0; }}\n"
    binary = build_text(tmp_path, text, name=file)
    address, source = function_at(binary, name)
    functions = open_program(binary).functions
    assert functions.names(functions.index_at([address])[0]) == [name]
    assert (source.scopes[0].name, source.files[1:]) == (name, [str(tmp_path / file)])


def nested_calls(folder, depth):
    text = "volatile int sink;\nstatic inline void f0(void) {}\n"
    for level in range(1, depth + 1):
        text += f"static inline __attribute__((always_inline)) void f{level}(void)"
        text += f" {{ sink++; f{level - 1}(); }}\n"
    return build_text(folder, f"{text}int main(void) {{ f{depth}(); }}\n", "-O1")


def test_inline_depth_up_to_the_limit(tmp_path):
    binary = nested_calls(tmp_path, MAX_INLINE_DEPTH - 1)
    [(start, end)] = subprograms(binary)[0].ranges
    assert max(map(len, frames_by_address(binary, range(start, end)).values())) == MAX_INLINE_DEPTH
    with pytest.raises(BinaryError, match=f"more than {MAX_INLINE_DEPTH} deep"):
        everything(nested_calls(tmp_path, MAX_INLINE_DEPTH + 1))


def test_reading_leaves_nothing_for_the_cycle_collector(built):
    """Otherwise each .dwo file would stay open, and each unit in memory, until it next ran."""
    program = open_program(built("-gsplit-dwarf"))
    list(source_maps(program))
    gc.collect()
    gc.disable()
    try:
        open_files = len(list(Path("/proc/self/fd").iterdir()))
        list(source_maps(program))
        assert len(list(Path("/proc/self/fd").iterdir())) == open_files
        assert not [kept for kept in gc.get_objects() if type(kept) is Unit and kept.skeleton]
    finally:
        gc.enable()
