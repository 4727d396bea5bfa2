"""The report, in headless Chromium."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from autofdo_py import write_memory_profile, write_report
from autofdo_py.profile.model import (
    OTHER_TARGETS,
    BranchCounts,
    BranchSite,
    Definition,
    Function,
    Instance,
    SourceProfile,
)
from autofdo_py.report import html_report
from tests.afdo.profiles import at
from tests.memprof.collecting import build, collect
from tests.report.profiles import (
    allocations,
    convert_example,
    described,
    many_functions,
    shared_callee,
    write,
)
from tests.support.tools import FIXTURES, ROOT, autofdo, pmusim, run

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
    def __init__(self, browser, profile, width=1400):
        self.browser, self.path = browser, profile.with_name("report.html")
        write_report(profile, self.path, source_dirs=[ROOT])
        window = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", window)
        self.open(self.path.as_uri())

    def open(self, address):
        self.browser.get("about:blank")
        self.browser.get(address)

    def rows(self, selector):
        script = """return [...document.querySelectorAll(`${arguments[0]} tbody tr`)]
            .map((row) => [...row.cells].map((cell) => cell.textContent))"""
        return self.browser.execute_script(script, selector)

    def sees(self, selector):
        """Whether the first such element is in the window, and nothing covers or clips it."""
        script = """const wanted = document.querySelector(arguments[0]);
            const { left, top, height } = wanted.getBoundingClientRect();
            return wanted.contains(document.elementFromPoint(left + 3, top + height / 2));"""
        return self.browser.execute_script(script, selector)

    def shows(self, function, line):
        """Wait for the function, with the line marked and in view."""
        marked = ".lines [aria-current] a"
        return WebDriverWait(self.browser, 60, 0.05).until(
            lambda _: self.texts(f"#source h2, {marked}") == [function, line] and self.sees(marked)
        )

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
    return lambda profile, **parts: Page(browser, write(tmp_path / "<i>.afdo", profile, **parts))


@pytest.fixture(autouse=True)
def no_errors(browser):
    yield
    assert browser.get_log("browser") == []


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return convert_example(tmp_path_factory.mktemp("example") / "tally.afdo")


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


NAMES = "#functions td.name a"
SHOWN_LESS, SHOWN_ODD = "operator<(Box, Box)", r"a\u{202e}\u{dcff}"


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


def test_marks_are_explained_where_they_appear(browser, opened, tmp_path):
    page = opened(SourceProfile(), measured=shared_callee())
    assert ["~ marks" in text for text in page.texts("#source .legend")] == [True]
    assert "<=" not in page.texts("#functions .legend")[0]
    page = Page(browser, Path(shutil.copy(FIXTURES / "stored/version-1.afdo", tmp_path)))
    assert "<= marks" in page.texts("#functions .legend")[0]
    page.click(NAMES, "take")
    assert re.match("cold marks .* a blank count is unknown", page.texts("#source .legend")[0])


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


def test_callers_have_their_shares_and_an_inlined_call_its_own_counts(opened):
    page = opened(SourceProfile(), measured=shared_callee())
    everywhere = ["1,000", "1,000", "900", "100"]
    assert page.texts(".lines tr:not(.note) td:first-child") == everywhere
    assert page.texts(".scope") == ["These counts are the sum of all 2 copies of the function."]
    assert [row[:2] for row in page.rows("#callers")] == [
        ["66.0%", "660"],
        ["20.0%", "200"],
        ["10.0%", "100"],
        ["4.0%", "40"],
    ]
    assert page.texts("#callers a") == ["direct", "pointer", "inliner"]
    page.click("#callers a", "inliner")
    assert page.shows("inliner", "+4")
    assert [row[:2] for row in page.rows("#callees")] == [["+4", "40"]]
    page.click("#callees a", "copy")
    assert page.texts(".lines tr:not(.note) td:first-child") == ["40", "40", "cold", "40"]
    assert page.texts(".note .code") == ["  ↳ branch, 40 times: 100% to +3, 0% to +2"]
    assert page.texts(".scope a") == ["inliner at +4", "Show all 2 copies"]
    page.click(".scope a", "Show all 2 copies")
    assert page.texts(".lines tr:not(.note) td:first-child") == everywhere


def test_what_was_not_seen_has_no_figures_and_what_was_probed_no_tilde(opened):
    measured, copy = shared_callee(), Function("copy", "a.c")
    guessed = {(at(2), copy): Instance(9, {at(1): 9}, is_unseen=True)}
    never = Instance(9, {at(1): 9}, calls={(at(1), copy): 0}, inlined=guessed, is_unseen=True)
    measured.functions[Function("never")] = never
    splits = measured.functions[copy].splits
    splits.update({at: n._replace(probed=960, probed_taken=96) for at, n in splits.items()})
    page = opened(SourceProfile(), measured=measured)
    assert page.rows("#branches")[0][:2] == ["~960", "10.0%"]
    assert [row[:2] for row in page.rows("#callers") if "never" in row[2]] == [["?", "?"]] * 2
    assert "? marks a call" in page.texts("#source .legend")[0]
    page.click("#callers a", "never")
    assert page.texts(".note .code") == ["  ↳ calls copy: ?", "  ↳ inlined copy: ?"]
    assert [row[3] for row in page.rows("#functions") if "never" in row[4]] == ["?"]


def test_branch_probabilities_and_values_follow_their_lines(opened):
    page = opened(SourceProfile(), measured=shared_callee())
    assert [row[1] or row[2].strip(" ↳") for row in page.rows(".lines")][1:5] == [
        "+1",
        "branch, ~1,000 times: ~90% to +2, ~10% to +3",
        "+2",
        "size: 75% 16 bytes, 25% about 4,096 bytes",
    ]


def test_namesakes_and_a_body_with_an_include_have_their_source(browser, tmp_path):
    step = "__attribute__((noipa)) int step(int n)\n{{\n    return n * {};\n}}\n"
    sources = {
        "a.c": f"static {step.format(3)}int a(int n) {{ return step(n) + 1; }}\n",
        "b.c": f"static {step.format(5)}int b(int n) {{ return step(n) + 1; }}\n",
        "c.c": step.format(7),
        "main.c": "int a(int), b(int), step(int);\nint main(void)\n{\n    volatile int sum = 0;\n\n"
        '    for (int n = 0; n < 30000; n++) {\n#include "body.inc"\n    }\n}\n',
        "body.inc": "\n" * 4 + "sum = a(n);\n" + "\n" * 20 + "sum = b(n) + step(n);\n",
    }
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    run("gcc", "-O2", "-g", *list(sources)[:-1], "-o", "app", cwd=tmp_path)
    recording = pmusim(tmp_path / "data", tmp_path / "app", options=["--period", "101"])
    autofdo("offline", recording, "-b", tmp_path / "app", "-o", tmp_path / "profile")
    page, found = Page(browser, tmp_path / "profile"), {}
    for address in [each.get_attribute("href") for each in page.all(NAMES) if each.text == "step"]:
        page.open(address)
        (caller,) = page.texts("#callers a")
        found[caller] = page.texts(".code")[2].strip()
    assert found == {"a": "return n * 3;", "b": "return n * 5;", "main": "return n * 7;"}
    page.click(NAMES, "main")
    assert "in body.inc:" in page.texts(".code")
    assert {"sum = a(n);", "sum = b(n) + step(n);"} < set(page.texts(".counted .code"))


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


def test_the_hottest_line_is_the_warmest_and_calls_are_links(page):
    rows = zip(page.texts(".lines td:first-child"), page.all(".lines tr"), strict=True)
    colours = {count: row.value_of_css_property("background-color") for count, row in rows}
    blue = {count: float(re.findall(r"[\d.]+", colour)[2]) for count, colour in colours.items()}
    assert blue["450"] < blue["50"] < blue[""]
    page.all(".note a")[0].click()
    assert page.texts("#source h2") == [MARKUP.name]
    assert "No source" in page.texts("#source .hint")[2]


def test_counts_and_line_numbers_stay_while_a_long_line_scrolls(page):
    pane, line = page.all(".lines")[0], page.all(".code")[-1]
    page.browser.execute_script(
        "arguments[0].scrollIntoView(); arguments[0].scrollLeft = 1e4", pane
    )
    assert line.rect["x"] < pane.rect["x"]
    assert line.rect["x"] + line.rect["width"] < pane.rect["x"] + pane.rect["width"]
    assert (page.sees(".counted td"), page.sees(".counted a")) == (True, True)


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
