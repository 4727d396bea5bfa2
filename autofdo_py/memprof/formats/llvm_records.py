"""A memory profile as clang needs it: a record for each function, which leads to our verdicts."""

from collections import defaultdict
from dataclasses import dataclass, field

from autofdo_py.memprof.fields import FIELDS, LARGEST_VALUE, Statistics, Verdict, verdict_of
from autofdo_py.memprof.formats.llvm_layout import FIELD_CODES
from autofdo_py.memprof.llvm_rule import agreeing, needed_cold_seconds
from autofdo_py.memprof.model import (
    CallSite,
    MemoryProfile,
    Stack,
    allocating_functions,
    implied_call_sites,
    inline_chains,
)

_LARGEST = {"I": 0xFFFFFFFF, "Q": LARGEST_VALUE}
# Without its counts, the size of a histogram would send LLVM through a null pointer.
_LIMITS = {
    name: _LARGEST[FIELD_CODES[each.tag]]
    for name, each in FIELDS.items()
    if each.tag in FIELD_CODES and name != "access_histogram_size"
}


@dataclass
class Record:
    allocations: list[tuple[Stack, list[int]]] = field(default_factory=list)
    """With the values of the schema's fields."""
    call_sites: list[tuple[Stack, list[int]]] = field(default_factory=list)
    """With the GUIDs of their callees."""


class LlvmRecords:
    """LuaJIT's contexts are left out, as they mean nothing to a compiler."""

    def __init__(self, memory: MemoryProfile) -> None:
        memory = _native_with_even_columns(memory)
        self.names = memory.names
        self.contexts = len(memory.contexts)
        self.cold = sum(verdict_of(each) == Verdict.COLD for each in memory.contexts.values())
        self.cold_seconds = needed_cold_seconds(memory.contexts.values())
        """The lifetime threshold that clang must use."""
        blocks = {
            stack: {"total_size": 0} | agreeing(_with_narrow_count(each), self.cold_seconds)
            for stack, each in memory.contexts.items()
        }
        common = set(_LIMITS).intersection(*blocks.values())
        self.schema = [name for name in _LIMITS if name in common]

        records: dict[int, Record] = defaultdict(Record)
        for stack, block in sorted(blocks.items()):
            values = [min(block[name], _LIMITS[name]) for name in self.schema]
            for guid in allocating_functions(stack):
                records[guid].allocations.append((stack, values))
        for site in sorted(implied_call_sites(memory).union(memory.call_sites)):
            callees = sorted(memory.call_sites.get(site, ()))
            records[site.guid].call_sites.append((site.frames, callees))
        self.by_guid = dict(sorted(records.items()))


def _with_narrow_count(statistics: Statistics) -> Statistics:
    """LLVM counts allocations in 32 bits. Past that, scale the totals too, so that means stay."""
    count, limit = statistics.get("alloc_count", 0), _LIMITS["alloc_count"]
    if count <= limit:
        return statistics
    totals = {name: n * limit // count for name, n in statistics.items() if "total_" in name}
    return statistics | totals | {"alloc_count": limit}


def _native_with_even_columns(memory: MemoryProfile) -> MemoryProfile:
    """In a record with any column, clang ignores the frames that have none, and so can take a
    site for cold that is not. Such a record loses all its columns, and its contexts merge."""
    native = {stack: each for stack, each in memory.contexts.items() if "lua_site" not in each}
    chains = {chain for stack in native for chain in inline_chains(stack)}
    chains.update(site.frames for site in memory.call_sites)
    columnless = _columnless_functions(chains)
    evened = {
        frame: frame._replace(column=0)
        for chain in chains
        for frame in chain
        if frame.column and frame.guid in columnless
    }

    def even(stack: Stack) -> Stack:
        return tuple(map(evened.get, stack, stack)) if evened else stack

    result = MemoryProfile(names=memory.names)
    for stack in sorted(native) if evened else native:
        result.add_context(even(stack), native[stack])
    for site, callees in memory.call_sites.items():
        result.add_call_site(CallSite(site.guid, even(site.frames)), callees)
    return result


def _columnless_functions(chains: set[Stack]) -> set[int]:
    """Those seen without columns, and all that share a record with them through inlining."""
    neighbours: dict[int, set[int]] = defaultdict(set)
    pending = []
    for chain in chains:
        for frame in chain:
            neighbours[frame.guid].update(each.guid for each in chain)
        # clang's own calls lack a column only at line 0, which lies before the function.
        if not any(frame.column or frame.line_offset >> 31 for frame in chain):
            pending.append(chain[0].guid)
    found = set()
    while pending:
        found.add(guid := pending.pop())
        pending += neighbours.pop(guid, ())
    return found
