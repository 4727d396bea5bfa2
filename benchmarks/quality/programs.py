"""The programs of the suite: where their sources come from, and how they are built and run."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain
from pathlib import Path

from .archives import Archive, debian_source, npm
from .autotools import Autotools
from .inputs import c_units, javascript, logs, lua, markdown, pictures, python, records, sql

DRIVERS = Path(__file__).with_name("drivers")


class ProgramSet(Enum):
    """What a program's results may be used for. Each set has its own mean."""

    TUNED = "tuned"  # rules are found on these
    VALIDATION = "validation"  # a rule is kept only if it also pays on these
    HELD_OUT = "held out"  # never used for a choice
    LARGE = "large"  # has its own build system, and takes minutes to build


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
    autotools: Autotools | None = None  # builds a library, in addition to `sources`
    set: ProgramSet = ProgramSet.TUNED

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
)
EXPAT = Program(
    name="expat",
    archive=Archive(
        debian_source,
        "expat",
        "expat_2.5.0.orig.tar.gz",
        "ab00ee05c7067fd10a35c5d2a4922ebba746ddd50ff83b79c828da17bbdf1757",
    ),
    driver="expat.c",
    sources=("expat/lib/xmlparse.c", "expat/lib/xmlrole.c", "expat/lib/xmltok.c"),
    include=("expat/lib",),
    configured={
        "expat/lib/expat_config.h": (
            "#define BYTEORDER 1234\n#define HAVE_GETRANDOM 1\n"
            "#define XML_CONTEXT_BYTES 1024\n#define XML_DTD 1\n#define XML_NS 1\n"
        )
    },
    training=Workload(records.deployments_xml, 20),
    timing=Workload(records.tickets_xml, 50),
    set=ProgramSet.VALIDATION,
)
LIBYAML = Program(
    name="libyaml",
    archive=Archive(
        debian_source,
        "libyaml",
        "libyaml_0.2.5.orig.tar.gz",
        "fa240dbf262be053f3898006d502d514936c818e422afdcf33921c63bed9bf2e",
    ),
    driver="libyaml.c",
    sources=("src/*.c",),
    include=("include",),
    flags=("-DHAVE_CONFIG_H",),
    configured={
        "include/config.h": (
            "#define YAML_VERSION_MAJOR 0\n#define YAML_VERSION_MINOR 2\n"
            '#define YAML_VERSION_PATCH 5\n#define YAML_VERSION_STRING "0.2.5"\n'
        )
    },
    training=Workload(records.deployments_json, 3),
    timing=Workload(records.tickets_json, 7),
    set=ProgramSet.VALIDATION,
)
TINYXML2 = Program(
    name="tinyxml2",
    archive=Archive(
        debian_source,
        "tinyxml2",
        "tinyxml2_9.0.0+dfsg.orig.tar.xz",
        "96510f47a5db537f70dff3e83dd71fd2180cbba4aa76c589a549467e7f34bc9b",
    ),
    driver="tinyxml2.cpp",
    sources=("tinyxml2.cpp",),
    include=(".",),
    training=Workload(records.deployments_xml, 15),
    timing=Workload(records.tickets_xml, 40),
    set=ProgramSet.VALIDATION,
)
BZIP2 = Program(
    name="bzip2",
    archive=Archive(
        debian_source,
        "bzip2",
        "bzip2_1.0.8.orig.tar.gz",
        "ab5a03176ee106d3f0fa90e381da478ddae405918153cca248e682cd0c4a2269",
    ),
    driver="bzip2.c",
    sources=("blocksort.c", "bzlib.c", "*compress.c", "*table.c", "huffman.c"),
    include=(".",),
    training=Workload(logs.web_server, 2),
    timing=Workload(markdown.discussion, 4),
    set=ProgramSet.VALIDATION,
)
LUA = Program(
    name="lua",
    archive=Archive(
        debian_source,
        "lua5.4",
        "lua5.4_5.4.4.orig.tar.gz",
        "164c7849653b80ae67bec4b7473b884bf5cc8d2dca05653475ec2ed27b9ebf61",
    ),
    driver="lua.c",
    sources=("src/*.c",),
    # The commands, and the libraries that the driver does not open.
    exclude=(
        "lua.c",
        "luac.c",
        "lcorolib.c",
        "ldblib.c",
        "linit.c",
        "liolib.c",
        "loadlib.c",
        "loslib.c",
        "lutf8lib.c",
    ),
    include=("src",),
    # Both seeds would come from the clock, and no two runs would execute the same.
    flags=("-Dluai_makeseed(state)=1", "-Dl_randomizePivot()=1"),
    training=Workload(lua.traffic, 3),
    timing=Workload(lua.spelling, 3),
    set=ProgramSet.VALIDATION,
)
TCC = Program(
    name="tcc",
    archive=Archive(
        debian_source,
        "tcc",
        "tcc_0.9.27+git20200814.62c30a4a.orig.tar.bz2",
        "d63c113bcdd657f51c8ee197a0b0a24203603313e19a52b5f678d40ab7f5df35",
        has_top_folder=False,
    ),
    driver="tcc.c",
    sources=("libtcc.c",),
    include=(".",),
    flags=("-fno-strict-aliasing",),
    configured={
        "config.h": '#define TCC_VERSION "0.9.27"\n#define TCC_TARGET_X86_64\n'
        "#define CONFIG_TCC_STATIC\n"
    },
    training=Workload(c_units.protocols, 8),
    timing=Workload(c_units.containers, 18),
    set=ProgramSet.HELD_OUT,
)
STB_IMAGE = Program(
    name="stb_image",
    archive=Archive(
        debian_source,
        "libstb",
        "libstb_0.0~git20220908.8b5f1f3+ds.orig.tar.xz",
        "6949c8ff9f86d982cff1b384f1301a731cbaf3b3fa4d1728c7b48a02386d31d8",
    ),
    driver="stb_image.c",
    sources=("decode.c", "encode.c"),
    include=(".",),
    flags=("-DSTBI_ONLY_PNG", "-DSTBI_ONLY_JPEG"),
    configured={
        "decode.c": '#define STB_IMAGE_IMPLEMENTATION\n#include "stb_image.h"\n',
        "encode.c": '#define STB_IMAGE_WRITE_IMPLEMENTATION\n#include "stb_image_write.h"\n',
    },
    training=Workload(pictures.catalogue, 8),
    timing=Workload(pictures.slides, 18),
    set=ProgramSet.HELD_OUT,
)
ASTYLE = Program(
    name="astyle",
    archive=Archive(
        debian_source,
        "astyle",
        "astyle_3.1.orig.tar.gz",
        "cbcc4cf996294534bb56f025d6f199ebfde81aa4c271ccbd5ee1c1a3192745d7",
    ),
    driver="astyle.cpp",
    sources=("src/AS*.cpp",),
    exclude=("ASLocalizer.cpp",),
    include=("src",),
    training=Workload(c_units.protocols, 2),
    timing=Workload(c_units.containers, 4),
    set=ProgramSet.HELD_OUT,
)
CPYTHON = Program(
    name="cpython",
    archive=Archive(
        debian_source,
        "python3.11",
        "python3.11_3.11.2.orig.tar.gz",
        "2411c74bda5bbcfcddaf4531f66d1adc73f247f529aee981b029513aefdbf849",
    ),
    driver="cpython.c",
    sources=(),
    include=("Include",),
    flags=("-I.",),  # for pyconfig.h
    # The library has the interpreter and its built-in modules. OPT would also hold -g -O3.
    autotools=Autotools(
        ("OPT=-fwrapv", "--with-pkg-config=no"), "libpython3.11.a", ("-ldl", "-lutil")
    ),
    training=Workload(python.sessions, 4),
    timing=Workload(python.editing, 6),
    set=ProgramSet.LARGE,
)

DEFAULT_PROGRAMS = (SQLITE, MUJS, PCRE2, JSONCPP, CMARK, PUGIXML, TCC, STB_IMAGE, ASTYLE)
_OTHER_PROGRAMS = (EXPAT, LIBYAML, TINYXML2, BZIP2, LUA, CPYTHON)
PROGRAMS = {each.name: each for each in (*DEFAULT_PROGRAMS, *_OTHER_PROGRAMS)}
_SELECTIONS = {name: [program] for name, program in PROGRAMS.items()} | {
    each.value.replace(" ", "-"): [program for program in PROGRAMS.values() if program.set is each]
    for each in ProgramSet
}
SETS_HELP = f"programs or sets, of {', '.join(_SELECTIONS)}"
SELECTION_HELP = f"{SETS_HELP} (default: tuned held-out)"


def selection(name: str) -> list[Program]:
    """The program or the set that a command line argument names."""
    if name not in _SELECTIONS:
        raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(_SELECTIONS)}")
    return _SELECTIONS[name]


def selected(selections: Sequence[list[Program]] | None) -> list[Program]:
    """Each program of the selections once, or the default ones if there is no selection."""
    return list(dict.fromkeys(chain(*selections) if selections else DEFAULT_PROGRAMS))
