"""Imports run one way, exactly as the table in docs/architecture.md says."""

import ast
import re
from collections import defaultdict

from tests.support.tools import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
ROWS = dict(re.findall(r"^\| `(?:autofdo_py\.)?(\w+)` \|.*\|(.*)\|$", PAGE, re.MULTILINE))
PLAIN_MODULES = {"errors", "output_files", "paths", "ratios", "tuning", "workers"}
PACKAGES = "autofdo_py", "perfparse", "pmu"


def layer_of(module):
    return module.removeprefix("autofdo_py.").partition(".")[0]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_follow_the_table():
    found = defaultdict(set)
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        layer = layer_of(".".join(path.relative_to(ROOT).with_suffix("").parts))
        ours = {layer_of(name) for name in imported_by(path) if name.split(".")[0] in PACKAGES}
        shared = set() if layer in PACKAGES else PLAIN_MODULES
        found[layer] |= ours - {layer} - shared
    del found["__init__"], found["__main__"], found["cli"]  # these may import anything
    listed = {layer: set(re.findall(r"`(.*?)`", ROWS.get(layer, ""))) for layer in found}
    assert found == listed
    assert found.keys() - PLAIN_MODULES <= ROWS.keys()
    order = list(ROWS)
    assert all(listed[layer] <= set(order[:row]) for row, layer in enumerate(order[:-1]))
