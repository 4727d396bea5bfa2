"""A tiny program for the quality benchmark, in an archive made here."""

import hashlib
import shutil
import tarfile

import pytest

from benchmarks.quality import building
from benchmarks.quality.archives import Archive
from benchmarks.quality.programs import DRIVERS, Program, Workload
from benchmarks.quality.workbench import Workbench

DRIVER = """#include "driver.h"
int weigh(int);
static void work(const char *text, size_t size) { digest_number(weigh(text[size - 1])); }
"""
CONFIGURE = r"""#!/bin/sh
mkdir lib
cat > Makefile <<END
libtiny.a:
\$(CC) \$(CFLAGS) -c ${0%/*}/weigh.c -o lib/weigh.o
\$(CC) \$(CFLAGS) -c ${0%/*}/weigh.c -o tool.o -Dweigh=main
ar rc \$@ lib/weigh.o
END
sed -i '2,$s/^/\t/' Makefile
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    shutil.copy(DRIVERS / "driver.h", tmp_path)
    (tmp_path / "tiny.c").write_text(DRIVER)
    monkeypatch.setattr(building, "DRIVERS", tmp_path)
    (tmp_path / "weigh.c").write_text("int weigh(int c) { return c > 'a' ? c + WEIGHT : 0; }")
    (tmp_path / "configure").write_text(CONFIGURE)
    (tmp_path / "configure").chmod(0o755)
    tarball = tmp_path / "tiny.tar"
    with tarfile.open(tarball, "w") as tar:
        tar.add(tmp_path / "weigh.c", "tiny/weigh.c")
        tar.add(tmp_path / "configure", "tiny/configure")
    sha256 = hashlib.sha256(tarball.read_bytes()).hexdigest()
    archive = Archive(shutil.copy, str(tarball), tarball.name, sha256)
    workload = Workload(lambda: "input", 2)
    return Program(
        "tiny", archive, "tiny.c", ("weigh.c",), (), workload, workload, flags=("-DWEIGHT=1",)
    )


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path / "cache")
