"""Made-up memory profiles, from few enough frames that their contexts often meet."""

from hypothesis import strategies as st

from autofdo_py.memprof.mem_info import FIELDS, LARGEST_VALUE, LuaSite, Verdict
from autofdo_py.memprof.memory_profile import CallSite, Frame, MemoryProfile, SourceLine
from autofdo_py.profile.names import guid

NAMES = ["main", "_Z4makev", "@app.lua", "naïve\n\udcff", "a\0b"]

guids = st.sampled_from([*map(guid, NAMES), 0, LARGEST_VALUE])
frames = st.builds(
    Frame, guids, st.sampled_from([0, 2**32 - 1]), st.sampled_from([0, 7]), st.booleans()
)
stacks = st.lists(frames, min_size=1, max_size=3).map(tuple)
values = st.integers(0, 300) | st.integers(0, LARGEST_VALUE) | st.just(LARGEST_VALUE)
_SPECIAL = {"verdict": st.integers(1, len(Verdict)), "lua_site": st.integers(1, len(LuaSite))}
_EVERY = {name: _SPECIAL.get(name, values) for name in FIELDS}
statistics = st.fixed_dictionaries({}, optional=_EVERY) | st.fixed_dictionaries(_EVERY)
_COMMON_STACKS = [(Frame(guid(name), 1, 0, False),) for name in NAMES[:2]]


@st.composite
def profiles(draw):
    memory = MemoryProfile()
    for name in draw(st.sets(st.sampled_from(NAMES))):
        memory.add_name(name)
    histograms = st.lists(values, max_size=3).map(tuple)
    contexts = st.tuples(st.sampled_from(_COMMON_STACKS) | stacks, statistics, histograms)
    for context in draw(st.lists(contexts, max_size=4)):
        memory.add_context(*context)
    sites = st.tuples(st.builds(CallSite, guids, stacks), st.frozensets(guids))
    for site in draw(st.lists(sites, max_size=2)):
        memory.add_call_site(*site)
    lines = st.builds(SourceLine, st.sampled_from(NAMES), st.sampled_from([1, 2**32 - 1]))
    for stack in memory.contexts:
        if line := draw(st.none() | lines):
            memory.source_lines[stack[0][:2]] = line
    return memory
