"""Moving about the report: links, history, the keyboard and narrow windows."""

import re

import pytest
from selenium.webdriver import Keys

from autofdo_py.profile.model import (
    BranchCounts,
    BranchSite,
    Definition,
    Function,
    Instance,
    SourceProfile,
)
from tests.afdo.profiles import at
from tests.report.page.browsing import MARKUP, NAMES, SHOWN_LESS, SHOWN_ODD, Page


def test_sorting_and_filtering(page):
    page.click("#functions th button", "With inlined")
    assert page.texts(NAMES)[:2] == ["sort", SHOWN_LESS]
    page.click("#functions th button", "Entries")
    assert page.texts(NAMES) == [MARKUP.name, SHOWN_ODD, "sort", SHOWN_LESS]
    page.click("#functions th button", "Entries")
    assert page.texts(NAMES) == ["sort", SHOWN_ODD, MARKUP.name, SHOWN_LESS]
    assert page.texts("#functions th[aria-sort=ascending]") == ["Entries"]
    page.all("#functions input")[0].send_keys("OPERATOR<")
    assert page.texts(NAMES) == [SHOWN_LESS]


def test_names_sort_without_case_and_positions_as_numbers(opened):
    functions = {Function(name): Instance(1, {0: 5}) for name in ("beta", "Gamma", "Alpha")}
    sites = [BranchSite(((Function("beta"), at(n)),), 0) for n in (100, 9, 10)]
    profile = SourceProfile(functions, branches=dict.fromkeys(sites, BranchCounts(1, 1)))
    profile.definitions = {Definition("beta", "/gone/b.c", 1)}
    page = opened(profile)
    page.click("#functions th button", "Function")
    assert page.texts(NAMES) == ["Alpha", "beta", "Gamma"]
    page.click("#branches th button", "Position")
    assert page.texts("#branches td a") == ["b.c:10", "b.c:11", "b.c:101"]


def test_the_filter_finds_files_and_enter_opens_the_first_match(page):
    page.click(NAMES, "sort")
    page.all("#functions input")[0].send_keys("box.cc oper", Keys.ENTER)
    assert page.texts(NAMES) == page.texts("#source h2") == [SHOWN_LESS]


@pytest.mark.parametrize("clicked", ["dt", "dd"])
def test_from_the_hottest_line_to_its_callers_and_back(browser, example, clicked):
    page = Page(browser, example)
    (hottest,) = page.all("#summary dd a")
    line = re.fullmatch(r"json\.c:(\d+) in peek", hottest.text)[1]
    page.all(f"#summary {clicked} a")[0].click()
    assert page.shows("peek", line)
    shares = [float(row[0][:-1]) for row in page.rows("#callers")]
    assert (len(shares) > 3, sum(shares)) == (True, pytest.approx(100, abs=1.5))
    page.click("#callers a", "take")
    assert page.shows("take", "47")
    browser.back()
    assert page.shows("peek", line)
    browser.forward()
    assert page.shows("take", "47")


@pytest.mark.parametrize("width", [390, 1400])
def test_back_reload_and_a_copied_link_return_to_the_line(browser, example, width):
    page = Page(browser, example, width)
    page.click(NAMES, "parse_string")
    *_, call = [each for each in page.all(".note a") if each.get_property("text") == "take"]
    line = re.search(r"&at=(\d+)", call.get_attribute("href"))[1]
    browser.execute_script("arguments[0].click()", call)
    page.click(".lines a", "50")
    page.click("nav a", "Branches")
    address, scope = browser.current_url, page.texts(".scope")
    assert address.endswith(f"#function=take&line=50&in=parse_string&at={line}")
    browser.execute_script("document.querySelector('#source').scrollIntoView()")
    browser.refresh()
    assert page.shows("take", "50")
    browser.back()
    browser.back()
    assert page.shows("parse_string", line)
    page.open(address)
    assert (page.shows("take", "50"), page.texts(".scope")) == (True, scope)


def test_any_name_can_be_linked_to_and_a_missing_one_is_named(page):
    for name in SHOWN_LESS, MARKUP.name, SHOWN_ODD:
        page.open(page.all(NAMES)[page.texts(NAMES).index(name)].get_attribute("href"))
        assert (page.texts("#source h2"), page.all("#source .warning")) == ([name], [])
    page.open(f"{page.path.as_uri()}#function=<b>gone&line=x")
    assert page.texts("#source .warning") == ["This report has no function <b>gone."]


@pytest.mark.parametrize("width", [390, 900, 1400])
def test_names_and_the_chosen_function_are_in_view_at_any_width(browser, example, width):
    page = Page(browser, example, width)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    for section, name in ("Branches", "#branches td.name"), ("Functions", NAMES):
        page.click("nav a", section)
        box = page.all(name)[0].rect
        assert (page.sees(name), box["width"] > 25, box["x"] + box["width"] < width) == (True,) * 3
    page.click(NAMES, "parse_string")
    assert (page.texts("#source h2"), page.sees("#source h2")) == (["parse_string"], True)


def test_zooming(page):
    widths = page.widths()
    assert (widths["sort"], widths["operator<"], widths[SHOWN_ODD]) == (0.6, 0.5, 0.1)
    page.click("#frames button", "sort")
    assert page.widths() == {"all": 1, "sort": 1, "operator<": 0.83}
    assert page.texts("#source h2") == ["sort"]
    page.click("#frames button", "all")
    assert page.widths() == widths


def test_the_keyboard_is_enough(page):
    assert page.press(Keys.TAB * (len(page.all("nav a, #summary dd a")) + 1)) == "all"
    assert page.press(Keys.DOWN, Keys.RIGHT, Keys.RIGHT) == SHOWN_ODD
    assert page.press(Keys.LEFT, Keys.LEFT, Keys.DOWN, Keys.ENTER) == "operator<"
    assert page.widths()["operator<"] == 1
    assert page.press(Keys.ESCAPE) == "sort"
    assert page.press(Keys.TAB * 7) == SHOWN_LESS
    page.press(Keys.DOWN, Keys.ENTER)
    assert page.texts("#source h2") == [MARKUP.name]


def test_counts_and_line_numbers_stay_while_a_long_line_scrolls(page):
    pane, line = page.all(".lines")[0], page.all(".code")[-1]
    page.browser.execute_script(
        "arguments[0].scrollIntoView(); arguments[0].scrollLeft = 1e4", pane
    )
    assert line.rect["x"] < pane.rect["x"]
    assert line.rect["x"] + line.rect["width"] < pane.rect["x"] + pane.rect["width"]
    assert (page.sees(".counted td"), page.sees(".counted a")) == (True, True)
