"""Shorthand for counting what a `Writer` holds, and for looking at the result."""

import io

from autofdo_py.binary.program import open_program
from autofdo_py.samples.counts import WEIGHT_SCALE
from autofdo_py.samples.perf_data import count_recording


def count(writer, **options):
    return count_recording(io.BytesIO(writer.image().file()), **options)


def rows(table, column="samples"):
    """A table as a dict, with plain offsets for keys of one word."""
    keys = [tuple(key) if len(key) > 1 else key[0] for key in table.keys.tolist()]
    return dict(zip(keys, table[column].tolist(), strict=True))


def only(counts, path="/app"):
    (found,) = [each for (module, _), each in counts.modules.items() if module.path == path]
    return found


def hits(counts):
    """The samples of each path, by file offset."""
    paths = {module.path for module, _ in counts.modules}
    return {path: found for path in paths if (found := rows(only(counts, path).addresses))}


def seconds_by_function(counts, binary, wanted):
    """The CPU time that a timer's samples give each of the wanted functions."""
    program = open_program(binary)
    (table,) = (
        c.addresses for (m, _), c in counts.modules.items() if m.build_id == program.code.build_id
    )
    owners = program.functions.index_at(program.code.addresses_of(table.keys[:, 0]))
    names = {index: program.functions.names(index)[0] for index in set(owners.tolist()) - {-1}}
    return {
        name: table["weight"][owners == index].sum() / WEIGHT_SCALE / 1e9
        for index, name in names.items()
        if name in wanted
    }
