import pytest

from autofdo_py import write_report
from autofdo_py.backends.afdo.format import MAX_INLINE_DEPTH
from autofdo_py.cli import main
from autofdo_py.profile.model import Function, Instance, SourceProfile
from tests.report.profiles import convert_example, write
from tests.support.tools import ROOT, autofdo


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return convert_example(tmp_path_factory.mktemp("example") / "tally.afdo", "--branches")


def test_the_same_profile_gives_the_same_page(example, tmp_path):
    done = autofdo("report", example, "--source-dir", ROOT, cwd=tmp_path)
    assert "wrote report.html, which holds the source text of 22 functions" in done.stderr
    first = (tmp_path / "report.html").read_bytes()
    assert b"static int peek(Parser *p)" in first
    assert write_report(example, tmp_path / "report.html", source_dirs=[ROOT]) == 22
    assert (tmp_path / "report.html").read_bytes() == first


@pytest.mark.parametrize("output", ["profile.html", "other.afdo", "notes"])
def test_no_other_kind_of_file_is_replaced(example, tmp_path, capsys, output):
    contents = dict.fromkeys(["profile.html", "other.afdo"], example.read_bytes())
    contents["notes"] = b"to do\n"
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    assert main(["report", str(tmp_path / "profile.html"), "-o", str(tmp_path / output)]) == 1
    assert "choose another name" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_the_deepest_inlining_that_can_be_read_is_drawn(tmp_path):
    body = Instance(0, {0: 5})
    for _ in range(MAX_INLINE_DEPTH):
        body = Instance(0, {0: 5}, inlined={(0, Function("f")): body})
    profile = write(tmp_path / "deep", SourceProfile({Function("f"): body}))
    write_report(profile, tmp_path / "report.html")
    assert f'"total":{5 * (MAX_INLINE_DEPTH + 1)},' in (tmp_path / "report.html").read_text()


def test_a_bad_profile_leaves_the_old_report(example, tmp_path, capsys):
    (tmp_path / "cut").write_bytes(example.read_bytes()[:-9])
    write_report(example, tmp_path / "report.html")
    old = (tmp_path / "report.html").read_text()
    assert main(["report", str(tmp_path / "cut"), "-o", str(tmp_path / "report.html")]) == 1
    assert "damaged" in capsys.readouterr().err
    assert (tmp_path / "report.html").read_text() == old
