"""What is read of running processes."""

import mmap
import os
import sys

import numpy as np
import pytest

from autofdo_py.binary.elf import ElfFile
from perfparse.abi import Field
from perfparse.chunks import whole_records
from perfparse.sideband import Mmap, TaskDecoder
from pmu.mappings import describe_processes
from pmu.perf_event import EventAttr, Flag
from tests.support.tools import EXAMPLE_BINARY

ATTR = EventAttr(1, 0, 1, Field.IDENTIFIER | Field.TID | Field.TIME, Flag.SAMPLE_ID_ALL)
ELF = EXAMPLE_BINARY.read_bytes()


def own_mappings():
    data = describe_processes([2**22 + 1, os.getpid()], ATTR)  # the first is above any pid
    chunk = whole_records(np.frombuffer(data, np.uint8), "<")
    records = map(TaskDecoder("<").decode, chunk.records(np.arange(len(chunk))))
    return {os.fsdecode(each.name): each for each in records if isinstance(each, Mmap)}


def mapped(path, contents):
    path.write_bytes(contents)
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ | mmap.PROT_EXEC)


def test_a_build_id_is_the_one_that_pyelftools_reads(tmp_path):
    path = tmp_path / os.fsdecode(b"a b\n\xff")
    with mapped(path, ELF):
        found = own_mappings()
    assert found[str(path)].build_id == ElfFile(EXAMPLE_BINARY).build_id
    assert os.path.realpath(sys.executable) in found


@pytest.mark.parametrize(
    "contents",
    [b"text", ELF[:20], ELF[:100], ELF[:32] + b"\xff" * 8 + ELF[40:], ELF[:64] + b"\4\0\0\0" * 999],
    ids=["text", "cut header", "cut table", "huge offset", "nonsense"],
)
def test_an_odd_file_is_known_by_its_inode(tmp_path, contents):
    with mapped(tmp_path / "odd", contents):
        found = own_mappings()[str(tmp_path / "odd")]
    assert (found.build_id, found.inode[2]) == (None, (tmp_path / "odd").stat().st_ino)


def test_a_fifo_under_the_name_of_a_deleted_file_is_not_opened(tmp_path):
    with mapped(tmp_path / "gone", b"text"):
        (tmp_path / "gone").unlink()
        os.mkfifo(tmp_path / "gone (deleted)")
        assert own_mappings()[f"{tmp_path}/gone (deleted)"].build_id is None
