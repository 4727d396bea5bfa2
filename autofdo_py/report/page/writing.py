"""Putting the page's parts together in one file."""

import base64
import hashlib
import json
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from autofdo_py.backends.afdo.profile_file import read_profile
from autofdo_py.report.functions import Breakdown
from autofdo_py.report.page.data import page_data
from autofdo_py.report.sources import SourceFinder
from autofdo_py.support.output_files import REPORT, check_writable, replace_files
from autofdo_py.support.paths import StrPath

_SCRIPTS = "elements.js", "table.js", "flame.js", "source.js", "main.js"


def write_report(
    profile: StrPath, output: StrPath = "report.html", *, source_dirs: Iterable[StrPath] = ()
) -> int:
    """Write a profile's report, and return the number of functions whose source text it holds.

    `source_dirs` are searched before the paths that the profile gives.
    """
    check_writable(Path(output), REPORT)
    finder = SourceFinder(source_dirs)
    data = page_data(Path(profile).name, Breakdown(read_profile(profile)), finder)
    replace_files({Path(output): _page(data).encode()}, REPORT)
    return sum(not listing["problem"] for listing in data["listings"].values())


def _page(data: dict[str, Any]) -> str:
    style, script = _part("style.css"), "\n".join(['"use strict";', *map(_part, _SCRIPTS)])
    return Template(_part("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        # Without a "<", no name can end the element that holds this.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _part(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
