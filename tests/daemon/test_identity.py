import os
import shutil
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.identity import identity_of, is_code_hash, read_identity
from autofdo_py.daemon.build_ids import BuildIdFinder
from autofdo_py.daemon.stalls import StallGuard
from autofdo_py.daemon.windows import WantedBinaries
from autofdo_py.samples.counts import Module
from benchmarks.daemon import build_service
from tests.support.tools import EXAMPLE_BINARY, require_tool, run

BUILD_ID = ElfFile(EXAMPLE_BINARY).build_id


def test_a_build_id_takes_only_headers_and_notes(monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, at: sizes.append(size) or pread(fd, size, at))
    assert identity_of(EXAMPLE_BINARY) == BUILD_ID
    assert 0 < sum(sizes) < 1024


@pytest.mark.parametrize("layout", ["-Wl,-z,separate-code", "-Wl,-z,noseparate-code"])
def test_a_code_hash_follows_the_code_and_survives_stripping(tmp_path, layout):
    strip = require_tool("strip")
    a, b = (build_service(tmp_path / o, o, layout, "-Wl,--build-id=none") for o in ("-O1", "-O2"))
    run(strip, a, "-o", tmp_path / "stripped")
    assert is_code_hash(identity_of(a))
    assert identity_of(tmp_path / "stripped") == identity_of(a) != identity_of(b)


def test_what_is_no_binary_has_no_id_and_does_not_block(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "empty").touch()
    for path in (*tmp_path.iterdir(), tmp_path, tmp_path / "absent", __file__):
        assert identity_of(path) is None


@given(st.dictionaries(st.integers(6, 900), st.integers(0, 255)), st.integers(0, 20_000))
def test_damaged_headers_raise_nothing(changes, length):
    data = bytearray(EXAMPLE_BINARY.read_bytes())
    for at, value in changes.items():
        data[at] = value
    with os.fdopen(os.memfd_create("damaged"), "wb", buffering=0) as file:
        file.write(data[:length])
        assert len(read_identity(file.fileno()) or b"") <= 20


def test_a_file_is_identified_only_if_it_is_still_the_one_that_was_sampled(tmp_path):
    path = shutil.copy(EXAMPLE_BINARY, tmp_path / "app")
    status = path.stat()
    module = Module(
        str(path), None, (os.major(status.st_dev), os.minor(status.st_dev), status.st_ino, 0)
    )
    identify = BuildIdFinder(StallGuard()).identify
    assert identify([module], time.time() + 1) == {module: BUILD_ID}
    assert identify([module], status.st_ctime - 1) == {}
    path.rename(tmp_path / "old")
    os.mkfifo(path)
    assert identify([module], time.time() + 1) == {}


def test_an_item_that_stalls_is_left_out_and_not_tried_again_meanwhile():
    release, tries = threading.Event(), []

    def work(items):
        return [n for n in items if n != 2 or tries.append(n) or release.wait()]

    guard = StallGuard(0.3)
    try:
        assert guard.run(work, [1, 2, 3]) == guard.run(work, [1, 2, 3]) == [1, 3]
        assert tries == [2]
    finally:
        release.set()


def test_binaries_are_named_by_path_link_name_pattern_or_build(tmp_path):
    (tmp_path / "current").symlink_to(EXAMPLE_BINARY)
    wanted = WantedBinaries(
        [str(tmp_path / "current"), "libapp.so*", "/srv/*/server"], StallGuard()
    )
    for path in (str(EXAMPLE_BINARY), "/lib/libapp.so.1", "/srv/7/server"):
        assert wanted.includes(Module(path))
    assert wanted.includes(Module("/in/a/container", BUILD_ID))
    assert not wanted.includes(Module("/usr/bin/server", b"other"))
    assert not wanted.includes(Module("/usr/bin/server"))
