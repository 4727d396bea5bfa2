"""A report in headless Chromium, and the awkward names that it is tried with."""

from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from autofdo_py import write_report
from autofdo_py.profile.model import (
    Function,
)
from tests.support.tools import ROOT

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
NAMES = "#functions td.name a"
SHOWN_LESS, SHOWN_ODD = "operator<(Box, Box)", r"a\u{202e}\u{dcff}"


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
