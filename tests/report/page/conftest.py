import os

import pytest
from selenium import webdriver

from autofdo_py.profile.model import (
    BranchCounts,
    BranchSite,
    Definition,
    Function,
    Instance,
    SourceProfile,
)
from tests.afdo.profiles import at
from tests.report.page.browsing import LESS, MARKUP, ODD, SOURCE, Page
from tests.report.profiles import (
    allocations,
    convert_example,
    described,
    write,
)
from tests.support.tools import require_tool

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1400,1200"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = require_tool("chromium", "chromium-browser")
    for flag in _FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.add_argument(f"--user-data-dir={tmp_path_factory.mktemp('chromium')}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(require_tool("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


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
