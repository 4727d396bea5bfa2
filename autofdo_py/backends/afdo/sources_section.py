"""The sources section: where each function is defined, which makes lines out of line offsets."""

import struct

from autofdo_py.backends.afdo.extensions import SOURCES
from autofdo_py.backends.afdo.section_tables import pack_strings, pack_table, reading
from autofdo_py.profile.model import Definition, SourceProfile
from autofdo_py.profile.names import guid, standalone_name

_ROW = struct.Struct("<QII")  # the name's GUID, the path's index, the line


def encode(profile: SourceProfile) -> bytes:
    names = _names(profile)
    definitions = [each for each in profile.definitions if each.name in names]
    paths = {path: i for i, path in enumerate(sorted({each.path for each in definitions}))}
    rows = sorted((guid(name), paths[path], line) for name, path, line in definitions)
    return pack_strings(paths) + pack_table(_ROW, rows)


def decode(section: memoryview, profile: SourceProfile) -> set[Definition]:
    """Return the definitions of the functions that the profile names."""
    names = {guid(name): name for name in _names(profile)}
    with reading(SOURCES, section) as reader:
        paths, rows = reader.strings(), reader.table(_ROW)
        return {Definition(names[key], paths[i], line) for key, i, line in rows if key in names}


def _names(profile: SourceProfile) -> set[str]:
    functions = {callee for instance in profile.walk() for _, callee in instance.inlined}
    functions.update(profile.functions, (f for site in profile.branches for f, _ in site.stack))
    return {standalone_name(function.name) for function in functions}
