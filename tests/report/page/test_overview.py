"""The report as a whole: its verdict, its limits, and that names stay text."""

import re
from dataclasses import replace

import pytest

from autofdo_py.profile.model import (
    OTHER_TARGETS,
    Function,
    Instance,
    SourceProfile,
)
from autofdo_py.report import html_report
from tests.afdo.profiles import at
from tests.report.page.browsing import MARKUP, NAMES, SHOWN_LESS, SHOWN_ODD, SOURCE, Page
from tests.report.profiles import (
    allocations,
    described,
    many_functions,
    shared_callee,
    write,
)


def test_names_and_source_stay_text(page):
    assert page.texts(NAMES) == [SHOWN_LESS, MARKUP.name, SHOWN_ODD, "sort"]
    assert set(SOURCE.splitlines()) < set(page.texts("#source .code"))
    assert page.texts("#title") == ["<i>.afdo"]
    assert (page.all("img, b, i"), len(page.all("script"))) == ([], 2)


def test_the_page_can_load_nothing(page):
    script = """
        const done = arguments[0];
        document.addEventListener("securitypolicyviolation", (e) => done(e.effectiveDirective));
        new Image().src = "beside.png";
    """
    assert page.browser.execute_async_script(script) == "img-src"
    assert page.browser.get_log("browser")


@pytest.mark.parametrize(
    ("samples", "advice", "reason"),
    [
        (5000, "good to build with", "it has 5,000 samples, and 5,000 are enough"),
        (1000, "usable, but a better profile may gain more", "record 5 times as long"),
        (10, "do not build with it", "mostly chance"),
    ],
)
def test_the_verdict_is_at_the_top(opened, samples, advice, reason):
    page = opened(shared_callee(), metadata=described(samples=samples))
    assert (page.texts("#verdict strong"), page.sees("#verdict")) == ([advice], True)
    assert reason in page.texts("#verdict li")[0]


@pytest.mark.parametrize(
    ("unit", "words"), [("executions", "say how often"), ("ns", "are relative")]
)
def test_the_page_says_what_its_counts_are(opened, unit, words):
    metadata = replace(described(samples=200), unit=unit)
    page = opened(SourceProfile(), measured=shared_callee(), metadata=metadata)
    assert page.texts("#functions .legend")[0].startswith(f"Counts {words}")
    assert re.fullmatch(r"All counts are estimates[^.]*\.", *page.texts("#doubts"))
    page.click(NAMES, "pointer")
    assert "has roughly 10 samples" in page.texts("#doubts")[0]


def test_long_names_keep_what_tells_them_apart(browser, tmp_path):
    long, short = Function("md_process_verbatim_block_contents"), Function("callee")
    callee = Instance(9, {at(1): 6_000_000_000}, targets={at(1): {OTHER_TARGETS: 6_000_000}})
    caller = Instance(1, {at(1): 9}, inlined={(at(1), short): callee})
    rest = Instance(1, {at(1): 80_000_000_000})
    measured = SourceProfile({long: caller, Function("rest"): rest})
    page = Page(browser, write(tmp_path / "p", SourceProfile(), measured=measured), width=1440)
    page.click(NAMES, "callee")
    assert page.texts("#callees td.words") == ["another binary, or an unknown target"]
    script = """const frame = document.querySelector(`#frames [aria-label$=${arguments[0]}]`);
        const name = frame.querySelector(".scoped > :last-child"), text = new Range();
        text.selectNodeContents(name);
        const [whole, shown] = [text, name].map((each) => each.getBoundingClientRect());
        return [whole.left < shown.left - 1, whole.right > shown.right + 1,
            document.querySelector("#callers a").offsetHeight < 25];"""
    start_is_cut, end_is_cut, is_on_one_line = browser.execute_script(script, long.name)
    assert (start_is_cut, end_is_cut, is_on_one_line) == (True, False, True)


@pytest.mark.parametrize(("memory", "sections"), [(None, []), (allocations(), ["Memory"])])
def test_only_sections_with_something_in_them_are_shown(opened, memory, sections):
    page = opened(SourceProfile(), memory=memory)
    assert page.texts("nav a") == page.texts("section:not([hidden]) h2") == sections


def test_dark_and_light(page):
    def brightness(scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        colours = map(page.all("body")[0].value_of_css_property, ["color", "background-color"])
        return [int(colour.split(",")[1]) > 128 for colour in colours]

    assert (brightness("dark"), brightness("light")) == ([True, False], [False, True])


def test_a_large_profile_is_cut_and_says_so(opened):
    page = opened(many_functions(html_report.MAX_FUNCTIONS + 2000, lines=6))
    hints = page.texts(".hint")
    assert "Only the top 10,000 of 12,000 functions are kept." in hints
    assert "Only the top 5,000 of 12,000 branches are kept." in hints
    assert "Only the 20,000 widest frames are kept." in hints
    assert page.path.stat().st_size < 5_000_000
    assert len(page.all("#frames button")) < 1000
    page.all("#functions .more")[0].click()
    assert len(page.texts(NAMES)) == 400
    page.click("#functions th button", "Share")
    page.all(NAMES)[0].click()
    assert "show --function" in page.texts("#source .hint")[0]
