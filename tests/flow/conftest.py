import functools
from types import SimpleNamespace

import pytest

from tests.support.tools import pmusim, require_tool
from tests.support.truth import Truth


@pytest.fixture(scope="session")
def traced(compiled, tmp_path_factory):
    """A program from fixtures/programs with a simulated recording and its exact counts."""

    @functools.cache
    def trace(source, *flags, aarch64=False, period=1009, seed=1):
        driver = "g++" if source.endswith(".cc") else "gcc"
        compiler = require_tool(f"aarch64-linux-gnu-{driver}") if aarch64 else None
        binary = compiled(source, *flags, compiler=compiler)
        folder = tmp_path_factory.mktemp("traced")
        options = "--period", period, "--seed", seed, "--truth", folder / "truth"
        recording = pmusim(folder / "data", binary, options=options, aarch64=aarch64)
        return SimpleNamespace(
            binary=binary, recording=recording, truth=Truth.read(folder / "truth")
        )

    return trace
