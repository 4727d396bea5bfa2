"""Running the manual's examples as they are printed."""

import os
import re
import sys
from pathlib import Path

from tests.support.tools import ROOT, run


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_script(script, folder, training=""):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "TRAINING": str(training), "VERBOSE": "1"}
    environment.pop("MAKEFLAGS", None)  # `make -s test` would hide the commands
    return run("sh", "-ec", script, cwd=folder, env=environment).stdout
