import pickle
from collections import Counter

import numpy as np

from autofdo_py.samples.counts import CountTable, Module
from autofdo_py.samples.hash_table import SumTable
from tests.samples.helpers import count, only, rows
from tests.support import perfdata as pd


def test_table_sorts_and_adds_exactly():
    table = CountTable([[2**64 - 1, 1], [3, 4], [3, 4]], {"weight": [2**60 + 1, 2, 3]})
    total = table + CountTable([[2**64 - 1, 1]], {"weight": [2], "samples": [9]})
    assert list(rows(total, "weight").items()) == [((3, 4), 5), ((2**64 - 1, 1), 2**60 + 3)]
    assert total["samples"].tolist() == [0, 9]
    assert table["absent"].tolist() == [0, 0]
    assert table + CountTable.empty(2) == table != total


def test_recordings_add_and_pickle():
    writer = pd.Writer()
    writer.mmap(1, 0x1000, 0x1000, "/app")
    writer.sample(1, 0x1010)
    writer.sample(1, 0x9000)
    counts = count(writer)
    total = counts + pickle.loads(pickle.dumps(counts))
    assert rows(only(total).addresses) == {0x10: 2}
    assert (only(total).samples, total.unmapped, total.samples.total()) == (2, 2, 4)


def test_build_ids_compare_as_recordings_store_them():
    assert Module("/a", b"12345678".ljust(20, b"\0")).has_build_id(b"12345678")
    assert Module("/a", bytes(range(20))).has_build_id(bytes(range(32)))
    assert not Module("/a", b"12345678").has_build_id(b"12345679")
    assert not Module("/a").has_build_id(b"")


def test_tally_agrees_with_a_dict_through_growth_and_collisions():
    random = np.random.default_rng(1)
    tally, expected = SumTable(2), Counter()
    for size in (0, 10, 3000, 50_000, 50_000):
        # Keys that differ only in their top bits, and the key of all zeros, are the hard ones.
        keys = random.integers(0, 200, (2, size), np.uint64) << np.array([[56], [0]], np.uint64)
        values = random.integers(0, 2**40, size)
        tally.add(list(keys), weight=values)
        for key, value in zip(map(tuple, keys.T.tolist()), values.tolist(), strict=True):
            expected[key] += value
    keys, sums = tally.contents()
    assert len(tally) == len(expected)
    assert rows(CountTable(keys.T, sums), "weight") == expected
