"""The report, in headless Chromium."""

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from autofdo_py import write_report
from autofdo_py.profile.model import (
    BranchCounts,
    BranchSite,
    Definition,
    Function,
    Instance,
    SourceProfile,
)
from autofdo_py.report import html_report
from tests.afdo.profiles import at
from tests.report.profiles import allocations, described, many_functions, write

LESS = Function("_Zlt3BoxS_")
MARKUP = Function("</script><img src=x onerror=alert(1)><!--$data")
ODD = Function("a\u202e\udcff")
SOURCE = """\
bool operator<(Box a, Box b)
{
    puts("</script><b>&amp;");
    return a.size < b.size;
} // Boxes are ordered by their sizes alone, and so two that differ only in colour are equivalent.
"""


class Page:
    def __init__(self, browser, profile):
        self.browser, self.path = browser, profile.with_name("report.html")
        write_report(profile, self.path)
        browser.get(self.path.as_uri())

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.browser.execute_script(script, selector)

    def click(self, selector, text):
        self.all(selector)[self.texts(selector).index(text)].click()

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()
        return self.browser.switch_to.active_element.get_property("textContent")

    def widths(self):
        buttons = zip(self.texts("#frames button"), self.all("#frames button"), strict=True)
        frames = {name: button.rect["width"] for name, button in buttons}
        return {name: round(width / frames["all"], 2) for name, width in frames.items()}


@pytest.fixture
def opened(browser, tmp_path):
    yield lambda profile, **parts: Page(browser, write(tmp_path / "<i>.afdo", profile, **parts))
    assert browser.get_log("browser") == []


@pytest.fixture
def page(opened, tmp_path):
    (tmp_path / "box.cc").write_text(SOURCE)
    less = Instance(0, {at(2): 50, at(3): 450}, targets={at(3): {MARKUP.name: 450}})
    functions = {
        Function("sort"): Instance(7, {at(1): 100}, inlined={(at(1), LESS): less}),
        MARKUP: Instance(90, {at(0): 300}),
        ODD: Instance(8, {at(0): 100}),
    }
    branches = {
        BranchSite(((Function("sort"), at(1)), (LESS, at(3))), 19): BranchCounts(300, 100, 400, 20),
        BranchSite(((MARKUP, at(0)),), 0): BranchCounts(90, 10, inferred=True),
    }
    definitions = {Definition(LESS.name, str(tmp_path / "box.cc"), 1)}
    profile = SourceProfile(functions, definitions=definitions, branches=branches)
    return opened(profile, metadata=described(samples=1000), memory=allocations())


NAMES = "#functions td.name"
SHOWN_LESS, SHOWN_ODD = "operator<(Box, Box)", r"a\u{202e}\u{dcff}"


def test_names_and_source_stay_text(page):
    assert page.texts(NAMES) == [SHOWN_LESS, MARKUP.name, SHOWN_ODD, "sort"]
    assert set(SOURCE.splitlines()) < set(page.texts("#source .code"))
    assert page.texts("#title") == ["<i>.afdo"]
    assert "record 5 times as long" in page.texts("#summary .warning")[0]
    assert (page.all("img, b, i"), len(page.all("script"))) == ([], 2)


def test_the_page_can_load_nothing(page):
    script = """
        const done = arguments[0];
        document.addEventListener("securitypolicyviolation", (e) => done(e.effectiveDirective));
        new Image().src = "beside.png";
    """
    assert page.browser.execute_async_script(script) == "img-src"
    assert page.browser.get_log("browser")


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


def test_zooming(page):
    widths = page.widths()
    assert (widths["sort"], widths["operator<"], widths[SHOWN_ODD]) == (0.6, 0.5, 0.1)
    page.click("#frames button", "sort")
    assert page.widths() == {"all": 1, "sort": 1, "operator<": 0.83}
    assert page.texts("#source h2") == ["sort"]
    page.click("#frames button", "all")
    assert page.widths() == widths


def test_the_keyboard_is_enough(page):
    assert page.press(Keys.TAB * (len(page.all("nav a")) + 1)) == "all"
    assert page.press(Keys.DOWN, Keys.RIGHT, Keys.RIGHT) == SHOWN_ODD
    assert page.press(Keys.LEFT, Keys.LEFT, Keys.DOWN, Keys.ENTER) == "operator<"
    assert page.widths()["operator<"] == 1
    assert page.press(Keys.ESCAPE) == "sort"
    assert page.press(Keys.TAB * 7) == SHOWN_LESS
    page.press(Keys.DOWN, Keys.ENTER)
    assert page.texts("#source h2") == [MARKUP.name]


def test_the_hottest_line_is_the_warmest_and_calls_are_links(page):
    rows = zip(page.texts("#source td:first-child"), page.all("#source tr"), strict=True)
    colours = {count: row.value_of_css_property("background-color") for count, row in rows}
    warmth = {count: float(colour.split(",")[3][:-1]) for count, colour in colours.items()}
    assert warmth["450"] > warmth["50"] > warmth[""] == 0
    page.all("#source .call button")[0].click()
    assert page.texts("#source h2") == [MARKUP.name]
    assert "No source" in page.texts("#source .hint")[0]


def test_a_long_line_can_be_scrolled_to(page):
    pane, line = page.all("#source .scroller")[0], page.all("#source .code")[-1]
    assert pane.get_property("scrollWidth") > line.rect["width"] > pane.rect["width"]


def test_branches_and_memory(page):
    cells = page.texts("#branches td")
    assert cells[:5] == ["400", "75.0%", "5.0%", "box.cc:4:19", "operator< < sort"]
    assert cells[5:9] == ["~100", "~90.0%", "-", "+0"]
    page.click("#functions td button", "sort")
    page.click("#branches td button", "box.cc:4:19")
    assert page.texts("#source [aria-current] .code") == ["    return a.size < b.size;"]
    assert page.texts("#memory td")[:5] == ["75.0%", "3,000", "4", "2.500 s", "cold"]
    page.click("#memory th button", "Allocations")
    assert page.texts("#memory summary") == ["Box::grow(int)+1 (inlined)", "make()+2:10"]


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
    page.all(f"{NAMES} button")[0].click()
    assert "show --function" in page.texts("#source .hint")[0]
