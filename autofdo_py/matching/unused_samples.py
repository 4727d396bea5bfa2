"""Accounting for the samples that do not reach a profile, so that none go missing unnoticed."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from autofdo_py.binary.program import Program
from autofdo_py.flow.placed_counts import PlacedCounts
from autofdo_py.profile.producer import optimisation_level
from autofdo_py.samples.counts import Event, Module, RecordingCounts, choose_event
from autofdo_py.samples.mapped_files import MEMFD_PREFIX

LARGE_SHARE = 0.1
PLACES_SHOWN = 3


class Coverage:
    """How many of one binary's samples lie in code that has debug information."""

    def __init__(self, program: Program, placed: PlacedCounts, samples: int) -> None:
        seen = placed.ranges if len(placed.ranges.samples) else placed.addresses
        functions = program.functions.index_at(seen.addresses[0])
        self._program = program
        self._samples = seen.samples
        self._functions = functions
        self._units = np.where(functions < 0, -1, program.debug_info.units_at(seen.addresses[0]))
        self._share = float(seen.samples[self._units >= 0].sum() / max(seen.samples.sum(), 1))
        self.usable_samples = round(samples * self._share)

    def notes(self) -> Iterator[str]:
        """What the user should know about a binary that has usable samples."""
        program, path = self._program, self._program.code.path
        # Samples outside all functions are in the PLT, which no compiler option changes.
        lost = (self._units < 0) & (self._functions >= 0)
        if (share := self._samples[lost].sum() / self._samples.sum()) >= LARGE_SHARE:
            busiest = np.bincount(self._functions[lost], self._samples[lost]).argmax()
            yield (
                f"left out {share:.0%} of the samples in {path}, which are in code without debug "
                f"information, such as {program.functions.names(int(busiest))[0]}; "
                "to include it, compile it with -g"
            )
        unit = np.bincount(self._units + 1, self._samples)[1:].argmax()
        if optimisation_level(program.debug_info.producer(int(unit))) == "-O0":
            yield (
                f"the busiest code in {path} was compiled without optimisation; "
                "use -O2 or higher, both to record and with -fauto-profile"
            )


def busiest_places(counts: RecordingCounts, event: Event, besides: Collection[Module] = ()) -> str:
    """Name the files that have most of an event's samples, with their shares."""
    total = max(_samples_in_files(counts, event), counts.samples[event])
    ranked = _ranked(_places(counts, event, besides))
    return ", ".join(f"{place} ({number / total:.0%})" for place, number in ranked[:PLACES_SHOWN])


def unused_places(
    counts: RecordingCounts, event: Event, used: Mapping[str, tuple[Collection[Module], int]]
) -> str:
    """Name the places of the samples that are in no profile, with how many each has.

    `used` has the modules of each binary that got a profile, and the samples that went into that.
    """
    places = _places(counts, event, {module for modules, _ in used.values() for module in modules})
    for path, (modules, samples) in used.items():
        own = sum(counts.modules[m, event].samples for m in modules if (m, event) in counts.modules)
        places[f"code without debug information in {path}"] = own - samples
    # A branch stack that spans several files counts in each, so share out what is really left.
    ranked = _ranked(places)
    left = counts.samples[event] - sum(samples for _, samples in used.values())
    running = np.cumsum([0, *(number for _, number in ranked)])
    numbers = np.diff(np.rint(running * max(left, 0) / max(running[-1], 1))).astype(int).tolist()
    ranked = [(place, n) for (place, _), n in zip(ranked, numbers, strict=True) if n]
    if len(rest := ranked[PLACES_SHOWN:]) > 1:
        ranked[PLACES_SHOWN:] = [(f"{len(rest):,} other places", sum(n for _, n in rest))]
    return ", ".join(f"{number:,} in {place}" for place, number in ranked)


def _places(counts: RecordingCounts, event: Event, besides: Collection[Module]) -> Counter[str]:
    places = Counter[str]()
    for (module, each_event), each in counts.modules.items():
        place = f"anonymous memory at {module.path}" if module.is_copy else module.path
        places[place] += each.samples * (each_event == event and module not in besides)
    places["memory that is no known file"] = counts.samples[event] - _samples_in_files(
        counts, event
    )
    return places


def _samples_in_files(counts: RecordingCounts, event: Event) -> int:
    return sum(each.samples for (_, e), each in counts.modules.items() if e == event)


def _ranked(places: Counter[str]) -> list[tuple[str, int]]:
    return sorted((+places).items(), key=lambda item: (-item[1], item[0]))


def where_samples_are(counts: RecordingCounts, option: str = "-b") -> str:
    """The end of a message about samples that are not where they were expected."""
    if not +counts.samples:
        remedy = "; ".join(counts.warnings) or "check the command, --pid and --comm"
        return f"the recording has no samples to use; {remedy}"
    places = busiest_places(counts, choose_event(+counts.samples))
    remedy = f"name the binary that does the work with {option}"
    return "; ".join([f"they are in {places}", remedy, *_remedies(counts), *counts.warnings])


def _remedies(counts: RecordingCounts) -> Iterator[str]:
    large = LARGE_SHARE * counts.samples.total()
    if counts.anonymous >= large:
        yield (
            "if it moved its code to huge pages before the recording began, "
            "record it from its start, or use autofdo-py attach"
        )
    unidentified = [(m, each) for (m, _), each in counts.modules.items() if not m.build_id]
    if sum(each.samples for m, each in unidentified if m.path.startswith(MEMFD_PREFIX)) >= large:
        yield "if it ran from a memfd, perf record --buildid-mmap identifies it"
