"""Rewriting a source profile so that one GCC release makes the most of it."""

import os
from itertools import chain

import numpy as np

from autofdo_py.formats.gcc_releases import DIALECTS
from autofdo_py.formats.gcov import GcovFile
from autofdo_py.profile.model import DISCRIMINATOR_MASK, Function, Instance, SourceProfile
from autofdo_py.profile.names import standalone_name

X = dict(x.partition("=")[::2] for x in os.environ.get("X", "").split(","))
HOT_SHARE = float(X.get("hot", 0.999))
"""The hottest counts that together make up this share of all counts are optimised for speed."""
COLD = 1
"""Written for code that never ran. GCC 16 takes 0 for "unknown", and GCC 12 can divide by it."""


def adapt(profiles: list[tuple[SourceProfile, int | None]], release: int) -> GcovFile:
    """Return the file for `release`, from profiles and the releases that built their binaries."""
    profile, built_by = profiles[0]
    return _Adapter(profile, release, built_by).run()


def _hot_threshold(profile: SourceProfile) -> int:
    every = chain.from_iterable(instance.counts.values() for instance in profile.walk())
    counts = np.sort(np.fromiter(every, np.float64))[::-1]
    running = counts.cumsum()
    return (
        max(COLD + 1, int(counts[running.searchsorted(HOT_SHARE * running[-1])]))
        if len(counts)
        else COLD + 1
    )


class _Adapter:
    def __init__(self, profile: SourceProfile, release: int, built_by: int | None) -> None:
        self._given = profile
        self._dialect = DIALECTS[release]
        self._threshold = _hot_threshold(profile)
        self._result = SourceProfile()

    def run(self) -> GcovFile:
        for function, instance in self._given.functions.items():
            self._add_standalone(function, instance)
        for function, instance in list(self._result.functions.items()):
            if not instance.total:
                del self._result.functions[function]
        for instance in self._result.walk():
            least = COLD if self._dialect.reads_hot_threshold or "nocut" in X else self._threshold
            instance.counts = {at: n if n >= least else COLD for at, n in instance.counts.items()}
        return GcovFile(self._dialect.file_version, self._result, self._threshold)

    def _add_standalone(self, function: Function, instance: Instance) -> None:
        file = function.file if self._dialect.tells_files_apart else ""
        body = self._result.body(Function(standalone_name(function.name), file))
        body.add(self._rewrite(instance, (function.name,)))

    def _rewrite(self, instance: Instance, stack: tuple[str, ...]) -> Instance:
        dialect = self._dialect
        line_mask = -1 if dialect.line_discriminators else ~DISCRIMINATOR_MASK
        call_mask = -1 if dialect.call_discriminators else ~DISCRIMINATOR_MASK
        result = Instance(instance.head)
        if dialect.line_discriminators:
            result.counts = instance.counts
        else:
            by_count = sorted(instance.counts.items(), key=lambda item: item[1])
            result.counts = {location & line_mask: count for location, count in by_count}
        for location, callees in instance.targets.items():
            for name, count in callees.items():
                result.add_target(location & line_mask, name, count)
        for (location, function), callee in instance.inlined.items():
            lost = (
                not dialect.matches_inlined_constructors
                and standalone_name(function.name) != function.name
            )
            fatal = not dialect.survives_recursive_inlining and function.name in stack
            rewritten = self._rewrite(callee, (*stack, function.name))
            if lost or fatal or (not dialect.recovers_inlined_counts and "nocopy" not in X):
                file = function.file if dialect.tells_files_apart else ""
                self._result.body(Function(standalone_name(function.name), file)).add(rewritten)
            if not (lost or fatal):
                result.callee(location & call_mask, Function(function.name)).add(rewritten)
        return result
