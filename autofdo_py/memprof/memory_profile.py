"""A memory profile: statistics for each call stack that allocated."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from autofdo_py.memprof.mem_info import Statistics, added_histograms, merged
from autofdo_py.profile.names import guid
from autofdo_py.support.errors import AutofdoError


class MemoryProfileError(AutofdoError):
    """A memory profile cannot be read, or cannot be used as asked."""


class Frame(NamedTuple):
    """One call in the source."""

    guid: int
    """Of the linkage name of the function that makes the call."""
    line_offset: int
    """From the line where that function is declared, modulo 2**32."""
    column: int
    """0 throughout code that GCC built, since its columns are not clang's."""
    is_inline: bool
    """Whether the function was inlined into that of the next frame."""


Stack = tuple[Frame, ...]
"""Leaf first, and never empty."""


class CallSite(NamedTuple):
    """The frames of one call instruction, as filed under one of their functions."""

    guid: int
    frames: Stack


class SourceLine(NamedTuple):
    """Where a call is."""

    path: str
    line: int


SourceLines = dict[tuple[int, int], SourceLine]
"""By the GUID and line offset of a frame."""


@dataclass
class MemoryProfile:
    """Values in these tables are replaced and never changed, so profiles may share them."""

    contexts: dict[Stack, Statistics] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    """By GUID, where known."""
    histograms: dict[Stack, tuple[int, ...]] = field(default_factory=dict)
    """For some contexts, the accesses to each 8 bytes of their blocks."""
    call_sites: dict[CallSite, frozenset[int]] = field(default_factory=dict)
    """The GUIDs of callees. Lists only the sites that say more than the contexts imply."""
    source_lines: SourceLines = field(default_factory=dict)
    """By the GUID and line offset of a frame, where known."""

    def add_name(self, name: str) -> int:
        """Remember a function's name, and return its GUID."""
        self.names[key := guid(name)] = name
        return key

    def add_context(
        self, stack: Stack, statistics: Statistics, histogram: tuple[int, ...] = ()
    ) -> None:
        """Add a context, or merge newer statistics into one that is here."""
        count = len(self.contexts)
        older = self.contexts.setdefault(stack, statistics)
        if len(self.contexts) == count:
            self.contexts[stack] = merged(older, statistics)
        if histogram:
            self.histograms[stack] = added_histograms(self.histograms.get(stack, ()), histogram)

    def add_call_site(self, site: CallSite, callees: frozenset[int]) -> None:
        self.call_sites[site] = self.call_sites.get(site, frozenset()) | callees

    def add(self, other: "MemoryProfile") -> None:
        """Merge another profile, taken as the newer, into this one."""
        for stack, statistics in other.contexts.items():
            self.add_context(stack, statistics, other.histograms.get(stack, ()))
        for site, callees in other.call_sites.items():
            self.add_call_site(site, callees)
        self.names.update(other.names)
        self.source_lines.update(other.source_lines)

    def name_of(self, function: int) -> str:
        """A function's name, or else its GUID in hexadecimal."""
        return self.names.get(function) or f"{function:#018x}"


def guid_of(function: str) -> int:
    """The inverse of `MemoryProfile.name_of`."""
    return int(function, 16) if re.fullmatch("0x[0-9a-f]{16}", function) else guid(function)


def allocating_functions(stack: Stack) -> set[int]:
    """A context is filed under its leaf and under each function that the leaf is inlined into."""
    calling = next((n for n, frame in enumerate(stack) if not frame.is_inline), len(stack))
    return {frame.guid for frame in stack[: calling + 1]}
