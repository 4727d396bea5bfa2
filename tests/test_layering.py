"""Imports run one way, exactly as the table in docs/architecture.md says."""

import ast
import re
from collections import defaultdict

from tests.support.tools import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
ROWS = dict(re.findall(r"^\| `(?:autofdo_py\.)?(\w+)` \|.*\|(.*)\|$", PAGE, re.MULTILINE))
PACKAGES = "autofdo_py", "perfparse", "pmu"


def layer_of(module):
    return module.removeprefix("autofdo_py.").partition(".")[0]


def imported_by(path):
    """Yield each module's name, and whether it is loaded as soon as the file is."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{alias.name}", node in tree.body) for alias in node.names)


def test_imports_follow_the_table():
    found = defaultdict(set)
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        layer = layer_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        found[layer] |= {
            layer_of(name)
            for name, at_once in imported_by(path)
            if name.split(".")[0] in PACKAGES
            and (at_once or (layer, layer_of(name)) != ("backends", "memprof"))
        } - {layer}
    del found["__init__"], found["__main__"], found["cli"]  # these may import anything
    listed = {layer: set(re.findall(r"`(.*?)`", ROWS[layer])) for layer in found}
    assert found == listed
    order = list(ROWS)
    assert all(listed[layer] <= set(order[:row]) for row, layer in enumerate(order[:-1]))


def test_the_files_that_the_page_names_exist():
    named = re.findall(r"`([\w/]+\.py)`", PAGE)
    assert len(named) > 20
    missing = [
        n for n in named if not (ROOT / n).exists() and not (ROOT / "autofdo_py" / n).exists()
    ]
    assert not missing
