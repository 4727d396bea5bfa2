"""Arbitrary profiles, for property tests."""

from hypothesis import strategies as st

from autofdo_py.profile.model import (
    BranchCounts,
    BranchSite,
    Function,
    Instance,
    SourceProfile,
    Split,
)

names = st.text("ab_Z09é\udcff", min_size=1, max_size=9)
locations = st.integers(0, 2**32 - 1)
functions = st.builds(Function, names, st.just(""))


@st.composite
def instances(draw, counts, depth=2):
    lines = draw(st.dictionaries(locations, counts, max_size=3))
    callees = st.dictionaries(names, counts, min_size=1, max_size=2)
    targets = {location: draw(callees) for location in lines if draw(st.booleans())}
    calls = st.tuples(locations, functions)
    inlined = (
        draw(st.dictionaries(calls, instances(counts, depth - 1), max_size=2)) if depth else {}
    )
    return Instance(draw(counts) if depth == 2 else 0, lines, targets=targets, inlined=inlined)


def profiles(largest=2**61):
    return st.dictionaries(functions, instances(st.integers(0, largest)), max_size=3).map(
        SourceProfile
    )


_frames = st.tuples(st.builds(Function, names, st.sampled_from(["", "a.c"])), locations)
branches = st.dictionaries(
    st.builds(BranchSite, st.lists(_frames, min_size=1, max_size=3).map(tuple), locations),
    st.builds(BranchCounts, *[st.integers(0, 2**50)] * 4, st.booleans(), *[st.just(0)] * 2),
    max_size=4,
)


positions = st.integers(0, 2**48 - 1)


@st.composite
def measured_instances(draw, depth=2):
    counts = st.integers(0, 2**61)
    instance = Instance(draw(counts), draw(st.dictionaries(positions, counts, max_size=3)))
    instance.line = draw(locations)
    instance.traits = {
        at: draw(st.integers(1, 63)) for at in instance.counts if draw(st.booleans())
    }
    instance.targets = draw(st.dictionaries(positions, st.dictionaries(names, counts), max_size=2))
    splits = st.builds(Split, positions, positions, positions)
    probed = st.just((0, 0)) | st.tuples(st.integers(1, 2**61), counts)
    ways = st.tuples(counts, counts, counts, counts, st.booleans(), probed)
    ways = ways.map(lambda each: BranchCounts(*each[:-1], *each[-1]))
    instance.is_unseen = draw(st.booleans())
    instance.splits = draw(st.dictionaries(splits, ways, max_size=2))
    calls = st.tuples(positions, functions)
    instance.calls = draw(st.dictionaries(calls, counts, max_size=2))
    if depth:
        instance.inlined = draw(st.dictionaries(calls, measured_instances(depth - 1), max_size=2))
    return instance


measured_profiles = st.builds(
    SourceProfile,
    st.dictionaries(functions, measured_instances(), max_size=3),
    unobserved=st.sets(names, max_size=2),
    asm_labels=st.sets(names, max_size=2),
    versioned=st.sets(names, max_size=2),
)
