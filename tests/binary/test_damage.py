"""A damaged file gives a well-formed result or our own error, never anything else."""

import contextlib
import shutil
import struct

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given, settings
from hypothesis import strategies as st

from autofdo_py.binary.errors import BinaryError
from autofdo_py.binary.program import open_program
from tests.binary.builds import everything, patched, section_span, source_maps
from tests.binary.damage import REPLACEMENTS, parsed_spans


def use_everything(binary):
    with contextlib.suppress(BinaryError):
        program = open_program(binary)
        code, functions = program.code, program.functions
        code.addresses_of(np.arange(0, 1 << 16, 512, dtype=np.uint64))
        code.read_pointers(code.symbol_address("handlers.0") or 0, 3)
        assert all(isinstance(text, str) for text in code.comment_producers)
        assert all(functions.names(index) for index in range(len(functions)))
        for addresses, source in source_maps(program):
            rows, scopes = source.rows, source.scopes
            assert source.scope_at(addresses).max() < len(scopes)
            assert source.row_at(addresses).max() < len(rows)
            assert (rows.address <= rows.end).all()
            assert (rows.end[:-1] <= rows.address[1:]).all()
            assert rows.file.max(initial=0) < len(source.files)
            for index, scope in enumerate(scopes):
                assert -1 <= scope.parent < index
                assert max(scope.decl_file, scope.call_file) < len(source.files)
                assert -(2**63) <= scope.entry_address < 2**63


@pytest.mark.parametrize(
    ("flags", "victim"),
    [
        ("-gdwarf-5", "app"),
        ("-gdwarf-4", "app"),
        ("-flto", "app"),
        ("-gz", "app"),
        ("-gsplit-dwarf", "app"),
        ("-gsplit-dwarf", "sums.dwo"),
    ],
)
def test_mutated_and_cut_files(built, tmp_path, flags, victim):
    original = built(flags, "-fdebug-prefix-map=/=/absent/").parent
    shutil.copytree(original, tmp_path / "copy")
    spans, whole = parsed_spans(original / victim), (original / victim).read_bytes()
    offsets = st.sampled_from(spans).flatmap(lambda span: st.integers(span[0], span[-1]))

    @settings(max_examples=120)
    @given(st.lists(st.tuples(offsets, REPLACEMENTS), max_size=3), offsets)
    def check(edits, cut):
        damaged = bytearray(whole)
        for offset, replacement in edits:
            damaged[offset : offset + len(replacement)] = replacement
        (tmp_path / "copy" / victim).unlink()
        (tmp_path / "copy" / victim).write_bytes(damaged if edits else damaged[:cut])
        use_everything(tmp_path / "copy/app")

    check()


@pytest.mark.parametrize(
    ("attribute", "tag", "message"),
    [
        ("DW_AT_sibling", "DW_TAG_structure_type", "sibling comes before it"),
        ("DW_AT_abstract_origin", "DW_TAG_inlined_subroutine", "form a loop"),
    ],
)
def test_entry_that_refers_to_itself(built, tmp_path, attribute, tag, message):
    with built().open("rb") as file:
        entries = next(ELFFile(file).get_dwarf_info().iter_CUs()).iter_DIEs()
        entry = next(e for e in entries if e.tag == tag and attribute in e.attributes)
    field = section_span(built(), ".debug_info").start + entry.attributes[attribute].offset
    with pytest.raises(BinaryError, match=f"app: cannot read its debug information: .*{message}"):
        everything(patched(built(), tmp_path / "app", field, struct.pack("<I", entry.offset)))
