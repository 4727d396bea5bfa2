"""Compiling the DWARF fixtures, and putting what the reader finds into comparable forms."""

import numpy as np
from elftools.elf.elffile import ELFFile

from autofdo_py.binary.program import open_program
from tests.support.symbolizer import Frame, instruction_addresses, symbolize
from tests.support.tools import FIXTURES, gcc, require_tool, run

SOURCES = FIXTURES / "dwarf"
PROGRAMS = {"c": ("main.c", "sums.c"), "c++": ("shapes.cc", "areas.cc")}


def compiler(name, language="c"):
    """Return the driver for a GCC release, "gcc" (the system's), "clang" or "aarch64"."""
    driver = "gcc" if language == "c" else "g++"
    if name == "clang":
        driver = "clang" if language == "c" else "clang++"
        return require_tool(f"{driver}-19", driver)
    if name == "aarch64":
        return require_tool(f"aarch64-linux-gnu-{driver}")
    return require_tool(driver) if name == "gcc" else gcc(name, driver)


def build(folder, *flags, cc="gcc", language="c", sources=None):
    """Build a program as `folder`/app, with its objects and any .dwo files beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [compiler(cc, language), "-O2", "-g", *flags]
    paths = [SOURCES / name for name in sources or PROGRAMS[language]]
    run(*command, "-c", *paths, cwd=folder)
    run(*command, *(f"{path.stem}.o" for path in paths), "-o", "app", cwd=folder)
    return folder / "app"


def source_maps(program, addresses=None):
    """Yield each unit's share of the addresses (by default, of all functions) and its map."""
    addresses = np.asarray(program.functions.starts if addresses is None else addresses)
    units = program.debug_info.units_at(addresses)
    for unit in sorted(set(units.tolist()) - {-1}):
        share = addresses[units == unit]
        yield share, program.debug_info.read_unit(unit, share)


def frames_by_address(binary, addresses):
    """Return our frames, innermost first, at each address that lies in a subprogram."""
    stacks = {}
    for share, source in source_maps(open_program(binary), addresses):
        columns = (source.rows.line, source.rows.discriminator, source.rows.file)
        places = zip(share.tolist(), source.scope_at(share), source.row_at(share), strict=True)
        for address, index, row in places:
            line, discriminator, file = (int(column[row]) if row >= 0 else 0 for column in columns)
            while index >= 0:
                scope = source.scopes[index]
                name = scope.linkage_name or scope.name
                path = source.files[file] if line else ""
                frame = Frame(name, line, scope.decl_line, discriminator, path)
                stacks.setdefault(address, []).append(frame)
                line, discriminator = scope.call_line, scope.call_discriminator
                index, file = scope.parent, scope.call_file
    return stacks


def everything(binary, **options):
    """Return all scopes and rows of a binary as plain values, with paths for file numbers."""
    scopes, rows = [], []
    for _, source in source_maps(open_program(binary, **options)):
        files, table = source.files, source.rows
        scopes += [
            scope._replace(
                decl_file=files[scope.decl_file], call_file=files[scope.call_file], position=0
            )
            for scope in source.scopes
        ]
        columns = (table.address, table.end, table.line, table.discriminator, table.is_stmt)
        paths = [files[file] for file in table.file]
        rows += zip(*(column.tolist() for column in columns), paths, strict=True)
    assert scopes
    assert rows
    return scopes, rows


def subprograms(binary):
    """Return the subprograms of `everything`."""
    return [scope for scope in everything(binary)[0] if scope.parent < 0]


def objcopy(*arguments):
    run(require_tool("objcopy"), *arguments)


def split_off_debug_file(binary, stripped, debug_file, link=True):
    """Write a stripped copy of the binary, and its debug information."""
    for path in (stripped, debug_file):
        path.parent.mkdir(parents=True, exist_ok=True)
    objcopy("--only-keep-debug", binary, debug_file)
    objcopy(
        "--strip-all", *([f"--add-gnu-debuglink={debug_file}"] if link else []), binary, stripped
    )
    return stripped


def section_span(binary, name):
    """Return the file offsets of a section's bytes, as pyelftools finds them."""
    with binary.open("rb") as file:
        section = ELFFile(file).get_section_by_name(name)
        return range(section["sh_offset"], section["sh_offset"] + section["sh_size"])


def patched(binary, copy, offset, replacement):
    """Write a copy of the binary with some bytes replaced."""
    data = bytearray(binary.read_bytes())
    data[offset : offset + len(replacement)] = replacement
    copy.write_bytes(data)
    return copy


def line_of(source, text):
    """Return the number of the first line of a fixture that holds this text."""
    lines = (SOURCES / source).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def check_every_instruction(binary):
    addresses = instruction_addresses(binary)
    in_function = open_program(binary).functions.index_at(addresses) >= 0
    addresses = [address for address, keep in zip(addresses, in_function, strict=True) if keep]
    ours = frames_by_address(binary, addresses)
    for address, expected in zip(addresses, symbolize(binary, addresses), strict=True):
        found = ours.get(address, [])
        if found and expected:  # LLVM names the outermost frame after its symbol, such as f.cold.
            expected[-1] = expected[-1]._replace(function=found[-1].function)
        for number, (frame, own) in enumerate(zip(expected, found, strict=False)):
            if not frame.start_line:  # LLVM has none for GCC's lambdas
                expected[number] = frame._replace(start_line=own.start_line)
        assert found == expected, hex(address)
    assert any(len(frames) > 1 for frames in ours.values())
    return [frame for frames in ours.values() for frame in frames]
