import os
import stat

import pytest

from autofdo_py import export_memory_profile
from autofdo_py.output_files import OutputError, check_writable, replace_files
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
