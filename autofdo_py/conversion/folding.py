"""Giving counts to functions that were folded into another with identical code."""

from collections.abc import Iterable

from autofdo_py.binary.program import Program
from autofdo_py.profile.model import Function, Instance, SourceProfile
from autofdo_py.profile.names import body_names


def share_with_folded(profile: SourceProfile, program: Program, functions: Iterable[int]) -> None:
    """Give each other function at the address of one of these an even share of its counts.

    Samples cannot tell which was called, and GCC would take those without counts for cold. The one
    that DWARF describes keeps all of its own, since the others may be mere aliases after all.
    """
    by_name = {function.name: function for function in profile.functions}
    groups = {frozenset(body_names(program.functions.names(index))) for index in functions}
    for names in sorted(sorted(group) for group in groups if len(group) > 1):
        counted = [by_name[name] for name in names if name in by_name]
        if len(counted) != 1:
            continue
        folded = [n for n in names if n not in by_name and program.debug_info.may_describe(n)]
        share = _divided(profile.functions[counted[0]], len(folded) + 1)
        for name in folded:
            profile.body(Function(name)).add(share)


def _divided(body: Instance, parts: int) -> Instance:
    def share(count: int) -> int:
        return -(-count // parts)  # upwards, since 0 means that code never ran

    copy = Instance()
    copy.add(body)
    for instance in copy.walk():
        instance.head = share(instance.head)
        instance.counts = {at: share(count) for at, count in instance.counts.items()}
        for callees in instance.targets.values():
            callees.update({name: share(count) for name, count in callees.items()})
    return copy
