"""The manual's examples run as they are printed, and its links lead somewhere."""

import re
import shutil
import sys

import pytest

import autofdo_py
from tests.support.manual import blocks, run_script
from tests.support.tools import FIXTURES, ROOT, require_tool, run

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), FIXTURES / "README.md"])


@pytest.mark.usefixtures("live_sampling")
def test_the_api_examples(tmp_path):
    shutil.copytree(FIXTURES, tmp_path / "fixtures")
    run(sys.executable, "-c", "\n".join(blocks("api.md", "python")), cwd=tmp_path)
    assert (tmp_path / "store.counts").exists()


def test_every_public_name_is_documented():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert set(autofdo_py.__all__) <= words & set(dir(autofdo_py))
    assert all(getattr(autofdo_py, name).__doc__ for name in autofdo_py.__all__)


@pytest.fixture
def project(tmp_path, live_sampling):
    """Run a script in a folder with one C file, whose long loops give a steady timer profile."""
    shutil.copy(FIXTURES / "slower/nested-loop.c", tmp_path / "app.c")
    return lambda script: run_script(script, tmp_path, training=3000)


def test_the_make_recipe(project, tmp_path):
    (tmp_path / "Makefile").write_text(*blocks("recipes.md", "make"))
    project("make && ./app 5")
    assert b"-fprofile-use" in (tmp_path / "app").read_bytes()


def test_the_cmake_and_ci_recipes(project, tmp_path):
    require_tool("cmake")
    (tmp_path / "CMakeLists.txt").write_text(*blocks("recipes.md", "cmake"))
    build, check, *_ = blocks("recipes.md", "sh")
    project(build)
    assert b"-fprofile-use" in (tmp_path / "build/app").read_bytes()
    source = tmp_path / "app.c"
    text = source.read_text()
    source.write_text(text.replace("request", "renamed"))
    assert "request, now renamed" in project(check)
    source.write_text(re.sub(r"(?s)unsigned h = 0;.*out \+= h;", "out++;", text))
    with pytest.raises(AssertionError, match=r"autofdo-py check .* gave 1"):
        project(check)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
