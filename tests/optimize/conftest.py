import os
import shutil

import pytest

from autofdo_py.backends.build_flags import gcc_release
from autofdo_py.backends.gcda import GCDA_RELEASES
from tests.support.tools import (
    FIXTURES,
    require_tool,
    unavailable,
)

MAKEFILE = """
app: tasks.o spin.o ; $(CC) -pthread $^ -o $@
split: tasks.o libspin.so ; $(CC) -pthread tasks.o ./libspin.so -o $@
libspin.so: spin.c ; $(CC) $(CFLAGS) -shared -fPIC $< -o $@.1 && ln -sf $@.1 $@
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, live_sampling):
    require_tool("make")
    for name in ("tasks.c", "spin.c", "spin.h"):
        shutil.copy(FIXTURES / "programs" / name, tmp_path)
    (tmp_path / "Makefile").write_text(MAKEFILE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", require_tool("gcc"))
    for name in ("CFLAGS", "CXXFLAGS", "MAKEFLAGS"):
        monkeypatch.delenv(name, raising=False)
    # The gcda route takes seconds and needs the cache, so only the tests that ask for it have it.
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    return tmp_path


@pytest.fixture
def both_routes(project, monkeypatch):
    if gcc_release(os.environ["CC"]) not in GCDA_RELEASES:
        unavailable("the default GCC has no gcda route")
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))
