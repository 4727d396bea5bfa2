"""A measured profile, stored so that each unit of a build loads only the counts of its own code.

It is an SQLite file with one row for each instance. Callees follow their caller, so a copy of a
function, with all that is inlined into it, is one range of rows. The file lies beside the wrapper
script in the user's cache and is trusted as much, so its rows can be pickles.
"""

import os
import pickle
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from autofdo_py.backends.gcda.format import FunctionNotes
from autofdo_py.profile.model import Definition, Function, Instance, Position, SourceProfile
from autofdo_py.profile.names import standalone_name
from autofdo_py.profile.stale.fingerprints import base_name
from autofdo_py.profile.static_names import other_files
from autofdo_py.support.errors import AutofdoError

INDEX_NAME = "measured.db"
OTHER_UNITS = Function("<other units>")
"""Stands for the callers, compiled elsewhere, into which a unit's functions were inlined."""
MOST_INSTANCES = 2000
"""Of one function or header. They may be inlined all over the program, and the busiest suffice."""

_TOP = -1  # the caller of a body that stands alone
_SCHEMA = """
    CREATE TABLE whole (largest, asm_labels);
    CREATE TABLE instances (id INTEGER PRIMARY KEY, caller, contents);
    CREATE TABLE copies (key, first, last, PRIMARY KEY (key, first)) WITHOUT ROWID;
"""


class UnitProfile(NamedTuple):
    profile: SourceProfile
    largest: int
    """The largest count of the whole profile, by which GCC judges what is hot."""


class _Copy(NamedTuple):
    """A range of rows. The fields are in the order in which copies are preferred."""

    is_alone: bool
    total: int
    first: int
    last: int


def _key(file: str = "", name: str = "", line: int = 0) -> bytes:
    return os.fsencode(f"{file}\0{name}\0{line}")


def encode_index(profile: SourceProfile) -> bytes:
    """The whole file."""
    tables = _Tables(profile)
    largest = max((body.largest for body in profile.functions.values()), default=0)
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(_SCHEMA)
        labels = pickle.dumps(sorted(profile.asm_labels))
        database.execute("INSERT INTO whole VALUES (?, ?)", (str(largest), labels))
        database.executemany("INSERT INTO instances VALUES (?, ?, ?)", tables.instances)
        database.executemany("INSERT INTO copies VALUES (?, ?, ?)", tables.copies())
        database.commit()
        return database.serialize()


class _Tables:
    def __init__(self, profile: SourceProfile) -> None:
        self.instances: list[tuple[int, int, bytes]] = []
        self._unit_keys = {_key(unit) for unit in profile.units}
        self._copies: dict[bytes, list[_Copy]] = defaultdict(list)
        self._static_files: dict[str, set[str]] = defaultdict(set)
        self._definitions: dict[bytes, list[Definition]] = defaultdict(list)
        for each in sorted(profile.definitions):
            for file in ("", base_name(each.path)):
                self._definitions[_key(file, each.name, each.line)].append(each)
        for function, body in profile.functions.items():
            self._add(_TOP, set(), 0, function, body)

    def _add(
        self, caller: int, outer: set[bytes], at: Position, function: Function, instance: Instance
    ) -> int:
        """Return the instance's total. `outer` are the keys that lead to its callers."""
        name, file = standalone_name(function.name), base_name(function.file)
        defined = self._definitions.get(_key(file, name, instance.line), [])
        keys = {_key(file, name), *(_key(base_name(each.path)) for each in defined)}
        if file:  # DWARF gives some local C++ functions no linkage name, so they go by their line
            keys |= {_key(file), _key(file, line=instance.line)}
            self._static_files[name].add(file)
        first, total = len(self.instances), sum(instance.counts.values())
        contents = pickle.dumps((at, function, replace(instance, inlined={}), defined))
        self.instances.append((first, caller, contents))
        for call, callee in instance.inlined.items():
            total += self._add(first, outer | keys, *call, callee)
        for key in keys - outer:
            self._copies[key].append(_Copy(caller == _TOP, total, first, len(self.instances) - 1))
        return total

    def copies(self) -> Iterator[tuple[bytes, int, int]]:
        for name, files in self._static_files.items():
            if len(files) == 1:  # then it can be followed into another file
                self._copies[_key(name=name)] += self._copies[_key(min(files), name)]
        for key, copies in sorted(self._copies.items()):
            size = 0
            for _, _, first, last in sorted(set(copies), reverse=True):
                if size < MOST_INSTANCES or key in self._unit_keys:
                    yield key, first, last
                    size += last - first + 1


def read_unit_profile(path: Path, functions: list[FunctionNotes], folder: str) -> UnitProfile:
    """The copies of these functions, and of the others in their files, which may be renamed.

    `folder` is the compiler's working folder.
    """
    keys, paths = set(), {os.path.normpath(Path(folder, each.path)) for each in functions}
    for notes in functions:
        name, file = notes.linkage_name, base_name(notes.path)
        keys |= {_key(name=name), _key(file, name), _key(file, line=notes.line), _key(file)}
    try:
        # As it never changes, it needs no locks, which some network file systems lack.
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1&mode=ro", uri=True)) as database:
            found = _read(database, keys)
    except sqlite3.Error as error:
        raise AutofdoError(f"cannot read {path}: {error}; run `autofdo-py flags` again") from error
    _drop_other_files(found.profile, paths)
    return found


def _read(database: sqlite3.Connection, keys: set[bytes]) -> UnitProfile:
    largest, labels = database.execute("SELECT * FROM whole").fetchone()
    profile = SourceProfile(asm_labels=set(pickle.loads(labels)))
    query = "SELECT first, last FROM copies WHERE key = ?"
    ranges = {row for key in keys for row in database.execute(query, [key])}
    loaded: dict[int, Instance] = {}
    for first, last in sorted(ranges):
        if first in loaded:
            continue
        rows = database.execute("SELECT * FROM instances WHERE id BETWEEN ? AND ?", (first, last))
        for number, caller, contents in rows:
            at, function, instance, defined = pickle.loads(contents)
            loaded[number] = instance
            profile.definitions.update(defined)
            if caller == _TOP:
                profile.functions[function] = instance
            elif caller in loaded:
                loaded[caller].inlined[at, function] = instance
            else:
                copies = profile.body(OTHER_UNITS).inlined
                copies[len(copies), function] = instance
    return UnitProfile(profile, int(largest))


def _drop_other_files(profile: SourceProfile, own_paths: set[str]) -> None:
    """The keys hold only base names, so the unit `a/util.c` has also loaded `b/util.c`."""
    if not (others := other_files({each.path for each in profile.definitions}, own_paths)):
        return
    ours = {(d.name, d.line) for d in profile.definitions if d.path not in others}
    profile.definitions -= (theirs := {d for d in profile.definitions if d.path in others})
    only_theirs = {(d.name, d.line) for d in theirs} - ours

    def is_ours(function: Function, instance: Instance) -> bool:
        key = standalone_name(function.name), instance.line
        return function.file not in others and key not in only_theirs

    if callers := profile.functions.get(OTHER_UNITS):
        callers.inlined = {k: each for k, each in callers.inlined.items() if is_ours(k[1], each)}
    profile.functions = {f: body for f, body in profile.functions.items() if is_ours(f, body)}
