import fcntl
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from autofdo_py import (
    RecordingCounts,
    export_memory_profile,
    merge_profiles,
    read_profile,
    write_counts,
)
from autofdo_py.support.output_files import OutputError, check_writable, replace_files
from tests.support.tools import EXAMPLE_BINARY, EXAMPLE_RECORDING, FIXTURES, OLD_PROFILE, autofdo


def test_a_replaced_file_keeps_its_permissions_and_its_link(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_bytes(OLD_PROFILE)
    real.chmod(0o600)
    link.symlink_to(real)
    replace_files({link: b"new"})
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (b"new", 0o600)
    assert link.is_symlink()
    assert sorted(tmp_path.iterdir()) == [link, real]


@pytest.fixture
def anothers(tmp_path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    (path := tmp_path / "profile").write_bytes(OLD_PROFILE)
    os.chown(path, 1234, 5678)
    path.chmod(0o6764)
    return path


def access(path):
    return path.stat().st_uid, path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)


def test_a_replaced_file_keeps_its_owner_and_group(anothers):
    replace_files({anothers: b"new"})
    assert access(anothers) == (1234, 5678, 0o6764)


def test_an_owner_and_a_group_that_stand_in_gain_nothing(anothers, monkeypatch):
    monkeypatch.setattr(os, "fchown", Mock(side_effect=PermissionError))
    replace_files({anothers: b"new"})
    assert access(anothers) == (0, os.getegid(), 0o744)


def test_a_replaced_file_keeps_its_extended_attributes(tmp_path):
    (path := tmp_path / "profile").touch()
    try:
        os.setxattr(path, "user.origin", b"nightly")
    except OSError:
        pytest.skip("this file system has no extended attributes")
    replace_files({path: b"new"})
    assert os.getxattr(path, "user.origin") == b"nightly"


def test_counts_are_private_whatever_the_umask_which_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "umask", Mock(side_effect=AssertionError))
    write_counts(RecordingCounts(), tmp_path / "counts")
    assert access(tmp_path / "counts")[2] == 0o600


def test_concurrent_merges_into_one_profile_lose_nothing(tmp_path):
    (part := tmp_path / "part").write_bytes(OLD_PROFILE)
    (total := tmp_path / "total").write_bytes(OLD_PROFILE)
    merge_profiles([part] * 9, tmp_path / "expected")
    with total.open() as file, ThreadPoolExecutor(4) as pool:
        fcntl.flock(file, fcntl.LOCK_EX)  # as a script that does its own locking would
        list(pool.map(lambda _: merge_profiles([total, part], total), range(8)))
    assert read_profile(total).profile == read_profile(tmp_path / "expected").profile


def test_no_file_is_replaced_unless_all_can_be(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_bytes(OLD_PROFILE)
    second.mkdir()
    with pytest.raises(OutputError, match="second: Is a directory"):
        replace_files({first: b"new", second: b"new"})
    assert first.read_bytes() == OLD_PROFILE
    assert sorted(tmp_path.iterdir()) == [first, second]


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        replace_files({path: b"new"})
        assert reader.read() == b"new"
    assert path.is_fifo()


def test_a_write_protected_file_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "profile").touch(0o444)
    if os.geteuid() == 0:
        monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(OutputError, match="Permission denied"):
        check_writable(path)


def test_checking_leaves_nothing_behind(tmp_path):
    check_writable(tmp_path / "profile")
    check_writable(tmp_path / "new", as_folder=True)
    check_writable(tmp_path, as_folder=True)
    assert not list(tmp_path.iterdir())


def test_an_llvm_profile_is_replaced_only_by_another(tmp_path):
    path = tmp_path / "app.profdata"
    for _ in range(2):
        export_memory_profile(FIXTURES / "stored/version-1.afdo", path)
    exported = path.read_bytes()
    arguments = EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY, "--memprof", path, "-o", path
    assert "is not an AutoFDO profile" in autofdo("offline", *arguments, check=False).stderr
    assert path.read_bytes() == exported
