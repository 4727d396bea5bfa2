from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autofdo_py.memprof.context_table import ContextTable, combine
from autofdo_py.memprof.formats.section import decode, encode, encode_table
from autofdo_py.memprof.mem_info import LARGEST_VALUE, Verdict, llvm_verdict, merged, verdict_of
from autofdo_py.memprof.memory_profile import MemoryProfile
from tests.memprof.strategies import profiles, statistics


def test_fields_merge_by_their_rules():
    names = [
        *("alloc_count", "total_size", "min_size", "max_size", "alloc_timestamp"),
        *("dealloc_timestamp", "num_lifetime_overlaps", "alloc_cpu_id", "num_same_alloc_cpu"),
        *("dealloc_cpu_id", "num_same_dealloc_cpu", "num_migrated_cpu", "access_sources"),
    ]
    older = [2, LARGEST_VALUE - 1, 10, 20, 100, 200, 5, 3, 5, 1, 5, 1, 1]
    newer = [3, 40, 15, 25, 150, 300, 9, 3, 9, 2, 9, 7, 4]
    whole = [5, LARGEST_VALUE, 10, 25, 150, 300, 6, 3, 6, 2, 5, 1, 5]
    older, newer, whole = (dict(zip(names, each, strict=True)) for each in (older, newer, whole))
    assert merged(older, newer) == whole


def test_accesses_to_some_blocks_are_not_spread_over_all():
    exact = {"alloc_count": 1, "total_lifetime": 10**6, "total_lifetime_access_density": 900}
    sampled = {"alloc_count": 1000, "total_lifetime": 10**9, "access_samples": 4}
    whole = merged(exact, sampled)
    assert whole == {"alloc_count": 1001, "total_lifetime": 1001 * 10**6, "access_samples": 4}
    assert llvm_verdict(whole) == Verdict.UNKNOWN


@given(statistics, statistics)
def test_a_whole_is_cold_only_if_both_parts_are(one, other):
    parts, whole = {verdict_of(one), verdict_of(other)}, verdict_of(merged(one, other))
    assert (whole == Verdict.COLD) == (parts == {Verdict.COLD})
    assert (whole == Verdict.NOT_COLD) == (Verdict.NOT_COLD in parts)


@pytest.mark.parametrize(
    ("density", "lifetime", "verdict"),
    [(9, 400_000, Verdict.COLD), (10, 400_000, Verdict.NOT_COLD), (9, 399_999, Verdict.NOT_COLD)],
)
def test_llvms_rule_at_its_boundaries(density, lifetime, verdict):
    fields = {"total_lifetime_access_density": density, "total_lifetime": lifetime}
    assert llvm_verdict({"alloc_count": 2, **fields}) == verdict


@given(st.lists(profiles(), min_size=1, max_size=4))
def test_merging_columns_or_files_is_merging_profiles(parts):
    written = [encode(part) for part in parts]
    whole = MemoryProfile()
    for part in parts:
        whole.add(part)
    assert [encode(part) for part in parts] == written
    table = combine([ContextTable.of(decode(each)) for each in written])
    assert table.profile() == whole
    assert encode_table(table) == encode(whole)


@given(profiles())
def test_the_calls_of_a_table_are_those_of_its_stacks(memory):
    expected = set()
    for stack in memory.contexts:
        ends = [n for n, frame in enumerate(stack, 1) if not frame.is_inline or n == len(stack)]
        expected |= {(not start, stack[start:end]) for start, end in pairwise([0, *ends])}
    assert ContextTable.of(memory).inline_chains() == expected
