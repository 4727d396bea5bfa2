import struct

import pytest
from hypothesis import given, settings

from autofdo_py.backends.afdo.format import ProfileFormatError
from autofdo_py.memprof.formats import section as layout
from autofdo_py.memprof.formats.paged_tables import PAGE, PagedTables, pack_tables
from autofdo_py.memprof.formats.section import decode, encode, lookup
from autofdo_py.memprof.memory_profile import CallSite, Frame, MemoryProfile, allocating_functions
from autofdo_py.profile.names import guid
from tests.memprof.programs import MEMORY
from tests.memprof.strategies import NAMES, profiles


def small():
    memory = MemoryProfile()
    make, main = memory.add_name("_Z4makev"), memory.add_name("main")
    inlined = Frame(make, 2, 10, True), Frame(main, 5, 3, False)
    memory.add_context(inlined, {"alloc_count": 3, "total_size": 70_000, "verdict": 1}, (4, 0, 9))
    memory.add_context((Frame(77, 1, 0, False), inlined[1]), {"total_size": 1 << 40})
    memory.add_call_site(CallSite(main, inlined[1:]), frozenset({make}))
    return memory


def large():
    memory = MemoryProfile()
    for number in range(3000):
        frame = Frame(memory.add_name(f"f{number}"), number, 0, False)
        memory.add_context((frame,), {"alloc_count": number})
    return memory


def tables_of(section):
    tables = PagedTables(section)
    return [(tables.row_size(n), tables.raw(n, 0, tables.length(n))) for n in range(9)]


def widened(table, extra):
    size, rows = table
    return size + len(extra), b"".join(
        bytes(rows[at : at + size]) + extra for at in range(0, len(rows), size)
    )


@settings(max_examples=80)
@given(profiles())
def test_round_trip(memory):
    assert decode(encode(memory)) == memory


@settings(max_examples=80)
@given(profiles())
def test_bytes_do_not_depend_on_order(memory):
    def backwards(table):
        return dict(reversed(table.items()))

    contexts = {stack: backwards(each) for stack, each in backwards(memory.contexts).items()}
    rest = map(backwards, (memory.names, memory.histograms, memory.call_sites, memory.source_lines))
    assert encode(MemoryProfile(contexts, *rest)) == encode(memory)


@settings(max_examples=80)
@given(profiles())
def test_lookup_gives_what_is_filed_under_a_function(memory):
    section = encode(memory)
    for name, key in [*((name, guid(name)) for name in NAMES), (memory.name_of(0), 0)]:
        found = lookup(section, name)
        filed = {s: each for s, each in memory.contexts.items() if key in allocating_functions(s)}
        assert found.contexts == filed
        assert found.call_sites == {s: c for s, c in memory.call_sites.items() if s.guid == key}
        for frame in (frame for stack in filed for frame in stack):
            assert found.name_of(frame.guid) == memory.name_of(frame.guid)


def test_version_1_stays_readable():
    assert decode((MEMORY / "version-1.section").read_bytes()) == small()


def test_lookup_reads_few_pages_and_verifies_those():
    section = encode(large())
    expected, pages = lookup(section, "f1234"), range(0, len(section) - PAGE, PAGE)
    assert [each["alloc_count"] for each in expected.contexts.values()] == [1234]
    noticed = 0
    for start in pages:
        try:
            assert (
                lookup(section[:start] + b"\xaa" * PAGE + section[start + PAGE :], "f1234")
                == expected
            )
        except ProfileFormatError:
            noticed += 1
    assert 4 <= noticed <= 10 < len(pages) / 6


@pytest.mark.parametrize("read", [decode, lambda section: lookup(section, "main")])
def test_any_changed_or_lost_byte_is_noticed(read):
    section = encode(small())
    for at, byte in enumerate(section):
        for damaged in (section[:at], section[:at] + bytes([byte ^ 4]) + section[at + 1 :]):
            with pytest.raises(ProfileFormatError, match="memprof section is damaged"):
                read(damaged)


def test_nonsense_under_right_checksums_is_refused_or_read():
    tables, refused = tables_of(encode(small())), 0
    for number, (size, rows) in enumerate(tables):
        for at in range(len(rows)):
            for byte in (b"\0", b"\x03", b"\xff"):
                changed = size, bytes(rows[:at]) + byte + rows[at + 1 :]
                section = pack_tables(1, [*tables[:number], changed, *tables[number + 1 :]])
                try:
                    decode(section), lookup(section, "main")
                except ProfileFormatError:
                    refused += 1
    assert refused > 100


def test_what_a_later_writer_adds_is_skipped():
    tables = tables_of(encode(small()))
    size, schema = tables[layout.SCHEMA]
    tables[layout.SCHEMA] = size, bytes(schema) + struct.pack("<II", 9999, 3)
    tables[layout.CONTEXTS] = widened(tables[layout.CONTEXTS], b"new")
    for number in range(layout.FUNCTIONS, layout.LISTS):
        tables[number] = widened(tables[number], b"more")
    assert decode(pack_tables(1, [*tables, (2, b"table!")])) == small()
    with pytest.raises(ProfileFormatError, match=r"version 2.*upgrade"):
        decode(pack_tables(2, tables))
