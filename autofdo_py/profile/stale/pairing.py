"""Finding today's version of each measured function: by its name, or else by its likeness."""

import functools
import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator

from autofdo_py.profile.names import is_structor
from autofdo_py.profile.stale.alignment import align
from autofdo_py.profile.stale.fingerprints import Fingerprint, plain_name
from autofdo_py.profile.stale.likeness import (
    SAME_FUNCTION,
    STRUCTORS,
    Successor,
    aligned,
    is_same_name,
    mutual_likeness,
    name_likeness,
    sketch,
)
from autofdo_py.profile.stale.source import Source, is_no_header

RENAMED, RENAMED_ELSEWHERE, RENAMED_AT_ITS_CALLS = 0.65, 0.8, 0.4
"""The likeness needed under another name: in the same file, in another, and if the new name is
called where the old one was."""
LEAST_LINES_ELSEWHERE = 6
"""A shorter function is like too many others to be recognised in another file by likeness alone."""
LEAST_SOUGHT_SHARE = 1e-4
"""Of the counts. For less, the rest of the source is not read."""
MOST_ALIGNED = 4

_Offer = tuple[float, Fingerprint, Successor]
"""How likely it is that a measured function has this successor."""


class Pairing:
    """`successors` has the measured functions that were found, and `edited_files` the files in
    which any of those has moved. As little of the source is read as will do."""

    def __init__(self, measured: Collection[Fingerprint], source: Source) -> None:
        self.successors: dict[Fingerprint, Successor] = {}
        self._measured = measured
        self._source = source
        self._names = {old.function.name for old in measured}
        self._align = functools.cache(aligned)

        source.read(self._names.__contains__)
        self._pair_by_name(measured)
        self.edited_files = {
            old.file
            for old, (new, alignment) in self.successors.items()
            if old.line != new.line or any(pair.old != pair.new for pair in alignment.pairs)
        }
        if lost := self._lost():
            plain = {plain_name(old.function.name) for old in lost}
            source.read(lambda name: plain_name(name) in plain)
            self._pair_by_name(lost)
        least = LEAST_SOUGHT_SHARE * sum(old.total for old in measured)
        if sum(old.total for old in self._moved()) > least:
            source.read(bool)
            self._pair_by_name([old for old in measured if not self._is_settled(old)])
            self._pair_by_name(self._moved(), anywhere=True)
            while self._pair_by_likeness(self._maybe_renamed()):
                pass  # a caller that has been found shows what its callees are called now
        while not source.is_unit and (unseen := self._optimised_away()):
            self.successors |= {
                old: Successor(old, align(old.lines, old.lines, True)) for old in unseen
            }

    def _optimised_away(self) -> list[Fingerprint]:
        """Inlined functions that left no trace in today's build, where nothing suggests an edit."""
        still_called = {
            name
            for old in filter(self._is_settled, self.successors)
            for at, _, is_alike in self.successors[old].alignment.pairs
            for name, _ in (old.lines[at].calls if is_alike else ())
        }
        unseen = [
            old
            for old in self._measured
            if old not in self.successors and old.function.name in still_called
            if not old.stands_alone and old.file not in self.edited_files
        ]
        called = self._callees_now({old.function.name for old in unseen})
        return [old for old in unseen if called[old.function.name] <= self._names]

    def _moved(self) -> list[Fingerprint]:
        """The lost functions, but for those that today's build may merely have optimised away."""
        return [
            old
            for old in self._lost()
            if old.stands_alone
            or old.file in self.edited_files
            or any(line.markers for at, line in old.lines.items() if at > 0)
        ]

    def _maybe_renamed(self) -> list[Fingerprint]:
        """Not those of a file of which nothing else is found, as that is another binary's."""
        files = {
            "",
            *self._source.files,
            *(old.file for old in self.successors if self._is_settled(old)),
        }
        expected, here = self.expected(), self._namesakes_here()
        return [
            old
            for old in self._moved()
            if old.total
            and (old in here or (old.file in files and (old.stands_alone or old in expected)))
        ]

    def _namesakes_here(self) -> set[Fingerprint]:
        """Those whose names a unit has. In C++, losing `static` keeps only the plain name."""
        source = self._source
        if not source.is_unit:
            return set()
        found = {old for old in self._measured if old.function.name in source.by_name}
        statics = {
            plain_name(old.function.name): old
            for old in self._measured
            if old.function.file and is_no_header(old.file) and old.file not in source.unit_files
        }
        if statics:
            source.read(lambda name: plain_name(name) in statics)
            found |= {statics[n] for n in map(plain_name, source.by_name) if n in statics}
        return found

    def expected(self) -> set[Fingerprint]:
        """The measured functions that belong here, and not in another unit or binary."""
        source = self._source
        files = source.unit_files if source.is_unit else source.files
        named = {old for old in self.successors if old.function.name in source.by_name}
        # Other binaries inline functions of the same headers, so there the callers must tell.
        defined = (old for old in self._measured if old.stands_alone or source.is_unit)
        own = {old for old in defined if old.file in files} | named
        callers = own & self.successors.keys() if source.is_unit else own | self.successors.keys()
        inlined = {name for old in callers for name in old.inlined}
        return own | {old for old in self._measured if old.function.name in inlined}

    def _lost(self) -> list[Fingerprint]:
        """Those that are worth seeking. LTO inlines functions that a unit itself only calls."""
        lost = [old for old in self._measured if not self._is_settled(old)]
        if not (lost and self._source.is_unit):
            return lost
        called = {name for new in self._source for name in new.callees}
        called -= self._source.by_name.keys()
        sought = self.expected() | self._namesakes_here()
        return [old for old in lost if old in sought and old.function.name not in called]

    def unclaimed(self) -> list[Fingerprint]:
        """Today's functions whose text no measured one accounts for."""
        settled = [self.successors[old] for old in self.successors if self._is_settled(old)]
        claimed = {id(each.new.lines) for each in settled}
        return [new for new in self._source if new.lines and id(new.lines) not in claimed]

    def _is_settled(self, old: Fingerprint) -> bool:
        if not (found := self.successors.get(old)):
            return False
        return found.alignment.likeness >= SAME_FUNCTION or not is_same_name(old, found.new)

    def _pair_by_name(self, measured: Collection[Fingerprint], anywhere: bool = False) -> None:
        """Many C++ functions share a plain name, so at first their line must agree too."""
        by_file = defaultdict(list)
        for new in self._source:
            by_file[new.file].append(new)

        @functools.cache
        def by_plain_name(file: str) -> dict[str, list[Fingerprint]]:
            found = defaultdict(list)
            for new in by_file[file]:
                found[plain_name(new.function.name)].append(new)
            return found

        for old in measured:
            named = self._source.by_name.get(old.function.name, [])
            namesakes = [new for new in named if new.file == old.file]
            if not (namesakes or old.function.file):  # an external function, in any file
                namesakes = [new for new in named if not new.function.file]
            if not any(new.line == old.line for new in namesakes):
                others = self._unmangled_namesakes(old, by_plain_name(old.file))
                namesakes += [new for new in others if anywhere or new.line == old.line]
            if found := self._best_namesake(old, namesakes):
                self.successors[old] = found

    @staticmethod
    def _unmangled_namesakes(
        old: Fingerprint, in_file: dict[str, list[Fingerprint]]
    ) -> list[Fingerprint]:
        name = old.function.name
        found = [new for new in in_file.get(plain_name(name), []) if is_same_name(old, new)]
        for structor in STRUCTORS:
            nameless = in_file.get(structor.strip(), [])
            is_one = is_structor(name) and plain_name(name).startswith("~") == (structor == "__dt ")
            found += [new for new in nameless if is_one or (new.line == old.line and not found)]
        return found

    def _best_namesake(self, old: Fingerprint, namesakes: list[Fingerprint]) -> Successor | None:
        """Overloads can share a name. Of those that are equally alike, take the nearest."""
        texts = {id(new.lines): new for new in reversed(namesakes)}.values()
        best = None
        for new in sorted(texts, key=lambda new: abs(new.line - old.line)):
            found = self._align(old, new)
            if not best or found.alignment.likeness > best.alignment.likeness:
                best = found
            if best.alignment.likeness >= (RENAMED if new.line == old.line else 1):
                break
        return best

    def _pair_by_likeness(self, lost: list[Fingerprint]) -> bool:
        """Return whether any was paired."""
        unclaimed = self.unclaimed() if lost else []
        called = self._callees_now({old.function.name for old in lost})
        sketches = {new: sketch(new.lines) for new in unclaimed}
        offers = [
            offer
            for old in lost
            for offer in self._offers(old, sketches, called[old.function.name])
        ]
        # Once its callers are found, they show which of several like functions it has become.
        callees = {name for _, old, _ in offers for name in old.callees - {old.function.name}}
        for waiting in callees, set[str]():
            self._accept(offers, unclaimed, waiting)
            if any(map(self._is_settled, lost)):
                return True
        return False

    def _accept(
        self, offers: list[_Offer], unclaimed: list[Fingerprint], waiting: set[str]
    ) -> None:
        """The likeliest first. A function that is waiting only keeps others from its best offer."""
        # All instantiations of a template go where the likeliest of them does.
        by_text, instantiations = defaultdict(list), defaultdict(list)
        for old in self._measured:
            if not self._is_settled(old):
                by_text[old.file, old.line].append(old)
        for new in unclaimed:
            instantiations[id(new.lines)].append(new)
        for _, old, (new, _) in sorted(offers, key=lambda offer: -offer[0]):
            if (old.file, old.line) in by_text and id(new.lines) in instantiations:
                candidates = instantiations.pop(id(new.lines))
                for each in by_text.pop((old.file, old.line)):
                    nearest = max(candidates, key=functools.partial(name_likeness, each))
                    if old.function.name not in waiting:
                        self.successors[each] = self._align(each, nearest)

    def _callees_now(self, names: set[str]) -> dict[str, set[str]]:
        """For each name, what is called today on the lines that called it."""
        now: dict[str, set[str]] = defaultdict(set)
        for old, (new, alignment) in self.successors.items():
            for at, new_at, _ in alignment.pairs:
                for name, _ in old.lines[at].calls:
                    if name in names and new_at in new.lines:
                        now[name] |= {callee for callee, _ in new.lines[new_at].calls}
        return now

    def _offers(
        self, old: Fingerprint, sketches: dict[Fingerprint, set[tuple[int, int]]], called: set[str]
    ) -> Iterator[_Offer]:
        """One for each function that the old one may have become."""
        name, own = plain_name(old.function.name), sketch(old.lines)

        def is_hinted(new: Fingerprint) -> bool:
            return new.function.name in called and new.function.name not in self._names

        def promise(new: Fingerprint) -> float:
            shared = len(own & sketches[new]) / (len(own) + len(sketches[new]) + 1)
            nearness = (new.file == old.file) / (1 + abs(new.line - old.line) / 100)
            return shared + is_hinted(new) + 0.1 * nearness

        possible = [
            new
            for new in sketches
            if new.function.name not in STRUCTORS
            if new.file == old.file
            or len(old.lines) >= LEAST_LINES_ELSEWHERE
            or is_hinted(new)
            or new.function.name == old.function.name
        ]
        likely = heapq.nlargest(MOST_ALIGNED, possible, key=promise)
        likely += [new for new in possible if name in new.function.name][: 2 * MOST_ALIGNED]
        for new in dict.fromkeys(likely):
            found = self._align(old, new)
            least = RENAMED if new.file == old.file else RENAMED_ELSEWHERE
            likeness = mutual_likeness(found)
            if likeness >= (RENAMED_AT_ITS_CALLS if is_hinted(new) else least):
                yield likeness + promise(new) + 0.5 * name_likeness(old, new), old, found
