"""The report's source view: callers, inlined calls and the notes beside lines."""

import re
import shutil
from pathlib import Path

from autofdo_py.profile.model import (
    Function,
    Instance,
    SourceProfile,
)
from tests.afdo.profiles import at
from tests.report.page.browsing import MARKUP, NAMES, Page
from tests.report.profiles import (
    shared_callee,
)
from tests.support.tools import FIXTURES, autofdo, pmusim, run


def test_marks_are_explained_where_they_appear(browser, opened, tmp_path):
    page = opened(SourceProfile(), measured=shared_callee())
    assert ["~ marks" in text for text in page.texts("#source .legend")] == [True]
    assert "<=" not in page.texts("#functions .legend")[0]
    page = Page(browser, Path(shutil.copy(FIXTURES / "stored/version-1.afdo", tmp_path)))
    assert "<= marks" in page.texts("#functions .legend")[0]
    page.click(NAMES, "take")
    assert re.match("cold marks .* a blank count is unknown", page.texts("#source .legend")[0])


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


def test_the_hottest_line_is_the_warmest_and_calls_are_links(page):
    rows = zip(page.texts(".lines td:first-child"), page.all(".lines tr"), strict=True)
    colours = {count: row.value_of_css_property("background-color") for count, row in rows}
    blue = {count: float(re.findall(r"[\d.]+", colour)[2]) for count, colour in colours.items()}
    assert blue["450"] < blue["50"] < blue[""]
    page.all(".note a")[0].click()
    assert page.texts("#source h2") == [MARKUP.name]
    assert "No source" in page.texts("#source .hint")[2]
