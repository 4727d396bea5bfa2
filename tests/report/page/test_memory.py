"""The report's table of allocation sites."""

import re

import pytest
from selenium.webdriver import Keys

from autofdo_py import write_memory_profile
from tests.memprof.collecting import build, collect
from tests.report.page.browsing import NAMES, Page


def test_branches_and_memory(page):
    cells = page.texts("#branches td")
    assert cells[:5] == ["400", "75.0%", "5.0%", "box.cc:4:19", "operator< < sort"]
    assert cells[5:9] == ["~100", "~90.0%", "-", "+0"]
    page.click(NAMES, "sort")
    page.click("#branches td a", "box.cc:4:19")
    assert page.texts("#source [aria-current] .code") == ["    return a.size < b.size;"]
    assert page.texts("#memory td")[:6] == ["75.0%", "3,000", "4", "-", "2.500 s", "cold"]
    page.click("#memory th button", "Allocations")
    assert page.texts("#memory summary") == ["Box::grow(int)+1", "make()+2"]


@pytest.mark.usefixtures("live_sampling")
def test_the_memory_of_a_real_program(browser, tmp_path):
    memory = collect(build("wrapped.cc"), cold_seconds=0)[0].memory
    page = Page(browser, write_memory_profile(memory, tmp_path / "memory.afdo")[0], width=390)
    assert page.texts("#verdict strong") == ["a memory profile, and not one to build with"]
    reserved, obtained, churned = page.texts("#memory summary")
    assert re.fullmatch(r"obtain at wrapped\.cc:\d+", obtained)
    assert [row[1:4] for row in page.rows("#memory")] == [
        ["9,000", "1", "0"],
        ["500", "1", "500"],
        ["210", "21", "0"],
    ]
    for verdict in page.texts("#memory td.words"):
        assert verdict.endswith("cold") or f"{verdict} (" in "".join(page.texts(".doubt"))
    page.click("#memory th button", "Live at exit")
    assert page.texts("#memory summary") == [obtained, reserved, churned]
    page.all("#memory input")[0].send_keys("xmalloc churn", Keys.ENTER)
    assert page.texts("#memory summary") == [churned]
    stacks = page.all("#memory details")[0].text
    assert re.search(
        r"200 bytes in 20 allocations, .*\nthrough xmalloc at .*\nfrom main at", stacks
    )
    assert "10 bytes in 1 allocation, " in stacks


def test_an_unknown_verdict_is_explained(page):
    assert page.texts("#memory td.words") == ["cold", "unknown: not recorded"]
    assert "run --memprof" in page.texts(".doubt")[1]
