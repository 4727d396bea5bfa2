"""A profile's tables, held against the plain operations on its trees."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from autofdo_py.profile import trees
from autofdo_py.profile.columns import Groups, find_rows
from autofdo_py.profile.model import Function, Instance, SourceProfile
from autofdo_py.profile.tables import ProfileTables
from autofdo_py.profile.trees import tables_of, trees_of, with_tables
from tests.support import strategies

F, G = Function("f"), Function("g")
KEYS = st.sampled_from([0, 1, 2, 1 << 20, (1 << 48) - 1, (1 << 63) - 1])


def calling():
    return SourceProfile({F: Instance(3, {1: 10}, inlined={(2, G): Instance(5, {1: 7})})})


def reduced(profile):
    """So that sums fit into a file. An instance with nothing is not marked."""
    profile.scale(2**-12)
    for instance in profile.walk():
        instance.is_unseen &= bool(instance.head or instance.counts)
    return profile


@given(strategies.measured_profiles)
def test_tables_give_the_same_trees(profile):
    tables = tables_of(profile)
    assert (trees_of(tables), tables.total) == (profile.functions, profile.total)


@given(strategies.measured_profiles, strategies.measured_profiles)
def test_summed_tables_are_the_sum_of_their_trees(first, second):
    first, second = reduced(first), reduced(second)
    parts = [first, second, first]
    expected = SourceProfile()
    for part in copy.deepcopy(parts[:2]) + copy.deepcopy(parts[2:]):
        expected.absorb(part)
    assert trees_of(ProfileTables.sum(*map(tables_of, parts))) == expected.functions


@given(strategies.measured_profiles)
def test_scaled_tables_are_the_scaled_trees(profile):
    tables = tables_of(reduced(profile)).scaled(0.3)
    profile.scale(0.3)
    assert trees_of(tables) == profile.functions


def test_a_copy_of_an_inlined_instance_stands_alone_with_its_callees():
    inner = Instance(1, {4: 2})
    middle = Instance(5, {1: 7}, inlined={(3, F): inner})
    tables = tables_of(SourceProfile({F: Instance(inlined={(2, G): middle})}))
    assert trees_of(tables.copies(np.array([1]))) == {G: middle}
    only_middle = np.array([True, True, False])
    assert trees_of(tables.copies(np.array([1]), only_middle)) == {G: replace(middle, inlined={})}


def test_a_change_to_the_instances_is_not_lost_to_the_tables_behind_them():
    profile = with_tables(SourceProfile(), tables_of(calling()))
    assert profile.total == 17
    profile.functions[F].counts[1] = 100
    assert (profile.total, tables_of(profile).total) == (107, 107)
    profile = with_tables(SourceProfile(), tables_of(calling()))
    profile.functions = {}
    assert (profile.total, tables_of(profile).total) == (0, 0)


def test_an_interrupt_while_the_instances_are_made_loses_nothing(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    profile = with_tables(SourceProfile(), tables_of(calling()))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trees, "instance_objects", interrupt)
        profile.walk()
    assert profile == calling()


def test_a_reader_that_comes_while_the_instances_are_made_gets_the_same_ones(monkeypatch):
    def overtaken(tables):
        monkeypatch.undo()
        seen.extend([profile.total, profile.functions])
        return trees.instance_objects(tables)

    profile, seen = with_tables(SourceProfile(), tables_of(calling())), []
    monkeypatch.setattr(trees, "instance_objects", overtaken)
    assert profile.functions is seen[1]
    assert seen == [17, calling().functions]


def test_a_profile_with_tables_copies_and_pickles_like_any_other():
    for twin in copy.copy, copy.deepcopy, replace, lambda p: pickle.loads(pickle.dumps(p)):
        profile = with_tables(SourceProfile(), tables_of(calling()))
        assert twin(profile) == calling() == profile


@given(st.lists(st.tuples(KEYS, KEYS, KEYS)), st.lists(st.tuples(KEYS, KEYS, KEYS)))
def test_keys_of_any_width_are_ordered_and_found(rows, wanted):
    assume(rows)
    keys, sought = (np.array(each, np.int64).reshape(-1, 3).T for each in (rows, wanted))
    assert [rows[row] for row in Groups(*keys).first] == sorted(set(rows))
    expected = [rows.index(row) if row in rows else -1 for row in wanted]
    assert find_rows(keys, sought).tolist() == expected
