"""The memprof section of a profile. autofdo-py-profile(5) has the layout."""

from collections.abc import Iterator
from contextlib import contextmanager

from autofdo_py.backends.afdo.format import ProfileFormatError
from autofdo_py.memprof.formats.paged_tables import PagedTables
from autofdo_py.memprof.formats.section_layout import VERSION
from autofdo_py.memprof.formats.section_reader import SectionReader
from autofdo_py.memprof.formats.section_writer import encode_table
from autofdo_py.memprof.model import MemoryProfile, guid_of
from autofdo_py.memprof.table import ContextTable, combine


def encode(memory: MemoryProfile) -> bytes:
    """Return the section, whose bytes do not depend on the order the profile was built in."""
    return encode_table(combine([ContextTable.of(memory)]))


def decode(section: bytes | memoryview) -> MemoryProfile:
    with _reading(section) as reader:
        reader.read_all()
    return reader.memory


def lookup(section: bytes | memoryview, function: str) -> MemoryProfile:
    """Read only what is filed under one function, given by linkage name or hexadecimal GUID."""
    with _reading(section) as reader:
        reader.read_function(guid_of(function))
    return reader.memory


@contextmanager
def _reading(section: bytes | memoryview) -> Iterator[SectionReader]:
    try:
        tables = PagedTables(section)
        if tables.version != VERSION:
            raise ProfileFormatError(
                f"its memprof section is of version {tables.version}, where this autofdo-py "
                f"reads {VERSION}; upgrade it"
            )
        yield SectionReader(tables)
    except ValueError as error:
        raise ProfileFormatError(
            f"its memprof section is damaged: {error}; copy or make the profile again"
        ) from error
