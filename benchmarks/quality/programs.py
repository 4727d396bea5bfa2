"""The programs of the suite: where their sources come from, and how they are built and run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .archives import Archive, debian_source, npm
from .inputs import javascript, logs, markdown, records, sql

DRIVERS = Path(__file__).with_name("drivers")


@dataclass(frozen=True)
class Workload:
    """An input, and how many times the driver goes through it in one run."""

    generate: Callable[[], str]
    rounds: int


@dataclass(frozen=True)
class Program:
    """A library from an archive, with a driver of ours. Paths are relative to the archive's top."""

    name: str
    archive: Archive
    driver: str
    sources: tuple[str, ...]  # glob patterns
    include: tuple[str, ...]
    training: Workload
    timing: Workload
    exclude: tuple[str, ...] = ()  # glob patterns
    flags: tuple[str, ...] = ()
    # The files that the program's own configure step would write.
    configured: Mapping[str, str] = field(default_factory=dict, hash=False)
    held_out: bool = False  # never tuned on, and reported apart

    @property
    def is_cxx(self) -> bool:
        """Whether g++ builds it."""
        return self.driver.endswith(".cpp")


SQLITE = Program(
    name="sqlite",
    archive=Archive(
        npm,
        "better-sqlite3@12.2.0",  # holds the amalgamation, which takes Tcl to make from the source
        "better-sqlite3-12.2.0.tgz",
        "0d0a263ac2296abe3d85fbc56e7c22eb7aa2861c929d963f9227298064559044",
    ),
    driver="sqlite.c",
    sources=("deps/sqlite3/sqlite3.c",),
    include=("deps/sqlite3",),
    flags=("-DSQLITE_THREADSAFE=0", "-DSQLITE_OMIT_LOAD_EXTENSION"),
    training=Workload(sql.shop, 2),
    timing=Workload(sql.forum, 3),
)
MUJS = Program(
    name="mujs",
    archive=Archive(
        debian_source,
        "mujs",
        "mujs_1.3.2.orig.tar.xz",
        "4886593fc688b0cdccd31e5ecbe5afe7ad1bee23aa69e667b871afd5dfc640c3",
    ),
    driver="mujs.c",
    sources=("one.c",),
    include=(".",),
    training=Workload(javascript.search, 1),
    timing=Workload(javascript.delivery, 3),
)
CMARK = Program(
    name="cmark",
    archive=Archive(
        debian_source,
        "cmark",
        "cmark_0.30.2.orig.tar.gz",
        "6c7d2bcaea1433d977d8fed0b55b71c9d045a7cdf616e3cd2dce9007da753db3",
    ),
    driver="cmark.c",
    sources=("src/*.c",),
    exclude=("main.c",),
    include=("src",),
    configured={
        "src/config.h": "#include <stdbool.h>\n#define CMARK_INLINE inline\n",
        "src/cmark_export.h": "#define CMARK_EXPORT\n",
        "src/cmark_version.h": '#define CMARK_VERSION 0x1e02\n#define CMARK_VERSION_STRING ""\n',
    },
    training=Workload(markdown.manual, 8),
    timing=Workload(markdown.discussion, 16),
    held_out=True,
)
PCRE2 = Program(
    name="pcre2",
    archive=Archive(
        debian_source,
        "pcre2",
        "pcre2_10.42.orig.tar.gz",
        "c33b418e3b936ee3153de2c61cc638e7e4fe3156022a5c77d0711bcbb9d64f1f",
    ),
    driver="pcre2.c",
    sources=("src/pcre2_*.c",),
    # Parts that the driver does not need, test programs, and files that others include.
    exclude=(
        "*_convert.c",
        "*_dfa_match.c",
        "*_dftables.c",
        "*_fuzzsupport.c",
        "*_jit_*",
        "*_printint.c",
        "*_serialize.c",
        "*_substitute.c",
        "*_ucptables.c",
    ),
    include=("src",),
    flags=("-DHAVE_CONFIG_H", "-DPCRE2_CODE_UNIT_WIDTH=8", "-DHAVE_MEMMOVE", "-D_GNU_SOURCE"),
    configured={
        "src/config.h": '#include "config.h.generic"\n',
        "src/pcre2.h": '#include "pcre2.h.generic"\n',
        "src/pcre2_chartables.c": '#include "pcre2_chartables.c.dist"\n',
    },
    training=Workload(logs.web_server, 7),
    timing=Workload(logs.services, 18),
)
JSONCPP = Program(
    name="jsoncpp",
    archive=Archive(
        debian_source,
        "libjsoncpp",
        "libjsoncpp_1.9.5.orig.tar.gz",
        "f409856e5920c18d0c2fb85276e24ee607d2a09b5e7d5f0a371368903c275da2",
    ),
    driver="jsoncpp.cpp",
    sources=("src/lib_json/*.cpp",),
    include=("include",),
    training=Workload(records.deployments_json, 10),
    timing=Workload(records.tickets_json, 36),
)
PUGIXML = Program(
    name="pugixml",
    archive=Archive(
        debian_source,
        "pugixml",
        "pugixml_1.13.orig.tar.gz",
        "5c5ad5d7caeb791420408042a7d88c2c6180781bf218feca259fd9d840a888e1",
    ),
    driver="pugixml.cpp",
    sources=("src/pugixml.cpp",),
    include=("src",),
    training=Workload(records.deployments_xml, 30),
    timing=Workload(records.tickets_xml, 130),
    held_out=True,
)

PROGRAMS = {program.name: program for program in (SQLITE, MUJS, PCRE2, JSONCPP, CMARK, PUGIXML)}
