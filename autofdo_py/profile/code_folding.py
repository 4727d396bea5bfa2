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
        share = Instance()
        share.add(profile.functions[counted[0]])
        for instance in share.walk():
            instance.scale_own(1 / (len(folded) + 1))
        for name in folded:
            profile.body(Function(name)).add(share)
