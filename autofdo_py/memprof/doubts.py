"""Why a verdict is unknown, and what would settle it, in words."""

from typing import NamedTuple

from autofdo_py.memprof.mem_info import Doubt, Statistics, Verdict, verdict_of


class Explanation(NamedTuple):
    """One reason for the verdict unknown."""

    label: str
    reason: str
    remedy: str


_EXPLANATIONS: dict[int, Explanation] = {
    Doubt.TOO_SMALL: Explanation(
        "too small",
        "no sample touched it, but its sampled blocks are so small that they could be busy unseen",
        "profile a run in which its blocks live longer; --stacks says how long",
    ),
    Doubt.SHORT_TASKS: Explanation(
        "short tasks",
        "no sample touched it, but threads or processes that ended between samples may have",
        "profile a run with fewer short threads or processes",
    ),
    Doubt.NEAR_SAMPLES: Explanation(
        "near samples",
        "no sample was seen to touch it, but the addresses of some are uncertain, or lie close by",
        "profile on a machine with PEBS or SPE, whose samples have exact addresses",
    ),
    Doubt.FEW_SAMPLES: Explanation(
        "few samples",
        "samples touched it, too many to call it cold and too few to call it busy",
        "profile a longer run of the same work",
    ),
    Doubt.LEFT_RUNNING: Explanation(
        "left running",
        "it looks cold, but a process that could still use it outlived the command",
        "have the command wait for all its processes",
    ),
    Doubt.RECORDS_LOST: Explanation(
        "records lost",
        "it looks cold, but its accesses may be among the records that were lost",
        "profile again on a less busy machine, or with a lower --frequency",
    ),
}
_NOT_RECORDED = Explanation(
    "not recorded",
    "the profile has neither its accesses nor a reason",
    "collect it again with `run --memprof`",
)


def explain(statistics: Statistics) -> Explanation | None:
    """None if there is a verdict, or for LuaJIT, whose streams cannot give one."""
    if verdict_of(statistics) != Verdict.UNKNOWN or "lua_site" in statistics:
        return None
    return _EXPLANATIONS.get(statistics.get("doubt", 0), _NOT_RECORDED)
