"""A measured profile, stored so that each unit of a build loads only the counts of its own code.

One file has the columns of its tables, which a unit maps into memory. An SQLite file has the
functions, and leads from a name or a source file to its copies: instances, each with all that is
inlined into it. Both lie beside the wrapper script in the user's cache and are trusted as much, so
rows can be pickles.
"""

import os
import pickle
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autofdo_py.backends.gcda.format import FunctionNotes
from autofdo_py.profile.columns import Column, Flags, Groups, rows_with, sizes_before
from autofdo_py.profile.model import Definition, Function, Instance, SourceProfile
from autofdo_py.profile.names import standalone_name
from autofdo_py.profile.stale.fingerprints import plain_name
from autofdo_py.profile.stale.source import is_no_header
from autofdo_py.profile.static_names import other_files
from autofdo_py.profile.tables import STANDS_ALONE, ProfileTables
from autofdo_py.profile.trees import instance_objects, tables_of
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import base_name

INDEX_NAME, COLUMNS_NAME = "measured.db", "measured.columns"
OTHER_UNITS = Function("<other units>")
"""Stands for the callers, compiled elsewhere, into which a unit's functions were inlined."""
MOST_INSTANCES = 2000
"""Of one function or header. They may be inlined all over the program, and the busiest suffice."""

_SCHEMA = """
    CREATE TABLE whole (contents);
    CREATE TABLE functions (id INTEGER PRIMARY KEY, contents);
    CREATE TABLE copies (key PRIMARY KEY, contents);
"""

_Defined = list[list[Definition]]
"""By function, the places where it may be defined."""


class UnitProfile(NamedTuple):
    profile: SourceProfile
    largest: int
    """The largest count of the whole profile, by which GCC judges what is hot."""


def _key(file: str = "", name: str = "", line: int = 0) -> bytes:
    return os.fsencode(f"{file}\0{name}\0{line}")


def index_files(profile: SourceProfile) -> dict[str, bytes]:
    """Their contents, by name."""
    tables = tables_of(profile)
    by_name = defaultdict(list)
    for each in sorted(profile.definitions):
        by_name[each.name].append(each)
    defined = [
        [d for d in by_name[standalone_name(name)] if base_name(file) in ("", base_name(d.path))]
        for name, file in tables.functions
    ]
    largest, lengths = int(tables.counts.count.max(initial=0)), list(map(len, tables.tables))
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(_SCHEMA)
        whole = pickle.dumps((largest, profile.asm_labels, lengths))
        database.execute("INSERT INTO whole VALUES (?)", [whole])
        functions = enumerate(map(pickle.dumps, zip(tables.functions, defined, strict=True)))
        database.executemany("INSERT INTO functions VALUES (?, ?)", functions)
        copies = _copies(tables, defined, {_key(unit) for unit in profile.units})
        database.executemany("INSERT INTO copies VALUES (?, ?)", copies)
        database.commit()
        index = database.serialize()
    columns = b"".join(column.tobytes() for table in tables.tables for column in table.columns)
    return {INDEX_NAME: index, COLUMNS_NAME: columns}


def _keys(tables: ProfileTables, defined: _Defined) -> tuple[list[bytes], Column, Column]:
    """The keys, and pairs of the number of one and an instance that it leads to."""
    static_files = defaultdict(set)
    for name, file in tables.functions_at(tables.used_functions(tables.instances)):
        if file:
            static_files[standalone_name(name)].add(base_name(file))
    alike = Groups(tables.instances.function, tables.instances.line)
    firsts = tables.instances.take(alike.first)
    numbers: dict[bytes, int] = {}
    pairs = []
    for group, (number, line) in enumerate(
        zip(firsts.function.tolist(), firsts.line.tolist(), strict=True)
    ):
        function = tables.functions[number]
        name, file = standalone_name(function.name), base_name(function.file)
        keys = {
            _key(file, name),
            *(_key(base_name(d.path)) for d in defined[number] if d.line == line),
        }
        if file:  # DWARF gives some local C++ functions no linkage name, so they go by their line
            keys |= {_key(file), _key(file, line=line)}
            if len(static_files[name]) == 1:  # then it can be followed into another file
                keys.add(_key(name=plain_name(name) if is_no_header(file) else name))
        pairs += [(group, numbers.setdefault(key, len(numbers))) for key in keys]
    groups, key = np.array(pairs, np.int64).reshape(-1, 2).T
    rows, instance = rows_with(groups, alike.of_row)
    return list(numbers), key[rows], instance


def _copies(
    tables: ProfileTables, defined: _Defined, whole_keys: set[bytes]
) -> Iterator[tuple[bytes, bytes]]:
    """For each key, rows of an instance and the range that it takes in depth-first order."""
    keys, key, instance = _keys(tables, defined)
    first, size = tables.depth_first(np.ones(len(tables.instances), np.int64))
    start = key * len(first) + first[instance]
    outermost = _outermost(start, start + size[instance])
    key, instance = key[outermost], instance[outermost]
    is_inlined = tables.instances.caller[instance] != STANDS_ALONE
    order = np.lexsort((-tables.reduced_counts(np.add)[instance], is_inlined, key))
    key, instance = key[order], instance[order]
    is_whole: Flags = np.array([each in whole_keys for each in keys], np.bool_)
    is_kept = is_whole[key] | (sizes_before(key, size[instance]) < MOST_INSTANCES)
    rows = np.column_stack([np.arange(len(first)), first, first + size])[instance[is_kept]]
    bounds = key[is_kept].searchsorted(np.arange(len(keys) + 1)).tolist()
    for number, each in enumerate(keys):
        yield each, rows[bounds[number] : bounds[number + 1]].tobytes()


def _outermost(starts: Column, ends: Column) -> Column:
    """Of ranges that nest, those that lie in no other, each once."""
    order = starts.argsort(kind="stable")
    reach = np.maximum.accumulate(np.append(0, ends[order]))
    outermost: Column = order[starts[order] >= reach[:-1]]
    return outermost


def read_unit_profile(index: Path, functions: list[FunctionNotes], folder: str) -> UnitProfile:
    """The copies of these functions, and of the others in their files, which may be renamed.

    `index` is the folder of the index, and `folder` the compiler's working folder.
    """
    keys, paths = set(), {os.path.normpath(Path(folder, each.path)) for each in functions}
    for notes in functions:
        name, file = notes.linkage_name, base_name(notes.path)
        keys |= {_key(name=name), _key(file, name), _key(file, line=notes.line), _key(file)}
        if is_no_header(file):  # in C++, a function that is no longer static has another name
            keys.add(_key(name=plain_name(name)))
    path = index / INDEX_NAME
    try:
        # As it never changes, it needs no locks, which some network file systems lack.
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1&mode=ro", uri=True)) as database:
            found = _read(database, index / COLUMNS_NAME, keys)
    except (sqlite3.Error, OSError, ValueError) as error:
        raise AutofdoError(f"cannot read {path}: {error}; run `autofdo-py flags` again") from error
    _drop_other_files(found.profile, paths)
    return found


def _read(database: sqlite3.Connection, columns: Path, keys: set[bytes]) -> UnitProfile:
    def contents(table: str, by: str, values: Iterable[object]) -> Iterator[bytes]:
        query = f"SELECT contents FROM {table} WHERE {by} = ?"
        return (found for value in values for (found,) in database.execute(query, [value]))

    largest, labels, lengths = pickle.loads(database.execute("SELECT * FROM whole").fetchone()[0])
    profile = SourceProfile(asm_labels=labels)
    top, first, end = (
        np.frombuffer(b"".join(contents("copies", "key", keys)), np.int64).reshape(-1, 3).T
    )
    if not len(tops := top[_outermost(first, end)]):
        return UnitProfile(profile, largest)
    whole = _mapped_tables(columns, lengths)
    copies = whole.copies(tops)
    used = copies.used_functions().tolist()
    functions, defined = zip(*map(pickle.loads, contents("functions", "id", used)), strict=True)
    copies = copies.with_functions(list(functions), np.array(used))
    for number, line in set(
        zip(copies.instances.function.tolist(), copies.instances.line.tolist(), strict=True)
    ):
        profile.definitions.update(each for each in defined[number] if each.line == line)
    is_alone = (whole.instances.caller[tops] == STANDS_ALONE).tolist()
    for function, instance, stands_alone in zip(
        copies.bodies, instance_objects(copies), is_alone, strict=False
    ):
        if stands_alone:
            profile.functions[function] = instance
        else:
            inlined = profile.body(OTHER_UNITS).inlined
            inlined[len(inlined), function] = instance
    return UnitProfile(profile, largest)


def _mapped_tables(path: Path, lengths: list[int]) -> ProfileTables:
    """They lack their functions."""
    words, tables = np.memmap(path, np.int64, "r").view(np.ndarray), []
    for empty, length in zip(ProfileTables().tables, lengths, strict=True):
        own, words = np.split(words, [len(empty.columns) * length])
        tables.append(type(empty)(*own.reshape(len(empty.columns), length)))
    return ProfileTables([], *tables)  # type: ignore[arg-type]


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
