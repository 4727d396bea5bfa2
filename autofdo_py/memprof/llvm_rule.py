"""When clang calls a context cold, and how to make it agree with our verdicts."""

from collections.abc import Iterable, Mapping
from typing import Any

from autofdo_py.memprof.fields import Statistics, Verdict, verdict_of

COLD_SECONDS = 200
"""The least mean lifetime, unless -memprof-ave-lifetime-cold-threshold sets another."""
_RULE_FIELDS = "alloc_count", "total_lifetime", "total_lifetime_access_density"

# In hundredths of an access per byte and second.
_COLD_DENSITY = 5
_ORDINARY_DENSITY = 100  # far from cold, and far from hot


def llvm_verdict(statistics: Mapping[str, Any], cold_seconds: int = COLD_SECONDS) -> Any:
    """Judge exact access counts by LLVM's rule: a Verdict's number, or a column of them."""
    try:
        count, lifetime, density = (statistics[name] for name in _RULE_FIELDS)
    except KeyError:
        return Verdict.UNKNOWN.value
    is_cold = (density < _COLD_DENSITY * count) & (lifetime >= 1000 * cold_seconds * count)
    return Verdict.NOT_COLD.value - (Verdict.NOT_COLD - Verdict.COLD) * is_cold


def needed_cold_seconds(contexts: Iterable[Statistics]) -> int:
    """The greatest lifetime threshold, up to clang's default, that all cold contexts pass."""
    cold = (each for each in contexts if verdict_of(each) == Verdict.COLD)
    means = (each.get("total_lifetime", 0) // (each.get("alloc_count") or 1) for each in cold)
    return min(COLD_SECONDS, min(means, default=1000 * COLD_SECONDS) // 1000)


def agreeing(statistics: Statistics, cold_seconds: int) -> Statistics:
    """Statistics that LLVM's rule calls cold exactly if we do. Only the density may be made up."""
    verdict = verdict_of(statistics)
    if llvm_verdict(statistics, cold_seconds) == verdict != Verdict.UNKNOWN:
        return statistics
    count = statistics.get("alloc_count") or 1
    density = 0 if verdict == Verdict.COLD else _ORDINARY_DENSITY * count
    made_up = {"alloc_count": count, "total_lifetime_access_density": density}
    return {"total_lifetime": 0} | statistics | made_up
