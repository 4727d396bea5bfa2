import functools

import pytest

from tests.binary.builds import build


@pytest.fixture(autouse=True)
def _private_debug_sources(monkeypatch, tmp_path):
    """Keep the user's debuginfod servers and caches out of every test."""
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)
    monkeypatch.setenv("DEBUGINFOD_CACHE_PATH", str(tmp_path / "debuginfod-cache"))
    monkeypatch.setenv("PERF_BUILDID_DIR", str(tmp_path / "perf-cache"))


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Like `build`, but once for each set of arguments, so tests must not change the result."""

    @functools.cache
    def build_once(*flags, **options):
        return build(tmp_path_factory.mktemp("dwarf"), *flags, **options)

    return build_once
