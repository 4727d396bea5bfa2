"""Rewriting source profiles so that one GCC release makes the most of them."""

from collections import defaultdict
from collections.abc import Sequence

from autofdo_py.formats.floors import apply_floors, hot_threshold
from autofdo_py.formats.gcc_releases import DIALECTS, Dialect, nearest_release
from autofdo_py.formats.gcov import GcovFile
from autofdo_py.profile.discriminators import LINE_MASK, busiest_by_line
from autofdo_py.profile.model import Function, Instance, Location, SourceProfile
from autofdo_py.profile.names import standalone_name

CALL_DISCRIMINATORS = range(4)  # 13 to 15 do not record which one an inlined call had
PROMOTED_RATIO = 1.2


def adapt(profiles: Sequence[tuple[SourceProfile, int | None]], release: int) -> GcovFile:
    """Return the file for `release`, from profiles and the releases that built their binaries."""
    dialect = DIALECTS[release]
    threshold = hot_threshold([profile for profile, _ in profiles])
    parts: dict[Function, list[Instance]] = defaultdict(list)
    for profile, built_by in profiles:
        rewriter = _Rewriter(parts, dialect, DIALECTS[nearest_release(built_by or 0)], threshold)
        for function, instance in profile.functions.items():
            rewriter.add_standalone(function, instance)

    result = SourceProfile({function: _sum(each) for function, each in parts.items()})
    for profile, _ in profiles:
        result.unobserved |= profile.unobserved
        result.add_extensions(profile)
    apply_floors(result, dialect, threshold)
    return GcovFile(dialect.file_version, result, threshold if dialect.reads_hot_threshold else 0)


def _sum(instances: list[Instance]) -> Instance:
    """Add instances up. The result shares what only one of them has, so that nothing is copied."""
    if len(instances) == 1:
        return instances[0]
    total = Instance()
    callees = defaultdict(list)
    for instance in instances:
        total.add_own(instance)
        for call, callee in instance.inlined.items():
            callees[call].append(callee)
    total.inlined = {call: _sum(each) for call, each in callees.items()}
    return total


class _Rewriter:
    """Collects, by function, the instances of one binary that go into its standalone body.

    Releases number discriminators differently, but agree on most lines. Keeping those of another
    release does less harm than folding them, or than spreading a line's count over all of them.
    """

    def __init__(
        self,
        parts: dict[Function, list[Instance]],
        dialect: Dialect,
        built_for: Dialect,
        threshold: int,
    ) -> None:
        self._parts = parts
        self._dialect = dialect
        self._threshold = threshold
        self._line_mask = -1 if dialect.line_discriminators else LINE_MASK
        self._call_mask = -1 if dialect.call_discriminators else LINE_MASK
        # The corrections for a release that guesses leave lines out, which others take as cold.
        self._corrects = dialect.guesses_absent_lines or not built_for.guesses_absent_lines
        self._omits = dialect.guesses_absent_lines and built_for.guesses_absent_lines

    def add_standalone(self, function: Function, instance: Instance) -> None:
        rewritten, total = self._rewrite(instance, (function.name,))
        if total:
            self._add_part(function, rewritten)

    def _add_part(self, function: Function, rewritten: Instance) -> None:
        file = function.file if self._dialect.tells_files_apart else ""
        name = self._dialect.name_read(standalone_name(function.name))
        self._parts[Function(name, file)].append(rewritten)

    def _rewrite(self, instance: Instance, stack: tuple[str, ...]) -> tuple[Instance, int]:
        """Return the instance as the release wants it, and its total."""
        dialect = self._dialect
        result = Instance(instance.head, self._line_counts(instance))
        total = sum(instance.counts.values())
        for location, callees in instance.targets.items() if dialect.promotes_call_targets else ():
            for name, count in callees.items():
                result.add_target(location & self._line_mask, dialect.name_read(name), count)
        for (location, function), callee in instance.inlined.items():
            rewritten, callee_total = self._rewrite(callee, (*stack, function.name))
            total += callee_total
            stays = self._can_stay_inlined(instance, location, function, stack)
            if callee_total >= self._threshold and not (stays and dialect.recovers_inlined_counts):
                self._add_part(function, rewritten)
            if stays:
                call = location & self._call_mask, Function(dialect.name_read(function.name))
                earlier = result.inlined.get(call)
                result.inlined[call] = _sum([earlier, rewritten]) if earlier else rewritten
            if not dialect.guesses_absent_lines:
                # If GCC does not inline this again, the call needs a count of its own.
                for block in CALL_DISCRIMINATORS if dialect.line_discriminators else [0]:
                    result.counts.setdefault(location & LINE_MASK | block, callee.head)
        return result, total

    def _line_counts(self, instance: Instance) -> dict[Location, int]:
        counts = instance.counts.copy()
        for location, correction in instance.corrections.items() if self._corrects else ():
            counts[location] += correction
            if self._omits and not counts[location]:
                del counts[location]
        return counts if self._dialect.line_discriminators else busiest_by_line(counts)

    def _can_stay_inlined(
        self, caller: Instance, location: Location, function: Function, stack: tuple[str, ...]
    ) -> bool:
        dialect = self._dialect
        if function.name in stack and not dialect.survives_recursive_inlining:
            return False
        if not dialect.matches_inlined_constructors:
            return standalone_name(function.name) == function.name
        if not caller.targets:
            return True
        # GCC takes whatever is inlined on the line of an indirect call for that call's target.
        # The `f` of `p(f(x))` runs as often as the call, and a promoted target more often.
        indirect = [
            calls for at, calls in caller.targets.items() if (at ^ location) & LINE_MASK == 0
        ]
        remaining = sum(sum(calls.values()) for calls in indirect)
        return not indirect or caller.inlined[location, function].head > PROMOTED_RATIO * remaining
