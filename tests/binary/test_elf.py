import os
import struct

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from autofdo_py.binary.elf import NO_ADDRESS, ElfFile
from autofdo_py.binary.errors import BinaryError
from autofdo_py.binary.program import open_program
from tests.binary.builds import objcopy, patched, section_span
from tests.support.tools import require_tool, run


@pytest.mark.parametrize("flags", ["-pie -fpie", "-no-pie", "-fuse-ld=lld"])
def test_file_offsets_become_addresses(built, flags):
    if "lld" in flags:
        require_tool("ld.lld")
    binary = built(*flags.split())
    with binary.open("rb") as file:
        text = ELFFile(file).get_section_by_name(".text")
        offset, address, code = text["sh_offset"], text["sh_addr"], text.data()
    elf = ElfFile(binary)
    offsets = np.array([0, offset, offset + 9, 2**64 - 1], np.uint64)
    assert elf.addresses_of(offsets).tolist() == [NO_ADDRESS, address, address + 9, NO_ADDRESS]
    assert elf.read(address, len(code)) == code
    segment = elf.code_segments[0]
    assert len(elf.read(segment.address, 2**40)) == segment.size
    assert elf.read(2**40, 8) == b""


def test_identity(built):
    elf = ElfFile(built("-Wl,--build-id=0x0123456789"))
    assert (elf.build_id.hex(), elf.has_code) == ("0123456789", True)
    assert elf.comment_producers[0].startswith("GCC: (")
    assert ElfFile(built("-Wl,--build-id=none")).build_id is None


def test_machines(built):
    assert ElfFile(built(cc=12)).machine == "x86_64"
    assert ElfFile(built(cc="aarch64")).machine == "aarch64"


def test_functions_equal_those_of_nm(built):
    listing = run(require_tool("nm"), "-S", "--defined-only", built()).stdout
    expected = {
        (int(fields[0], 16), int(fields[1], 16), fields[3])
        for fields in map(str.split, listing.splitlines())
        if len(fields) == 4 and fields[2] in "tT"
    }
    functions = open_program(built()).functions
    starts, ends = functions.starts, functions.ends
    indices = list(range(len(functions)))
    assert {
        (starts[i], ends[i] - starts[i], n) for i in indices for n in functions.names(i)
    } == expected
    assert ["sum_alias", "sum_scrambled"] in [sorted(functions.names(i)) for i in indices]
    assert functions.index_at(ends - 1).tolist() == indices
    assert functions.index_at([0, ends[-1]]).tolist() == [-1, -1]


def test_symbol_address_needs_the_whole_name(built):
    elf = ElfFile(built())
    assert elf.symbol_address("interpret")
    assert [elf.symbol_address(name) for name in ("terpret", "interp", "printf")] == [None] * 3


@pytest.mark.parametrize("flags", ["-no-pie", "-fpie -pie", "-fpie -pie -fuse-ld=lld"])
def test_pointers_of_a_computed_goto(built, flags):
    if "lld" in flags:  # lld leaves zeros in the table itself.
        require_tool("ld.lld")
    program = open_program(built(*flags.split()))
    targets = program.code.read_pointers(program.code.symbol_address("handlers.0"), 3)
    names = [program.functions.names(i) for i in program.functions.index_at(targets)]
    assert names == [["interpret"]] * 3


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"PERFILE2" + bytes(96), "arguments look swapped"),
        (b"", "not an ELF file"),
        (b"#!/bin/sh\n", "not an ELF file"),
        (b"\x7fELF\2\2\1" + bytes(57), "not little-endian"),
        (b"\x7fELF\2\1\1", "the file ends at byte 7"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, contents, message):
    (tmp_path / "app").write_bytes(contents)
    with pytest.raises(BinaryError, match=message):
        open_program(tmp_path / "app")


def test_paths_that_name_no_program(built, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, message in [
        (tmp_path / "absent", "No such file"),
        (tmp_path / "pipe", "not a regular file"),
        (tmp_path, "not a regular file"),
        (built().parent / "main.o", "an object file"),
    ]:
        with pytest.raises(BinaryError, match=message):
            open_program(path)


@pytest.mark.parametrize("method", ["zlib", "zstd"])
@pytest.mark.parametrize(("size", "message"), [(2**40, "the limit is"), (10, "size it states")])
def test_false_size_of_a_compressed_section(built, tmp_path, method, size, message):
    packed = tmp_path / "packed"
    objcopy(f"--compress-debug-sections={method}", built(), packed)
    size_field = section_span(packed, ".debug_info").start + 8
    lying = patched(packed, tmp_path / "lying", size_field, struct.pack("<Q", size))
    with pytest.raises(BinaryError, match=message):
        ElfFile(lying).section(".debug_info")
