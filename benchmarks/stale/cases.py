"""Pairs of versions of a program: the one that is profiled, and the one that is then built."""

import functools
import random
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from autofdo_py import read_profile
from autofdo_py.profile.stale.fingerprints import measured_fingerprints, plain_name
from benchmarks.quality import building
from benchmarks.quality.archives import Archive, debian_source
from benchmarks.quality.programs import PROGRAMS, Program
from benchmarks.quality.workbench import Workbench

COMMENTED_SHARE = 0.25
"""Of all lines, those before which comments or blank lines are put."""
RENAMED = 10
"""The number of the hottest functions that get another name."""

_TOKEN = re.compile(r""" "(?:[^"\\\n]|\\.)*" | '"' | \w+ """, re.VERBOSE)  # strings stay whole
_bullseye = functools.partial(debian_source, suite="bullseye")
_trixie = functools.partial(debian_source, suite="trixie")


@dataclass(frozen=True)
class Case:
    """The programs have one name, and so share their folder in the cache."""

    title: str
    old: Program
    new: Program


def _other_release(name: str, archive: Archive) -> Program:
    return replace(PROGRAMS[name], archive=archive)


RELEASES = {
    "lua": Case(
        "lua 5.4.2 to 5.4.4",  # November 2020 to January 2022
        _other_release(
            "lua",
            Archive(
                _bullseye,
                "lua5.4",
                "lua5.4_5.4.2.orig.tar.gz",
                "11570d97e9d7303c0a59567ed1ac7c648340cd0db10d5fd594c09223ef2f524f",
            ),
        ),
        PROGRAMS["lua"],
    ),
    "mujs": Case(
        "mujs 1.3.2 to 1.3.6",  # over two years; Debian has no release between
        PROGRAMS["mujs"],
        _other_release(
            "mujs",
            Archive(
                _trixie,
                "mujs",
                "mujs_1.3.6.orig.tar.xz",
                "d52501cd9539e37ef95e8494323da25c7d10d3738cd95757cf71d248447dafa9",
            ),
        ),
    ),
    "pugixml": Case(
        "pugixml 1.13 to 1.14",  # October 2022 to September 2023
        PROGRAMS["pugixml"],
        _other_release(
            "pugixml",
            Archive(
                _trixie,
                "pugixml",
                "pugixml_1.14.orig.tar.gz",
                "610f98375424b5614754a6f34a491adbddaaec074e9044577d965160ec103d2e",
            ),
        ),
    ),
}


def commented_and_renamed(bench: Workbench, program: Program, profile: Path) -> Case:
    """The same code, with comments and blank lines throughout, and the hottest names changed."""
    tree = building.unpack(bench.cache, program)
    files = sorted(
        file for file in tree.rglob("*.[ch]*") if file.suffix in (".c", ".h", ".cpp", ".hpp")
    )
    texts = {str(file.relative_to(tree)): file.read_text("latin-1") for file in files}
    # The driver is not edited, so what it calls keeps its name.
    fixed = set(
        re.findall(r"\w+", "".join(texts.pop(n) for n in [*texts] if n.startswith("driver.")))
    )
    measured = read_profile(profile).measured
    assert measured
    totals = Counter[str]()
    for each in measured_fingerprints(measured).values():
        if each.file in {file.name for file in files}:
            totals[plain_name(each.function.name)] += each.total
    hottest = [
        name for name, _ in totals.most_common() if name.isidentifier() and name not in fixed
    ]
    names = {name: f"{name[::-1].strip('_0123456789')}_renamed" for name in hottest[:RENAMED]}
    edited = {
        path: _commented(re.sub(_TOKEN, lambda w: names.get(w[0], w[0]), text), path)
        for path, text in texts.items()
    }
    return Case(
        f"{program.name}, commented and renamed", program, replace(program, configured=edited)
    )


def _commented(text: str, seed: str) -> str:
    """A `//` comment is harmless inside another comment too, but not in a continued line."""
    chance, lines, is_continued = random.Random(seed), [], False
    for line in text.encode("ascii", "replace").decode().split("\n"):
        if not is_continued and chance.random() < COMMENTED_SHARE:
            lines += chance.choices(["", "// A comment."], k=chance.randint(1, 3))
        lines.append(line)
        is_continued = line.rstrip().endswith("\\")
    return "\n".join(lines)
