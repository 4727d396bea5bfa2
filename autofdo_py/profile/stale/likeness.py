"""How alike a measured function and one of today's are, in their text and in their names."""

import difflib
import re
from typing import NamedTuple

from autofdo_py.profile.names import demangled
from autofdo_py.profile.stale.alignment import Alignment, align
from autofdo_py.profile.stale.fingerprints import Fingerprint, Lines, plain_name

SAME_FUNCTION = 0.5
"""With less likeness, a function may have given its name to another."""
STRUCTORS = "__ct ", "__dt "
"""All that GCC's graphs call an inlined constructor or destructor."""


class Successor(NamedTuple):
    """Today's version of a function."""

    new: Fingerprint
    alignment: Alignment


def aligned(old: Fingerprint, new: Fingerprint) -> Successor:
    is_there = (old.line, old.file or new.file) == (new.line, new.file) and is_same_name(old, new)
    found = Successor(new, align(old.lines, new.lines, is_there))
    if old.file in ("", new.file) or mutual_likeness(found) >= SAME_FUNCTION:
        return found
    return Successor(new, Alignment([], 0))  # such as the `main` of another program


def name_likeness(old: Fingerprint, new: Fingerprint) -> float:
    """By words and, in short names, by letters. Those of templates can be very long."""
    names = [demangled(each.function.name) for each in (old, new)]
    ours, theirs = (re.findall(r"\w+" if max(map(len, names)) > 80 else ".", n) for n in names)
    return difflib.SequenceMatcher(None, ours, theirs).ratio()


def mutual_likeness(found: Successor) -> float:
    """A few lines can be found in any long function, so those must be a good part of it too."""
    return min(found.alignment.likeness, 1.5 * coverage(found))


def is_same_name(old: Fingerprint, new: Fingerprint) -> bool:
    """One build may know a C++ function by its linkage name, and the other only by a plain one."""
    ours, theirs = old.function.name, new.function.name
    is_one_plain = ours.startswith("_Z") != theirs.startswith("_Z") or "<" in ours + theirs
    return theirs in (ours, *STRUCTORS) or (is_one_plain and plain_name(ours) == plain_name(theirs))


def coverage(found: Successor) -> float:
    """The share of today's statements that have a like one in the profile."""
    lines = found.new.lines
    marked = {at for at, line in lines.items() if line.markers} or lines.keys()
    alike = sum(pair.is_alike and pair.new in marked for pair in found.alignment.pairs)
    return alike / (len(marked) or 1)


def sketch(lines: Lines) -> set[tuple[int, int]]:
    """Neighbouring columns, which are quick to compare and outlast a new indent."""
    columns = [sorted(line.columns) for _, line in sorted(lines.items())]
    inside = {(0, column - each[0]) for each in columns for column in each[1:]}
    flat = [column for each in columns for column in each]
    return inside | {(b - a, c - b) for a, b, c in zip(flat, flat[1:], flat[2:], strict=False)}
